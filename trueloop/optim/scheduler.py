"""Setting the rate: by the script's function, a rarer schedule, or the user's own scheduler."""

import math
import warnings
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from trueloop.config import direction
from trueloop.config.invocation import refuse_if_new
from trueloop.config.reads import reads
from trueloop.messages import require
from trueloop.optim.building import needs_arguments, parts_of
from trueloop.optim.optimizer import Optimizer
from trueloop.settings import Settings

RARER = ("cosine-step", "step", "onecycle", "plateau")
FLAGS = ("schedule", "warmup_steps", "final_lr", "decay_share", "gamma", "milestones", "plateau_patience")
PLATEAU_THRESHOLD = 1e-4  # as in torch's ReduceLROnPlateau: a smaller relative gain is no progress
MOMENTUM_RANGE = (0.95, 0.85)  # at the ends of a cycle and at its top, as in torch's OneCycleLR


class Scheduler:
    """With the interface of torch's. It steps once an update, skipped or not."""

    def __init__(self, optimizer: Any, rate: Any, task: Any, cfg: Settings, own: Any = None) -> None:
        """`own` is the script's scheduler, if it has built one itself. Then `rate` is not used."""
        self.optimizer, self.rate, self.cfg = optimizer, rate, cfg
        self.function = getattr(task, "learning_rate", rate)
        self.is_rarer = cfg.schedule in RARER and self.function is rate
        self.steps = 0
        self.plateau = {"to_beat": math.inf, "bad_probes": 0, "cuts": 0}
        if not isinstance(optimizer, Optimizer):  # one of torch's; `prepare` wraps it, and builds this anew
            return
        plan = optimizer.forward.batches.plan
        self.total_steps = plan.total_steps
        self.unit = plan.steps_per_epoch if cfg.schedule_unit == "epoch" else 1
        reads.passed_over = getattr(rate, "__code__", None)
        self.schedulers = users_schedulers(optimizer, task, cfg, own)
        self.schedulers_steps = 0
        if cfg.strategy:
            optimizer.start_strategy(self.rate_at)
        if self.schedulers or cfg.invocation.common.cycle_momentum:
            optimizer.recorded = None  # each value of the momentum would need a graph
        self.first_groups = [group | {"params": None} for group in optimizer.param_groups]
        self.set_rate()

    def __getattr__(self, name: str) -> Any:
        """What else the user's scheduler has."""
        schedulers = vars(self).get("schedulers")
        return getattr(schedulers[0], name) if schedulers else object.__getattribute__(self, name)

    def rate_at(self, step: int) -> float:
        """Of the update that follows `step` updates."""
        cfg, warm = self.cfg, step >= self.cfg.warmup_steps
        if warm:
            step = max(step - step % self.unit, int(cfg.warmup_steps))
        if not (warm and self.is_rarer):
            return self.function(step, self.total_steps, cfg)
        if cfg.schedule == "cosine-step":
            done = (step - cfg.warmup_steps) / (self.total_steps - cfg.warmup_steps)
            return 2.0 ** round(math.log2(max(cosine(cfg.lr, cfg.final_lr, done), 1e-300)))
        if cfg.schedule == "step":
            return cfg.lr * cfg.gamma ** sum(milestone <= step for milestone in cfg.milestones or [])
        if cfg.schedule == "onecycle":  # the rates of torch's OneCycleLR with its defaults
            return cycle(cfg.lr / 25, cfg.lr, cfg.lr / 25 / 1e4, step, self.total_steps)
        return max(cfg.lr * cfg.gamma ** self.plateau["cuts"], cfg.final_lr)

    def step(self) -> None:
        self.steps += 1
        self.set_rate()

    def get_last_lr(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]

    def set_rate(self) -> None:
        if self.steps >= self.total_steps:
            return
        if self.schedulers:
            self.step_schedulers()
        else:
            rate = self.rate_at(self.steps)
            for group, scale in zip(self.optimizer.param_groups, self.optimizer.scales(), strict=False):
                if scale is not None:
                    group["lr"] = rate * scale
        if self.cfg.invocation.common.cycle_momentum:
            high, low = MOMENTUM_RANGE
            set_momentum(self.optimizer.param_groups, cycle(high, low, high, self.steps, self.total_steps))

    def step_schedulers(self) -> None:
        due = self.steps // self.unit
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*optimizer.step")  # they cannot tell that a skipped update was one
            for _ in range(self.schedulers_steps, due):
                for scheduler in self.schedulers:
                    if not isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step()
        self.schedulers_steps = due

    def observe(self, score: float) -> None:
        """Follow a probe's monitored score, where lower is better, as ReduceLROnPlateau does."""
        plateau = self.plateau
        plateau["bad_probes"] += 1
        if score < plateau["to_beat"]:
            plateau.update(to_beat=score - PLATEAU_THRESHOLD * abs(score), bad_probes=0)
        elif plateau["bad_probes"] > self.cfg.plateau_patience:
            plateau.update(cuts=plateau["cuts"] + 1, bad_probes=0)
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score if scheduler.mode == "min" else -score)
        if self.cfg.schedule == "plateau":
            self.set_rate()

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self.schedulers]
        tasks = {"states": states, "stepped": self.schedulers_steps, "total_steps": self.total_steps}
        return {"steps": self.steps, "plateau": self.plateau, "tasks": tasks}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps, tasks = saved["steps"], saved["tasks"]
        self.plateau |= saved["plateau"]
        by_scores = any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.schedulers)
        if tasks and tasks["states"] and (tasks["total_steps"] == self.total_steps or by_scores):
            self.schedulers_steps = tasks["stepped"]
            for scheduler, state in zip(self.schedulers, tasks["states"], strict=True):
                scheduler.load_state_dict(state)
        elif self.schedulers:  # the run was made longer, so its new schedulers catch up from their start
            for group, first in zip(self.optimizer.param_groups, self.first_groups, strict=True):
                group |= {name: first[name] for name in first if "lr" in name or name in ("momentum", "betas")}
        self.set_rate()


def cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def cycle(start: float, top: float, end: float, step: int, total: int) -> float:
    turn = 0.3 * total - 1
    if step <= turn:
        return cosine(start, top, step / turn)
    return cosine(top, end, (step - turn) / (total - 1 - turn))


def users_schedulers(optimizer: Optimizer, task: Any, cfg: Settings, own: Any) -> list[Any]:
    """The script's own, or those of the task's build_scheduler. Empty if the rate follows a function."""
    hooks = [name for name in ("learning_rate", "build_scheduler") if hasattr(task, name)]
    if own is None and "build_scheduler" not in hooks:
        if any("initial_lr" in group for group in optimizer.param_groups):
            refuse_if_new(
                cfg, "the scheduler that build_optimizer made is never stepped; return it from build_scheduler"
            )
        if all(scale is None for scale in optimizer.scales()):
            reads.leave_to("the optimizer, which has no rate,", cfg, FLAGS)
        return []
    require(own is None or not hooks, f"train.py's own scheduler overrules the task's {''.join(hooks)}; keep one")
    source = "the task's build_scheduler" if hooks else "the line of train.py that builds the scheduler"
    require(not cfg.strategy, f"a strategy needs the rate of any step; use learning_rate in the task for {source}")
    reads.leave_to(source, cfg, FLAGS)
    plan = optimizer.forward.batches.plan
    schedulers = parts_of(task.build_scheduler(optimizer.built, plan.total_steps, cfg) if hooks else own)
    for scheduler in schedulers:
        resumable = hasattr(scheduler, "step") and hasattr(scheduler, "state_dict")
        require(resumable, f"{source} must return a scheduler, with step and state_dict, or a list of them")
        if isinstance(scheduler, ReduceLROnPlateau):
            check_plateau(scheduler, plan.held_out, cfg)
        else:
            require(
                not needs_arguments(scheduler.step),
                f"the step of {type(scheduler).__name__} needs arguments; wrap it in an object whose step takes none",
            )
    return schedulers


def check_plateau(scheduler: ReduceLROnPlateau, held_out: list[str], cfg: Settings) -> None:
    require(direction.is_monitored(cfg, held_out), "ReduceLROnPlateau needs validation rows and --eval-every")
    mode = direction.of(cfg)
    require(mode in (None, scheduler.mode), f'ReduceLROnPlateau follows {cfg.monitor}; give it mode="{mode}"')


def set_momentum(groups: list[dict], momentum: float) -> None:
    for group in groups:
        require("betas" in group or "momentum" in group, "the task's optimizer has no momentum; drop --cycle-momentum")
        group |= {"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum}
