"""The updates' totals, which stay on the device until a log line, a probe or a checkpoint needs them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueloop.messages import require
from trueloop.processes import gather
from trueloop.state import Passes, Run, Totals
from trueloop.totals import add_up, means

COUNTERS = ("_rows", "_count", "_skipped")
MOST_SKIPS_IN_A_ROW = 20
MOST_UNREAD = 1000  # updates, so that a rare log line costs no memory
GROWTH_INTERVAL = 2000  # updates between doublings of fp16's scale


class LossScale:
    """fp16 multiplies the loss, so that small gradients do not vanish. The scale halves after each overflow."""

    def __init__(self, run: Run) -> None:
        self.value: Tensor | None = None
        if run.cfg.mixed_precision == "fp16":
            first = 2.0 ** (16 - run.cfg.batch_size.bit_length())  # the usual 2**16, but our loss is a sum
            self.value = torch.full((), run.progress.loss_scale if run.progress.step else first, device=run.device)

    def scaled(self, amount: Tensor) -> Tensor:
        return amount if self.value is None else amount * self.value

    def adapt(self, step: int, applied: Tensor, count: Tensor) -> None:
        if self.value is not None:
            growth = 2.0 if (step + 1) % GROWTH_INTERVAL == 0 else 1.0
            self.value *= torch.where(applied | (count == 0), growth, 0.5)


class Meter:
    """Updates are added to `Progress` one by one, so the sums do not depend on when they were read."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.unread: list[tuple[Totals, Tensor]] = []  # an update's pairs, with None for each number in the tensor
        self.wide = torch.zeros(
            (), device=run.device, dtype=torch.float32 if run.device.type == "mps" else torch.float64
        )

    def add(self, totals: Totals, passes: Passes, count: Tensor, grad_norm: Tensor, applied: Tensor) -> None:
        self.run.loss_scale.adapt(self.run.progress.step, applied, count)
        pairs = {name: pair for name, pair in totals.items() if name[0] != "_" and all(map(is_scalar, pair))}
        pairs |= {
            "grad_norm": (grad_norm, applied),
            "_rows": (sum(rows for _, rows in passes), 0),
            "_count": (count, 0),
        }
        tensors = [value.detach() for pair in pairs.values() for value in pair if isinstance(value, Tensor)]
        blanks = {name: tuple(None if isinstance(v, Tensor) else v for v in pair) for name, pair in pairs.items()}
        self.unread.append((blanks, torch.stack([*tensors, self.wide])))
        if len(self.unread) == MOST_UNREAD:
            self.read()

    def take(self) -> list[Totals]:
        """This process's totals of each update since the last call. It waits for the device."""
        progress, unread = self.run.progress, self.unread
        self.unread = []
        numbers = iter(torch.cat([tensor[:-1] for _, tensor in unread]).tolist() if unread else [])
        updates = []
        for blanks, _ in unread:
            totals = {name: tuple(next(numbers) if v is None else v for v in pair) for name, pair in blanks.items()}
            applied = bool(totals["grad_norm"][1])
            count = totals["_count"][0]
            skipped = not applied and count != 0
            if not applied:
                totals = {"_rows": totals["_rows"]}
            updates.append(totals | {"_count": (int(count) if count % 1 == 0 else count, 0), "_skipped": (+skipped, 0)})
            progress.ema_updates += applied and bool(self.run.ema)
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
            require(
                progress.skipped_in_a_row < MOST_SKIPS_IN_A_ROW,
                f"{MOST_SKIPS_IN_A_ROW} updates in a row were not finite; check the data, or lower --lr",
            )
        if self.run.loss_scale.value is not None:
            progress.loss_scale = float(self.run.loss_scale.value)
        return updates

    def read(self) -> None:
        """Bring `Progress` up to date. A strategy does that itself, whenever its processes meet."""
        if self.unread:
            for first, *others in zip(*gather(self.run, self.take()), strict=True):
                shared = {name: first[name] for name in ("grad_norm", "_count", "_skipped") if name in first}
                self.count(add_up(first, *others) | shared)

    def count(self, totals: Totals) -> None:
        progress = self.run.progress
        progress.so_far = add_up(progress.so_far, {name: totals[name] for name in COUNTERS if name in totals})
        progress.window = add_up(progress.window, {name: totals[name] for name in totals if name not in COUNTERS})

    def log_is_due(self) -> bool:
        run, every = self.run, self.run.cfg.log_every or 1
        if run.strategy and not run.strategy.met:
            return False
        return run.progress.step // every > run.progress.logged_at // every or run.progress.step == run.total_steps

    def close_window(self) -> dict[str, float]:
        """The means since the last log row, and the counters so far."""
        self.read()
        progress = self.run.progress
        row = means(progress.window) | {name[1:]: amount for name, (amount, _) in progress.so_far.items()}
        progress.logged_loss = row.get("loss", progress.logged_loss)
        progress.logged_at = progress.step
        progress.window = {}
        return row

    def recent_loss(self) -> float | None:
        self.read()
        return means(self.run.progress.window).get("loss", self.run.progress.logged_loss)


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (value.ndim if isinstance(value, Tensor) else np.ndim(value)) == 0
