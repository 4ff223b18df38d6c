"""Cutting a batch into micro-batches. They belong to the run, so no layout changes their rows or their noise."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from trueloop.base.seeding import reseed_host
from trueloop.config.invocation import shards_weights
from trueloop.loading.device import pinned
from trueloop.loading.loaders import LoaderRows
from trueloop.loading.rows import Rows
from trueloop.messages import log, require
from trueloop.processes import here
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings


@dataclass(eq=False)
class Piece:
    data: Any  # what run_batch gets, still on the host
    rows: int  # how many of them count; an empty piece borrows a row
    number: int  # among the pieces of all processes
    noise: tuple | None  # what it is seeded by; None goes on with the noise of the piece before
    numbers: list[int]  # of the rows that count, in the train split; held-out rows and a stream's have none


@dataclass(eq=False)
class Part:
    """This process's part of a batch."""

    step: int  # the batch's number, in training or in a probe
    held_out: bool
    count: int  # of the pieces of all processes
    ordered: bool  # whether sums over the pieces are taken in a fixed order
    pooled: bool  # whether other processes share the gradient
    split: str = ""  # the name of a held-out one
    pieces: list[Piece] = field(default_factory=list)

    def pin_memory(self) -> "Part":
        """A DataLoader calls it, in a thread of its own."""
        return replace(self, pieces=[replace(piece, data=pinned(piece.data)) for piece in self.pieces])

    def micro_batches(self) -> list["MicroBatch"]:
        return [MicroBatch(**vars(piece), index=index, part=self) for index, piece in enumerate(self.pieces)]


@dataclass(eq=False)
class MicroBatch(Piece):
    index: int  # among this process's
    part: Part = field(repr=False)
    cut_finer: Callable[[], Part] | None = None  # if set, this stands for the whole part, which may not fit in memory


class Numbering:
    """A row's number is its index in the split or, if a loader samples from a part of a data set, in that data set."""

    def __init__(self, split: Any, skipped: Sequence[int]) -> None:
        self.size = len(split)
        self.part = split.rows if isinstance(split, LoaderRows) else None
        self.skipped = set(skipped)
        self.indices(skipped)  # which refuses unknown ones
        spare = next((index for index in range(self.size) if self.kept([index])), None)
        require(spare is not None, "--skip-rows leaves no row to train on; name fewer")
        self.spare = spare or 0

    def numbers(self, indices: Sequence[int]) -> list[int]:
        return list(indices) if self.part is None else [self.part[index] for index in indices]

    def indices(self, numbers: Sequence[int]) -> list[int]:
        known = range(self.size) if self.part is None else self.part
        for number in numbers:
            require(number in known, f"the train split has no row {number}; its {self.size:,} rows count from 0")
        return [known.index(number) for number in numbers]

    def kept(self, indices: Sequence[int]) -> Sequence[int]:
        if not self.skipped:
            return indices
        pairs = zip(indices, self.numbers(indices), strict=True)
        return [index for index, number in pairs if number not in self.skipped]


def first_piece(rank: int, count: int) -> int:
    return count * rank // here.processes


def halved(rows: int) -> int:
    require(rows > 1, "out of memory even with one row a micro-batch; use a smaller model, or --parallel fsdp")
    return math.ceil(rows / 2)


