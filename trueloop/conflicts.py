"""No setting is ignored: one that cannot have an effect is refused, and one that had none gets a warning."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trueloop.messages import flag, require, warn
from trueloop.state import Run


def check_conflicts(run: Run, given: dict) -> None:
    cfg, common, task = run.cfg, run.common, run.task
    for name in ("load_data", "build_model", "run_batch"):
        require(hasattr(task, name), f"the task has no function {name}; add it")
    require(cfg.val_fraction + cfg.test_fraction < 1, "--val-fraction and --test-fraction leave no rows to train on")
    require(not cfg.strategy or cfg.parallel == "ddp", f"--strategy cannot be combined with --parallel {cfg.parallel}")
    own_schedules = [name for name in ("learning_rate", "build_scheduler") if hasattr(task, name)]
    require(len(own_schedules) < 2, "the task has both learning_rate and build_scheduler; keep one")
    needs = {
        "steps": (not cfg.epochs, "no --epochs beside it"),
        "evaluate": (cfg.predict is None, "no --predict beside it"),
        "predict": (hasattr(task, "predict"), "a task with a function predict"),
        "profile": (run.trains, "a run that trains"),
        "optimizer": (not hasattr(task, "build_optimizer"), "a task without its own build_optimizer"),
        "schedule": (not own_schedules, f"a task without its own {''.join(own_schedules)}"),
        "muon_lr": (cfg.optimizer == "muon", "--optimizer muon"),
        "beta2": (cfg.optimizer != "sgd", "--optimizer adamw or muon"),
        "scale_betas": (cfg.base_batch_size, "--base-batch-size"),
        "bn_batches": (cfg.ema_decay or cfg.strategy, "--ema-decay or --strategy"),
        "peak_tflops": (hasattr(task, "flops_per_row"), "a task with flops_per_row"),
        "milestones": (cfg.schedule == "step", "--schedule step"),
        "gamma": (cfg.schedule in ("step", "plateau"), "--schedule step or plateau"),
        "plateau_patience": (cfg.schedule == "plateau", "--schedule plateau"),
        "warmup_steps": (cfg.schedule != "onecycle", "another schedule than onecycle"),
        "final_lr": (cfg.final_lr <= cfg.lr and cfg.schedule != "onecycle", "to be at most --lr, and no onecycle"),
        "decay_share": (cfg.schedule == "wsd" and cfg.decay_share <= 1, "--schedule wsd, and to be at most 1"),
    }
    yielding = {
        "gradient_accumulation_steps": (not cfg.micro_batch_size, "no --micro-batch-size beside it"),
        "cycle_momentum": (cfg.schedule == "onecycle" and not own_schedules, "--schedule onecycle"),
        "clip_follows_lr": (cfg.clip_norm, "a --clip-norm above 0"),
        "restart": (run.trains, "a run that trains"),
        "use": (not run.trains or common.use == "best", "--evaluate or --predict"),
    }
    needs |= {name: need for name, need in yielding.items() if name not in run.own_settings}
    for name, (met, need) in needs.items():
        require(met or given.get(name) in (None, 0), f"{flag(name)} needs {need}")


@contextmanager
def left_to_the_task(run: Run, function: str, *names: str) -> Iterator[None]:
    """Warn of each of these settings that the user gave, if the task's `function` does not read it meanwhile."""
    unread = run.given & set(names)
    if not unread:
        yield
        return
    plain = type(run.cfg)

    def noting(cfg: Any, name: str) -> Any:
        unread.difference_update(names if name == "__dict__" else [name])  # vars(cfg) may read any
        return object.__getattribute__(cfg, name)

    run.cfg.__class__ = type(plain.__name__, (plain,), {"__getattribute__": noting})
    try:
        yield
    finally:
        run.cfg.__class__ = plain
    for name in sorted(unread):
        if not read_elsewhere(run.task, name):
            warn(f"{flag(name)} has no effect, since the task's {function} does not read cfg.{name}")


def read_elsewhere(task: Any, name: str) -> bool:
    for function in ("build_model", "run_batch", "batch_loss", "build_scheduler"):
        with suppress(AttributeError, OSError, TypeError):
            if re.search(rf"\.{name}\b", inspect.getsource(getattr(task, function))):
                return True
    return False
