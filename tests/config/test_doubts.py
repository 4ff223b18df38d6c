"""Guesses are told, and a run that should be doubted says so."""

import re
from pathlib import Path

import pytest
from helpers import TOY, configured, curve, run, scripted, summary, toy

from trueloop.config.direction import told_by


def test_an_ordinary_run_prints_no_warning_and_says_which_step_was_best(tmp_path, capsys):
    assert run(*toy(tmp_path, "--micro-batch-size 3"))["warnings"] == []
    lines = capsys.readouterr().out.splitlines()
    assert not [line for line in lines if "warning" in line] and "best weights are those of step 7" in lines[-1]
    assert "the lowest val/loss" in lines[0]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([3, float("nan"), 1], "was not finite in a probe"), ([1, 2, 3], "holds the first weights")],
)
def test_a_warning_is_repeated_at_the_end_and_kept(tmp_path, capsys, scores, expected):
    flags = [*scripted(tmp_path, scores), "--out", tmp_path / "run", "--steps 2 --monitor error"]
    run(*flags, "--stop-at 1")
    for _ in range(2):  # to its end, and once it is over
        run(*flags)
        assert re.match(f"warning: .*{expected}", capsys.readouterr().out.splitlines()[-1])
    [warning] = summary(tmp_path / "run")["warnings"]
    assert expected in warning and f"warning: {warning}" in (tmp_path / "run/train.log").read_text()


def test_skipped_updates_get_a_warning(tmp_path):
    [warning] = run(*toy(tmp_path, "--nan-rows 4"))["warnings"]
    assert "updates were not finite" in warning


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--schedule step --milestones 3 70", "--milestones 70 is never reached"),
        ("--warmup-steps 8", "--warmup-steps 8 fills all 7"),
        ("--val-fraction 0.3", "--val-fraction has no effect"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(tmp_path, flags, expected):
    with pytest.raises(ValueError, match=expected):
        run(*toy(tmp_path, flags))


def test_settings_that_a_tasks_own_code_does_not_read(tmp_path):
    source = "from toy_task import *\ndef load_data(cfg): return dict(train=make_rows(9, 1)), dict()\n"
    source += "def build_optimizer(model, cfg): return torch.optim.SGD(model.parameters(), 0.02, cfg.momentum)"
    (tmp_path / "task.py").write_text(source)
    flags = ["--task", tmp_path / "task.py", "--out", tmp_path, "--momentum 0.5"]
    for unread in ("--data", "--lr", "--weight-decay"):
        with pytest.raises(ValueError, match=f"{unread} has no effect"):
            run(*flags, unread, "0.5")
    run(*flags)
    assert list(curve(tmp_path, "train/lr").values()) == pytest.approx([0.02] * 7)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss brier_score mismatch_rate rmse top1_error dice_loss logloss loss/accuracy valLoss wer"),
        ("max", "cherry_accuracy accuracy macro_f1 top5 exact_match auc roc_auc r2 spearman_score berry_acc"),
        (None, "score oddity laptop_count terror error_detection_accuracy"),
    ],
)
def test_a_scores_direction_is_told_by_whole_words(mode, names):
    assert {name: told_by(f"val/{name}") for name in names.split()} == dict.fromkeys(names.split(), mode)


