"""Runs of `tabular` and `forecast` that format 1 stopped at step 5, each in its default folder.

Beside each lies what that release gave: the weights of an unbroken run, the scores and the predictions. They stand
for users' runs and are never written anew. Their data has what newer rules read otherwise: a column with a unit, an
`eval.csv`, and a date in parts.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, assert_close, run, weights
from safetensors.torch import load_file


@pytest.fixture(params=["tabular/classes", "tabular/regression", "forecast/days", "forecast/parts"])
def stored(request, tmp_path, monkeypatch):
    task, name = request.param.split("/")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1-tasks" / task, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())[name] | {"name": name}


def test_the_same_command_finds_the_run_and_goes_on_to_the_unbroken_weights(stored, capsys):
    folders = set(Path("runs").iterdir())
    run(stored["command"], "--trackers none")
    assert "resuming from" in capsys.readouterr().out
    assert set(Path("runs").iterdir()) == folders
    assert_close(weights(stored["out"]), load_file(f"{stored['name']}-unbroken.safetensors"))


def test_it_scores_and_predicts_as_it_did(stored):
    scores = run("--evaluate --out", stored["out"])
    assert {name: scores[name] for name in stored["scores"]} == pytest.approx(stored["scores"], rel=1e-5)
    run("--out", stored["out"], "--predict", stored["predict"])
    found = pd.read_csv(Path(stored["out"], "predictions.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv(f"{stored['name']}-predictions.csv"), atol=2e-6)
