"""Whole runs in which --skip-rows empties a piece, and in which only some rows can be collated together."""

from helpers import assert_close, launch_many, run, summary, weights

TASK = """
import torch
from torch.utils.data import DataLoader

DEFAULTS = {"steps": 3, "optimizer": "sgd", "lr": 0.1, "eval_every": 0, "checkpoint_every": 0, "trackers": ["none"]}

def build_model(cfg, meta):
    return torch.nn.Linear(2, 1)

def run_batch(model, batch, cfg):
    return {"loss": (model(batch).square().sum(), len(batch))}
"""
SKIPPING = """
DEFAULTS["skip_rows"] = [0, 1]

def load_data(cfg):
    return {"train": DataLoader(torch.randn(8, 2), 8)}, {}
"""
COUPLED = """
def run_batch(model, batch, cfg):
    return {"outputs": model(batch)}

def batch_loss(values, cfg):
    return {"loss": (values["outputs"].square().sum(), len(values["outputs"]))}
"""
BUCKETS = """
def load_data(cfg):
    rows = [torch.randn(1 + row % 2, 2) for row in range(8)]
    return {name: DataLoader(rows, batch_sampler=[[0, 2, 4, 6], [1, 3, 5, 7]]) for name in ("train", "val")}, {}

def preview(model, batch, totals, cfg, meta):
    return {"shape": str(batch.shape)}
"""


def test_an_emptied_piece_leaves_the_gradient_of_the_other_rows(tmp_path):
    (tmp_path / "plain.py").write_text(TASK + SKIPPING)
    (tmp_path / "coupled.py").write_text(TASK + SKIPPING + COUPLED)
    run("--task", tmp_path / "plain.py", "--out", tmp_path / "whole")
    ways = {"ordered": [tmp_path / "plain.py", "--deterministic"], "coupled": [tmp_path / "coupled.py"]}
    launch_many(2, [["--task", *ways[name], "--micro-batch-size 2 --out", tmp_path / name] for name in ways])
    for name in ways:
        assert_close(weights(tmp_path / name), weights(tmp_path / "whole"))
        assert summary(tmp_path / name)["train/count"] == 3 * 6


def test_rows_of_other_shapes_are_never_fetched_together(tmp_path):
    (tmp_path / "task.py").write_text(TASK + BUCKETS)
    assert run("--task", tmp_path / "task.py", "--out", tmp_path / "run")["train/count"] == 3 * 4
