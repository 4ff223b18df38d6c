"""A score over all predictions, such as AUC, Spearman or BLEU. This one needs scikit-learn.

    python train.py --task examples/auc.py

Beside its pairs, `run_batch` may return a tensor or a list with one entry a row. Evaluation joins these over
micro-batches and processes, in the split's order and with each row once. In training they are dropped.

`metrics` gets a NumPy array for a tensor. It gets a list for a list, and for tensors whose micro-batches differ in
shape. A tuple is always taken for a (sum, count) pair, so one that holds a value for each row is refused.
"""

from typing import Any

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

DEFAULTS = {"steps": 60, "lr": 0.05, "monitor": "val/auc"}


def load_data(cfg: Any) -> tuple[dict, dict]:
    x = torch.randn(1000, 4)
    rows = list(zip(x, (x.sum(1) + torch.randn(1000) > 0).float(), strict=True))
    return {"train": rows[:801], "val": rows[801:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(4, 1)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    scores = model(x)[:, 0]
    loss = F.binary_cross_entropy_with_logits(scores, y, reduction="sum")
    return {"loss": (loss, len(y)), "scores": scores, "labels": y}


def metrics(totals: dict, meta: dict) -> dict:
    return {"auc": roc_auc_score(totals["labels"], totals["scores"])}
