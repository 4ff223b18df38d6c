"""Stopped runs of format 1 go on as the models that they were.

Commit a2d6f11 wrote the folders in format-1-tasks/, and what is expected of them. They are never written anew.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_close, run, weights
from safetensors.torch import load_file


@pytest.fixture(params=["seq2seq", "images", "classify", "finetune"])
def stored(request, tmp_path, monkeypatch):
    """The run in its default folder, in a copy of the project that it was started from."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1-tasks" / request.param, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    Path("runs").mkdir()
    return Path("stopped").rename(f"runs/{expected['folder']}"), expected


def assert_scores(actual, expected):
    expected = {name: value for name, value in expected.items() if "/" in name}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def cells(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [float(cell) if cell.startswith("0.") else cell for row in csv.reader(file) for cell in row]


def test_the_same_command_finds_the_run_and_ends_as_an_unbroken_one(stored, capsys):
    out, expected = stored
    result = run(expected["command"])
    assert "resuming from" in capsys.readouterr().out
    assert list(Path("runs").iterdir()) == [out]
    assert_close(weights(out), load_file("expected-final.safetensors"), 1e-4)
    assert_scores(result, expected["summary"])


def test_it_scores_and_predicts_as_it_did(stored):
    out, expected = stored
    assert_scores(run("--evaluate --out", out), expected["scores_when_stopped"])
    run("--out", out, "--predict", expected["predict"])
    assert cells(out / "predictions.csv") == pytest.approx(cells("expected-predictions.csv"), abs=1e-5)
