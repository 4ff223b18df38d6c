"""--shards: each process trains on rows of its own, which load_data gave it (own) or which lean to few labels (skewed).

An epoch still uses each row once, and an update --batch-size rows, which the processes give in
proportion to their shards.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trueloop.data import Cut, fetch_rows
from trueloop.identity import fingerprint_rows
from trueloop.messages import log, require
from trueloop.processes import gather
from trueloop.seeding import CPU, reseed
from trueloop.state import Passes, Run

LABEL_KEYS = ("label", "labels", "target", "targets", "y")


@dataclass
class ShardOptions:
    skew: float = 1.0  # skewed: the share of rows that is dealt by label; the rest is dealt at random


Options = ShardOptions


def prepare_data(run: Run) -> None:
    cfg: Any = run.cfg
    require(0 <= cfg.skew <= 1, "--skew must be between 0 and 1")
    require(cfg.shards == "skewed" or cfg.skew == 1, "--skew needs --shards skewed")
    require_same_everywhere(run, sorted(run.splits.keys() - ({"train"} if cfg.shards == "own" else set())))
    if cfg.evaluate:
        return
    rows = skewed_rows(run) if cfg.shards == "skewed" else np.arange(len(run.splits["train"]))
    sizes = gather(run, len(rows))
    require(all(sizes), f"--shards {cfg.shards} leaves a process without rows: {sizes}; use fewer processes")
    log.info(f"rows of each process's shard: {', '.join(map(str, sizes))}")
    run.source = Shard(run, rows, sizes)
    run.steps_per_epoch = math.ceil(sum(sizes) / cfg.batch_size)


def require_same_everywhere(run: Run, names: list[str]) -> None:
    """The processes score a split together, each a part of it, and build one model from meta."""
    facts: dict = {f"{name} split": (len(run.splits[name]), fingerprint_rows(run, run.splits[name])) for name in names}
    facts["meta"] = run.meta
    everyone = gather(run, facts)
    for name in sorted(set().union(*everyone)):
        same = all(other.get(name) == facts.get(name) for other in everyone)
        require(same, f"with --shards {run.cfg.shards}, load_data must give every process the same {name}")


def skewed_rows(run: Run) -> np.ndarray:
    """This process's rows: a slice of the rows sorted by label, and a slice of those that --skew leaves unsorted."""
    cfg: Any = run.cfg
    labels = read_labels(run, run.splits["train"])
    order = np.random.default_rng(cfg.seed).permutation(len(labels))
    by_label, at_random = np.split(order, [round(cfg.skew * len(order))])
    by_label = by_label[labels[by_label].argsort(kind="stable")]
    # Dealt from opposite ends, so that the sizes differ by one row at most.
    slices = np.array_split(by_label, run.processes)[run.rank], np.array_split(at_random, run.processes)[~run.rank]
    return np.concatenate(slices)


def read_labels(run: Run, split: Any) -> np.ndarray:
    """From the split's `labels` if it has them, which saves decoding every image; else from its batches."""
    if hasattr(split, "labels") and len(split.labels) == len(split):
        return np.asarray(split.labels)
    rows, size = range(len(split)), run.cfg.batch_size
    return np.concatenate([labels_in(fetch_rows(run, split, list(rows[at : at + size]))) for at in rows[::size]])


def labels_in(batch: Any) -> np.ndarray:
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    else:
        labels = batch[-1] if isinstance(batch, tuple | list) else None
    if not isinstance(labels, torch.Tensor) or labels.ndim != 1 or labels.is_floating_point():
        raise ValueError(
            "--shards skewed needs a class for each row: a batch's last item or its `label`, "
            "or `labels` on the train split; otherwise divide the data in load_data and use --shards own"
        )
    return labels.numpy()


class Shard:
    def __init__(self, run: Run, rows: np.ndarray, sizes: list[int]) -> None:
        self.run = run
        self.rows, self.epoch, self.order = rows, -1, rows
        # Each process's places in an epoch, spread evenly over it.
        turns = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes]).argsort(kind="stable").argsort()
        self.places = np.split(turns, np.cumsum(sizes)[:-1])

    def passes_at(self, step: int, cut: Cut) -> Passes:
        run = self.run
        cfg, (epoch, batch) = run.cfg, divmod(step, run.steps_per_epoch)
        if self.epoch != epoch:
            self.epoch, self.order = epoch, np.random.default_rng([cfg.seed, epoch, run.rank]).permutation(self.rows)
        bounds = [places.searchsorted([batch * cfg.batch_size, (batch + 1) * cfg.batch_size]) for places in self.places]
        passes = run.passes_for(int(max(end - start for start, end in bounds)))  # equally many, as FSDP needs
        shares = np.array_split(self.order[slice(*bounds[run.rank])], passes)
        reseed(CPU, cfg.seed, "data", step, run.rank)
        return [(fetch_rows(run, run.splits["train"], s.tolist() or [int(self.rows[0])]), len(s)) for s in shares]
