"""Run folders of format 1 keep opening. Those in format-1/ stand for users' and are never written anew."""

import shutil

import pytest
from helpers import ROOT, assert_close, configured, curve, run, weights
from safetensors.torch import load_file

STOPPED_AT_5 = {"stopped": "", "diloco": "--strategy diloco --sync-every 3"}  # the second inside a round


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1", tmp_path / "copy"))


@pytest.mark.parametrize("out", STOPPED_AT_5)
def test_a_stored_run_goes_on_to_the_weights_of_an_unbroken_one(out, capsys):
    run("--task task.py --out", out, STOPPED_AT_5[out])
    assert "resuming from" in capsys.readouterr().out
    assert_close(weights(out), load_file(f"{out}-unbroken.safetensors"))
    assert list(curve(out, "val/loss")) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("out", STOPPED_AT_5)
def test_stored_weights_score_as_they_did(out):
    assert run("--evaluate --out", out)["test/loss"] == pytest.approx(0.21626979)


def test_a_stored_run_keeps_its_strategys_defaults_and_a_new_one_takes_todays():
    stored, new = (configured("--task task.py --strategy diloco --out", out) for out in ("diloco", "new"))
    assert (stored.sync_every, stored.outer_momentum, stored.outer_precision) == (50, 0.9, "fp32")
    assert (new.sync_every, new.outer_momentum, new.outer_precision) == (13, 0.6, "int8")
