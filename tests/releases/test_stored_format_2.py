"""Stopped runs of format 2, of each layout and task: the same command finds them and goes on.

They read the inputs of the runs of format 1. Never write them anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_close, launch_many, run, summary, weights
from safetensors.torch import load_file

TESTS = ROOT / "tests"
RUNS = json.loads((TESTS / "format-2/runs.json").read_text())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = Path(shutil.copytree(TESTS / "format-2", tmp_path_factory.mktemp("stored") / "copy"))
    shutil.copytree(TESTS / "format-1-layouts", folder / "layouts")
    shutil.copytree(TESTS / "format-1-tasks", folder / "inputs")
    shutil.copytree(folder / "stopped", folder / "runs")
    launch_many(2, [[each["flags"]] for each in RUNS.values() if each["processes"] == 2], cwd=folder)
    return folder


@pytest.fixture(params=RUNS)
def stored(request, project, monkeypatch):
    monkeypatch.chdir(project)
    return RUNS[request.param] | {"name": request.param}


def test_it_ends_as_an_unbroken_run_did(stored):
    out = Path("runs", stored["folder"])
    if stored["processes"] == 1:
        run(stored["flags"])
    assert len(list(Path("runs").iterdir())) == len(RUNS)
    assert "resuming from" in (out / "train.log").read_text()
    assert (summary(out)["status"], summary(out)["processes"]) == ("finished", stored["processes"])
    assert_close(weights(out), load_file(f"unbroken/{stored['name']}.safetensors"), 1e-4)


def test_its_best_weights_score_as_they_did(stored):
    named = "--task layouts/task.py" if "layouts/task.py" in stored["flags"] else ""  # it lies in a subfolder
    scores = run("--evaluate --out", Path("stopped", stored["folder"]), named)
    assert scores["test/loss"] == pytest.approx(stored["test/loss"], rel=1e-4)
