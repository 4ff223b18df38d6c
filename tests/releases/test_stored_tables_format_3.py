"""Runs of `tabular` and `forecast` that format 3 stopped at step 5, beside what that release gave for each.

They stand for users' runs and are never written anew. Their data has what newer rules read or split otherwise: codes
that look like ids, rows numbered from 10001, two spellings of a category, years of two digits, points that mark
thousands, equal inputs with other targets, two ids, patients that chance chains together, and a gas called NO.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, run


@pytest.fixture(params=["stays", "rents", "vitals", "chained", "air"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-3-tables", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())[request.param] | {"out": request.param}


def assert_scores(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_it_scores_predicts_and_resumes_as_it_did(stored, capsys):
    assert_scores(run("--evaluate --out", stored["out"]), stored["scores"])
    run("--out", stored["out"], "--predict", stored["data"])
    expected = pd.DataFrame(stored["predictions"])
    found = pd.read_csv(Path(stored["out"], "predictions.csv"))
    pd.testing.assert_frame_equal(found[expected.columns][:3], expected, atol=2e-6)
    assert_scores(run(stored["command"]), stored["unbroken"])
    assert "resuming from" in capsys.readouterr().out
