"""The table reader of the ready tasks, in a task of your own: a linear classifier on one column of numbers.

    python train.py --task examples/own_table.py --data houses.csv --feature size --target kind

`TableOptions` brings the reader's flags. `load_splits` returns "train", "val" and "test", without the rows whose target
is blank. It tells copies by all columns but the target, unless `inputs` names those that the model reads. A split gives
a column as `labels(name)`, or exactly as written as `text(name)`. `data_facts` returns what later commands need in
`meta`: the data's digest, the reader's guesses, and the record of trained rows.

For rows that are no table, `split` in trueloop/tasklib/splits.py draws the same splits from any keys.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from trueloop.tables.numeric import to_numbers
from trueloop.tables.reader import TableOptions, data_facts, load_splits

DEFAULTS = {"steps": 100, "lr": 0.1}


@dataclass
class Options(TableOptions):
    feature: str = ""  # the column of numbers that the model reads
    target: str = ""  # the column to predict


def load_data(cfg: Any) -> tuple[dict, dict]:
    tables = load_splits(cfg, {"--target": cfg.target}, inputs=[cfg.feature])
    numbers = {name: torch.tensor(to_numbers(table, cfg.feature, cfg)).float() for name, table in tables.items()}
    meta = cfg.meta  # an earlier run's, whose weights were fitted to its labels and its scale
    if meta is None:
        labels = sorted({label for table in tables.values() for label in table.labels(cfg.target)})
        known = numbers["train"][~numbers["train"].isnan()]  # a blank is NaN
        meta = {"labels": labels, "mean": known.mean().item(), "std": known.std().item()}
    splits = {}
    for name, table in tables.items():
        x = ((numbers[name] - meta["mean"]) / meta["std"]).nan_to_num()
        y = torch.tensor([meta["labels"].index(label) for label in table.labels(cfg.target)])
        splits[name] = TensorDataset(x[:, None], y)
    return splits, meta | data_facts(tables, cfg)


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(1, len(meta["labels"]))


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    logits = model(x)
    loss = F.cross_entropy(logits, y, reduction="sum")
    return {"loss": (loss, len(y)), "accuracy": ((logits.argmax(1) == y).sum(), len(y))}
