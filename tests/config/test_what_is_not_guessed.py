"""Code, secrets, directions and help: no name and no run folder decides what the user must."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, configured, run, summary

import trueloop
from trueloop.base import secrets
from trueloop.config import direction, plugins, warm_start

TASK = """
from dataclasses import dataclass
from typing import Literal
import torch
from torch import nn
from trueloop.settings import Secret
DEFAULTS = {"steps": 4, "batch_size": 10, "eval_every": 2, "trackers": ["none"], "lr": 0.02}
@dataclass
class Options:
    login: Secret = ""
    class_token: str = "first"
    kaggle_key: str = ""
    pool_token: Literal["mean", "last"] = "mean"
    trust_remote_code: bool = False
def load_data(cfg):
    x = torch.linspace(-1, 1, 40)[:, None]
    rows = list(zip(x, x * x))
    return {"train": rows[:30], "val": rows[30:]}, {"token": cfg.class_token.upper().lower(), "login": cfg.login}
def build_model(cfg, meta):
    return nn.Sequential(nn.Linear(1, 4), nn.Tanh() if cfg.class_token == "first" else nn.ReLU(), nn.Linear(4, 1))
def run_batch(model, batch, cfg):
    return {"loss": ((model(batch[0]) - batch[1]).square().sum(), len(batch[1]))}
def predict(model, cfg, meta):
    return "said"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secrets, "known", set())
    monkeypatch.setattr(secrets, "doubted", set())
    Path("mine.py").write_text(TASK)


