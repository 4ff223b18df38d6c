"""The loop that loop_cost.py compares with. As a script, `bare_loop.py ROWS STEPS` trains the MLP, with torch alone."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mlp_task
import torch
import torch.nn.functional as F


def train(model: Any, optimizer: Any, loss_of: Callable, batch_size: int, rows: int, steps: int) -> None:
    for step in range(steps):
        if (place := step % (rows // batch_size)) == 0:
            batches = torch.randperm(rows).split(batch_size)
        loss_of(batches[place]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def for_mlp(most_rows: int) -> Callable[[int, int], None]:
    """A new MLP's loop, as a function of the rows to draw from and of the updates."""
    model, data = mlp_task.build_model(None, {}), mlp_task.random_rows(most_rows)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(data.inputs[rows]), data.labels[rows])

    return partial(train, model, optimizer, loss_of, mlp_task.DEFAULTS["batch_size"])


if __name__ == "__main__":
    rows, steps = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    for_mlp(rows)(rows, steps)
