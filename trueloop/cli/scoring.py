"""Scoring a saved run: on its own held-out rows or, of other data, on all rows."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trueloop.base import secrets
from trueloop.base.files import checksums, digest
from trueloop.config.invocation import out_of, tell
from trueloop.config.warm_start import TRAINED_ROWS
from trueloop.forward.module import Forward
from trueloop.loading.batches import Batches
from trueloop.messages import flag, require
from trueloop.processes import here
from trueloop.settings import Settings
from trueloop.storage import identity, inputs, saved_model


def scores_of(
    task: Any, cfg: Settings, saved: dict, probe: Callable, most_rows: int, accelerator: Accelerator | None = None
) -> tuple[Forward, dict, dict]:
    batches = rows_to_score(task, cfg, saved)
    model = saved_model.new_model(task, cfg, cfg.meta)
    forward = Forward(model, task, batches, accelerator)
    saved_model.load_chosen(model, task, cfg)
    if accelerator:
        accelerator.prepare(forward)
    else:
        model.to(here.device)
    scores, totals = probe(task, forward, batches, {"val": None}, most_rows)
    return forward, scores, totals


def rows_to_score(task: Any, cfg: Settings, saved: dict[str, Any]) -> Batches:
    for name in cfg.invocation.shaping.keys() - cfg.invocation.given:
        is_masked = secrets.is_masked(name, saved["shaping"].get(name))
        require(not is_masked, f"{flag(name)} held a secret, which the run did not keep; give it again")
    new_data = is_new_data(cfg, saved)
    if new_data:
        tell(cfg, new_data=True)
        vars(cfg).update(val_fraction=0, test_fraction=0)
    batches = Batches(task, cfg)
    batches.meta = cfg.meta
    if saved.get("micro_batches") and not (cfg.micro_batch_size or cfg.invocation.common.gradient_accumulation_steps):
        batches.cutter.count = max(saved["micro_batches"], batches.cutter.count)  # for the same noise
    if list(batches.splits) == ["train"]:
        require(new_data, f"{cfg.out} held no rows out; give --data to score")
        batches.splits["test"] = batches.splits["train"]
    elif not new_data:
        changed = f"the data changed since {cfg.out} was trained, so its held-out rows may have been trained on"
        require(holds_out_the_same(task, batches, saved), f"{changed}; set it back, or give --data with new rows")
    return batches


def is_new_data(cfg: Settings, saved: dict[str, Any]) -> bool:
    """By its content, where the run recorded that, and otherwise by its place."""
    before, now = secrets.masked(saved["shaping"]["data"]), secrets.masked(cfg.data)
    same_place = before == now or bool(before and now and Path(before).resolve() == Path(now).resolve())
    recorded = saved.get("inputs", {}).get("data") or saved.get("source")
    if not (recorded and now and Path(now).exists()):
        return not same_place
    if "inputs" in saved:
        content = inputs.content_of([Path(now)], out_of(cfg), saved, "data")
    else:
        content = source_in_format_2(Path(now), cfg)
    if content != recorded and same_place:
        changed = f"{now} changed since {cfg.out} was trained"
        knows_its_rows = cfg.meta.keys() & TRAINED_ROWS  # the ready tasks do, and leave them out
        require(knows_its_rows, f"{changed}, and may hold rows that were trained on; give --data a file of new rows")
        given = "data" in cfg.invocation.given
        require(given, f"{changed}, so its held-out rows are lost; give --data {now} to score what is new to the model")
    return content != recorded


def source_in_format_2(root: Path, cfg: Settings) -> str:
    """A file by its bytes, and a folder by its files' names and sizes."""
    if root.is_file():
        return checksums([root])[0]
    listing = []
    for parent, folders, names in os.walk(root):
        if {"history.csv", "config.json"} <= set(names) or Path(parent).resolve() == out_of(cfg).resolve():
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        paths = [Path(parent, name) for name in names if not name.startswith(".")]
        listing += [(path.relative_to(root).as_posix(), path.stat().st_size) for path in paths if path.is_file()]
    return digest(sorted(listing))


def holds_out_the_same(task: Any, batches: Batches, saved: dict[str, Any]) -> bool:
    cfg = batches.cfg
    facts = identity.split_facts(task, cfg, batches.splits)
    if "held_out" in saved:
        now, then = cfg.invocation.shaping, saved["shaping"]
        asked = cfg.invocation.given - saved_model.MAY_DIFFER
        other_options = not all(secrets.agree(name, now.get(name), then.get(name)) for name in asked)
        is_same = saved["held_out"] == identity.held_out_digest(facts)
        changed_files = inputs.changed_since(saved, cfg)
        return other_options or (is_same and not changed_files)
    path = Path(cfg.data or "")  # format 1 has one hash of all, which can be taken again only of a plain file
    return not path.is_file() or digest(path, cfg.meta, *facts) in saved["data"]
