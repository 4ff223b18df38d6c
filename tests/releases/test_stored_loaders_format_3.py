"""A stopped run of format 3, whose loaders a new run would read otherwise or refuse. Never write it anew."""

import shutil

import pytest
from helpers import ROOT, assert_close, run, weights
from safetensors.torch import load_file


def test_it_ends_and_scores_as_an_unbroken_run_did(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-3-loaders", tmp_path / "copy"))
    result = run("--task loaders.py --out stopped")
    assert_close(weights("stopped"), load_file("unbroken.safetensors"))
    for scores in (result, run("--out stopped --evaluate")):
        assert scores["val/rows_a_batch"] == scores["test/rows_a_batch"] == pytest.approx(5.2)
        assert scores["test/loss"] == pytest.approx(0.61105, rel=1e-4)
    with pytest.raises(ValueError, match="its own __iter__"):
        run("--task loaders.py --out new")
