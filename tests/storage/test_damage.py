"""Losing or cutting any one small file of a run folder costs no weights, and blocks no resume."""

import csv
import shutil

import pytest
from devices import variant
from helpers import assert_close, run, summary, weights

import trueloop

CODE = """
SAVE_FROZEN = False

def load_data(cfg):
    splits, meta = toy_task.load_data(cfg)
    return splits, meta | {"warm": cfg.meta is not None}

def run_batch(model, batch, cfg):
    pairs = toy_task.run_batch(model, batch, cfg)
    return pairs | {"error": (abs(cfg.step - 2) * len(batch[0]), len(batch[0]))}
"""
FLAGS = "--odd-parameters --monitor error --eval-every 2 --keep 1 --ema-decay 0.5"
HARMS = {"lost": lambda path: path.unlink(), "cut": lambda path: path.write_bytes(path.read_bytes()[:-40])}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A warm start whose best weights are those of step 2: unbroken, and stopped at its only checkpoint."""
    top = tmp_path_factory.mktemp("damage")
    flags = [*variant(top, CODE.replace("cfg.step", "getattr(cfg, 'step', 0)")), FLAGS]
    run(*flags)
    flags += ["--init-from", top / "run"]
    run(*flags, "--out", top / "whole")
    run(*flags, "--out", top / "stopped", "--stop-at 4")
    assert summary(top / "whole")["best_step"] == 2
    return top, flags


def small_files(out):
    found = [path for path in out.rglob("*") if path.is_file() and path.suffix not in (".safetensors", ".distcp")]
    return sorted(path.relative_to(out) for path in found)


@pytest.mark.parametrize("harm", HARMS)
def test_a_stopped_run_goes_on(runs, tmp_path, harm):
    top, flags = runs
    names = small_files(top / "stopped")
    assert {"config.json", "probe.json", ".metadata", "first-meta.json", "frozen.json"} <= {each.name for each in names}
    for number, name in enumerate(names):
        out = shutil.copytree(top / "stopped", tmp_path / str(number))
        HARMS[harm](out / name)
        result = run(*flags, "--out", out)
        assert "resuming from" in (out / "train.log").read_text(), name
        assert (result["best_step"], result["val/loss"]) == (2, summary(top / "whole")["val/loss"]), name
        for folder in ("best", "final"):
            assert_close(weights(out, folder), weights(top / "whole", folder), 0)
        assert {len(row) for row in csv.reader((out / "history.csv").read_text().splitlines())} == {3}, name


@pytest.mark.parametrize("harm", HARMS)
def test_a_finished_run_still_gives_its_weights(runs, tmp_path, harm):
    top, flags = runs
    expected = trueloop.load(top / "whole").model.state_dict()
    for number, name in enumerate(small_files(top / "whole")):
        out = shutil.copytree(top / "whole", tmp_path / str(number))
        HARMS[harm](out / name)
        assert_close(trueloop.load(out).model.state_dict(), expected, 0)
        assert run(*flags, "--out", out)["best_step"] == 2, name
        assert_close(weights(out, "best"), weights(top / "whole", "best"), 0)


def test_weights_get_their_checksums_back_after_a_failure_in_export(tmp_path, monkeypatch):
    flags = variant(tmp_path, "def export(model, folder, cfg, meta):\n    assert not os.getenv('FAIL')")
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(AssertionError):
        run(*flags)
    monkeypatch.delenv("FAIL")
    run(*flags)
    path = tmp_path / "run/best/model.safetensors"
    path.write_bytes(path.read_bytes()[:-32] + bytes(32))
    with pytest.raises(ValueError, match="checksum"):
        run("--evaluate --out", tmp_path / "run")
