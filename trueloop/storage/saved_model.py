"""The task's model with the weights of a run: for `export`, --evaluate, --predict and `load`."""

import json
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from trueloop.base import checksums, run_files, secrets, small_files
from trueloop.base.seeding import reseed
from trueloop.config.invocation import out_of, tell
from trueloop.forward import first_weights
from trueloop.forward.fitting import load_exactly
from trueloop.forward.model_state import frozen_names
from trueloop.forward.precision import widen
from trueloop.forward.unlisted import UNLISTED
from trueloop.messages import flag, log, require
from trueloop.settings import Settings
from trueloop.storage import identity, init_from, input_files, inputs, resuming, weights
from trueloop.storage.entries import OF_THE_MODEL

MAY_DIFFER = {"task", "data", "batch_size", "mixed_precision"}


def open_run(cfg: Settings, keeps_first_weights: bool = False) -> dict[str, Any]:
    """Tells `cfg` the run's meta and its step. Returns its config.json."""
    out, invocation = out_of(cfg), cfg.invocation
    saved = run_files.read_config(out)
    shaping = saved["shaping"]
    for name in sorted({field.name for field in fields(cfg)} & shaping.keys() - MAY_DIFFER):
        same = secrets.agree(name, shaping[name], json.loads(json.dumps(invocation.settings[name], default=str)))
        require(same, f"{flag(name)} cannot change a trained run; drop it")
    scores_own_data = cfg.evaluate and "data" not in invocation.given
    for name, paths in input_files.named_by(cfg).items():
        is_read = "data" not in name or (name != "data" and scores_own_data)
        is_used = keeps_first_weights if name == "init_from" else is_read
        if is_used and name in saved.get("inputs", {}) and invocation.shaping[name] == shaping.get(name):
            same = inputs.content_of(paths, out, saved, name) == saved["inputs"][name]
            require(same, f"the data of {flag(name)} changed since {out} was trained; set it back")
    meta = small_files.read(out, "best/meta.json")
    require(meta is not None, f"there is no {chosen_file(cfg)} yet, or no meta.json beside it; let the run go on")
    step = (identity.final_summary(out) or {}).get("step", saved["total_steps"])
    tell(cfg, meta=meta, step=step, total_steps=saved["total_steps"])
    return saved


def chosen_file(cfg: Settings) -> Path:
    """The EMA is the final one; with --monitor val_ema/..., the best model is the best EMA."""
    out, choice = out_of(cfg), cfg.invocation.common.use
    has_ema = cfg.ema_decay or any(out.glob("*/ema.safetensors"))  # the script may have an AveragedModel
    require(choice != "ema" or has_ema, f"{out} was trained without --ema-decay; drop --use ema")
    return out / ("best" if choice == "best" else "final") / f"{'ema' if choice == 'ema' else 'model'}.safetensors"


def new_model(task: Any, cfg: Settings, meta: dict) -> nn.Module:
    reseed(cfg.seed, "model")
    return task.build_model(cfg, meta)


def load_chosen(model: nn.Module, task: Any, cfg: Settings, step: int | None = None) -> None:
    """The weights that --use names, or a step's. Until a run has them, its last checkpoint stands in."""
    out, file = out_of(cfg), chosen_file(cfg)
    begin_as_the_run_did(model, task, cfg, cfg.meta)
    is_final = file.parent.name == "best" or identity.final_summary(out) or not run_files.checkpoints(out)
    if step is None and file.is_file() and is_final:
        load_saved(model, file, cfg)
        return
    if frozen := run_files.read_config(out).get("frozen"):
        load_frozen(model, frozen, cfg)
    like = dict.fromkeys(("model", "ema", OF_THE_MODEL), SimpleNamespace(state_dict=dict))
    folder, saved = resuming.newest_whole(like, cfg, step)
    if step is None:
        require(folder, f"there is no {file} yet; let the run finish")
        log.info(f"the run is not over, so these are the weights of {folder}")
    else:
        kept = run_files.list_of_steps(out) or "none"
        advice = f"--branch {out}@{step} --stop-at {step} makes one"
        require(folder, f"{out} has no checkpoint of step {step}; it has {kept}, and {advice}")
    averages = saved["ema"]["weights"] | saved["ema"]["buffers"] if file.stem == "ema" else {}
    unlisted = {UNLISTED: saved[OF_THE_MODEL]["values"]} if OF_THE_MODEL in saved else {}
    load_exactly(model, saved["model"] | averages | unlisted, frozen_names(model) if frozen else ())


def begin_as_the_run_did(model: nn.Module, task: Any, cfg: Settings, meta: dict) -> None:
    """For a task that keeps a copy of the first weights."""
    if hasattr(task, first_weights.HOOK):
        saved = init_from.weights_for(model, Path(cfg.init_from)) if cfg.init_from else {}
        names = {init_from.bare(name): name for name in model.state_dict()}
        fitted = {names.get(init_from.bare(name), name): value for name, value in saved.items()}
        first_weights.begin_with(fitted, model, task, cfg, meta)


def load_saved(model: nn.Module, path: Path, cfg: Settings) -> None:
    """Into a model that build_model has just made."""
    if frozen := weights.frozen_checksum(path.parent):
        load_frozen(model, frozen, cfg)
    saved = weights.read(path)
    try:
        load_exactly(model, saved, frozen_names(model) if frozen else ())
    except ValueError as error:
        raise ValueError(f"{path.parent} does not fit the model; use the task that trained it. {error}") from error


def load_frozen(model: nn.Module, checksum: str, cfg: Settings) -> None:
    if cfg.init_from:
        init_from.load_frozen(model, Path(cfg.init_from))
    weights.require_frozen(model, checksum, out_of(cfg))


def export(task: Any, cfg: Settings, meta: dict, out: Path) -> None:
    """The task may write over the files that are there, so their checksums are taken anew."""
    for folder in (out / "best", out / "final"):
        model = new_model(task, cfg, meta)
        widen(model, cfg)
        begin_as_the_run_did(model, task, cfg, meta)
        load_saved(model, folder / "model.safetensors", cfg)
        names = list(checksums.listed(folder))
        run_files.remove(out, folder / checksums.NAME)
        task.export(model.eval(), folder, cfg, meta)
        checksums.seal(folder, [name for name in names if (folder / name).is_file()])
        del model  # before the next is built
