"""Draws docs/run.png: an unbroken run, and the same run stopped twice and moved between layouts."""

import argparse
import csv
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from measuring import ROOT, TRAIN, launcher, timed

STEPS = 300
LEGS = [("one process", 1, 100, ""), ("two, FSDP", 2, 200, "--parallel fsdp")]
LEGS += [("one, accumulating", 1, STEPS, "--micro-batch-size 8")]


def losses(out: Path) -> tuple[list[int], list[float]]:
    with (out / "history.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "train/loss"]
    return [int(row["step"]) for row in rows], [float(row["value"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="tinyshakespeare.txt")
    command = [TRAIN, "--data", parser.parse_args().data, "--steps", STEPS, "--layers", 2, "--width", 64, "--out"]
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, moved = Path(scratch, "unbroken"), Path(scratch, "moved")
        timed([*launcher(), *command, unbroken])
        axes.plot(*losses(unbroken), color="0.8", linewidth=6, label="unbroken, one process")
        first = 0
        for name, processes, stop, flags in LEGS:
            timed([*launcher(processes), *command, moved, "--stop-at", stop, *flags.split()])
            steps, values = losses(moved)
            axes.plot(steps[first:], values[first:], label=f"{'resumed on' if first else 'started on'} {name}")
            first = len(steps) - 1
    axes.set(xlabel="update", ylabel="train/loss", ylim=(None, 3.2), title="A small GPT on tinyshakespeare.txt")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/run.png", dpi=110)


if __name__ == "__main__":
    main()
