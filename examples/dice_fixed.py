"""The Dice loss of dice.py, written with `batch_loss`, so that it does not matter how a batch is cut.

    python train.py --task examples/dice_fixed.py

`run_batch` returns each row's share of the two sums, and `batch_loss` divides them. clip.py explains how that works.
"""

from typing import Any

from dice import DEFAULTS, build_model, load_data  # noqa: F401
from torch import nn


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, mask = batch
    guess = model(x).sigmoid()
    return {"overlap": (guess * mask).sum(1), "area": (guess + mask).sum(1)}


def batch_loss(outputs: dict, cfg: Any) -> dict:
    rows = len(outputs["area"])
    return {"loss": (rows * (1 - 2 * outputs["overlap"].sum() / outputs["area"].sum()), rows)}
