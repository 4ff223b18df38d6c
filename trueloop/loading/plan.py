"""The length of a run, which is known once its data is, and the settings that are stated as shares of it."""

import math
from dataclasses import dataclass
from typing import Any

from trueloop.config import direction
from trueloop.config.conflicts import check_length
from trueloop.config.invocation import tell, trains
from trueloop.loading.rows import Source
from trueloop.settings import Settings


@dataclass(frozen=True)
class Plan:
    held_out: list[str]  # the names of those splits, with "val" first
    total_steps: int = 0  # 0 for a command that does not train
    steps_per_epoch: Any = 0  # infinite for a stream; the first epoch's, if a batch_sampler's differ


def plan_of(cfg: Settings, source: Source, held_out: list[str]) -> Plan:
    """It also turns the settings that were left open, or given as a share of the run, into numbers of updates."""
    if not trains(cfg):
        return Plan(held_out)
    steps_per_epoch, given = source.steps_in(0, cfg.batch_size), cfg.invocation.given
    total = cfg.steps or sum(source.steps_in(epoch, cfg.batch_size) for epoch in range(cfg.epochs or 1))
    if cfg.eval_every is None or ("epochs" in given and "eval_every" not in given):
        cfg.eval_every = math.ceil(total / 10) if cfg.steps else steps_per_epoch
    if cfg.checkpoint_every is None:
        cfg.checkpoint_every = math.ceil(total / 10)
    cfg.log_every = cfg.log_every or min(math.ceil(total / 100), 100)
    warmup = 0 if cfg.schedule == "onecycle" else cfg.warmup_steps  # a cycle's own replaces the task's default
    monitor = direction.full_name(cfg.monitor)
    vars(cfg).update(warmup_steps=round(warmup * total if warmup < 1 else warmup), monitor=monitor)
    check_length(cfg, total, held_out)
    tell(cfg, step=0, total_steps=total)
    return Plan(held_out, total, steps_per_epoch)
