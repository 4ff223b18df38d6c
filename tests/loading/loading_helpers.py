"""`Batches` on its own, as any process of any layout sees it."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from helpers import configured

from trueloop.config.reads import reads
from trueloop.loading.batches import Batches
from trueloop.processes import here

configured_once = cache(configured)


@contextmanager
def as_process(rank, processes):
    with patch.multiple(here, rank=rank, processes=processes):
        yield


def loaded(train, flags="", skip_rows=None, run_format=None, **held_out):
    cfg = copy.deepcopy(configured_once(flags if "--epochs" in flags else f"--steps 100 {flags}"))
    vars(cfg)["invocation"] = replace(cfg.invocation, code={})  # the data is a user's, and not that of a shipped task
    vars(cfg.invocation.common)["skip_rows"] = skip_rows
    cfg.run_format = run_format or cfg.run_format
    load_data = train if callable(train) else lambda cfg: train
    reads.stop()
    try:
        return Batches(SimpleNamespace(load_data=lambda cfg: ({"train": load_data(cfg)} | held_out, {})), cfg)
    finally:
        reads.stop()


def taken(batches, steps):
    """The micro-batches of each update."""
    try:
        return [batches.take(batches.cfg.batch_size) for _ in range(steps)]
    finally:
        if batches.prefetcher:
            batches.prefetcher.close()


def values(batches, steps):
    """The rows that count in each update, of a split whose batch is one tensor."""
    return [[row for each in batch for row in each.data.tolist()[: each.rows]] for batch in taken(batches, steps)]


def on_layout(processes, make, steps):
    """As `values`, over all the processes."""
    parts = []
    for rank in range(processes):
        with as_process(rank, processes):
            parts.append(values(make(), steps))
    return [[row for part in update for row in part] for update in zip(*parts, strict=True)]


def resumed(make, stop, steps):
    """As `values`, with a new start after `stop` updates."""
    first, second = make(), make()
    before = values(first, stop)
    second.load_state_dict(first.state_dict())
    return before + values(second, steps - stop)
