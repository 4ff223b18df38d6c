"""--micro-batch-size auto: when any process runs out of memory, all halve the size and try again.

Gradients are exchanged only after every process has finished its passes. DDP's own exchange starts
during the backward pass, and would leave the others waiting for a process that ran out halfway.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from train import Passes, Run, Totals, forward_backward, gather, log, require, reseed, sum_over_rows


def attach(run: Run) -> None:
    require(not run.sharded, "--micro-batch-size auto cannot back off inside FSDP's collectives; give a number")
    device = torch.cuda.get_device_name() if run.device.type == "cuda" else run.device.type
    run.micro_rows_key = f"micro_rows/{run.cfg.processes} x {device}"  # another layout searches anew
    run.scoring_rows = math.ceil(run.cfg.batch_size / run.cfg.processes)
    run.accumulate, run.sum_over_rows = accumulate, score_rows


def attempt(work: Callable[[], Any]) -> Any:
    """The result, or None if memory ran out."""
    try:
        return work()
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError) and not should_reduce_batch_size(error):
            raise
    clear_device_cache(garbage_collection=True)  # out here, the failed pass's tensors are gone
    return None


def halved(rows: int) -> int:
    require(rows > 1, "out of memory even with one row a pass; use a smaller model, or --parallel fsdp")
    log.info(f"out of memory with {rows} rows a pass; trying {math.ceil(rows / 2)}")
    return math.ceil(rows / 2)


def accumulate(run: Run, passes: Passes) -> list[Totals]:
    cfg, together = run.cfg, not run.cfg.strategy
    buffers = {name: run.model.get_buffer(name).clone() for name in run.buffers}
    while True:
        size = run.progress.extras.setdefault(run.micro_rows_key, math.ceil(cfg.batch_size / cfg.processes))
        if size != run.micro_rows:
            run.micro_rows = size
            passes = run.batch_at(run, run.progress.step)
            reseed(run.device, cfg.seed, "train", run.progress.step, cfg.rank)
        parts = attempt(lambda passes=passes: [forward_backward(run, *one, exchange=False) for one in passes])  # type: ignore[misc]
        used = None if parts is None else [parameter.grad is not None for parameter in run.parameters]
        reports = gather(run, used) if together else [used]
        if None not in reports:
            if len(reports) > 1:
                average_gradients(run, [any(uses) for uses in zip(*reports, strict=True)])
            return parts
        require(together, "out of memory; with --strategy, give --micro-batch-size a number")
        run.model.zero_grad()
        run.model.load_state_dict(buffers, strict=False)
        run.progress.extras[run.micro_rows_key] = halved(size)


def average_gradients(run: Run, used_anywhere: list[bool]) -> None:
    exchanges = []
    for parameter, used in zip(run.parameters, used_anywhere, strict=True):
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            exchanges.append(dist.all_reduce(parameter.grad.div_(run.cfg.processes), async_op=True))
    for exchange in exchanges:
        exchange.wait()


def score_rows(run: Run, split: Any, rows: Any) -> Totals:
    """Evaluation finds a size of its own, so that a probe never changes how training cuts its batches."""
    training_rows = run.micro_rows
    while True:
        run.micro_rows = run.scoring_rows
        totals = attempt(lambda: sum_over_rows(run, split, rows))
        run.micro_rows = training_rows
        if all(gather(run, totals is not None)):
            return totals
        run.scoring_rows = halved(run.scoring_rows)
