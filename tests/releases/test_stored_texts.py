"""Stopped runs of format 3 go on as they began, on texts, chats and photos that newer rules read otherwise.

Commit 70bdd7b wrote the folders in format-3-texts/, and what is expected of them. They are never written anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run

STORED = ROOT / "tests/format-3-texts"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture(autouse=True)
def own_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    for task, model in ("finetune", "causal"), ("classify", "encoder"):
        shutil.copytree(ROOT / "tests/format-1-tasks" / task / "model", model)


def assert_scores(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_it_scores_and_resumes_as_it_did(name, capsys):
    assert_scores(run("--evaluate --out", Path("stopped", name)), RUNS[name]["when_stopped"])
    assert_scores(run(RUNS[name]["command"], "--out", Path("stopped", name)), RUNS[name]["at_the_end"])
    assert "resuming from" in capsys.readouterr().out


def test_a_warm_start_knows_the_text_that_it_trained_on():
    flags = [RUNS["books"]["command"], "--init-from stopped/books --data books/dog-training.txt --test-fraction 0"]
    assert run(*flags, "--val-fraction 0.5 --out next")["val/count"] == 6 * 32 - 1
