"""The checkpoints of formats 1 and 2, as the skeletons of today's. Their tensors keep their keys."""

import math
from collections import defaultdict
from typing import Any

from trueloop.base.unpickling import Stored
from trueloop.config import direction
from trueloop.processes import here
from trueloop.settings import Settings
from trueloop.storage.entries import mark, own_prefix

LATER_PROGRESS: dict[str, Any] = {"logged_loss": None, "skipped_in_a_row": 0, "warnings": []}  # which format 1 lacks


def skeletons(checkpoint: Any, size: int, steps_per_epoch: Any) -> dict[str, Any]:
    replicas = list(checkpoint.objects(key for key in checkpoint.entries if key.endswith("/facts")).items())
    facts = [found for _, found in sorted(replicas, key=lambda item: (len(item[0]), item[0]))]
    old = by_kind(checkpoint, own_prefix(here.rank % len(facts)) if facts else "")
    progress = LATER_PROGRESS | old["progress"]
    step, extras = progress["step"], progress["extras"]
    optimizer = {"state": defaultdict(dict), "groups": old["groups"], "steps": step, "scaler": {}}
    for key, value in old["optimizer"].items():
        name, _, slot = key.rpartition("/")
        optimizer["state"][name][slot] = value
    if step:
        optimizer["scaler"] = {"scale": progress["loss_scale"], "_growth_tracker": step % 2000}
    meter = {name: progress[name] for name in ("so_far", "window", "logged_at", "logged_loss", "skipped_in_a_row")}
    if facts:
        optimizer["strategy"] = rounds_of(facts, old["strategy"], step)
        meter["unreported"] = [each.ledger["unreported"] for each in facts]
        meter["first_loss"] = facts[here.rank % len(facts)].ledger["first_loss"]
    return {
        "model": {name: value.tensor if isinstance(value, Stored) else value for name, value in old["model"].items()},
        "optimizer": optimizer,
        "scheduler": {"steps": step, "plateau": extras.get("plateau", {}), "tasks": old.get("scheduler")},
        "ema": {"weights": old["ema"], "buffers": {}, "updates": progress["ema_updates"]},
        "batches": batches_of(step, extras, size, steps_per_epoch),
        "history": {"meter": meter, "bytes": progress["history_bytes"], "seconds": 0.0},
        "progress": {"step": step, "probes_since_best": progress["probes_since_best"]},
        "run folder": {"best_score": progress["best_score"], "warnings": progress["warnings"]},
    }


def by_kind(checkpoint: Any, prefix: str) -> dict[str, Any]:
    """With "model/x" as ["model"]["x"]."""
    keys = [key for key in checkpoint.entries if key.startswith(prefix)]
    objects = checkpoint.objects(key for key in keys if key not in checkpoint.tensors)
    old: dict[str, Any] = defaultdict(dict)
    for key in keys:
        kind, _, name = key.removeprefix(prefix).partition("/")
        if name:
            old[kind][name] = objects[key] if key in objects else mark(key)
        else:
            old[kind] = objects[key]
    return old


def rounds_of(facts: list, tensors: dict[str, Any], step: int) -> dict[str, Any]:
    own = facts[here.rank % len(facts)]
    state = own.plain_state | {name: mark(tensors[name][1], not on_host) for name, on_host in own.on_host.items()}
    return {
        "ledger": {name: own.ledger[name] for name in ("round_start", "round_length", "syncs", "moved_buffers")},
        "replica": {"step": step, "bytes_sent": own.bytes_sent, "state": state},
        "checksums": [each.checksum for each in facts],
    }


def batches_of(step: int, extras: dict[str, Any], size: int, per_epoch: Any) -> dict[str, Any]:
    epoch, index = (0, step) if per_epoch in (0, math.inf) else divmod(step, per_epoch)
    found = [rows for key, rows in extras.items() if key.startswith(f"micro_rows/{here.processes} x")]
    return {
        "place": (step, epoch, index * size),
        "size": size,
        "auto": {"processes": here.processes, "most_rows": min(found, default=size), "rows_to_score": size},
        "source": {"step": step, "sizes": {0: size}, "reading": (0, 0), "mark": None},
    }


def followed_the_wrong_way(earlier: dict[str, Any], cfg: Settings) -> bool:
    """Whether a run of format 1 took its monitored score's direction for the other one."""
    then = cfg.monitor_mode or direction.in_format_1(cfg.monitor)
    return earlier.get("direction", then) != direction.of(cfg)


def without_verdicts(saved: dict[str, Any]) -> dict[str, Any]:
    """What followed from its probes starts anew."""
    progress, scheduler = saved["progress"] | {"probes_since_best": 0}, saved["scheduler"] | {"plateau": {}}
    return saved | {"progress": progress, "scheduler": scheduler}