def files_with(text, folder):
    return {path.name for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


def set_in_config(out, **shaping):
    config = json.loads(Path(out, "config.json").read_text())
    Path(out, "config.json").write_text(json.dumps(config | {"shaping": config["shaping"] | shaping}))


def test_a_folder_cannot_choose_the_code_that_runs():
    run("--task mine.py --out gift/run")
    marks = "open('it-ran', 'w').close()\n"
    for name in ("gift/helper.py", "gift/run/helper.py"):
        Path(name).write_text(TASK + marks)
    Path("tidy_up.py").write_text(marks)
    by_name = os.path.relpath("gift/helper", ROOT / "tasks")
    for task in ("gift/helper.py", os.path.abspath("gift/run/helper.py"), "tidy_up.py", by_name, os.__file__):
        set_in_config("gift/run", task=task)
        for use in ("--evaluate", "--predict x"):
            with pytest.raises(ValueError, match=f"if you trust it.* --task {task}"):
                run("--out gift/run", use)
        with pytest.raises(ValueError, match="if you trust it"):
            trueloop.load("gift/run")
    set_in_config("gift/run", task="mine.py", strategy="gift/helper.py", allow_edits=True)
    cfg = configured("--out gift/run --evaluate")
    assert not Path("it-ran").exists() and not cfg.allow_edits
    set_in_config("gift/run", strategy=None, trust_remote_code=True)
    with pytest.raises(ValueError, match="--trust-remote-code"):
        run("--out gift/run --predict x")
    assert configured("--out gift/run --predict x --trust-remote-code").trust_remote_code


def test_a_task_in_the_current_folder_needs_no_flag_and_one_below_it_does(monkeypatch):
    loss = run("--task mine.py --out run")["val/loss"]
    monkeypatch.setattr(plugins, "loaded", set())  # as in a new command
    assert run("--out run --evaluate")["val/loss"] == loss
    Path("code").mkdir()
    Path("mine.py").rename("code/mine.py")
    set_in_config("run", task="code/mine.py")
    with pytest.raises(ValueError, match=r"--task code/mine\.py"):
        run("--out run --evaluate")
    assert trueloop.load("run", task="code/mine.py").predict("x") == "said"


def test_a_declared_secret_is_written_nowhere_and_may_change(capsys):
    run("--task mine.py --login first-s3cret --stop-at 2")
    assert run("--task mine.py --login other-s3cret")["status"] == "finished"
    said = capsys.readouterr().out
    assert "resuming from" in said and "s3cret" not in said and not files_with("s3cret", "runs")


def test_a_doubtful_value_is_masked_and_tells_runs_apart():
    given = "--class-token the-last --kaggle-key s3cret-key --pool-token last"
    loss = run("--task mine.py --out run", given)["val/loss"]
    assert not files_with("s3cret", "run") and files_with("the-last", "run") == {"meta.json"}
    assert json.loads(Path("run/config.json").read_text())["shaping"]["pool_token"] == "last"
    assert configured("--task mine.py", given).out != configured("--task mine.py", given, "--class-token x").out
    with pytest.raises(ValueError, match="trained with another --class-token"):
        run("--task mine.py --out run", given, "--class-token first")
    with pytest.raises(ValueError, match="trained with another --class-token"):
        run("--task mine.py --out warm --init-from run", given, "--class-token first")
    for use in ("--evaluate", "--predict x"):
        with pytest.raises(ValueError, match=r"--class-token .* give it again"):
            run("--out run", use)
    assert run("--out run --evaluate --class-token the-last")["val/loss"] == loss  # the key is not needed
    run("--task mine.py --out warm --init-from run", given)
    assert not files_with("s3cret", "warm")


def test_a_doubtful_value_that_is_the_default_is_not_asked_for():
    assert run("--task mine.py --out run")["val/loss"] == run("--out run --evaluate")["val/loss"]


@pytest.mark.parametrize("name", ["db_pass", "token_hf", "smtp_pw", "github_pat", "mistralkey", "secret", "oov_token"])
def test_what_may_be_a_secret_gets_a_fingerprint(name):
    written = secrets.written(name, "hunter2")
    assert "hunter2" not in written and secrets.agree(name, written, "hunter2")


def test_ordinary_values_stay_readable():
    plain = {"tokenizer": "gpt2", "key_file": "a.pem", "passes": "two", "revision": "0a1b2c3d" * 5, "max_tokens": 5}
    assert secrets.masked_settings(plain) == plain
    assert secrets.is_doubtful("anything", "x7Kq2mZp9Lw4Rt8Vb3Nc")


def test_a_value_that_format_3_left_out_is_asked_for():
    run("--task mine.py --out run --class-token last")
    config = json.loads(Path("run/config.json").read_text()) | {"format_version": 3, "began_in_format": 3}
    config["settings"]["class_token"] = "***"
    del config["shaping"]["class_token"]
    Path("run/config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"--class-token .* give it again"):
        run("--out run --evaluate")
    assert run("--out run --evaluate --class-token last")["val/loss"] == summary("run")["val/loss"]


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss mean_squared_error word_error_rate log_loss logloss top1_error dice_loss mse/price recon_loss"),
        ("max", "accuracy macro_f1 exact_match roc_auc top_5_accuracy recall_at_10 balanced_accuracy"),
        (None, "neg_mean_squared_error negloss one_minus_accuracy 1-accuracy error_reduction accuracy_drop inv_ppl"),
    ],
)
def test_a_name_tells_the_direction_only_if_it_says_nothing_else(mode, names):
    cfg = configured()
    for name in names.split():
        cfg.monitor, cfg.run_format = f"val/{name}", 4
        assert direction.of(cfg) == mode, name
    cfg.monitor, cfg.run_format = "val/cherry_accuracy", 3
    assert direction.of(cfg) == "max"


def test_a_copy_of_best_or_a_link_to_it_brings_its_meta():
    run("--task mine.py --out run")
    shutil.copytree("run/best", "kept")
    Path("link").symlink_to("run/best")
    Path("link.safetensors").symlink_to("run/best/model.safetensors")
    shutil.copy("run/best/model.safetensors", "alone.safetensors")
    meta = {"token": "first", "login": ""}
    expected = {"kept": (meta, False), "link": (meta, True), "link.safetensors": (meta, True)}
    for path, found in (expected | {"alone.safetensors": (None, False)}).items():
        assert warm_start.earlier_meta(configured("--task mine.py --init-from", path)) == found


@pytest.mark.parametrize("task", ["", *sorted(path.stem for path in ROOT.glob("tasks/[a-z]*.py"))])
def test_help_is_short(capsys, task):
    with pytest.raises(SystemExit):
        configured(f"--task {task}" if task else "", "--help")
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 60 and "\n--micro-batch-size int|auto *" in text and "\n--lr float  " in text


def test_a_guess_that_a_score_is_a_loss_is_overturned_by_its_sign():
    cfg = configured("--monitor val/flipped_error")
    assert direction.monitored_score(cfg, {"val/flipped_error": 0.5}) == 0.5
    with pytest.raises(ValueError, match="--monitor-mode"):
        direction.monitored_score(cfg, {"val/flipped_error": -0.5})
