"""Runs that commit 70bdd7b stopped: the same command finds them and goes on. Never write them anew."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_close, forget_other_projects, history, launch_many, run, summary, weights
from safetensors.torch import load_file

STORED = ROOT / "tests/format-3"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    forget_other_projects(tmp_path_factory)
    folder = Path(shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "copy"))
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
    assert_close(weights(out), load_file(f"unbroken/{stored['name']}.safetensors"), 2e-5)
    with open(f"unbroken/{stored['name']}.csv") as file:
        rows = [row for row in csv.DictReader(file) if not row["name"].startswith("perf/")]
    expected = {(int(row["step"]), row["name"]): float(row["value"]) for row in rows}
    assert {row[:2]: row[2] for row in history(out)} == pytest.approx(expected, rel=2e-4, abs=1e-6)


def test_its_best_weights_score_as_they_did(stored):
    scores = run("--evaluate --out", Path("stopped", stored["folder"]))
    assert scores["test/loss"] == pytest.approx(stored["test/loss"], rel=1e-4)
