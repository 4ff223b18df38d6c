"""A branch's folder: the parent's files at a step, and what may differ from there on."""

import itertools
import json
import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from trueloop.base import checksums, run_files, secrets, small_files
from trueloop.config import code_record, direction
from trueloop.forward.module import Forward
from trueloop.forward.snapshot import kept
from trueloop.forward.trials import shake
from trueloop.messages import flag, require, warn
from trueloop.settings import Settings
from trueloop.storage import identity, same_model, upgrade, weights

FIXED = ["seed", "optimizer", "strategy", "shards", "train_rows", "shuffle_buffer", "val_fraction", "test_fraction"]
IN_GROUPS = ("weight_decay", "momentum", "beta2", "betas")


def copy_up_to(parent: Path, step: int, folder: Path) -> int | None:
    """A run that stands at the parent's last whole checkpoint up to `step`. Returns that one's step, if any."""
    (folder / "checkpoints").mkdir(parents=True)
    found = None
    for checkpoint in (each for each in run_files.checkpoints(parent) if run_files.step_of(each) <= step):
        if copy_whole(checkpoint, folder / "checkpoints" / checkpoint.name):
            found = run_files.step_of(checkpoint)
            break
    config = run_files.read_config(parent)
    if found is not None and weights.best_probe(parent).get("step", math.inf) <= found:
        copy_whole(parent / "best", folder / "best")
        if has_better_after(found, parent, config):
            shutil.rmtree(folder / "best", ignore_errors=True)
    (folder / "best").mkdir(exist_ok=True)  # by which it holds a run, even at the start
    with suppress(FileNotFoundError):
        shutil.copyfile(parent / "history.csv", folder / "history.csv")
    if first_meta := small_files.read(parent, small_files.FIRST_META):
        small_files.write(folder, small_files.FIRST_META, json.dumps(first_meta))
    small_files.write(folder, "config.json", json.dumps(config))
    return found


def copy_whole(source: Path, target: Path) -> bool:
    """A parent that is still training may remove or replace it meanwhile."""
    with suppress(OSError):
        shutil.copytree(source, target, ignore=lambda _, names: [name for name in names if not is_ours(name)])
        if any(target.iterdir()) and not checksums.damage(target):
            return True
    shutil.rmtree(target, ignore_errors=True)
    return False


def is_ours(name: str) -> bool:
    """What a task has exported is made anew at the end."""
    of_weights = [*weights.SEALED, "meta.json", "probe.json", "frozen.json"]
    return name in [*of_weights, checksums.NAME, checksums.INDEX, checksums.INDEX_COPY] or name.endswith(".distcp")


def has_better_after(step: int, parent: Path, config: dict[str, Any]) -> bool:
    """Then the parent may just have been writing those weights."""
    monitor = config["shaping"]["monitor"]
    curve = run_files.read_history(parent).get(direction.full_name(monitor), {})
    sign = -1 if config.get("direction") == "max" else 1
    return min(curve, key=lambda at: sign * curve[at], default=0) > step


def graft(staged: Path, out: Path, origin: dict[str, Any]) -> None:
    """config.json comes first, and the checkpoint makes it a run. So a kill leaves either none, or one that goes on."""
    small_files.write(out, "config.json", json.dumps(run_files.read_config(staged) | {"origin": origin}))
    if first_meta := small_files.read(staged, small_files.FIRST_META):
        small_files.write(out, small_files.FIRST_META, json.dumps(first_meta))
    checkpoint = run_files.checkpoint_at(staged, origin["step"]).relative_to(staged)
    (staged / checkpoint / "KEEP").touch()  # every later step can be reached from it
    (out / "checkpoints").mkdir(exist_ok=True)
    for name in ["history.csv", str(checkpoint), *(["best"] if weights.best_probe(staged) else [])]:
        with suppress(FileNotFoundError):
            shutil.move(staged / name, out / name)


def is_waiting(config: dict[str, Any]) -> bool:
    """Whether this is still the parent's config.json, in a branch that has not begun."""
    return "origin" in config and "changed" not in config["origin"]


def changed_settings(saved: dict[str, Any], cfg: Settings) -> list[str]:
    """Those that shape the result. Some are refused, since the parent's state means nothing without them."""
    then, now = saved["shaping"], json.loads(json.dumps(cfg.invocation.shaping, default=str))
    changed = [name for name in now if not secrets.agree(name, then.get(name, saved["settings"].get(name)), now[name])]
    changed = [name for name in changed if name != "branch" and (name in then or name in cfg.invocation.given)]
    fixed = ", ".join(flag(name) for name in FIXED if name in changed)
    require(not fixed, f"a branch cannot change {fixed}; drop it, or take the weights alone with --init-from")
    has_ema = bool(then.get("ema_decay")) == bool(cfg.ema_decay)
    require(has_ema, "a branch cannot turn --ema-decay on or off; drop it, or take the weights alone with --init-from")
    return changed


def origin_of(saved: dict[str, Any], config: dict[str, Any], forward: Forward) -> dict[str, Any]:
    """The record of a branch that begins, with what it changes. Refuses what its checkpoint does not fit."""
    cfg, origin = forward.cfg, saved["origin"]
    changed = changed_settings(saved, cfg)
    own = [name for name in changed if name in cfg.invocation.own]
    suspects = ", ".join(flag(name) for name in changed if name in ("data", "init_from", "task", *own))
    lead = f"a branch cannot change {suspects}" if suspects else "a branch needs its parent's data and model"
    if material := identity.changed_material(saved, config):
        raise ValueError(f"{lead}: {material[0]} would change{material[1]}; see --init-from")
    if options := {name: saved["shaping"][name] for name in own if name in saved["shaping"]}:
        with kept(forward.model):
            shake(forward.model)  # first weights of zero would hide a difference
            alike = cfg.invocation.common.allow_edits or same_model.computes_alike(forward, options)
        require(alike, f"{lead}: the same weights would make another model; --allow-edits takes them all the same")
    first = origin["step"]
    require(config["total_steps"] >= first, f"--steps must be at least {first}, where the branch begins")
    if step := origin.get("differs_from"):
        warn(not_reproduced(origin["run"], step))
    edited = code_record.edited(saved.get("code"), config["code"])
    return origin | {"changed": changed, "edited": edited}


def not_reproduced(run: str, step: int) -> str:
    causes = "another layout, thread count or processor, a run that was made longer, or state that is not saved"
    return f"training forward did not reproduce the history of {run}, from step {step} on; the cause may be {causes}"


def adapted(saved: dict[str, Any], origin: dict[str, Any]) -> dict[str, Any]:
    """The parent's checkpoint, so that the branch's own settings take effect."""
    changed = set(origin["changed"])
    if "optimizer" in saved and changed & {*IN_GROUPS, "scale_betas"}:  # older checkpoints do not tell what was built
        saved["optimizer"].setdefault("built", itertools.repeat(dict.fromkeys(IN_GROUPS)))
    if (changed or origin["edited"]) and (tasks := saved.get("scheduler", {}).get("tasks")):
        tasks["total_steps"] = None  # a scheduler of the user's then catches up from its start
    return upgrade.without_verdicts(saved) if changes_the_monitor(origin) else saved


def changes_the_monitor(origin: dict[str, Any]) -> bool:
    return bool({"monitor", "monitor_mode"} & set(origin["changed"]))
