"""Runs nanoGPT from a checkout that the user names, in a scratch copy, by the commands of its README."""

import re
import shutil
import sys
from pathlib import Path

from measuring import timed

CPU_RECIPE = "--device=cpu --compile=False --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12"
CPU_RECIPE += " --n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"


def prepare(checkout: Path, text: Path, folder: Path) -> Path:
    """Its data preparation is not timed, though ours is."""
    copy = folder / "nanogpt"
    shutil.copytree(checkout, copy, ignore=shutil.ignore_patterns(".git", "*.bin", "*.pt"))
    shutil.copy(text, copy / "data/shakespeare_char/input.txt")
    timed([sys.executable, "data/shakespeare_char/prepare.py"], cwd=copy)
    return copy


def train_shakespeare(copy: Path, flags: str) -> tuple[float, float]:
    """Seconds, and the best validation loss that it reports."""
    seconds, printed = timed([sys.executable, "train.py", "config/train_shakespeare_char.py", *flags.split()], cwd=copy)
    return seconds, min(map(float, re.findall(r"val loss ([\d.]+)", printed)))


def seconds_an_update(copy: Path) -> float:
    """By its own benchmark of the 124M model, on random tokens."""
    _, printed = timed([sys.executable, "bench.py", "--real_data=False"], cwd=copy)
    return float(re.findall(r"time per iteration: ([\d.]+)ms", printed)[-1]) / 1000
