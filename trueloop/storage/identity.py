"""What a run is known by, in config.json, and whether a folder holds this run or another."""

import json
import os
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch

from trueloop.base import run_files, secrets, small_files
from trueloop.base.clock import device_name
from trueloop.base.files import checksums, digest
from trueloop.config import code_record, direction, warm_start
from trueloop.config.invocation import out_of
from trueloop.forward.module import Forward
from trueloop.loading.splits import fingerprint_rows
from trueloop.messages import flag, require, warn
from trueloop.processes import gather, here
from trueloop.rules.folder import FolderRules
from trueloop.settings import Settings
from trueloop.storage.inputs import changed_files
from trueloop.storage.weights import checksum_of

FIX = "set it back, give a new --out, or begin anew with --restart"


def describe(forward: Forward) -> dict[str, Any]:
    """config.json but for its inputs. The data is known by its file, its meta, its sizes and a few rows."""
    cfg, invocation = forward.cfg, forward.cfg.invocation
    path = Path(cfg.data or "")
    file = checksums([path])[0] if os.path.isfile(path) else None
    meta = without_secrets(forward.batches.meta, cfg)
    splits = split_facts(forward.task, cfg, forward.batches.splits)
    data = sorted(set(gather(digest(file, meta, *splits))))
    require(len(data) == 1 or cfg.shards, "the processes loaded different data; see --shards own")
    state = forward.model.state_dict()
    config = {
        "format_version": run_files.FORMAT,
        "began_in_format": invocation.format,
        "settings": invocation.settings,
        "shaping": invocation.shaping,
        "given": sorted(invocation.given),
        "first_settings": warm_start.earlier_settings(cfg) if forward.batches.first_meta else {},
        "total_steps": forward.batches.total_steps,
        "direction": direction.of(cfg),
        "versions": {module.__name__: module.__version__ for module in (torch, accelerate, np)},
        "data": data,
        "held_out": held_out_digest(splits),
        "model": digest({name: tuple(value.shape) for name, value in state.items() if torch.is_tensor(value)}),
        "frozen": checksum_of(forward.model, forward.state.unsaved),
        "code": invocation.code,
    }
    return json.loads(json.dumps(config | layout_of(forward), default=str))


def without_secrets(meta: dict, cfg: Settings) -> dict:
    """They may change, and the data stay the same."""
    rules = FolderRules.of(cfg)
    if rules.doubtful_values_count:
        return json.loads(secrets.as_json(meta)) if secrets.known else meta
    settings = {name: getattr(cfg, name) for name in cfg.invocation.settings}
    hidden = secrets.found_in(settings, secrets.is_secret_in_format_3) if rules.secrets_shape_nothing else set()
    return json.loads(secrets.without(hidden, json.dumps(meta))) if hidden else meta


def layout_of(forward: Forward) -> dict[str, Any]:
    cutter = forward.batches.cutter
    return {
        "layout": f"{here.processes} x {'cpu' if here.on_cpu else device_name()}",
        "micro_batches": None if cutter.by_process else cutter.count,
        "micro_batches_shape_result": cutter.shapes_result,
    }


def keep_pieces(saved: dict[str, Any], forward: Forward) -> None:
    """After a move, the first update finds out whether they fit in memory."""
    cutter = forward.batches.cutter
    cutter.keep(saved.get("micro_batches"), saved.get("settings", {}).get("gradient_accumulation_steps"))
    has_moved = saved.get("micro_batches") and saved["layout"] != layout_of(forward)["layout"]
    if has_moved and forward.can_back_off and not (cutter.ordered or cutter.named_rows):
        forward.batches.may_back_off = True


def split_facts(task: Any, cfg: Settings, splits: dict[str, Any]) -> list[tuple[str, int, str]]:
    return [(name, len(split), fingerprint_rows(task, cfg, split)) for name, split in sorted(splits.items())]


