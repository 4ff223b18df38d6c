"""--check raises no false alarm on what comes with trueloop. `make check-all` runs the slow ones too."""

import os

import pytest
from devices import task_flags
from helpers import ROOT, TOY, run

pytestmark = pytest.mark.usefixtures("quick_check")

QUICK = {"tabular", "diloco", "grpo", "moe", "mixture", "token_budget"}


def cases(folder, keep=lambda path: True):
    paths = [path for path in sorted((ROOT / folder).glob("[!_]*.py")) if keep(path)]
    slow = pytest.mark.skipif(not os.getenv("CHECK_ALL"), reason="make check-all runs it")
    return [pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else slow) for path in paths]


def assert_passes(*flags):
    lines = run(*flags, "--check 4")
    assert lines["again"] == lines["resume"] == "ok"


@pytest.mark.parametrize("path", cases("tasks"))
def test_a_task(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    assert_passes(*task_flags(path.stem, tmp_path), "--optimizer adamw")


@pytest.mark.parametrize("path", cases("strategies"))
def test_a_strategy(path):
    rounds = "--sync-every 3" if path.stem in ("diloco", "local_sgd", "sparta_diloco", "sparseloco") else ""
    assert_passes("--task", TOY, "--strategy", path.stem, rounds)


def is_a_task(path):
    text = path.read_text()
    return f"--task examples/{path.name}\n" in text or f"--task examples/{path.name} --out" in text


@pytest.mark.parametrize("path", cases("examples", is_a_task))
def test_an_example(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    if path.stem == "distill":
        run("--task", ROOT / "examples/linear_probe.py", "--out runs/large")
    if path.stem == "dice":  # the example of a mistake
        with pytest.raises(ValueError, match=r"failed in processes, cut$"):
            assert_passes("--task", path)
    else:
        assert_passes("--task", path)
