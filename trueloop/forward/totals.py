"""Adding up what run_batch returns, over micro-batches and processes: (sum, count) pairs, and values for each row."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trueloop.base.tensors import to_host
from trueloop.loading.pieces import MicroBatch, Part
from trueloop.messages import require
from trueloop.processes import gather, here

Pairs = dict[str, Any]  # name -> (sum, count), or a value for each row; names led by "_" are not logged
BY_ROW = "for a value a row, return the values without a count"


class Totals(dict):
    """By name: this process's (sum, count) on the device, and after `all_reduce` those of all on the host."""

    def __init__(self) -> None:
        self.terms: dict[tuple, Pairs] = {}  # one for each piece if the order of sums is fixed, and else just one
        self.by_row: dict[str, list] = defaultdict(list)
        self.rows = 0

    def __missing__(self, name: str) -> tuple:
        return add_up(*self.terms.values())[name]

    def add(self, pairs: Pairs, micro_batch: MicroBatch) -> None:
        part = self.part = micro_batch.part
        place = part.step, micro_batch.number
        self.rows += micro_batch.rows
        if part.held_out:
            pairs = on_host(pairs)
            for name, values in by_row(pairs).items():
                self.by_row[name].append((place, values))
        key = place if part.ordered else (0, here.rank)
        self.terms[key] = add_up(self.terms.get(key, {}), pairs)

    def mean_count(self) -> Tensor:
        """The loss's count, averaged over the processes as their gradients are. NaN if the loss is not finite."""
        counts = {}
        for (_, number), pairs in self.terms.items():
            amount, count = pairs["loss"]
            kind = torch.promote_types(amount.dtype, torch.float32)
            if here.on_cpu:  # where looking costs no wait, and less than three operations
                counts[number] = torch.scalar_tensor(amount.item() * 0 + float(count), dtype=kind)
            else:
                counts[number] = amount.detach().to(kind) * 0 + count
        total = sum_over_pieces(counts, self.part)
        averaged = self.part.pooled and not self.part.ordered  # the ordered exchange sums
        return total / here.processes if averaged else total

    def all_reduce(self) -> None:
        """Each row's values come in the split's order."""
        terms, rows = zip(*gather((self.terms, self.by_row)), strict=True)
        self.update(in_order(terms))
        for name in {name: None for each in rows for name in each}:
            placed = sorted((entry for each in rows for entry in each.get(name, [])), key=lambda entry: entry[0])
            self[name] = join([values for _, values in placed])
        no_targets = f"the {self.part.split} rows that were scored hold no targets; check the data"
        require(not self.part.split or self.get("loss", (0, 0))[1], no_targets)

    def means(self) -> dict[str, float]:
        return means(self)


def sum_over_pieces(values: dict[int, Tensor], part: Part) -> Tensor:
    """Of small tensors by their pieces' numbers, over all the processes that share the gradient."""
    first, *others = values.values()
    if part.ordered:  # a slot for each, since adding zeros is exact in any order
        zeros = torch.zeros_like(first)
        total = torch.stack([values.get(number, zeros) for number in range(part.count)])
    else:
        total = sum(others, first)
    if part.pooled:
        dist.all_reduce(total)
    return total.sum(0) if part.ordered else total


def in_order(terms: Any) -> Pairs:
    """The sum of all processes' terms."""
    merged = {key: pairs for own in terms for key, pairs in own.items()}
    return add_up(*(merged[key] for key in sorted(merged)))


def add_up(*parts: Pairs) -> Pairs:
    """The sum of the pairs. Values for each row are left out."""
    totals: Pairs = {}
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
        total = total.detach()  # or the sum would keep the graph of every micro-batch alive
    return total, one[1] + other[1]


def means(totals: Pairs) -> dict[str, float]:
    """Of the pairs that are logged."""
    pairs = {name: pair for name, pair in totals.items() if isinstance(pair, tuple) and name[0] != "_"}
    return {name: amount / count for name, (amount, count) in pairs.items() if np.ndim(amount + count) == 0 and count}


def by_row(outputs: Pairs) -> dict[str, Any]:
    return {name: values for name, values in outputs.items() if not isinstance(values, tuple)}


def on_host(outputs: Pairs) -> Pairs:
    """The pairs in 64 bits, so that long sums stay exact."""
    found = {name: to_host([values])[0] for name, values in by_row(outputs).items() if len(values)}
    for name, pair in add_up(outputs).items():
        found[name] = tuple(map(widened, to_host(pair)))
    return {name: found[name] for name in outputs if name in found}


def widened(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return value.astype(np.float64 if value.dtype.kind == "f" else np.int64)
    return value


def join(pieces: list[Any]) -> Any:
    """The rows of several micro-batches: one tensor or array if their shapes allow, and else a list."""
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    if not any(isinstance(piece, list) for piece in pieces) and len({piece.shape[1:] for piece in pieces}) == 1:
        return torch.cat(pieces) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)
    return [row for piece in pieces for row in piece]


def merged(outputs: list[Pairs]) -> Pairs:
    """Those of several micro-batches, as if they were one."""
    names = {name: None for each in outputs for name in by_row(each)}
    return add_up(*outputs) | {name: join([each[name] for each in outputs if name in each]) for name in names}
