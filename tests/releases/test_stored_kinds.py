"""Runs that commit 9197cff stopped, of each kind of state: the same command finds them and goes on.

Never write them anew.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_close, forget_other_projects, history, launch_many, run, summary, weights
from safetensors.torch import load_file

import trueloop

STORED = ROOT / "tests/format-2-kinds"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    forget_other_projects(tmp_path_factory)
    folder = Path(shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "copy"))
    shutil.copytree(folder / "stopped", folder / "runs")
    for count in (1, 2):
        launch_many(count, [[each["flags"]] for each in RUNS.values() if each["processes"] == count], cwd=folder)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_it_ends_as_the_release_would_have(folder, name):
    out, tolerance = folder / RUNS[name]["folder"], {"fp16": 2e-3, "narrow": 2e-2}.get(name, 2e-5)
    assert len(list((folder / "runs").iterdir())) == len(RUNS)
    assert "resuming from" in (out / "train.log").read_text()
    assert (summary(out)["status"], summary(out)["processes"]) == ("finished", RUNS[name]["processes"])
    assert_close(weights(out), load_file(folder / f"unbroken/{name}.safetensors"), tolerance)
    with (folder / f"unbroken/{name}.csv").open() as file:
        expected = {(int(row["step"]), row["name"]): float(row["value"]) for row in csv.DictReader(file)}
    assert {row[:2]: row[2] for row in history(out)} == pytest.approx(expected, rel=10 * tolerance, abs=1e-6)


def test_a_continued_run_no_longer_stores_its_token(folder):
    out = folder / RUNS["muon"]["folder"]
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()]


def test_a_finished_run_is_over_scores_loads_and_can_be_made_longer(folder, monkeypatch):
    monkeypatch.chdir(folder)
    stored = summary("finished")
    assert run("--task task.py --seed 9 --out finished") == stored
    assert run("--evaluate --out finished")["test/loss"] == pytest.approx(stored["test/loss"], rel=1e-5)
    assert trueloop.load("finished").model.head.weight.equal(weights("finished", "best")["head.weight"])
    assert run("--task task.py --seed 9 --out finished --steps 10")["step"] == 10
    assert summary("finished/old-1") == stored


@pytest.mark.parametrize("name", ["accumulated", "diloco"])
def test_a_stopped_runs_last_weights_load(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    model = trueloop.load(RUNS[name]["folder"].replace("runs", "stopped"), "final").model
    assert model.calls == (10 if name == "accumulated" else 5)
