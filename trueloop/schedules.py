"""Setting the rate: the rarer schedules, a task's own scheduler, and what follows the rate."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trueloop import direction
from trueloop.conflicts import left_to_the_task
from trueloop.messages import require, warn
from trueloop.optimizers import Several
from trueloop.state import Run

Name = Literal["constant", "linear", "cosine", "wsd", "cosine-step", "step", "onecycle", "plateau"]
PLATEAU_THRESHOLD = 1e-4  # as in torch's ReduceLROnPlateau: a smaller relative gain is no progress
MOMENTUM_RANGE = (0.95, 0.85)  # at the ends of a cycle and at its top, as in torch's OneCycleLR


def check(run: Run) -> None:
    cfg = run.cfg
    require(cfg.schedule != "step" or cfg.milestones, "--schedule step needs --milestones")
    if cfg.schedule == "onecycle":
        cfg.warmup_steps = 0  # the cycle has its own, which replaces a task's default
    if late := [milestone for milestone in cfg.milestones or [] if milestone >= run.total_steps]:
        warn(f"--milestones {late[0]} is never reached in {run.total_steps} updates")
    if cfg.warmup_steps > run.total_steps or ("warmup_steps" in run.given and cfg.warmup_steps == run.total_steps):
        warn(f"--warmup-steps {cfg.warmup_steps} fills all {run.total_steps} updates, so the rate never reaches --lr")


def held_through_epoch(run: Run, step: int) -> int:
    """Under --schedule-unit epoch, the step at which the rate last moved."""
    if run.cfg.schedule_unit == "epoch" and step >= run.cfg.warmup_steps:
        return max(step - step % run.steps_per_epoch, int(run.cfg.warmup_steps))
    return step


def rate(run: Run, step: int, done: float) -> float:
    """The rate after the warm-up, where `done` is the share of the remaining run that lies behind."""
    cfg = run.cfg
    if cfg.schedule == "cosine-step":
        return 2.0 ** round(math.log2(max(cosine(cfg.lr, cfg.final_lr, done), 1e-300)))
    if cfg.schedule == "step":
        return cfg.lr * cfg.gamma ** sum(milestone <= step for milestone in cfg.milestones or [])
    if cfg.schedule == "onecycle":
        return one_cycle(cfg.lr, step, run.total_steps)
    return max(cfg.lr * cfg.gamma ** plateau_state(run)["cuts"], cfg.final_lr)


def cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def one_cycle(peak: float, step: int, total: int) -> float:
    """The rates of torch's OneCycleLR with its defaults, as a function of the step."""
    return cycle(peak / 25, peak, peak / 25 / 1e4, step, total)


def cycle(start: float, top: float, end: float, step: int, total: int) -> float:
    turn = 0.3 * total - 1
    if step <= turn:
        return cosine(start, top, step / turn)
    return cosine(top, end, (step - turn) / (total - 1 - turn))


def plateau_state(run: Run) -> dict:
    return run.progress.extras.setdefault("plateau", {"to_beat": math.inf, "bad_probes": 0, "cuts": 0})


def observe(run: Run, score: float) -> None:
    """Follow a probe's monitored score, where lower is better, as ReduceLROnPlateau does."""
    state = plateau_state(run)
    state["bad_probes"] += 1
    if score < state["to_beat"]:
        state.update(to_beat=score - PLATEAU_THRESHOLD * abs(score), bad_probes=0)
    elif state["bad_probes"] > run.cfg.plateau_patience:
        state.update(cuts=state["cuts"] + 1, bad_probes=0)


class Schedule:
    """Puts each update's rate into the optimizer. `rate` is then that of the first group."""

    def __init__(self, run: Run, function: Callable[[Any, int], float]) -> None:
        self.run = run
        self.function = function  # train.py's scheduled_rate, for strategies that look ahead
        self.rate = 0.0
        self.clip_norm = torch.tensor(float(run.cfg.clip_norm))  # a number would be converted in each update
        self.schedulers = tasks_schedulers(run)
        self.first_groups = [group | {"params": None} for group in run.optimizer.param_groups]
        self.stepped = 0

    def set_rate(self, rate: float) -> None:
        run, groups = self.run, self.run.optimizer.param_groups
        if self.schedulers:
            self.step_schedulers()
            self.rate = float(groups[0]["lr"])
        else:
            self.rate = rate * groups[0]["lr_scale"]
            for group in groups:
                group["lr"] = rate * group["lr_scale"]
        if run.common.cycle_momentum:
            high, low = MOMENTUM_RANGE
            set_momentum(groups, cycle(high, low, high, run.progress.step, run.total_steps))
        if run.common.clip_follows_lr:
            peak = groups[0].get("max_lr", run.cfg.lr * groups[0]["lr_scale"])
            self.clip_norm.fill_(max(run.cfg.clip_norm * self.rate / peak, 1e-12))

    def step_schedulers(self) -> None:
        """Once for each update that is done, skipped or not; or once for each epoch."""
        run = self.run
        due = run.progress.step // (run.steps_per_epoch if run.cfg.schedule_unit == "epoch" else 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*optimizer.step")  # they cannot tell that a skipped update was one
            for _ in range(self.stepped, due):
                for scheduler in self.schedulers:
                    if not isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step()
        self.stepped = due

    def observe(self, score: float) -> None:
        """A probe's monitored score, where lower is better."""
        if self.run.cfg.schedule == "plateau":
            observe(self.run, score)
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score if scheduler.mode == "min" else -score)

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self.schedulers]
        return {"states": states, "stepped": self.stepped, "total_steps": self.run.total_steps}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        if not self.schedulers:
            return
        by_scores = any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.schedulers)
        if saved and saved["states"] and (saved["total_steps"] == self.run.total_steps or by_scores):
            self.stepped = saved["stepped"]
            for scheduler, state in zip(self.schedulers, saved["states"], strict=True):
                scheduler.load_state_dict(state)
        else:  # the run was made longer, so its new schedulers catch up from their start
            for group, first in zip(self.run.optimizer.param_groups, self.first_groups, strict=True):
                group |= {name: first[name] for name in first if "lr" in name or name in ("momentum", "betas")}


def tasks_schedulers(run: Run) -> list[Any]:
    if not hasattr(run.task, "build_scheduler"):
        return []
    require(not run.cfg.strategy, "a strategy needs the rate of any step; use learning_rate for build_scheduler")
    optimizer = run.optimizer.parts if isinstance(run.optimizer, Several) else run.optimizer
    with left_to_the_task(run, "build_scheduler", "warmup_steps", "final_lr"):
        built = run.task.build_scheduler(optimizer, run.total_steps, run.cfg)
    schedulers = list(built) if isinstance(built, list | tuple) else [built]
    for scheduler in schedulers:
        resumable = hasattr(scheduler, "step") and hasattr(scheduler, "state_dict")
        require(resumable, "build_scheduler must return a scheduler, with step and state_dict, or a list of them")
        if isinstance(scheduler, ReduceLROnPlateau):
            check_plateau(run, scheduler)
    return schedulers


def check_plateau(run: Run, scheduler: ReduceLROnPlateau) -> None:
    require("val" in run.splits and run.cfg.eval_every, "ReduceLROnPlateau needs validation rows and --eval-every")
    mode = direction.of(run)
    require(mode in (None, scheduler.mode), f'ReduceLROnPlateau follows {run.cfg.monitor}; give it mode="{mode}"')


def set_momentum(groups: list[dict], momentum: float) -> None:
    for group in groups:
        require("betas" in group or "momentum" in group, "the task's optimizer has no momentum; drop --cycle-momentum")
        group |= {"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum}
