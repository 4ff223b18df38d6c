"""No setting is ignored: one that cannot have an effect is refused."""

from typing import Any

from trueloop.config.direction import is_monitored
from trueloop.config.invocation import refuse_if_new, trains
from trueloop.config.launcher import is_elastic
from trueloop.messages import flag, require
from trueloop.settings import Settings


def check_conflicts(task: Any, cfg: Settings, given: dict) -> None:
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
        "profile": (trains(cfg), "a run that trains"),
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
        "restart": (trains(cfg) and not is_elastic(), "a run that trains, and no machines that come and go"),
        "branch": (not cfg.invocation.common.replay, "no --replay beside it"),
        "check": (trains(cfg) and not cfg.invocation.common.replay, "a run that trains"),
        "replay": (trains(cfg) and not cfg.invocation.common.restart, "no --evaluate, --predict or --restart"),
        "use": (not trains(cfg) or cfg.use == "best", "--evaluate or --predict"),
    }
    needs |= {name: need for name, need in yielding.items() if name not in cfg.invocation.own}
    for name, (met, need) in needs.items():
        require(met or given.get(name) in (None, 0), f"{flag(name)} needs {need}")


def check_length(cfg: Settings, total_steps: int, held_out: Any) -> None:
    """What can be told only once the data is loaded."""
    given = cfg.invocation.given
    watching = cfg.patience or cfg.schedule == "plateau" or "monitor" in given
    probed = is_monitored(cfg, held_out)
    require(probed or not watching, "--monitor, --patience and plateau need validation rows and --eval-every above 0")
    require(cfg.schedule != "step" or cfg.milestones, "--schedule step needs --milestones")
    if late := [milestone for milestone in cfg.milestones or [] if milestone >= total_steps]:
        refuse_if_new(cfg, f"--milestones {late[0]} is never reached in {total_steps} updates; lower it, or drop it")
    if cfg.warmup_steps > total_steps or ("warmup_steps" in given and cfg.warmup_steps == total_steps):
        too_long = f"--warmup-steps {cfg.warmup_steps} fills all {total_steps} updates"
        refuse_if_new(cfg, f"{too_long}, so the rate never reaches --lr; lower it")
