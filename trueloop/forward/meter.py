"""The updates' totals, which stay on the device until a log line, a probe or a checkpoint needs them."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trueloop.base.tensors import is_sharded, to_host
from trueloop.forward.spikes import Spikes, how_to_look
from trueloop.forward.totals import Pairs, Totals, add_up, in_order, means
from trueloop.messages import require
from trueloop.processes import gather, here

COUNTERS = ("_rows", "_count", "_skipped")
MOST_SKIPS_IN_A_ROW = 20
TOO_MANY_SKIPS = f"{MOST_SKIPS_IN_A_ROW} updates in a row were not finite; check the data, or lower --lr"
MOST_UNREAD = 1000  # updates, so that a rare log line costs no memory


class Update(NamedTuple):
    terms: dict[tuple, Pairs]  # as in Totals
    scalars: dict[str, Any]  # with "_applied"
    rows: int
    step: int


class Meter:
    """Updates are added one by one, so the sums do not depend on when they were read."""

    SAVED: tuple[str, ...] = ("so_far", "window", "logged_at", "logged_loss", "skipped_in_a_row", "first_skipped")

    def __init__(self, out: str) -> None:
        self.out, self.spikes = out, Spikes()
        self.first_skipped: int | None = None
        self.unread: list[Update] = []
        self.so_far: Pairs = dict.fromkeys(COUNTERS, (0, 0))
        self.window: Pairs = {}  # since the last log line
        self.logged_at = 0
        self.logged_loss: float | None = None
        self.skipped_in_a_row = 0
        self.met = True  # whether the processes have pooled their totals, or may

    def add(self, step: int, totals: Totals, applied: Tensor, scalars: dict[str, Any]) -> dict[str, float]:
        """Returns what is to be logged at once."""
        terms = {key: logged(pairs) for key, pairs in totals.terms.items()}
        own = {"_applied": kept(applied) if here.on_cpu else applied}
        for name, value in scalars.items():
            if not is_scalar(value):
                raise ValueError(f"the history takes numbers and scalar tensors, and {name!r} is neither")
            own[name] = kept(value)
        self.unread.append(Update(terms, own, totals.rows, step))
        if len(self.unread) == MOST_UNREAD:
            self.read()
        return {}

    def take(self) -> list[Update]:
        """This process's updates since the last call, on the host. It waits for the device."""
        updates, self.unread = self.unread, []
        pairs = [pairs for update in updates for pairs in update.terms.values()]
        values = [value for each in pairs for pair in each.values() for value in pair]
        numbers = iter(to_host(values + [value for update in updates for value in update.scalars.values()]))
        for each in pairs:
            each.update({name: (next(numbers), next(numbers)) for name in each})
        for update in updates:
            update.scalars.update({name: next(numbers) for name in update.scalars})
        return updates

    def read(self) -> None:
        if self.unread:
            self.count(*map(self.outcome, zip(*gather(self.take()), strict=True)))

    def outcome(self, shares: tuple[Update, ...]) -> Pairs:
        """Of one update, from the processes that share its gradient. One that was not applied leaves only counts."""
        step, totals = shares[0].step, in_order(share.terms for share in shares)
        applied, count = shares[0].scalars.pop("_applied"), totals["loss"][1]
        for name, first in shares[0].scalars.items():
            values = [share.scalars.get(name, first) for share in shares]
            totals[name] = first if len(set(values)) == 1 else sum(values) / len(values), 1
        skipped = not applied and count != 0
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if skipped:
            self.first_skipped = self.first_skipped or step
            look = how_to_look(self.out, step + 1 - self.skipped_in_a_row)
            require(self.skipped_in_a_row < MOST_SKIPS_IN_A_ROW, f"{TOO_MANY_SKIPS}, or {look}")
        elif applied and count:
            watched = {name: totals[name] for name in ("loss", "grad_norm") if name in totals}
            self.spikes.observe(step, {name: amount / each for name, (amount, each) in watched.items()}, self.out)
        counts = sum(share.rows for share in shares), int(count) if count % 1 == 0 else count, int(skipped)
        return (totals if applied else {}) | {name: (each, 0) for name, each in zip(COUNTERS, counts, strict=True)}

    def count(self, *updates: Pairs) -> None:
        totals = add_up(dict.fromkeys(COUNTERS, (0, 0)), self.so_far, self.window, *updates)
        self.so_far = {name: totals.pop(name) for name in COUNTERS}
        self.window = totals

    def counts(self) -> dict[str, Any]:
        """Of rows, of the loss's terms and of skipped updates."""
        self.read()
        return {name[1:]: amount for name, (amount, _) in self.so_far.items()}

    def close_window(self, step: int) -> dict[str, float]:
        """The means since the last log line, and the counts so far."""
        self.read()
        row = means(self.window) | {name[1:]: amount for name, (amount, _) in self.so_far.items()}
        self.logged_loss, self.logged_at, self.window = row.get("loss", self.logged_loss), step, {}
        return row

    def recent_loss(self) -> float | None:
        self.read()
        return means(self.window).get("loss", self.logged_loss)

    def state_dict(self) -> dict[str, Any]:
        self.read()
        return {name: getattr(self, name) for name in self.SAVED} | {"spikes": dict(vars(self.spikes))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in self.SAVED if name in saved})
        vars(self.spikes).update(saved.get("spikes", {}))


def logged(pairs: Pairs) -> Pairs:
    return {
        name: (kept(amount), kept(count))
        for name, (amount, count) in pairs.items()
        if name[0] != "_" and is_scalar(amount) and is_scalar(count)
    }


def kept(value: Any) -> Any:
    """A copy, unless it was just computed: a task may return a tensor that it changes later."""
    if not isinstance(value, Tensor):
        return value
    if value.is_cpu and not is_sharded(value):
        return value.item()
    return value.detach().clone() if value.is_leaf else value.detach()


def is_scalar(value: Any) -> bool:
    return type(value) is int or (value.ndim if isinstance(value, Tensor) else np.ndim(value)) == 0
