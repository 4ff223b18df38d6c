"""Adding up what run_batch returns, over passes and processes: (sum, count) pairs, and values for each row."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueloop.data import fetch_rows, to_device
from trueloop.extras import coupling
from trueloop.messages import warn
from trueloop.processes import gather
from trueloop.state import Run, Totals

BY_ROW = "for a value a row, return the values without a count"


def add_up(*parts: Totals) -> Totals:
    """The sum of the pairs. Values for each row are left out."""
    totals: Totals = {}
    for part in parts:
        for name, pair in part.items():
            if isinstance(pair, tuple):
                totals[name] = added(name, totals[name], pair) if name in totals else pair
    return totals


def added(name: str, one: tuple, other: tuple) -> tuple:
    shape, other_shape = getattr(one[0], "shape", ()), getattr(other[0], "shape", ())
    if shape and other_shape and shape != other_shape:
        raise ValueError(f"the sums of {name!r} differ in shape; {BY_ROW}")
    total = one[0] + other[0]
    if getattr(total, "requires_grad", False):
        total = total.detach()  # or the sum would keep the graph of every pass alive
    return total, one[1] + other[1]


def means(totals: Totals) -> dict[str, float]:
    """Of the pairs that are logged."""
    pairs = {name: pair for name, pair in totals.items() if isinstance(pair, tuple) and name[0] != "_"}
    return {name: amount / count for name, (amount, count) in pairs.items() if np.ndim(amount + count) == 0 and count}


def to_host(value: Any) -> Any:
    """A tensor as a number or a NumPy array, in 64 bits so that long sums stay exact."""
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0:
        return value.item()
    return value.detach().cpu().to(torch.promote_types(value.dtype, wide_type(value))).numpy()


def wide_type(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.is_floating_point() else torch.int64


def rows_to_host(values: Tensor | list) -> Any:
    if isinstance(values, Tensor):
        return values.detach().cpu().to(torch.float32 if values.dtype == torch.bfloat16 else values.dtype).numpy()
    return values


class Tally:
    """One process's totals in a probe. Under each name with a value a row, it lists (batch, rank, the values)."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.totals: Totals = {}
        self.batches = 0

    def add(self, outputs: list[Totals]) -> None:
        """The outputs of this process's passes over one batch."""
        if self.run.has_batch_loss:
            outputs = [*outputs, coupling.scores(self.run, outputs, self.batches)]
        for output in outputs:
            for name, value in output.items():
                if isinstance(value, tuple):
                    pair = tuple(map(to_host, value))
                    self.totals[name] = added(name, self.totals[name], pair) if name in self.totals else pair
                elif len(value):
                    self.totals.setdefault(name, []).append((self.batches, self.run.rank, rows_to_host(value)))
        self.batches += 1


def pool(run: Run, own: Totals) -> Totals:
    """The tallies of all processes as one, with each row's values in the split's order."""
    everyone = gather(run, own)
    totals = add_up(*everyone)
    for name in {name: None for tally in everyone for name in tally if name not in totals}:
        pieces = sorted((piece for tally in everyone for piece in tally.get(name, [])), key=lambda piece: piece[:2])
        totals[name] = join([values for _, _, values in pieces])
    return totals


def warn_of_summed_rows(run: Run, split: Any, totals: Totals) -> None:
    """Predictions in a pair add up unnoticed if all passes have one size. A pass of another size gives them away."""
    sizes = {name: len(pair[0]) for name, pair in totals.items() if isinstance(pair, tuple) and may_be_rows(run, *pair)}
    if not sizes:
        return
    rows = next(size for size in itertools.count(2) if size not in sizes.values())
    batch = to_device(run, fetch_rows(run, split, [0] * rows))
    for name, pair in run.caller(run.task.run_batch, batch, run.cfg).items():
        if name in sizes and isinstance(pair, tuple) and np.shape(pair[0])[:1] == (rows,):
            warn(f"{name!r} has a value for each row, but is a pair, so its passes were added up; {BY_ROW}")


def may_be_rows(run: Run, amount: Any, count: Any) -> bool:
    """Whether `count` rows fill several passes of len(amount)."""
    size = len(amount) if np.ndim(amount) and np.ndim(count) == 0 else 0
    return 0 < size <= run.cfg.batch_size and count > size and count % size == 0


def join(pieces: list[Any]) -> Any:
    """One array; or a list, of lists' items or of rows that were padded to different lengths."""
    if all(isinstance(piece, np.ndarray) for piece in pieces) and len({piece.shape[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return [row for piece in pieces for row in piece]
