"""--init-from a run of one's own: its meta, which holds the codes and scalers that the weights were fitted to."""

import re
from pathlib import Path
from typing import Any

from trueloop.base import checksums, run_files, secrets, small_files
from trueloop.config.invocation import out_of, trains
from trueloop.messages import flag, require
from trueloop.settings import Settings

TRAINED_ROWS = {"trained", "trained_text"}  # where the ready tasks record them in meta
OF_THE_ROWS = re.compile(r"digest|hash|checksum|^rows$|^(n|num)_(rows|train|examples|samples)")  # not of the model


def weights_folder(cfg: Settings) -> Path | None:
    """The one with a meta.json that --init-from leads to: in a run folder, behind a link, or as a copy."""
    if not (cfg.init_from and trains(cfg)):
        return None
    path = Path(cfg.init_from).absolute()
    folders = [path.parent, path.resolve().parent] if path.is_file() else [path / "best", path]
    found = [folder for folder in folders if (folder / "meta.json").is_file() or is_in_a_run(folder)]
    in_runs = [each for folder in found for each in (folder, folder.resolve()) if run_files.began_in(each.parent)]
    return next(iter(in_runs + found), None)


def is_in_a_run(folder: Path) -> bool:
    return folder.name in ("best", "final") and folder.is_dir() and bool(run_files.began_in(folder.parent))


def earlier_run(cfg: Settings) -> tuple[dict[str, Any], Path] | None:
    """Its config.json and the folder of its weights, if --init-from leads into a run folder."""
    folder = weights_folder(cfg)
    if not (folder and run_files.began_in(folder.parent)):
        return None
    config = run_files.read_config(folder.parent)
    then, now = config["shaping"], cfg.invocation.shaping
    hidden = [name for name, value in secrets.masked_settings(then).items() if secrets.is_hidden(name, value)]
    differing = [name for name in hidden if name in now and not secrets.agree(name, then[name], now[name])]
    if differing and is_same_task(config, cfg) and not cfg.invocation.common.allow_edits:
        advice = "give that again, or take its weights all the same with --allow-edits"
        raise ValueError(f"--init-from {cfg.init_from} was trained with another {flag(differing[0])}; {advice}")
    return config | {"shaping": {name: value for name, value in then.items() if name not in hidden}}, folder


def is_same_task(config: dict[str, Any], cfg: Settings) -> bool:
    return Path(config["shaping"]["task"] or "").stem == Path(cfg.task or "").stem


def resumes(cfg: Settings) -> bool:
    return trains(cfg) and run_files.holds_work(out_of(cfg)) and not cfg.invocation.common.restart


def earlier_settings(cfg: Settings) -> dict[str, Any]:
    """Those that shaped that run. What it left out, as a warm start may, comes from the run that it started from."""
    if resumes(cfg):
        return run_files.read_config(out_of(cfg)).get("first_settings", {})
    if not (found := earlier_run(cfg)):
        return {}
    own, before = found[0]["shaping"], found[0].get("first_settings", {})
    return own | {name: value for name, value in before.items() if own.get(name) in (None, "", "auto")}


def earlier_meta(cfg: Settings) -> tuple[dict | None, bool]:
    """That meta, and whether it is known to be this task's. A resume has its own copy."""
    if resumes(cfg):
        return small_files.read(out_of(cfg), small_files.FIRST_META), True
    folder, found = weights_folder(cfg), earlier_run(cfg)
    if not folder:
        return None, False
    checksums.require_whole(folder)
    meta = small_files.read(folder.parent, "best/meta.json") if found else small_files.read_one(folder / "meta.json")
    require(meta is not None, f"{folder / 'meta.json'} is damaged; give --init-from the whole run folder")
    if not isinstance(meta, dict):
        return None, False
    if found:
        return meta, is_same_task(found[0], cfg)
    is_a_ready_tasks = len(meta) > 1 and bool(meta.keys() & TRAINED_ROWS)  # a merged model has only that record
    return meta, is_a_ready_tasks and cfg.invocation.is_all_shipped


def refitted(earlier: dict, meta: dict) -> list[str]:
    return [name for name in earlier if earlier[name] != meta.get(name) and not OF_THE_ROWS.search(name)]
