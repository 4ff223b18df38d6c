"""A failure in the user's code names its file, line and update. A refusal of trueloop's is its message alone."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TOY, TRAIN, edited, execute, finish, started, words

import train
from trueloop.base import errors
from trueloop.config.plugins import execute as execute_module

TASK = """import toy_task
from toy_task import *
from trueloop.messages import require
def {function}(*arguments):
    if {when}:
        {line}
    return toy_task.{function}(*arguments)
"""
THIRD_UPDATE = ("run_batch", "arguments[0].training and arguments[2].step == 2")


def write_task(function, when, line):
    Path("mine.py").write_text(TASK.format(function=function, when=when, line=line))
    return "--task mine.py"


@pytest.fixture
def fails(tmp_path, monkeypatch, capsys):
    """What a command prints as it fails."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(errors, "leave", sys.exit)

    def printed(*flags, script=train):
        monkeypatch.setattr(sys, "argv", ["train.py", *words("--threads 1 --out run", *flags)])
        with pytest.raises(SystemExit, match="1"):
            script.main()
        return capsys.readouterr().err.replace(f"{tmp_path}/", "")

    return printed


@pytest.mark.parametrize(
    ("function", "when", "place"),
    [
        (*THIRD_UPDATE, ", update 3"),
        ("run_batch", "not arguments[0].training and arguments[2].step == 3", ", update 3"),
        ("run_batch", "not arguments[0].training", ""),
        ("build_model", "True", ""),
        ("load_data", "True", ""),
    ],
)
def test_a_users_raise_has_its_place(fails, function, when, place):
    printed = fails(write_task(function, when, "raise ValueError('mine')"))
    assert printed == f"error: mine (mine.py, line 6{place})\n"


@pytest.mark.parametrize(
    ("line", "has_traceback"),
    [
        ("assert False", True),
        ("nn.Linear(2, 2)(torch.ones(3))", True),
        ("open('missing.txt')", False),
        ("os.makedirs('mine.py/below')", False),
        ("import missing_package", False),
    ],
)
def test_any_other_error_has_the_users_last_line(fails, line, has_traceback):
    printed = fails(write_task(*THIRD_UPDATE, line))
    assert printed.endswith("(mine.py, line 6, update 3)\n")
    assert ("Traceback" in printed) == has_traceback


def test_a_resumed_run_counts_on(fails):
    train.main(words(write_task(*THIRD_UPDATE, "raise ValueError('mine')"), "--threads 1 --out run --stop-at 2"))
    assert fails("--task mine.py").endswith("line 6, update 3)\n")


@pytest.mark.parametrize("before", ["batch = batches.take(", "progress.step += 1"])
def test_a_line_of_the_loop_has_its_update(fails, tmp_path, before):
    call = "batches.part_at = planted" if "take" in before else "planted()"
    planted = "def planted(*_): raise ValueError('mine')\ndef main("
    script = edited(tmp_path, {before: f"if progress.step == 1: {call}\n        {before}", "def main(": planted})
    line = script.read_text().partition("def planted")[0].count("\n") + 1
    printed = fails("--task", TOY, script=execute_module("edited_train", script))
    assert printed == f"error: mine (train.py, line {line}, update 2)\n"


def test_refusals_have_no_place(fails):
    assert fails(write_task(*THIRD_UPDATE, "require(False, 'give more rows')")) == "error: give more rows\n"
    shutil.copy(ROOT / "tasks/seq2seq.py", "copied.py")
    for flags in ("--task copied.py --data missing.csv", "--task copied.py --max-vocabulary 0", "--lr -1"):
        (line,) = fails(flags).splitlines()
        assert line.startswith("error: ") and ", line " not in line


def test_pdb_reaches_its_post_mortem_and_a_thread_cannot_hold_up_the_exit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TOY, tmp_path)
    line = "__import__('threading').Thread(target=time.sleep, args=[900]).start(); raise ValueError('mine')"
    flags = words(write_task(*THIRD_UPDATE, line))
    Path("typed").write_text("continue\np arguments[2].step * 1111\nquit\nquit\n")
    with Path("typed").open() as typed:
        result = execute([sys.executable, "-m", "pdb", TRAIN, *flags], stdin=typed)
    assert "Entering post mortem" in result.stdout and "(Pdb) 2222" in result.stdout
    assert "line 6, update 3)" in result.stderr and result.returncode == 1


@pytest.mark.parametrize("flags", ["--help all", "--steps 2 --out run"])
def test_a_reader_that_leaves_the_pipe_is_no_failure(tmp_path, flags):
    command = [sys.executable, *words(TRAIN, "--task", TOY, "--threads 1", flags)]
    with started(command, cold=True, cwd=tmp_path) as process:
        process.stdout.close()
        result = finish(process, seconds=120)
    assert (result.stderr, result.returncode) == ("", 0)
    assert (tmp_path / "run/summary.json").exists() == ("--out" in flags)
