"""--bn-batches: averaged weights never ran, so the statistics of their BatchNorm layers are measured anew."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trueloop.data import Cut, order_of, rows_an_epoch, to_device
from trueloop.model import inference
from trueloop.processes import gather
from trueloop.seeding import CPU, reseed
from trueloop.state import Passes, Run, Totals
from trueloop.totals import add_up


def reestimate(run: Run, sets: dict[str, Any], cut: Cut) -> dict[str, Any]:
    """The same sets of weights, with new statistics. None stands for the live model, which keeps its own."""
    tracking = {module for module in run.model_state.batch_norms if getattr(module, "track_running_stats", False)}
    homes = {key: slot.module for key, slot in run.model_state.slots.items() if slot.name == "running_mean"}
    layers = {key.rpartition(".")[0]: module for key, module in homes.items() if module in tracking}
    if not layers:
        return sets
    distinct = {id(weights): weights for weights in sets.values() if weights}
    renewed = {key: weights | statistics(run, weights, layers, cut) for key, weights in distinct.items()}
    return {name: renewed.get(id(weights)) for name, weights in sets.items()}


def statistics(run: Run, weights: dict[str, Tensor], layers: dict[str, Any], cut: Cut) -> dict[str, Tensor]:
    """The plain mean over all processes' passes. Dropout is off, as it will be when the statistics are used."""
    totals, momenta = add_up(), {layer: layer.momentum for layer in layers.values()}
    with inference(run, weights):
        for layer in momenta:
            layer.momentum = None  # a plain mean, for a layer that runs more than once in a pass
        for passes in training_batches(run, cut):
            totals = add_up(totals, *(measure(run, layers, batch, rows) for batch, rows in passes))
        for layer, momentum in momenta.items():
            layer.momentum = momentum
    totals = add_up(*gather(run, {key: (amount.cpu(), count) for key, (amount, count) in totals.items()}))
    return {key: (amount / count).to(weights[key]) for key, (amount, count) in totals.items()}


def measure(run: Run, layers: dict[str, Any], batch: Any, rows: int) -> Totals:
    """One pass's statistics. A pass of one row has none, and one that is not finite is left out, as in training."""
    for layer in layers.values():
        layer.reset_running_stats()
        layer.train(rows > 1)
    run.prepared(run.task.run_batch, to_device(run, batch), run.cfg)
    totals = {
        f"{name}.{kind}".lstrip("."): (getattr(layer, kind).float() * calls, calls)
        for name, layer in layers.items()
        if (calls := int(layer.num_batches_tracked))
        for kind in ("running_mean", "running_var")
    }
    return totals if all(torch.isfinite(amount).all() for amount, _ in totals.values()) else {}


def training_batches(run: Run, cut: Cut) -> Iterator[Passes]:
    """The run's first batches. Not from batch_at, since a stream only moves forward."""
    cfg, split = run.cfg, run.splits["train"]
    size, per_epoch = cfg.batch_size, math.ceil(rows_an_epoch(run) / cfg.batch_size)
    for step in range(cfg.bn_batches):
        reseed(run.device, cfg.seed, "batchnorm", step, run.rank)
        if run.source and run.steps_per_epoch < math.inf:  # --shards
            yield run.source.passes_at(step, cut)
            continue
        epoch, batch = divmod(step, per_epoch)
        if batch == 0:
            order = order_of(run, split, epoch)
        reseed(CPU, cfg.seed, "data", step, run.rank)
        yield cut(run, split, order[batch * size : (batch + 1) * size].tolist())
