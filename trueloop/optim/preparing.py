"""torch's own optimizers, schedulers and AveragedModel, made fit for the loop."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.swa_utils import AveragedModel

from trueloop.config.invocation import shards_weights
from trueloop.config.reads import reads
from trueloop.forward.module import Forward
from trueloop.messages import require
from trueloop.optim.ema import EMA, Averaged
from trueloop.optim.optimizer import Optimizer
from trueloop.optim.scheduler import Scheduler


def prepare(forward: Forward, optimizer: Any, scheduler: Any, ema: Any) -> tuple[Optimizer, Scheduler, Any]:
    """They then skip bad updates, shard, and save for any layout. trueloop's own come back as they are."""
    task, cfg = forward.task, forward.cfg
    if isinstance(optimizer, AcceleratedOptimizer):  # whose scaling of fp16 is done by `Forward`
        optimizer = optimizer.optimizer
    if isinstance(scheduler, AcceleratedScheduler):  # which would step once for each process
        scheduler = scheduler.scheduler
    require(optimizer is not None and scheduler is not None, "the loop needs an optimizer and a scheduler, not None")
    if not isinstance(optimizer, Optimizer):
        optimizer = Optimizer(forward, task, cfg, own=optimizer)
    if not isinstance(scheduler, Scheduler):
        scheduler = Scheduler(optimizer, None, task, cfg, own=scheduler)
    elif scheduler.optimizer is not optimizer:
        scheduler = Scheduler(optimizer, scheduler.rate, task, cfg)
    return optimizer, scheduler, ema if isinstance(ema, EMA | Averaged) else averaged(ema, forward)


def averaged(ema: Any, forward: Forward) -> Averaged:
    kind = type(ema).__name__
    require(isinstance(ema, AveragedModel), f"`ema` takes trueloop's EMA or torch's AveragedModel, and not {kind}")
    require(not shards_weights(forward.cfg), f"{kind} cannot average FSDP's shards; use trueloop's EMA")
    reads.leave_to("the line of train.py that builds the EMA", forward.cfg, ["ema_decay"])
    return Averaged(ema, forward)
