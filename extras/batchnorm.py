"""--bn-batches: averaged weights never ran, so the statistics of their BatchNorm layers are measured anew."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train import CPU, Passes, Run, Totals, add_up, cut_into_passes, gather, inference, reseed, to_device


def reestimate(run: Run, sets: dict[str, Any]) -> dict[str, Any]:
    """The same sets of weights, with new statistics. None stands for the live model, which keeps its own."""
    tracking = {module for module in run.batch_norms if getattr(module, "track_running_stats", False)}
    layers = {name: module for name, module in run.model.named_modules(remove_duplicate=False) if module in tracking}
    if not layers:
        return sets
    distinct = {id(weights): weights for weights in sets.values() if weights}
    renewed = {key: weights | statistics(run, weights, layers) for key, weights in distinct.items()}
    return {name: renewed.get(id(weights)) for name, weights in sets.items()}


def statistics(run: Run, weights: dict[str, Tensor], layers: dict[str, Any]) -> dict[str, Tensor]:
    """The plain mean over all processes' passes. Dropout is off, as it will be when the statistics are used."""
    totals, momenta = add_up(), {layer: layer.momentum for layer in layers.values()}
    with inference(run, weights):
        for layer in momenta:
            layer.momentum = None  # a plain mean, for a layer that runs more than once in a pass
        for passes in training_batches(run):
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


def training_batches(run: Run) -> Iterator[Passes]:
    """The run's first batches. Not from run.batch_at, which may be a stream or a loader that only moves forward."""
    cfg, split = run.cfg, run.splits["train"]
    size, per_epoch = cfg.batch_size, math.ceil(len(split) / cfg.batch_size)
    for step in range(cfg.bn_batches):
        reseed(run.device, cfg.seed, "batchnorm", step, cfg.rank)
        if hasattr(run, "shard"):
            yield run.shard.batch_at(run, step)
            continue
        epoch, batch = divmod(step, per_epoch)
        if batch == 0:
            order = np.random.default_rng([cfg.seed, epoch]).permutation(len(split))
        reseed(CPU, cfg.seed, "data", step, cfg.rank)
        yield cut_into_passes(run, split, order[batch * size : (batch + 1) * size].tolist())
