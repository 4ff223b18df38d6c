"""Noticing a loss or a gradient norm far above the recent ones, in numbers that are on the host anyway."""

import shlex
import sys
from pathlib import Path
from typing import Any

from trueloop.messages import warn

RECENT = 50  # updates
FEWEST = 5  # before anything is unusual
FACTOR = 10  # over the largest recent value
OVER_RECORD = 2  # and over all of the run, since a model that has converged has rare hard batches
MOST_WARNINGS = 10
WORDS = {"loss": "loss", "grad_norm": "gradient norm"}


class Spikes:
    def __init__(self) -> None:
        self.recent: dict[str, list[float]] = {name: [] for name in WORDS}
        self.records = dict.fromkeys(WORDS, 0.0)
        self.last = -2  # the step of the last spike
        self.count = 0

    def observe(self, step: int, values: dict[str, float], out: str) -> None:
        high = [name for name, value in values.items() if self.is_high(name, value)]
        follows_one = step <= self.last + 1
        if high:
            self.last = step
        if high and not follows_one:  # it stays out of the recent values, or it would hide the next
            self.report(step, high[-1], values[high[-1]], out)
            return
        for name, value in values.items():
            self.recent[name].append(abs(value))
            del self.recent[name][:-RECENT]
            self.records[name] = max(self.records[name], abs(value))

    def is_high(self, name: str, value: float) -> bool:
        recent = self.recent[name]
        return value > OVER_RECORD * self.records[name] and len(recent) >= FEWEST and value > FACTOR * max(recent) > 0

    def report(self, step: int, name: str, value: float, out: str) -> None:
        self.count += 1
        if self.count <= MOST_WARNINGS:
            usual = f"after at most {max(self.recent[name]):.3g} in the updates before"
            warn(f"the {WORDS[name]} spiked to {value:.3g} at update {step}, {usual}; {how_to_look(out, step)}")


def how_to_look(out: str, step: int) -> str:
    return f"look at it with `{command('--out', out, '--replay', step)}`"


def command(*words: Any) -> str:
    script = sys.argv[0] if Path(sys.argv[0]).suffix == ".py" and Path(sys.argv[0]).stem != "__main__" else "train.py"
    return shlex.join(["python", script, *map(str, words)])
