"""Run the six ready-made tasks with their default settings, and print their test scores as a Markdown table.

    python benchmarks/ready_tasks.py --data-dir DATA [--seeds 5] [--only diamonds forecast]

DATA holds diamonds.csv, penguins.csv, ETTh1.csv, cmudict.tsv, sms.tsv and tinyshakespeare.txt.
The exit status is 1 if a run fails or a mean misses its target.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measuring import TRAIN, print_machine, print_table, summary

DIGITS = "digits"  # not in --data-dir: scikit-learn brings them
UNTRAINED = ["--steps", "1", "--lr", "1e-30"]  # too small to move a weight, so it scores the model as it came


@dataclass(frozen=True)
class Case:
    task: str
    data: str
    flags: str  # the columns and the protocol; never a tuned setting
    score: str
    target: float | None  # None: the score of the untrained model
    lower_is_better: bool = False


ETT_PROTOCOL = "--max-rows 14400 --val-fraction 0.2 --test-fraction 0.2 --lookback 336 --horizon 96"
CASES = {
    "diamonds": Case("tabular", "diamonds.csv", "--target price", "test/rmse", 600, lower_is_better=True),
    "penguins": Case("tabular", "penguins.csv", "--target species", "test/accuracy", 0.97),
    "etth1": Case("forecast", "ETTh1.csv", ETT_PROTOCOL, "test/mse", 0.375, lower_is_better=True),
    "cmudict": Case("seq2seq", "cmudict.tsv", "--source word --target phones", "test/exact_match", 0.60),
    "digits": Case("images", DIGITS, "", "test/accuracy", 0.98),
    "sms": Case("classify", "sms.tsv", "--text 2 --target 1", "test/macro_f1", 0.975),
    "shakespeare": Case("finetune", "tinyshakespeare.txt", "", "test/loss", None, lower_is_better=True),
}


def save_digits(folder: Path) -> Path:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / str(label) / f"{index:04}.png")
    return folder


def train(case: Case, data: Path, seed: int, extra: list[str]) -> tuple[float, float]:
    """The score and the wall seconds of one whole command, from Python's start to its exit."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--task", case.task, "--data", str(data), *case.flags.split(), "--seed", str(seed), "--out", out]
        start = time.monotonic()
        subprocess.run([sys.executable, str(TRAIN), *flags, *extra], capture_output=True, text=True, check=True)
        return summary(Path(out))[case.score], time.monotonic() - start


def measure(case: Case, data: Path, seeds: int, extra: list[str]) -> tuple[list[str], bool]:
    """The cells of the case's row, and whether the mean over seeds meets the target."""
    scores, seconds = [], []
    for seed in range(seeds):
        score, wall = train(case, data, seed, extra)
        print(f"{case.task} on {case.data}, seed {seed}: {case.score} {score:.5g}, {wall:.0f} s", file=sys.stderr)
        scores.append(score)
        seconds.append(wall)
    mean = statistics.mean(scores)
    if case.target is None:
        before = train(case, data, 0, [*extra, *UNTRAINED])[0]  # a text is split by place, not by seed
        target, met = f"< {before:.4g} (untrained)", mean < before
    elif case.lower_is_better:
        target, met = f"≤ {case.target}", mean <= case.target
    else:
        target, met = f"≥ {case.target}", mean >= case.target
    spread = f"{statistics.stdev(scores):.2g}" if seeds > 1 else ""
    extremes = f"{min(scores):.4g} to {max(scores):.4g}"
    return [target, f"{mean:.4g}", spread, extremes, f"{statistics.mean(seconds):.0f}", "met" if met else "MISSED"], met


def read_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="the folder of data files")
    parser.add_argument("--seeds", type=int, default=5, help="runs a row (default: 5)")
    names = [*CASES, *dict.fromkeys(case.task for case in CASES.values())]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    parser.add_argument("--extra", default="", help="more flags for train.py, such as --extra='--threads 1'")
    args = parser.parse_args()
    cases = [case for name, case in CASES.items() if not args.only or {name, case.task} & set(args.only)]
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if absent := [case.data for case in cases if case.data != DIGITS and not (args.data_dir / case.data).is_file()]:
        parser.error(f"{args.data_dir} lacks {', '.join(absent)}; add them, or choose rows with --only")
    return args, cases


def main() -> int:
    args, cases = read_arguments()
    rows, all_met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            data = save_digits(Path(scratch, DIGITS)) if case.data == DIGITS else args.data_dir / case.data
            try:
                cells, met = measure(case, data, args.seeds, args.extra.split())
            except subprocess.CalledProcessError as error:
                print(error.stderr[-2000:], file=sys.stderr)
                cells, met = [""] * 5 + ["FAILED"], False
            rows.append([f"`{case.task}`", case.data, f"`{case.score}`", *cells])
            all_met &= met
    settings = f"Default settings with {args.extra}" if args.extra else "Default settings"
    print_machine()
    print(f"{settings}; seeds 0 to {args.seeds - 1}.\n")
    print_table(["Task", "Data", "Score", "Target", "Mean", "SD", "Range", "Seconds a run", "Result"], rows)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
