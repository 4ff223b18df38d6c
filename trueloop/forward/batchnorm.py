"""--bn-batches: averaged weights never ran, so the statistics of their BatchNorm layers are measured anew."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueloop.base.seeding import reseed
from trueloop.forward.module import Forward
from trueloop.forward.totals import Pairs, Totals
from trueloop.loading.device import to_device
from trueloop.loading.pieces import MicroBatch


def reestimate(forward: Forward, sets: dict[str, Any]) -> dict[str, Any]:
    """The same sets of weights, with new statistics. None stands for the live model, which keeps its own."""
    tracking = {layer for layer in forward.batch_norms.layers if getattr(layer, "track_running_stats", False)}
    homes = {key: slot.module for key, slot in forward.state.slots.items() if slot.name == "running_mean"}
    layers = {key.rpartition(".")[0]: module for key, module in homes.items() if module in tracking}
    if not layers:
        return sets
    distinct = {id(weights): weights for weights in sets.values() if weights}
    renewed = {key: weights | statistics(forward, weights, layers) for key, weights in distinct.items()}
    return {name: renewed.get(id(weights)) for name, weights in sets.items()}


def statistics(forward: Forward, weights: dict[str, Tensor], layers: dict[str, Any]) -> dict[str, Tensor]:
    """The plain mean over all micro-batches. Dropout is off, as it will be when the statistics are used."""
    totals = Totals()
    with forward.evaluating(weights):
        for layer in layers.values():
            layer.momentum = None  # a plain mean, for a layer that runs more than once in a micro-batch
        for micro_batch in forward.batches.first(forward.cfg.bn_batches):
            scored = replace(micro_batch, part=replace(micro_batch.part, held_out=True))
            totals.add(measure(forward, layers, micro_batch), scored)
    totals.all_reduce()
    return {key: torch.from_numpy(amount / count).to(weights[key]) for key, (amount, count) in totals.items()}


def measure(forward: Forward, layers: dict[str, Any], micro_batch: MicroBatch) -> Pairs:
    """One value has no statistics, and those that are not finite are left out, as in training."""
    for layer in layers.values():
        layer.reset_running_stats()
        layer.train(micro_batch.rows > 0)
    forward.batch_norms.prepare_for(micro_batch.rows)
    reseed(forward.cfg.seed, "batchnorm", micro_batch.part.step, micro_batch.number)
    forward.with_model(forward.task.run_batch, to_device(micro_batch.data), forward.cfg)
    forward.batch_norms.release()
    pairs = {
        f"{name}.{kind}".lstrip("."): (getattr(layer, kind).float() * calls, calls)
        for name, layer in layers.items()
        if (calls := int(layer.num_batches_tracked))
        for kind in ("running_mean", "running_var")
    }
    return pairs if all(torch.isfinite(amount).all() for amount, _ in pairs.values()) else {}
