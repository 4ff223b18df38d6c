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

from trueloop.messages import log, require
from trueloop.processes import gather
from trueloop.state import Passes, Run, Totals


class BackOff:
    def __init__(self, run: Run) -> None:
        require(not run.sharded, "--micro-batch-size auto cannot back off inside FSDP's collectives; give a number")
        coupled = run.has_batch_loss and run.processes > 1
        require(not coupled, "--micro-batch-size auto cannot back off inside batch_loss's exchange; give a number")
        device = torch.cuda.get_device_name() if run.device.type == "cuda" else run.device.type
        self.run = run
        self.key = f"micro_rows/{run.processes} x {device}"  # another layout searches anew
        self.first_size = self.scoring_rows = math.ceil(run.cfg.batch_size / run.processes)
        self.reported = False
        self.exchanged = False

    def training(self, train_step: Callable, batch_at: Callable) -> Callable[[Any, Passes], None]:
        """Wraps `train_step`, and fetches the batch again for each new size."""

        def step(run: Run, passes: Passes) -> None:
            while True:
                size = run.progress.extras.setdefault(self.key, self.first_size)
                if size != run.micro_rows:
                    run.micro_rows = size
                    passes = batch_at(run, run.progress.step)
                if self.succeeds(train_step, passes):
                    return
                require(not run.strategy, "out of memory; with --strategy, give --micro-batch-size a number")
                run.model.zero_grad()
                run.model_state.restore()
                run.progress.extras[self.key] = halved(size)

        return step

    def succeeds(self, train_step: Callable, passes: Passes) -> bool:
        run = self.run
        self.reported = self.exchanged = False
        with run.accelerator.no_sync(run.prepared):
            if attempt(lambda: train_step(run, passes) or True):
                return True
        require(not self.exchanged, "out of memory in the optimizer's step; use a smaller model, or --parallel zero")
        if not self.reported and run.averaged_over > 1:
            gather(run, None)
        return False

    def exchange_gradients(self) -> None:
        """Once this process has finished its passes. If another has not, this one runs out of memory too."""
        run = self.run
        self.reported = True
        if run.averaged_over > 1:
            reports = gather(run, [parameter.grad is not None for parameter in run.parameters])
            if None in reports:
                raise torch.OutOfMemoryError("on another process")
            average_gradients(run, [any(uses) for uses in zip(*reports, strict=True)])
        self.exchanged = True

    def scoring(self, sum_over_rows: Callable) -> Callable[..., Totals]:
        """Evaluation finds a size of its own, so that a probe never changes how training cuts its batches."""

        def score(run: Run, split: Any, rows: Any) -> Totals:
            training_rows = run.micro_rows
            while True:
                run.micro_rows = self.scoring_rows
                totals = attempt(lambda: sum_over_rows(run, split, rows))
                run.micro_rows = training_rows
                if all(gather(run, totals is not None)):
                    return totals
                self.scoring_rows = halved(self.scoring_rows)

        return score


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


def average_gradients(run: Run, used_anywhere: list[bool]) -> None:
    exchanges = []
    for parameter, used in zip(run.parameters, used_anywhere, strict=True):
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            exchanges.append(dist.all_reduce(parameter.grad.div_(run.processes), async_op=True))
    for exchange in exchanges:
        exchange.wait()
