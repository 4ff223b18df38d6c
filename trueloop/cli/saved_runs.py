"""Using a run's weights, for --evaluate, --predict and `load`. The run folder stays as it is."""

import json
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from trueloop.base import run_files, secrets
from trueloop.base.seeding import reseed
from trueloop.cli import scoring
from trueloop.config import code_record, flags
from trueloop.config.invocation import out_of, tell
from trueloop.config.resolve import resolve
from trueloop.forward import first_weights
from trueloop.forward.precision import widen
from trueloop.messages import log, printable, require, say, warn
from trueloop.processes import here
from trueloop.settings import Settings
from trueloop.storage import identity, results, saved_model, weights


def use(task: Any, cfg: Settings, probe: Callable) -> dict[str, float]:
    saved = saved_model.open_run(cfg, keeps_first_weights=hasattr(task, first_weights.HOOK))
    check_edits(saved, cfg, probe, "scores" if cfg.evaluate else "model")
    if cfg.evaluate:
        accelerator = Accelerator(mixed_precision=cfg.mixed_precision)
        scores = results.reviewed(*scoring.scores_of(task, cfg, saved, probe, 0, accelerator))
        log.info(json.dumps(scores, indent=2))
        return scores
    model, autocast_type = plain_model(task, cfg, here.device)
    if here.rank == 0:
        said = answer(lambda: task.predict(model, cfg, cfg.meta), cfg, here.device, autocast_type)
        if isinstance(said, str):
            say(printable(said), sys.stdout)
    return {}


def plain_model(
    task: Any, cfg: Settings, device: torch.device, step: int | None = None
) -> tuple[nn.Module, torch.dtype | None]:
    """In evaluation mode, with the weights that --use names; and its type for autocast."""
    model = saved_model.new_model(task, cfg, cfg.meta)
    autocast_type = widen(model, cfg)
    saved_model.load_chosen(model, task, cfg, step)
    return model.to(device).eval(), autocast_type


def answer(ask: Callable[[], Any], cfg: Settings, device: torch.device, autocast_type: torch.dtype | None) -> Any:
    reseed(cfg.seed, "predict")
    with torch.no_grad(), torch.autocast(device.type, autocast_type, enabled=bool(autocast_type)):
        return ask()


def check_edits(saved: dict[str, Any], cfg: Settings, probe: Callable, part: str) -> None:
    """Edited code may use the weights if the edit cannot reach this `part` of the task, or the scores repeat."""
    edited = code_record.edited(saved.get("code"), cfg.invocation.code)
    if not edited or code_record.part(saved["code"], part) == code_record.part(cfg.invocation.code, part):
        return
    changed = f"{edited} changed since {cfg.out} was trained"
    if cfg.invocation.common.allow_edits:
        warn(f"{changed}, so this may not be the model that was trained")
        return
    advice = f"set it back (the run's copy is in {out_of(cfg) / 'source'}), or give --allow-edits"
    require(scores_as_before(saved, cfg, probe), f"{changed}, and its scores cannot be repeated with it; {advice}")


def scores_as_before(saved: dict[str, Any], cfg: Settings, probe: Callable) -> bool:
    recorded, most_rows = recorded_losses(saved, cfg)
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        hidden = [name for name in cfg.invocation.given if secrets.MASK in str(cfg.invocation.settings[name])]
        again = {name: getattr(cfg, name) for name in ["out", *hidden, *(["task"] if cfg.task else [])]}
        task, own = resolve(["--evaluate", *flags.as_words(again)], type(cfg), launched=False)
        tell(own, rank=here.rank, processes=here.processes, device=here.device)
        saved_model.open_run(own)
        scores = scoring.scores_of(task, own, saved, probe, most_rows)[1] if recorded else {}
    except Exception:  # such as data that is gone
        return False
    finally:
        log.setLevel(level)
    exact = own.mixed_precision == "no" and here.on_cpu and saved.get("layout", "cpu").endswith("cpu")
    rounding = 1e-5 if exact else 2e-3
    return bool(recorded) and all(
        math.isclose(scores.get(name, math.nan), loss, rel_tol=rounding) for name, loss in recorded.items()
    )


def recorded_losses(saved: dict[str, Any], cfg: Settings) -> tuple[dict[str, float], int]:
    """Those of best/, and on how many rows of a split they were taken (0: all)."""
    if summary := identity.final_summary(out_of(cfg)):
        return {name: loss for name, loss in summary.items() if name.endswith("/loss") and name.count("/") == 1}, 0
    monitored = "val_ema" if cfg.monitor.startswith("val_ema/") else "val"
    curve = run_files.read_history(out_of(cfg)).get(f"{monitored}/loss", {})
    step = weights.best_probe(out_of(cfg)).get("step")
    return {"val/loss": curve[step]} if step in curve else {}, saved["settings"]["probe_rows"]
