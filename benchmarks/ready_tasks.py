"""Run the six ready-made tasks with their default settings, and print their test scores as a Markdown table.

    python benchmarks/ready_tasks.py --data-dir DATA [--seeds 3] [--only diamonds forecast]

DATA holds housing.csv, diamonds.csv, winequality-red.csv, penguins.csv, ETTh1.csv, ETTh2.csv, cmudict.tsv, sms.tsv
and tinyshakespeare.txt, and may hold adult-train.csv, phoneme.csv and mammography.csv. docs/task-scores.md has the
scores.
The exit status is 1 if a run fails or a mean misses its target.

Each seed also draws another split, except for series. A tenth of a table's rows is tested, and its baseline is
scikit-learn's histogram gradient boosting with its defaults. Series follow the usual protocol: the first 14,400 rows,
split 60/20/20, a look-back of 336 and a horizon of 96. Their baseline is one ridge regression for all variables, on
windows less their mean. The times are CPU seconds, with --extra='--threads 1'.

None of the data is part of this repository. Diabetes (442 rows), breast cancer (569) and the digits (1,797 images of
UCI's Optical Recognition of Handwritten Digits) come with scikit-learn. The files, with their rows, come from:

    penguins.csv         344     Gorman, Horst and Hill, Palmer Station LTER; github.com/mwaskom/seaborn-data
    diamonds.csv         53,940  ggplot2; github.com/mwaskom/seaborn-data
    housing.csv          20,640  Pace and Barry, from the 1990 US census; github.com/ageron/data
    winequality-red.csv  1,599   labelled in Cortez et al. (2009); github.com/zygmuntz/wine-quality
    adult-train.csv      32,561  Becker and Kohavi, from the 1994 US census; github.com/jbrownlee/Datasets
    mammography.csv      11,183  Woods et al. (1993), 2% of them positive; github.com/jbrownlee/Datasets
    phoneme.csv          5,404   Dominique Van Cappel, Thomson-Sintra, for ROARS; github.com/jbrownlee/Datasets
    ETTh1.csv, ETTh2.csv         Zhou et al.; github.com/zhouhaoyi/ETDataset
    cmudict.tsv                  Carnegie Mellon University's Pronouncing Dictionary, as the columns `word` and
                                 `phones`, with plain words only and no stress
    sms.tsv                      the SMS Spam Collection, labelled by Almeida and Gómez Hidalgo;
                                 github.com/justmarkham/pycon-2016-tutorial
    tinyshakespeare.txt          github.com/karpathy/char-rnn
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from measuring import TRAIN, print_machine, print_table, summary

sys.path.insert(0, str(TRAIN.parent))  # for tasks/

BUNDLED = ("digits", "breast_cancer.csv", "diabetes.csv")  # not in --data-dir: scikit-learn brings them
SPLIT_BY_PLACE = ("forecast", "finetune")
OPTIONAL = ("adult-train.csv", "phoneme.csv", "mammography.csv")
UNTRAINED = ["--steps", "1", "--lr", "1e-30"]  # too small to move a weight, so it scores the model as it came


@dataclass(frozen=True)
class Case:
    task: str
    data: str
    flags: str  # the columns and the protocol; never a tuned setting
    score: str
    target: float | Callable[[float], float]  # a function is given the baseline's score
    lower_is_better: bool = False
    also: tuple[str, ...] = ()  # further scores, with the same target


def two_classes(data: str, target: str) -> Case:
    return Case("tabular", data, f"--target {target}", "test/auc", lambda peer: peer, also=("test/accuracy",))


ETT_PROTOCOL = "--max-rows 14400 --val-fraction 0.2 --test-fraction 0.2 --lookback 336 --horizon 96"
CASES = {
    "housing": Case(
        "tabular", "housing.csv", "--target median_house_value", "test/rmse", lambda peer: 0.97 * peer, True
    ),
    "diamonds": Case("tabular", "diamonds.csv", "--target price", "test/rmse", lambda peer: peer, True),
    "census": two_classes("adult-train.csv", "15"),
    "phoneme": two_classes("phoneme.csv", "6"),
    "mammography": two_classes("mammography.csv", "7"),
    "wine": Case("tabular", "winequality-red.csv", "--target quality", "test/accuracy", lambda peer: peer - 0.04),
    "penguins": Case("tabular", "penguins.csv", "--target species", "test/accuracy", 0.98),
    "cancer": Case("tabular", "breast_cancer.csv", "--target target", "test/accuracy", lambda peer: peer - 0.04),
    "diabetes": Case("tabular", "diabetes.csv", "--target target", "test/rmse", lambda peer: peer, True),
    "etth1": Case("forecast", "ETTh1.csv", ETT_PROTOCOL, "test/mse", 0.372, lower_is_better=True),
    "etth2": Case("forecast", "ETTh2.csv", ETT_PROTOCOL, "test/mse", 0.277, lower_is_better=True),
    "cmudict": Case("seq2seq", "cmudict.tsv", "--source word --target phones", "test/exact_match", 0.60),
    "digits": Case("images", "digits", "", "test/accuracy", 0.98),
    "sms": Case("classify", "sms.tsv", "--text 2 --target 1", "test/macro_f1", 0.975),
    "shakespeare": Case(
        "finetune", "tinyshakespeare.txt", "", "test/loss", lambda peer: peer - 0.01, lower_is_better=True
    ),
}


def save_bundled(path: Path) -> Path:
    from sklearn import datasets

    if not path.suffix:
        return save_digits(path)
    getattr(datasets, f"load_{path.stem}")(as_frame=True).frame.to_csv(path, index=False)
    return path


def save_digits(folder: Path) -> Path:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / str(label) / f"{index:04}.png")
    return folder


def boosting(case: Case, data: Path, seed: int) -> dict[str, float]:
    """The test scores of default histogram boosting, fitted on the rows that `tabular` trains on with this seed."""
    import pandas as pd
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error

    from tasks import tabular
    from trueloop.tables.numeric import number_share, to_numbers

    target = case.flags.split()[1]
    options = tabular.Options(target=target, split_seed=seed)
    cfg = SimpleNamespace(**vars(options), data=str(data), val_fraction=0.1, test_fraction=0.1, meta=None, run_format=3)
    splits, _ = tabular.make_plan(cfg)
    numbers = {name for name in splits["train"].names if number_share(splits["train"], name) == 1}
    train_rows, test_rows = (
        pd.DataFrame(
            {
                name: to_numbers(table, name, cfg) if name in numbers else pd.Categorical(table.labels(name))
                for name in table.names
            }
        )
        for table in (splits["train"], splits["test"])
    )
    regression = case.score == "test/rmse"
    model = (HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier)(random_state=seed)
    model.fit(train_rows.drop(columns=target), train_rows[target])
    inputs, truth = test_rows.drop(columns=target), test_rows[target]
    if regression:
        return {"test/rmse": float(root_mean_squared_error(truth, model.predict(inputs)))}
    scores = {"test/accuracy": float(accuracy_score(truth, model.predict(inputs)))}
    if len(model.classes_) == 2:
        scores["test/auc"] = float(roc_auc_score(truth == model.classes_[1], model.predict_proba(inputs)[:, 1]))
    return scores


def ridge(case: Case, data: Path, seed: int) -> dict[str, float]:
    """The test error of one ridge regression for all variables, on the windows of ETT_PROTOCOL around their mean."""
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import Ridge

    values = pd.read_csv(data, index_col=0).to_numpy()
    values = (values - values[:8640].mean(0)) / values[:8640].std(0)

    def windows(start: int, end: int) -> list[np.ndarray]:
        rows = np.lib.stride_tricks.sliding_window_view(values[start:end], 336 + 96, axis=0).reshape(-1, 336 + 96)
        return np.hsplit(rows - rows[:, :336].mean(1, keepdims=True), [336])

    past, future = windows(11520 - 336, 14400)
    return {"test/mse": float(np.mean((Ridge().fit(*windows(0, 8640)).predict(past) - future) ** 2))}


def untrained(case: Case, data: Path, seed: int) -> dict[str, float]:
    return train(case, data, seed, UNTRAINED)


BASELINES = {"tabular": boosting, "forecast": ridge, "finetune": untrained}


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(case: Case, data: Path, seed: int, extra: list[str]) -> dict[str, float]:
    """The summary, with the CPU seconds of the whole command, from Python's start to its exit."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--task", case.task, "--data", str(data), *case.flags.split(), "--seed", str(seed), "--out", out]
        flags += ["--split-seed", str(seed)] * (case.task not in SPLIT_BY_PLACE)
        before = children_cpu_seconds()
        subprocess.run([sys.executable, str(TRAIN), *flags, *extra], capture_output=True, text=True, check=True)
        result = summary(Path(out)) | {"cpu": children_cpu_seconds() - before}
    print(f"{case.data}, seed {seed}: {case.score} {result[case.score]:.5g}, {result['cpu']:.0f} s", file=sys.stderr)
    return result


