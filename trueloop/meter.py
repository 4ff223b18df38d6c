"""The updates' totals, which stay on the device until a log line, a probe or a checkpoint needs them."""

from collections import defaultdict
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
TOO_MANY_SKIPS = f"{MOST_SKIPS_IN_A_ROW} updates in a row were not finite; check the data, or lower --lr"
MOST_UNREAD = 1000  # updates, so that a rare log line costs no memory
GROWTH_INTERVAL = 2000  # updates between doublings of fp16's scale


class LossScale:
    """fp16 multiplies the loss, so that small gradients do not vanish. The scale halves after each overflow."""

    def __init__(self, run: Run) -> None:
        self.value: Tensor | None = None
        if run.cfg.mixed_precision == "fp16":
            first = 2.0 ** (16 - run.cfg.batch_size.bit_length())  # the usual 2**16, but our loss is a sum
            self.value = torch.full((), run.progress.loss_scale if run.progress.step else first, device=run.device)

    def scaled(self, amount: Any, times: float = 1) -> Any:
        """A product with 1 is left out, since a small model's update would feel it."""
        amount = amount if times == 1 else amount * times
        return amount if self.value is None else amount * self.value

    def adapt(self, step: int, applied: Tensor, count: Any) -> None:
        if self.value is not None:
            growth = 2.0 if (step + 1) % GROWTH_INTERVAL == 0 else 1.0
            self.value *= torch.where(applied | (count == 0), growth, 0.5)


class Meter:
    """Updates are added to `Progress` one by one, so the sums do not depend on when they were read."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.unread: list[Totals] = []  # each update's pairs

    def add(self, totals: Totals, passes: Passes, count: Any, grad_norm: Tensor, applied: Tensor) -> None:
        self.run.loss_scale.adapt(self.run.progress.step, applied, count)
        pairs = {}
        for name, (amount, number) in totals.items():
            if name[0] != "_" and is_scalar(amount) and is_scalar(number):
                pairs[name] = kept(amount), kept(number)
        pairs["grad_norm"] = grad_norm, applied
        pairs["_rows"] = sum(rows for _, rows in passes), 0
        pairs["_count"] = kept(count), 0
        self.unread.append(pairs)
        if len(self.unread) == MOST_UNREAD:
            self.read()

    def take(self) -> list[Totals]:
        """This process's totals of each update since the last call. It waits for the device."""
        updates = [self.outcome(totals) for totals in on_host(self.unread)]
        self.unread = []
        if self.run.loss_scale.value is not None:
            self.run.progress.loss_scale = float(self.run.loss_scale.value)
        return updates

    def outcome(self, totals: Totals) -> Totals:
        """An update that was not applied leaves only its counts."""
        progress = self.run.progress
        applied = bool(totals["grad_norm"][1])
        count = totals["_count"][0]
        skipped = not applied and count != 0
        if not applied:
            totals = {"_rows": totals["_rows"]}
        totals["_count"] = int(count) if count % 1 == 0 else count, 0
        totals["_skipped"] = int(skipped), 0
        progress.ema_updates += applied and bool(self.run.ema)
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        require(progress.skipped_in_a_row < MOST_SKIPS_IN_A_ROW, TOO_MANY_SKIPS)
        return totals

    def read(self) -> None:
        """Bring `Progress` up to date. A strategy does that itself, whenever its processes meet."""
        if self.unread:
            self.count(*map(pooled, *gather(self.run, self.take())))

    def count(self, *updates: Totals) -> None:
        progress = self.run.progress
        totals = add_up(progress.so_far, progress.window, *updates)
        progress.so_far = {name: pair for name, pair in totals.items() if name in COUNTERS}
        progress.window = {name: pair for name, pair in totals.items() if name not in COUNTERS}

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


def pooled(first: Totals, *others: Totals) -> Totals:
    """One update's totals over the processes, which each have the whole batch's norm and counts already."""
    if not others:
        return first
    return add_up(first, *others) | {name: first[name] for name in ("grad_norm", "_count", "_skipped") if name in first}


def kept(value: Any) -> Any:
    """A copy, unless it was just computed: a task may return a tensor that it changes later."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone() if value.is_leaf else value.detach()


def on_host(updates: list[Totals]) -> list[Totals]:
    """With a number for each tensor, by one transfer for each type."""
    values = [value for totals in updates for pair in totals.values() for value in pair]
    by_type = defaultdict(list)
    for place, value in enumerate(values):
        if type(value) is not int and isinstance(value, Tensor):  # the first test is the quick one
            by_type[value.dtype].append(place)
    for places in by_type.values():
        for place, number in zip(places, torch.stack([values[place] for place in places]).tolist(), strict=True):
            values[place] = float(number)
    pairs = zip(values[::2], values[1::2], strict=True)
    return [dict(zip(totals, pairs, strict=False)) for totals in updates]


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (value.ndim if isinstance(value, Tensor) else np.ndim(value)) == 0