class Cutter:
    def __init__(self, cfg: Settings, own_rows: bool, numbering: Numbering | None, largest_batch: int) -> None:
        self.seed, self.numbering = cfg.seed, numbering
        self.batch_size = largest_batch or cfg.batch_size
        self.sizes_vary = bool(largest_batch)
        self.named_rows = cfg.micro_batch_size if isinstance(cfg.micro_batch_size, int) else None
        self.accumulation = cfg.invocation.common.gradient_accumulation_steps
        self.most_rows = self.named_rows or self.batch_size
        self.count = min(here.processes * (self.accumulation or 1), self.batch_size)  # of a full batch
        if self.named_rows:
            self.count = math.ceil(self.batch_size / self.named_rows)
        self.noise_by_rank = not TrainingRules.of(cfg).noise_follows_pieces  # then seeded once an update
        # Replicas and shards are the algorithm's, not a layout.
        self.by_process = bool(self.noise_by_rank or cfg.strategy or own_rows)
        self.pooled = here.processes > 1 and not cfg.strategy
        self.ordered = cfg.deterministic and not (self.by_process or shards_weights(cfg))
        self.ordered &= cfg.micro_batch_size != "auto"
        self.shapes_result = False  # as it does under BatchNorm

    @property
    def rows(self) -> int:
        """Of the largest piece of a full batch."""
        return math.ceil(self.batch_size / self.count_for(self.batch_size))

    def count_for(self, rows: int) -> int:
        if self.sizes_vary and not self.by_process:  # few rows may be long ones, so each batch counts as a full one
            return max(min(self.count, rows), math.ceil(rows / (self.named_rows or rows)))
        if not self.by_process:
            return math.ceil(rows * self.count / self.batch_size)
        share = math.ceil(rows / here.processes)
        each = min(self.accumulation, share) if self.accumulation else math.ceil(share / self.most_rows)
        return each * here.processes

    def keep(self, count: int | None, accumulation: int | None) -> None:
        """Go on with the pieces that the run has recorded, beside its --gradient-accumulation-steps of then."""
        if self.by_process:
            return
        wanted = self.count
        if count and not self.named_rows:
            self.count = count
            if self.accumulation not in (None, accumulation) and wanted != count:
                self.cut_anew(wanted, "--gradient-accumulation-steps has changed")
        elif count and wanted != count:
            log.info(f"a batch is now cut into {wanted} micro-batches, not {count} (--micro-batch-size)")
        if self.count < min(here.processes, self.batch_size):
            reason = f"{here.processes} processes cannot share {self.count} micro-batch{'es' * (self.count > 1)}"
            if self.ordered and self.named_rows:
                log.info(f"{reason}, so some sit idle; a smaller --micro-batch-size uses all, and gives other bits")
            else:
                self.cut_anew(min(here.processes * (self.accumulation or 1), self.batch_size), reason)

    def cut_anew(self, count: int, reason: str, is_trained: bool = True) -> None:
        require(
            not (self.shapes_result and is_trained),
            f"{reason}, and BatchNorm makes the size of a micro-batch shape the result; to change it all the same, "
            f"give --micro-batch-size {self.batch_size // count}",
        )
        log.info(f"{reason}, so a batch is cut anew, into {count} micro-batches")
        self.count = count

    def halve(self, is_trained: bool) -> None:
        reason, most_rows = f"out of memory with {self.rows} rows a micro-batch", halved(self.rows)
        self.cut_anew(self.at_most(most_rows).count_for(self.batch_size), reason, is_trained)
        self.most_rows = most_rows

    def at_most(self, rows: int) -> "Cutter":
        finer = copy.copy(self)
        finer.most_rows = min(self.most_rows, rows)
        finer.count = max(self.count, math.ceil(self.batch_size / rows))
        return finer

    def cut(self, rows: Rows, step: int, held_out: bool, fetch: Callable[[Any, list[int]], Any]) -> Part:
        count = self.count_for(rows.most_own * here.processes or len(rows.indices))
        part = Part(step, held_out, count, self.ordered, self.pooled or (held_out and here.processes > 1))
        numbering = None if held_out else self.numbering
        numbers = piece_numbers(count, here.rank, here.processes, power_of_two=self.ordered and not held_out)
        for index, number in enumerate(numbers):
            own = share_of(rows, number, count)
            own = list(numbering.kept(own) if numbering else own)
            if noise := self.noise_of(part, index, number):
                reseed_host(self.seed, "held-out data" if held_out else "data", *noise)
            data = fetch(rows.split, own or [row_to_borrow(rows, numbering)])
            part.pieces.append(Piece(data, len(own), number, noise, numbering.numbers(own) if numbering else []))
        return part

    def noise_of(self, part: Part, index: int, number: int) -> tuple | None:
        if not self.noise_by_rank:
            return part.step, number
        return (part.step, here.rank) if index == 0 and not part.held_out else None


@cache
def piece_numbers(count: int, rank: int, processes: int, power_of_two: bool) -> tuple[int, ...]:
    """A process's. All get equally many, as FSDP needs: the numbers from `count` on are those of empty pieces."""
    each = math.ceil(count / processes)
    if power_of_two:  # Accelerate divides by their number, which is then exact
        each = 1 << (each - 1).bit_length()
    real = range(first_piece(rank, count), first_piece(rank + 1, count))
    empty = range(count + rank * each, count + (rank + 1) * each)
    return (*real, *empty[len(real) :])


def share_of(rows: Rows, number: int, count: int) -> Sequence[int]:
    """The rows of one piece. Those that a process has to itself are shared among its own pieces only."""
    if number >= count:
        return []
    if rows.most_own:
        number, count = number - first_piece(here.rank, count), math.ceil(count / here.processes)
    size = len(rows.indices)
    return rows.indices[size * number // count : size * (number + 1) // count]


def row_to_borrow(rows: Rows, numbering: Numbering | None) -> int:
    """An empty piece runs it, and counts for nothing. Accelerate's loader would count that row twice."""
    if numbering:
        return next(iter(numbering.kept(rows.indices)), numbering.spare)
    return next(iter(rows.indices), 0)
