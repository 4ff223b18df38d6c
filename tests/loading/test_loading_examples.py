"""examples/mixture.py and examples/token_budget.py, as whole runs."""

import pytest
from helpers import ROOT, assert_identical, curve, launch_many, run

SMALL = {"mixture": "--steps 12 --anneal-from 5", "token_budget": "--rows 40 --max-tokens 300 --epochs 2"}


def task(name):
    return ["--task", ROOT / f"examples/{name}.py", "--trackers none"]


def test_the_mixture_learns(tmp_path):
    result = run(*task("mixture"), "--out", tmp_path, "--eval-every 0 --checkpoint-every 0")
    assert result["val/loss"] < 0.02 < 0.5 < result["val_web/loss"] and not result["warnings"]
    assert curve(tmp_path, "train/rows/books")[120] == 80 * 3.2 + 40 * 24
    assert curve(tmp_path, "train/epochs/books")[120] == 1216 / 200


def test_a_token_budget_learns_with_little_padding(tmp_path):
    flags = [*task("token_budget"), "--rows 400 --checkpoint-every 0 --log-every 1000"]
    result = run(*flags, "--out", tmp_path / "budget")
    run(*flags, "--by-length false --steps 3 --eval-every 0 --out", tmp_path / "random")
    [budget], [random] = (curve(tmp_path / name, "train/real_share").values() for name in ("budget", "random"))
    assert budget > 0.8 > 0.4 > random
    assert result["val/loss"] < 3 and not result["warnings"]
    assert curve(tmp_path / "budget", "train/epoch") == {result["step"]: 2}


def test_a_stop_workers_and_a_second_process_change_no_bit(tmp_path):
    flags = {name: [*task(name), SMALL[name], "--deterministic --micro-batch-size 8 --eval-every 6"] for name in SMALL}
    flags = {name: [*each, "--checkpoint-every 100 --out"] for name, each in flags.items()}
    for name, each in flags.items():
        result = run(*each, tmp_path / f"{name}-whole")
        run(*each, tmp_path / name, "--stop-at 7")
        scores = run("--evaluate --out", tmp_path / f"{name}-whole")
        assert scores["val/loss"] == pytest.approx(result["val/loss"])
    launch_many(2, [[*each, tmp_path / name, "--workers 1"] for name, each in flags.items()])
    for name in flags:
        assert_identical(tmp_path / name, tmp_path / f"{name}-whole")
