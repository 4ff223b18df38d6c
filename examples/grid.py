"""A grid of settings, trained one after another in this process.

    python -m examples.grid examples/linear_probe.py
    trueloop compare runs/linear_probe-*

Without --out, each run gets a folder under runs/ that is named by its settings. The comparison shows four rows of three
runs each. After Ctrl-C, the same command trains only what is missing.
"""

import itertools
import sys

import train


def sweep(task: str) -> None:
    for lr, batch_size, seed in itertools.product([0.001, 0.01], [16, 64], [0, 1, 2]):
        flags = f"--lr {lr} --batch-size {batch_size} --seed {seed}"
        summary = train.main(["--task", task, *flags.split()])
        if summary["status"] == "stopped":
            break


if __name__ == "__main__":
    sweep(sys.argv[1])