def test_evaluate_knows_data_by_its_content(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "".join(f"{n} and {n + 1}\n" for n in range(200))
    Path("a.txt").write_text(text)
    Path("copy.txt").write_text(text)
    trained = run("--data a.txt --out run --width 8 --layers 1 --steps 1 --context 8 --eval-every 0")
    for data in ("./a.txt", "copy.txt"):
        assert run("--evaluate --out run --data", data)["val/loss"] == trained["val/loss"]
    Path("a.txt").write_text(text[::-1])
    with pytest.raises(ValueError, match=r"a\.txt changed since run was trained.*give --data a\.txt"):
        run("--evaluate --out run")
    assert run("--evaluate --out run --data a.txt")["test/count"] == len(text) - 1
    Path("a.txt").write_text(text + text[::-1])
    assert run("--evaluate --out run --data a.txt")["test/count"] < 1.1 * len(text)
    assert "so that no text that is trained on is scored" in capsys.readouterr().out


def test_evaluate_notices_other_held_out_rows(tmp_path):
    source = "from toy_task import *\n"
    source += "def load_data(cfg): return dict(train=make_rows(9, 1), val=make_rows(4, {})), dict()"
    (tmp_path / "task.py").write_text(source.format(2))
    run("--task", tmp_path / "task.py", "--out", tmp_path)
    run("--evaluate --out", tmp_path)
    (tmp_path / "task.py").write_text(source.format(1))
    with pytest.raises(ValueError, match="the data changed"):
        run("--evaluate --allow-edits --out", tmp_path)


def test_lists_add_up_and_of_single_values_the_last_wins():
    cfg = configured("--keep-steps 1 --lr 0.1 --keep-steps 2,3 --lr 0.2")
    assert (cfg.keep_steps, cfg.lr) == ([1, 2, 3], 0.2)


def test_a_name_may_hold_a_comma():
    cfg = configured("--task", TOY, "--splits", Path("Mass, g"), r"a,b c\,d")
    assert cfg.splits == ["Mass, g", "a", "b", "c,d"]


@pytest.mark.parametrize("name", ["data", "init-from", "out", "task", "config", "strategy"])
def test_an_empty_path_is_refused(name):
    with pytest.raises(ValueError, match=f"--{name} is empty"):
        configured(f"--{name}=")


def test_a_tilde_in_yaml_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "c.yaml").write_text("out: ~/runs\ndata: ~/a.txt")
    found = configured("--config ~/c.yaml")
    assert (found.out, found.data) == (str(tmp_path / "runs"), str(tmp_path / "a.txt"))


def test_escape_codes_reach_no_terminal_log_or_preview(tmp_path, capsys):
    source = "from toy_task import *\ndef preview(*_): return {'../\\x1b[2Jname': 'a\\x1b]0;title\\x07\\x9bb'}"
    (tmp_path / "task.py").write_text(source)
    run("--task", tmp_path / "task.py", "--out", tmp_path / "run")
    paths = [tmp_path / "run/train.log", *tmp_path.glob("run/previews/*")]
    written = capsys.readouterr().out + "".join(path.name + path.read_text() for path in paths)
    assert len(paths) == 6 and "title" in written and not re.search("[\x1b\x07\x9b]", written)


@pytest.mark.parametrize(
    ("flags", "advice", "followed"),
    [
        ("--muon-lr 0.1", "needs --optimizer muon", "--optimizer muon"),
        ("--milestones 3", "needs --schedule step", "--schedule step"),
        ("--schedule step", "needs --milestones", "--milestones 3"),
        ("--gamma 0.5", "needs --schedule step or plateau", "--schedule plateau"),
        ("--plateau-patience 1", "needs --schedule plateau", "--schedule plateau"),
        ("--decay-share 0.5", "needs --schedule wsd", "--schedule wsd"),
        ("--beta2 0.9", "needs --optimizer adamw", "--optimizer adamw"),
        ("--scale-betas", "needs --base-batch-size", "--base-batch-size 4"),
        ("--bn-batches 2", "needs --ema-decay", "--ema-decay 0.9"),
        ("--cycle-momentum", "needs --schedule onecycle", "--schedule onecycle"),
        ("--clip-follows-lr", "needs a --clip-norm above 0", "--clip-norm 1"),
        ("--monitor number", "with --monitor-mode min or max", "--monitor-mode max"),
        ("--patience 9 --eval-every 0", "--eval-every above 0", "--eval-every 2"),
        ("--lr 1e9 --steps 40", "lower --lr", "--lr 0.01 --restart"),
    ],
)
def test_advice_works(tmp_path, flags, advice, followed):
    with pytest.raises(ValueError, match=advice):
        run(*toy(tmp_path, "--trackers none", flags))
    assert run(*toy(tmp_path, "--trackers none", flags, followed))["status"] == "finished"
