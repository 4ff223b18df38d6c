"""Batches by a token budget against random padded ones: real tokens a second, and the loss after equal time.

Both train examples/token_budget.py on one thread, for as many epochs at a constant rate. The time is that of fetching
and training, without the probes. It is equal at the end of the quicker run.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import ROOT, curve, print_machine, print_table, ratios, spread, summary

import train

WAYS = {"random, padded": "--by-length false", "by a token budget": "--by-length true"}
EVERY = 5  # updates between probes


class Run(NamedTuple):
    tokens: float
    real_share: float
    seconds: np.ndarray  # at each probe
    losses: list[float]


def measure(way: str, seed: int, rows: int) -> Run:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        out = Path(folder)
        flags = f"{way} --seed {seed} --rows {rows} --epochs 2 --schedule constant --threads 1 --trackers none"
        flags += f" --eval-every {EVERY} --log-every {EVERY} --checkpoint-every 0"
        train.main(["--task", str(ROOT / "examples/token_budget.py"), "--out", folder, *flags.split()])
        seconds = np.add(curve(out, "perf/data_seconds"), curve(out, "perf/train_seconds")).cumsum()
        real_share = statistics.mean(curve(out, "train/real_share"))
        return Run(summary(out)["train/count"], real_share, np.append(0, seconds), curve(out, "val/loss"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    measure("--by-length true", 0, rows=100)  # the first run pays for imports
    rounds = [{name: measure(way, seed, options.rows) for name, way in WAYS.items()} for seed in range(options.rounds)]
    ends = [min(run.seconds[-1] for run in each.values()) for each in rounds]
    table, speeds = [], {}
    for name in WAYS:
        runs = [each[name] for each in rounds]
        speeds[name] = [run.tokens / run.seconds[-1] for run in runs]
        in_time = [np.interp(end, run.seconds, run.losses) for run, end in zip(runs, ends, strict=True)]
        shares, last = [run.real_share for run in runs], [run.losses[-1] for run in runs]
        table.append([name, spread(shares), spread(speeds[name], 0), spread(in_time, 3), spread(last, 3)])
    print_table(["Batches", "Real share", "Real tokens a second", "Loss at equal time", "Loss at equal tokens"], table)
    padded, budget = speeds.values()
    print(f"{spread(ratios(budget, padded))} times the real tokens a second; equal time is {spread(ends)} seconds")


if __name__ == "__main__":
    main()