def measure(case: Case, data: Path, seeds: int, extra: list[str]) -> list[list[str]]:
    """A row of cells for each of the case's scores, which ends in whether the mean over seeds meets the target."""
    runs = [train(case, data, seed, extra) for seed in range(seeds)]
    splits = range(1 if case.task in SPLIT_BY_PLACE else seeds)
    peers = [BASELINES[case.task](case, data, seed) for seed in splits if case.task in BASELINES]
    cpu = f"{statistics.mean(run['cpu'] for run in runs):.0f}"
    rows = []
    for name in (case.score, *case.also):
        scores = [run[name] for run in runs]
        mean, peer = statistics.mean(scores), statistics.mean([each[name] for each in peers] or [0.0])
        bound = case.target(peer) if callable(case.target) else case.target
        met = mean <= bound if case.lower_is_better else mean >= bound
        cells = [f"`{name}`", f"{mean:.5g} ({min(scores):.5g} to {max(scores):.5g})", f"{peer:.5g}" if peers else ""]
        rows.append([*cells, cpu, f"{'≤' if case.lower_is_better else '≥'} {bound:.5g}", "met" if met else "MISSED"])
    return rows


def read_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="the folder of data files")
    parser.add_argument("--seeds", type=int, default=3, help="runs a row (default: 3)")
    names = [*CASES, *dict.fromkeys(case.task for case in CASES.values())]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    parser.add_argument("--extra", default="", help="more flags for train.py, such as --extra='--threads 1'")
    args = parser.parse_args()
    cases = [case for name, case in CASES.items() if not args.only or {name, case.task} & set(args.only)]
    cases = [case for case in cases if case.data not in OPTIONAL or (args.data_dir / case.data).is_file()]
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if absent := [
        case.data for case in cases if case.data not in BUNDLED and not (args.data_dir / case.data).is_file()
    ]:
        parser.error(f"{args.data_dir} lacks {', '.join(absent)}; add them, or choose rows with --only")
    return args, cases


def main() -> int:
    args, cases = read_arguments()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            data = save_bundled(Path(scratch, case.data)) if case.data in BUNDLED else args.data_dir / case.data
            try:
                found = measure(case, data, args.seeds, args.extra.split())
            except subprocess.CalledProcessError as error:
                print(error.stderr[-2000:], file=sys.stderr)
                found = [[""] * 5 + ["FAILED"]]
            rows += [[f"`{case.task}`", case.data, *cells] for cells in found]
    settings = f"Default settings with {args.extra}" if args.extra else "Default settings"
    print_machine("scikit-learn")
    print(f"{settings}; seeds 0 to {args.seeds - 1}.\n")
    header = ["Task", "Data", "Score", "Mean (range)", "Baseline", "CPU seconds", "Target", "Result"]
    print_table(header, rows)
    return 0 if all(row[-1] == "met" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