def held_out_digest(splits: list[tuple[str, int, str]]) -> str:
    return digest([facts for facts in splits if facts[0] != "train"])


def compare(saved: dict[str, Any], config: dict[str, Any], cfg: Settings) -> dict[str, Any] | None:
    """Refuse a folder that holds another run's work. Return the summary if this very run is already over."""
    out, total_steps = out_of(cfg), config["total_steps"]
    if edited := code_record.edited(saved.get("code"), config["code"]):
        changed = f"{edited} changed since {out} was trained"
        require(cfg.invocation.common.allow_edits, f"{changed}; {FIX}, or go on all the same with --allow-edits")
        warn(f"{changed}, so its result is not that of one code")
    inputs = saved.get("inputs", {}).keys() & config["inputs"].keys()  # which are known by content, and may move
    then = saved["shaping"]
    for name in sorted(config["shaping"].keys() - {"steps", "epochs", "data"} - inputs):
        now = config["shaping"][name]
        if name in then and not secrets.agree(name, then[name], now):
            if secrets.is_hidden(name, now) or secrets.is_hidden(name, secrets.written(name, then[name])):
                declare = "if it is a credential, give it the type Secret from trueloop.settings, and --allow-edits"
                raise ValueError(f"{out} was trained with another {flag(name)}; {FIX}; {declare}")
            raise ValueError(f"{out} was trained with {flag(name)} {secrets.masked(then[name])}, not {now}; {FIX}")
        was_left_out = name in ("eval_every", "probe_rows") or saved["settings"].get(name) == secrets.MASK
        if name not in then and name in cfg.invocation.given and not was_left_out:  # newer than the run
            is_edit = name in cfg.invocation.own and edited
            require(is_edit, f"{out} was trained without {flag(name)}; {FIX}")
    if material := changed_material(saved, config):
        raise ValueError(f"{material[0]} changed since {out} was saved{material[1]}; {FIX}")
    require(saved["total_steps"] <= total_steps, f"--steps and --epochs cannot shorten {out}; {FIX}")
    summary = final_summary(out)
    if saved["total_steps"] < total_steps:
        if summary or (out / "final").exists():
            require_extendable(out, max(map(run_files.step_of, run_files.checkpoints(out)), default=-1))
        return None
    over = summary and (summary["status"] == "early-stopped" or summary["step"] == total_steps)
    if over and saved.get("micro_batches_shape_result") and isinstance(cfg.micro_batch_size, int):
        rows = -(-cfg.batch_size // saved["micro_batches"])
        other_size = f"{out} was trained with BatchNorm and --micro-batch-size {rows}, not {cfg.micro_batch_size}"
        require(saved["micro_batches"] == config["micro_batches"], f"{other_size}; {FIX}")
    return summary if over else None


def changed_material(saved: dict[str, Any], config: dict[str, Any]) -> tuple[str, str] | None:
    """What a checkpoint cannot do without and has changed, and where."""
    for name in sorted(saved.get("inputs", {}).keys() & config["inputs"].keys()):
        if saved["inputs"][name] != config["inputs"][name]:
            return "the data", f", in what {flag(name)} names"
    if files := changed_files(saved.get("files_read", {}), config["files_read"]):
        return "the data", f", in {files[0]}, which load_data reads"
    for name in ("data", "model"):
        if saved[name] != config[name]:
            return f"the {name}", ""
    return None if saved.get("frozen") in (None, config["frozen"]) else ("the frozen weights", "")


def final_summary(out: Path) -> dict[str, Any] | None:
    summary = small_files.read(out, "summary.json")
    return summary if summary and summary["status"] != "stopped" else None


def require_extendable(out: Path, step: int) -> None:
    """Going on from `step` must not cut a finished history."""
    end = (final_summary(out) or {}).get("step", 0)
    require(step >= end, f"{out} has no checkpoint to extend, from its last update; --init-from it, to a new --out")
