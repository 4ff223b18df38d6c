"""What the benchmarks share: launching train.py, timing it, and printing figures with their spread."""

import csv
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).resolve().parent
ROOT = BENCHMARKS.parent
TRAIN = ROOT / "train.py"
sys.path.insert(0, str(ROOT))  # for the benchmarks that import train


def launcher(processes: int = 1) -> list[Any]:
    """`accelerate launch`: bare for one process, as a first run is started."""
    start = [Path(sys.executable).with_name("accelerate"), "launch"]
    several = ["--config_file", ROOT / "accelerate_config.yaml", "--num_processes", processes]
    return start + several if processes > 1 else start


def timed(command: Iterable[Any], **options: Any) -> tuple[float, str]:
    """The seconds that a whole command takes, and what it prints."""
    start = time.perf_counter()
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr[-3000:]}")
    return time.perf_counter() - start, result.stdout


def summary(out: Path) -> dict[str, Any]:
    return json.loads((out / "summary.json").read_text())


def curve(out: Path, name: str) -> list[float]:
    with (out / "history.csv").open() as file:
        return [float(row["value"]) for row in csv.DictReader(file) if row["name"] == name]


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, and the range."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):.{digits}f} ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})"


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    """Round by round, so that a slow minute of the machine hits both sides."""
    return [a / b for a, b in zip(above, below, strict=True)]


def print_table(header: list[str], rows: Iterable[list[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_machine(*packages: str) -> None:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "accelerate", *packages))
    print(f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores; {versions}\n", flush=True)
