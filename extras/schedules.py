"""The rarer learning-rate schedules: cosine-step, step, onecycle and plateau."""

import math

from train import Run, require

PLATEAU_THRESHOLD = 1e-4  # as in torch's ReduceLROnPlateau: a smaller relative gain is no progress


def attach(run: Run) -> None:
    cfg = run.cfg
    require(cfg.schedule != "step" or cfg.milestones, "--schedule step needs --milestones")
    require(min(cfg.milestones or [0]) >= 0, "--milestones must be 0 or more")
    if cfg.schedule == "onecycle":
        cfg.warmup_steps = 0  # the cycle has its own, which replaces a task's default


def rate(run: Run, step: int, done: float) -> float:
    """The rate after the warm-up, where `done` is the share of the remaining run that lies behind."""
    cfg = run.cfg
    if cfg.schedule == "cosine-step":
        return 2.0 ** round(math.log2(max(cosine(cfg.lr, cfg.final_lr, done), 1e-300)))
    if cfg.schedule == "step":
        return cfg.lr * cfg.gamma ** sum(milestone <= step for milestone in cfg.milestones)
    if cfg.schedule == "onecycle":
        return one_cycle(cfg.lr, step, run.total_steps)
    return max(cfg.lr * cfg.gamma ** plateau_state(run)["cuts"], cfg.final_lr)


def cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def one_cycle(peak: float, step: int, total: int) -> float:
    """The rates of torch's OneCycleLR with its defaults, as a function of the step."""
    top, start = 0.3 * total - 1, peak / 25
    if step <= top:
        return cosine(start, peak, step / top)
    return cosine(peak, start / 1e4, (step - top) / (total - 1 - top))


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
