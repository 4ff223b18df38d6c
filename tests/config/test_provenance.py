"""A result belongs to its code, data and settings, and nothing of the user's is lost or leaked."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TRAIN, curve, edited, error_lines, execute, run, run_script, summary, toy, weights

import trueloop
from trueloop.base import files, secrets

TASK = """
from dataclasses import dataclass
import torch
from torch import nn
DEFAULTS = {"steps": 6, "batch_size": 10, "eval_every": 3, "trackers": ["none"], "lr": 0.02}
@dataclass
class Options:
    labels: str = ""
    address: str = ""
    api_token: str = ""
    power: int = 1
def load_data(cfg):
    x = torch.linspace(-1, 1, 100)[:, None]
    path = cfg.labels or cfg.data and cfg.data + "/deep/labels.txt"
    y = torch.tensor([[float(word)] for word in open(path)]) if path else x * x
    rows = list(zip(x, y))
    return {"train": rows[:80], "val": rows[80:]}, {"from": cfg.address}
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x) ** self.power
def build_model(cfg, meta):
    model = Net(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    model.power = cfg.power
    return model
def run_batch(model, batch, cfg):
    return {"loss": ((model(batch[0]) - batch[1]).square().sum(), len(batch[1]))}
def predict(model, cfg, meta):
    return "first"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secrets, "known", set())
    Path("mine.py").write_text(TASK)
    Path("folder/deep").mkdir(parents=True)
    Path("folder/deep/labels.txt").write_text("1\n" * 100)


def all_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("use", ["--evaluate", "--predict x"])
def test_an_edited_model_is_refused_unless_allowed(use):
    run("--task mine.py --out run")
    Path("mine.py").write_text(TASK.replace("Tanh", "ReLU"))
    with pytest.raises(ValueError, match=r"mine\.py changed since run was trained.*--allow-edits"):
        run(use, "--out run")
    with pytest.raises(ValueError, match=r"mine\.py changed"):
        trueloop.load("run")
    run(use, "--out run --allow-edits")


@pytest.mark.parametrize("stop", ["", "--stop-at 4"])
@pytest.mark.parametrize(("old", "new"), [('"first"', '"second"'), ("Linear(1, 4)", "Linear(1, 2 + 2)")])
def test_an_edit_that_leaves_the_outputs_alone_needs_no_flag(capsys, old, new, stop):
    run("--task mine.py --out run", stop)
    before = run("--evaluate --out run")
    capsys.readouterr()
    Path("mine.py").write_text(TASK.replace(old, new))
    assert run("--evaluate --out run") == before
    assert trueloop.load("run").predict("x") == ("second" if "second" in new else "first")
    assert "warning" not in capsys.readouterr().out


def test_the_folder_keeps_each_version_of_the_users_code_as_text():
    run("--task mine.py --out run --stop-at 2")
    Path("mine.py").write_text(TASK + "MORE = 1\n")
    run("--task mine.py --out run --allow-edits")
    assert {path.read_text() for path in Path("run/source").glob("mine-*")} == {TASK, TASK + "MORE = 1\n"}
    assert not list(Path("run").rglob("*.py"))


