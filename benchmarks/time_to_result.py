"""Whole commands, in turn: shakespeare-fast.yaml, shakespeare-best.yaml, and the CPU recipe of nanoGPT's README.

A time runs from `accelerate launch` to its exit, with a new run folder and an empty cache. nanoGPT's data preparation
is not timed. Our loss is that of the whole last 10% of the text, with seed 1 in the first round, 2 in the second and so
on. nanoGPT's is its own estimate.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import nanogpt_peer
from measuring import BENCHMARKS, TRAIN, launcher, print_machine, print_table, ratios, spread, summary, timed


def from_scratch(config: str, data: Path, out: Path, *flags: object, env: dict | None = None) -> tuple[float, float]:
    """Seconds and validation loss of a launch with a new run folder and an empty cache."""
    command = [*launcher(), TRAIN, "--config", BENCHMARKS / config, "--data", data, "--out", out, *flags]
    seconds, _ = timed(command, env=(env or dict(os.environ)) | {"XDG_CACHE_HOME": str(out / "cache")})
    return seconds, summary(out)["val/loss"]


def print_race(results: dict[str, list[tuple[float, float]]]) -> None:
    seconds = {name: [one[0] for one in runs] for name, runs in results.items()}
    losses = {name: [one[1] for one in runs] for name, runs in results.items()}
    rows = [
        [name, spread(seconds[name], 1), spread(loss, 4), f"{statistics.mean(loss):.4f}"]
        for name, loss in losses.items()
    ]
    print_table(["", "Seconds", "Validation loss", "Its mean"], rows)
    if peer := seconds.pop("nanoGPT", None):
        for name, ours in seconds.items():
            print(f"{name} takes {spread(ratios(ours, peer), 3)} times nanoGPT's time")
    else:
        print("nanoGPT was not run; name its checkout with NANOGPT=PATH")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="tinyshakespeare.txt")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of nanoGPT")
    parser.add_argument("--rounds", type=int, default=3, help="each has another seed")
    parser.add_argument("--recipes", nargs="+", choices=["fast", "equal", "best"], default=["fast", "best"])
    args = parser.parse_args()
    print_machine()
    results: dict[str, list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        peer = args.nanogpt and nanogpt_peer.prepare(args.nanogpt, args.data, Path(scratch))
        for seed in range(1, args.rounds + 1):
            for recipe in args.recipes:
                ours = from_scratch(
                    f"shakespeare-{recipe}.yaml", args.data, Path(scratch, f"{recipe}-{seed}"), "--seed", seed
                )
                results.setdefault(recipe, []).append(ours)
            if peer:
                results.setdefault("nanoGPT", []).append(nanogpt_peer.train_shakespeare(peer, nanogpt_peer.CPU_RECIPE))
    print_race(results)


if __name__ == "__main__":
    main()
