"""The settings of runs that began in an earlier format, so that they go on as the models that they were."""

import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass
class Earlier:
    """How a shipped task's settings differed."""

    defaults: dict[str, Any] | None = None  # its whole DEFAULTS, and each option whose default has changed since
    added: dict[str, Any] = field(default_factory=dict)  # each newer option, with the value that acts as it did


# By --task; None is the task in train.py.
FORMAT_1: dict[str | None, Earlier] = {
    None: Earlier(added={"shift_windows": False}),
    "tabular": Earlier(
        defaults={
            "epochs": 30,
            "batch_size": 128,
            "lr": 6e-3,
            "weight_decay": 0.1,
            "warmup_steps": 0.05,
            "beta2": 0.95,
            "probe_rows": 8192,
            "label_smoothing": 0.02,
        },
        added={"members": 1, "bins": 0},
    ),
    "forecast": Earlier(
        defaults={
            "steps": 2000,
            "batch_size": 128,
            "lr": 1e-3,
            "weight_decay": 0.0,
            "warmup_steps": 0.05,
            "beta2": 0.95,
            "val_fraction": 0.2,
            "test_fraction": 0.2,
            "probe_rows": 8192,
        },
        added={"drift": True, "huber": 0.0},
    ),
}


FORMAT_2: dict[str | None, Earlier] = {
    None: Earlier(added={"ngram_rows": 0}),
    "tabular": Earlier(
        defaults={
            "epochs": 30,
            "batch_size": 256,
            "lr": 0.015,
            "weight_decay": 0.03,
            "warmup_steps": 0.05,
            "beta2": 0.95,
            "probe_rows": 8192,
            "label_smoothing": 0.05,
        }
    ),
    "images": Earlier(
        defaults={
            "epochs": 20,
            "batch_size": 64,
            "lr": 3e-3,
            "weight_decay": 0.05,
            "warmup_steps": 0.1,
            "label_smoothing": 0.1,
        }
    ),
}


# By the file that declares the option: its default in formats 1 and 2, where that has changed since.
STRATEGIES: dict[str, dict[str, Any]] = {
    "diloco": {"sync_every": 50, "outer_lr": 0.7, "outer_momentum": 0.9, "outer_precision": "fp32"},
    "sparta": {"sparta_fraction": 0.005, "sparta_selector": "random"},
    "sparta_diloco": {"sync_every": 50, "sparta_fraction": 0.005},
}


def earlier_strategy_options(owners: dict[str, type], users_files: Collection[Path], run_format: int) -> dict[str, Any]:
    """For the options that a shipped strategy declares, whoever inherits them. An edited copy keeps its own."""
    found = {}
    for name, owner in owners.items():
        if run_format <= 2 and owner.__module__.startswith("strategies."):
            path = Path(inspect.getfile(owner)).resolve()
            if path not in users_files and name in STRATEGIES.get(path.stem, {}):
                found[name] = STRATEGIES[path.stem][name]
    return found


def earlier_settings(script: ModuleType, files: dict[str, Any], owners: dict[str, type], run_format: int) -> Earlier:
    """For the loaded task, which may be a user's that borrows a shipped one's options or defaults.

    `owners` gives the class that declares each setting.
    """
    found = Earlier()
    tables = [table for last_format, table in ((2, FORMAT_2), (1, FORMAT_1)) if run_format <= last_format]
    for task, earlier in (entry for table in tables for entry in table.items()):
        shipped = [script]
        if task is not None:
            loaded = [sys.modules.get(f"tasks.{task}{end}") for end in ("", "_file")]
            shipped = [file for file in loaded if file and Path(str(file.__file__)).parent.name == "tasks"]
        for file in shipped:
            if getattr(files["task"], "DEFAULTS", None) is getattr(file, "DEFAULTS", ()):
                found.defaults = earlier.defaults or found.defaults
        homes = ("trueloop.", *(file.__name__ for file in shipped))
        for name, value in earlier.added.items():
            if name in owners and owners[name].__module__.startswith(homes):
                found.added[name] = value
    return found
