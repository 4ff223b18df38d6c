"""Each further split that load_data returns is probed, logged and scored under its own name."""

import csv
import io

import pytest
import torch
import toy_task
from helpers import assert_close, curve, launch_many, run, summary, weights

from trueloop.compare import compare_command

TASK = """
import toy_task
from toy_task import *

def load_data(cfg):
    splits, meta = toy_task.load_data(cfg)
    # Its targets have the other sign, so that it gets worse as the others get better.
    flipped = [(number, inputs, -targets, mask) for number, inputs, targets, mask in make_rows(cfg.rows, 1)]
    return splits | {"flipped": flipped, "old books": make_rows(5, 4), "test_2024": make_rows(3, 5)}, meta

def metrics(totals, meta):
    return {"rmse": (totals["loss"][0] / totals["loss"][1]) ** 0.5}
"""
FURTHER = ["flipped", "old books", "test_2024"]


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    return ["--task", tmp_path / "task.py", "--checkpoint-every 0 --out", tmp_path / "run"]


def scores_of(result):
    return {name: value for name, value in result.items() if name.partition("/")[0] in FURTHER}


def test_it_is_probed_logged_and_scored(flags, tmp_path, capsys):
    out = tmp_path / "run"
    result = run(*flags)
    probes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]
    for split in FURTHER:
        assert list(curve(out, f"{split}/loss")) == list(curve(out, f"{split}/rmse")) == [0, 3, 6, 7]
        assert f"  {split}/loss {curve(out, f'{split}/loss')[3]:.5g}" in probes[1]
        assert result[f"{split}/loss"] == curve(out, f"{split}/loss")[result["best_step"]]

    model = toy_task.Model()
    model.load_state_dict(weights(out, "best"))
    _, inputs, targets, mask = torch.utils.data.default_collate(toy_task.make_rows(5, 4))
    assert result["old books/loss"] == pytest.approx((model(inputs) - targets)[mask].square().mean().item())
    assert result["old books/count"] == mask.sum()
    assert scores_of(summary(out)) == scores_of(result) == scores_of(run("--out", out, "--evaluate"))

    capsys.readouterr()
    compare_command([str(out), "--csv"])
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [float(row[f"{split}/rmse"]) for split in FURTHER] == [result[f"{split}/rmse"] for split in FURTHER]


@pytest.mark.parametrize("splits", ["train val test", "train"])
def test_monitor_may_name_it(flags, tmp_path, splits):
    out = tmp_path / "run"
    result = run(*flags, "--monitor flipped/rmse --lr 1 --steps 30 --splits", splits)
    probes = curve(out, "flipped/rmse")
    assert result["best_step"] == min(probes, key=probes.get) and result["flipped/rmse"] == min(probes.values())
    if others := curve(out, "val/loss"):
        assert result["best_step"] != min(others, key=others.get)


def test_monitor_may_not_name_a_test_split_or_an_unknown_one(flags):
    for name in ("test_2024/loss", "fliped/loss"):
        with pytest.raises(ValueError, match=r"must be a validation score: .*flipped/loss"):
            run(*flags, "--monitor", name)


def test_two_processes_count_each_of_its_rows_once(flags, tmp_path):
    alone = run(*flags[:-1], tmp_path / "alone")
    launch_many(2, [flags])
    assert_close(scores_of(summary(tmp_path / "run")), scores_of(alone))
