"""The loss that shakespeare-equal.yaml reaches on nanoGPT's CPU budget, seed by seed.

It has 851,968 parameters, and sees 1,535,309 tokens at context 64. The loss is that of the whole last 10% of the text.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import BENCHMARKS, TRAIN, launcher, print_machine, print_table, summary, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="tinyshakespeare.txt")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print_machine()
    rows = []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as out:
            flags = ["--config", BENCHMARKS / "shakespeare-equal.yaml", "--data", args.data, "--seed", seed]
            seconds, _ = timed([*launcher(), TRAIN, *flags, "--out", out])
            result = summary(Path(out))
        rows.append([seed, f"{result['val/loss']:.4f}", result["parameters"], result["train/count"], round(seconds)])
    print_table(["Seed", "Validation loss", "Parameters", "Tokens", "Seconds"], rows)


if __name__ == "__main__":
    main()
