"""Runs that release 0.1 stopped, on each layout: the same command finds them and goes on.

Never write them anew.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_close, history, launch_many, run, summary, weights
from safetensors.torch import load_file

STORED = ROOT / "tests/format-1-layouts"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Path(shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "copy"))
    (folder / "stopped").rename(folder / "runs")
    launch_many(2, [[each["flags"]] for each in RUNS.values() if each["processes"] == 2], cwd=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run(RUNS["gpt"]["flags"])
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_it_ends_as_the_release_would_have(folder, name):
    out, tolerance = folder / RUNS[name]["folder"], 2e-3 if "fp16" in name else 2e-5
    assert len(list((folder / "runs").iterdir())) == len(RUNS)
    assert "resuming from" in (out / "train.log").read_text()
    assert (summary(out)["status"], summary(out)["processes"]) == ("finished", RUNS[name]["processes"])
    assert_close(weights(out), load_file(folder / f"unbroken/{name}.safetensors"), tolerance)
    assert summary(out)["test/loss"] == pytest.approx(RUNS[name]["test/loss"], rel=10 * tolerance)
    with (folder / f"unbroken/{name}.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if not row["name"].startswith("perf/")]
    expected = {(int(row["step"]), row["name"]): float(row["value"]) for row in rows}
    assert {row[:2]: row[2] for row in history(out)} == pytest.approx(expected, rel=10 * tolerance, abs=1e-6)


def test_a_continued_run_still_says_where_it_began(folder, monkeypatch):
    monkeypatch.chdir(folder)
    config = json.loads((folder / RUNS["gpt"]["folder"] / "config.json").read_text())
    assert (config["format_version"], config["began_in_format"], config["settings"]["shift_windows"]) == (4, 1, False)
    assert run(RUNS["gpt"]["flags"], "--evaluate")["test/loss"] == pytest.approx(RUNS["gpt"]["test/loss"], rel=1e-4)