def test_an_edit_to_a_projects_own_copy_of_the_package_counts():
    shutil.copytree(ROOT / "trueloop", "trueloop", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(TRAIN, "train.py")
    command = [sys.executable, "train.py", "--task", "mine.py", "--out", "run"]
    assert execute([*command, "--stop-at", 2]).returncode == 0
    with Path("trueloop/optim/ema.py").open("a") as file:
        file.write("MORE = 1\n")
    assert "trueloop/optim/ema.py changed" in error_lines(execute(command))[0]


@pytest.mark.parametrize("given", ["--data folder", "--labels folder/deep/labels.txt"])
@pytest.mark.parametrize("stop", ["", "--stop-at 2"])
def test_an_input_is_known_by_its_content(given, stop):
    run("--task mine.py --out run", given, stop)
    Path("folder/deep/labels.txt").write_text("1\n" * 20 + "5\n" * 30 + "1\n" * 50)
    with pytest.raises(ValueError, match=f"the data changed .* {given.split()[0]} names"):
        run("--task mine.py --out run", given)
    Path("folder/deep/labels.txt").write_text("1\n" * 100)
    Path("folder/.DS_Store").write_text("litter")
    Path("folder").rename("moved")
    assert run("--task mine.py --out run", given.replace("folder", "moved"))["status"] == "finished"


def test_an_input_that_changes_in_mid_run_is_refused():
    rewrite = "    if cfg.step == 4: open(cfg.labels, 'w').write('2\\n' * 100)\n    return {\"loss\""
    Path("mine.py").write_text(TASK.replace('    return {"loss"', rewrite))
    with pytest.raises(ValueError, match="the data of --labels changed while the run was training"):
        run("--task mine.py --out run --labels folder/deep/labels.txt")
    assert not Path("run/final").exists()


def test_a_run_is_not_said_to_have_had_a_newer_field(tmp_path):
    run(*toy("run", "--stop-at 2"))
    script = edited(tmp_path, {"    lr: Positive =": "    smoothing: float = 0.1\n    lr: Positive ="})
    run_script(script, "--evaluate --out run")
    assert "smoothing" not in json.loads(Path("run/config.json").read_text())["settings"]
    with pytest.raises(ValueError, match=r"train\.py changed"):
        run_script(script, *toy("run"))


def test_a_warm_start_begins_as_the_model_that_the_run_ended_with():
    first = run("--task mine.py --out first --power 2")
    with pytest.raises(ValueError, match="was trained with --power 2"):
        run("--task mine.py --out second --init-from first")
    run("--task mine.py --out second --init-from first/best --power 2")
    assert curve("second", "val/loss")[0] == first["val/loss"]
    Path("mine.py").write_text(TASK.replace("Tanh", "ReLU"))
    with pytest.raises(ValueError, match=r"other code for the model, in mine\.py"):
        run("--task mine.py --out third --init-from first --power 2")


def test_two_runs_of_one_program_each_import_the_modules_beside_their_own_task():
    for name, steps in ("a", 2), ("b", 3):
        Path(name).mkdir()
        Path(name, "lengths.py").write_text(f"STEPS = {steps}")
        Path(name, "task.py").write_text(f"{TASK}\nimport lengths\nDEFAULTS['steps'] = lengths.STEPS")
        assert run(f"--task {name}/task.py --out run-{name}")["step"] == steps


def test_a_longer_run_keeps_the_finished_one_which_still_opens():
    short = run("--task mine.py --out run")
    before = all_files("run")
    assert run("--task mine.py --out run --steps 12")["step"] == 12
    kept = all_files("run/old-1")
    assert all(kept[name] == before[name] for name in before if name.suffix != ".log" and name.name != ".lock")
    assert run("--evaluate --out run/old-1")["val/loss"] == short["val/loss"]


@pytest.mark.parametrize("moves", [0, 1, 4])
def test_a_restart_that_is_killed_finishes_its_move_at_the_next_start(monkeypatch, moves):
    first = run("--task mine.py --out run")
    final, move, left = weights("run"), shutil.move, iter(range(moves))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(shutil, "move", lambda *paths: (next(left), move(*paths)))
        run("--task mine.py --out run --restart --lr 0.1")
    run("--task mine.py --out run --lr 0.1")
    assert curve("run", "train/loss") != curve("run/old-1", "train/loss")
    assert summary("run/old-1") == first
    assert weights("run/old-1")["0.weight"].equal(final["0.weight"])
    assert run("--evaluate --out run/old-1")["val/loss"] == first["val/loss"]


def test_a_folder_called_stop_is_no_request():
    Path("run/STOP").mkdir(parents=True)
    Path("run/STOP/1.png").write_text("a picture")
    assert run("--task mine.py --out run")["status"] == "finished"
    assert Path("run/STOP/1.png").read_text() == "a picture"


@pytest.mark.parametrize(
    "given",
    [
        "--api-token {}-s3cret",
        "--address postgres://ann:{}-s3cret@localhost/rows",
        "--address https://localhost/rows.csv?X-Amz-Signature={}-s3cret&part=2",
    ],
)
def test_a_secret_is_written_nowhere_and_shapes_nothing(capsys, given):
    run("--task mine.py --trackers tensorboard --stop-at 2", given.format("first"))
    assert run("--task mine.py --trackers tensorboard", given.format("second"))["status"] == "finished"
    said = capsys.readouterr().out
    assert "resuming from" in said and "s3cret" not in said
    assert not [name for name, content in all_files("runs").items() if b"s3cret" in content]


def test_a_tokenizers_tokens_are_no_secrets():
    names = ["pad_token", "eos_token", "new_tokens", "hf_token", "api_key", "db_password", "key", "sort_key"]
    assert [name for name in names if secrets.is_credential(name, "text")] == ["hf_token", "api_key", "db_password"]
    assert [secrets.written(name, "text") for name in names[:3]] == ["text"] * 3


def test_a_large_input_is_hashed_once(monkeypatch):
    path, checksum, read = Path("large.bin"), files.checksum, []
    monkeypatch.setattr(files, "CLOCK_TICK_NS", 0)
    monkeypatch.setattr(files, "checksum", lambda path: read.append(path) or checksum(path))
    path.write_bytes(bytes(files.MOST_REREAD_BYTES))
    assert files.checksums([path]) == files.checksums([path]) == [checksum(path)] and len(read) == 1
    path.write_bytes(bytes(files.MOST_REREAD_BYTES) + b"more")
    assert files.checksums([path]) == [checksum(path)]
    assert files.cache_folder().stat().st_mode & 0o777 == 0o700
