"""What `trueloop compare` reads from one run folder, of any format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueloop.base import run_files, secrets, small_files
from trueloop.base.files import digest
from trueloop.config import direction
from trueloop.messages import require
from trueloop.rules.folder import FolderRules

DRAWS = ("seed", "fold")  # the settings that a mean is taken over
NOT_HELD_OUT = ("train", "perf", "comm", "best")


@dataclass
class Outcome:
    folder: Path
    settings: dict[str, Any]
    shaping: dict[str, Any]  # those that shape the result, without the draws
    draw: dict[str, int]  # its seed and its fold
    origin: dict[str, Any]  # what else shapes the result: the code, the data, and at times the layout
    recipe: str  # a hash of those two, in which files count by their content and not by their place
    rows: str  # a hash of the splits, which may follow the draw
    monitor: str
    mode: str | None  # "min" or "max"
    status: str
    step: int
    warnings: int
    scores: dict[str, float]  # of the best weights, or of the last probe if the run is not over
    history: dict[str, dict[int, float]]

    @property
    def is_over(self) -> bool:
        return self.status in ("finished", "early-stopped")


def read(folder: Path) -> Outcome:
    require((folder / "config.json").is_file() or run_files.began_in(folder), "it holds no run")
    config = run_files.read_config(folder)
    history = run_files.read_history(folder)
    summary = small_files.read(folder, "summary.json") or {}
    rules = FolderRules.of_format(config["format_version"])
    settings, shaping = masked(config["settings"], rules), masked(config["shaping"], rules)
    draw = {name: shaping.pop(name) for name in DRAWS if isinstance(shaping.get(name), int)}
    shaping["monitor"] = "val/" * ("/" not in shaping["monitor"]) + shaping["monitor"]
    monitor = re.sub("^val_ema/", "val/", shaping["monitor"])  # the best EMA is the summary's model
    origin = code_of(config) | data_of(config) | layout_of(config, summary)
    by_content = {*config.get("inputs", {}), *(config.get("code") or {}).keys() & {"task", "strategy"}}
    by_value = {name: value for name, value in shaping.items() if name not in by_content}
    status = summary.get("status", "not over")
    last_probe = {name: curve[max(curve)] for name, curve in history.items()}
    scores = last_probe if status in ("stopped", "not over") else summary
    return Outcome(
        folder=folder,
        settings={name: value for name, value in settings.items() if name not in ("out", "config", *draw)},
        shaping=shaping,
        draw=draw,
        origin=origin,
        recipe=digest(json.loads(json.dumps([by_value, origin], sort_keys=True), parse_int=float)),  # 0 is 0.0
        rows=digest(config["data"]),
        monitor=monitor,
        mode=config.get("direction") or shaping.get("monitor_mode") or mode_of(monitor),
        status=status,
        step=summary.get("step", max(map(max, history.values()), default=0)),
        warnings=len(summary.get("warnings", [])),
        scores={name: float(value) for name, value in scores.items() if name == monitor or is_score(name)},
        history=history,
    )


def masked(settings: dict[str, Any], rules: FolderRules) -> dict[str, Any]:
    """Earlier releases kept some in the clear. Since then, a doubtful name in the clear is one of a `Literal`."""
    names = list(settings)
    if rules.doubtful_values_count:
        names = [name for name in names if secrets.is_credential(name, settings[name])]
    return settings | {name: secrets.written(name, settings[name]) for name in names}


def code_of(config: dict[str, Any]) -> dict[str, str]:
    """Each file under the name of its copy in source/."""
    record = config.get("code") or {}
    return {f"code:{name}": f"{Path(entry['file']).stem}-{entry['hash'][:8]}" for name, entry in record.items()}


def data_of(config: dict[str, Any]) -> dict[str, Any]:
    """The content of the files that the settings name, and the format, since that decides how rows are split."""
    contents = config.get("inputs") or ({"data": config["source"]} if config.get("source") else {})
    files = {f"content:{name}": content[:8] for name, content in contents.items()}
    return files | {"format": config.get("began_in_format", 1)}


def layout_of(config: dict[str, Any], summary: dict[str, Any]) -> dict[str, int]:
    """The parts of it that shape this run's result."""
    layout = {}
    if config.get("micro_batches_shape_result"):
        layout["micro-batches"] = config["micro_batches"]
    if config["shaping"].get("strategy") or config["shaping"].get("shards"):
        layout["processes"] = int(config.get("layout", "0").split()[0]) or summary.get("processes")
    return layout


def mode_of(monitor: str) -> str | None:
    return direction.told_by(monitor) or direction.in_format_1(monitor)


def is_score(name: str) -> bool:
    """Of a held-out split. Those of single classes or variables have a longer name, and would fill the table."""
    split, _, score = name.partition("/")
    return split not in NOT_HELD_OUT and score not in ("", "count") and "/" not in score
