"""Train one GPT on the same tokens under DDP and each strategy, and write a table and a plot.

    python benchmarks/compare_strategies.py --data tinyshakespeare.txt

The settings are in strategies.yaml. Time on a slow link is measured on a short run of each method, between
network namespaces; where those cannot be made, it is computed from the bytes and labelled so.
"""

import argparse
import csv
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import slow_link
import yaml
from measuring import ROOT, launcher, print_machine, summary, timed

PROCESSES, MBIT = 4, 100
TIMED_STEPS, UNTIMED_STEPS = 100, 50  # the untimed ones warm up
BASELINE = "ddp"
MARKS = re.compile(r"(<!-- results.*?-->\n).*?(<!-- end of results -->)", re.DOTALL)


@dataclass
class Result:
    name: str
    losses: np.ndarray  # of best/, on the whole validation split; one for each seed
    curve: np.ndarray  # the probes' loss, averaged over the seeds; the next three are at the same probes
    tokens: np.ndarray
    sent: np.ndarray
    seconds: np.ndarray


def flags_of(settings: dict) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def train_all(starter: list, runs: list[dict], folder: Path) -> None:
    """All runs in the same processes, since starting them takes seconds."""
    (folder / "runs.json").write_text(json.dumps([flags_of(settings) for settings in runs]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    seconds, _ = timed([*starter, ROOT / "tests/many_runs.py", folder / "runs.json"], env=environment)
    print(f"{len(runs)} runs took {seconds:.0f} s", flush=True)


def history(out: Path) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    with (out / "history.csv").open() as file:
        for row in csv.DictReader(file):
            curves[row["name"]][int(row["step"])] = float(row["value"])
    return curves


def seconds_per_update(out: Path) -> float:
    """Without probes, and without the first updates."""
    curves = history(out)
    steps = [0, *curves["perf/train_seconds"]]
    seconds = np.cumsum(
        [sum(curves[f"perf/{part}_seconds"].get(step, 0) for part in ("data", "train")) for step in steps]
    )
    start = min(len(steps) - 2, int(np.searchsorted(steps, UNTIMED_STEPS)))
    return float(np.diff(seconds[[start, -1]])[0] / (steps[-1] - steps[start]))


def collect(name: str, outs: list[Path], shaped: Path | None) -> Result:
    summaries = [summary(out) for out in outs]
    assert {each["processes"] for each in summaries} == {PROCESSES}
    curves = [history(out) for out in outs]
    steps = np.array(sorted(curves[0]["val/loss"])[1:])

    def at_probes(name: str) -> np.ndarray:
        return np.mean([[curve[name][step] for step in steps] for curve in curves], axis=0)

    sent = 4.0 * summaries[0]["parameters"] * steps if name == BASELINE else at_probes("comm/bytes")
    if shaped:
        seconds = steps * seconds_per_update(shaped)
    else:
        on_wire = PROCESSES - 1 if name == "demo" else 2 * (PROCESSES - 1) / PROCESSES  # all-gather or all-reduce
        seconds = steps * np.mean([seconds_per_update(out) for out in outs]) + sent * on_wire * 8 / (MBIT * 1e6)
    losses = np.array([each["val/loss"] for each in summaries])
    return Result(name, losses, at_probes("val/loss"), at_probes("train/count"), sent, seconds)


def table(results: list[Result], how: str) -> str:
    [base] = [result for result in results if result.name == BASELINE]
    lines = [f"| Method | Validation loss | Against DDP | MB sent | Fewer bytes | Seconds at {MBIT} Mbit/s, {how} |"]
    lines += ["|---|---|---|---|---|---|"]
    for result in results:
        loss, spread = result.losses.mean(), result.losses.std(ddof=min(1, len(result.losses) - 1))
        cells = [result.name, f"{loss:.4f} ± {spread:.4f}", f"{loss / base.losses.mean() - 1:+.2%}"]
        cells += [f"{result.sent[-1] / 1e6:.2f}", f"{base.sent[-1] / result.sent[-1]:.1f}x"]
        lines += [f"| {' | '.join(cells)} | {result.seconds[-1]:.1f} |"]
    return "\n".join(lines)


def plot(results: list[Result], how: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    labels = {"tokens": "tokens", "sent": "bytes sent by a process", "seconds": f"seconds at {MBIT} Mbit/s ({how})"}
    for panel, (field, label) in zip(panels, labels.items(), strict=True):
        for result in results:
            style = {"color": "black", "linestyle": "--"} if result.name == BASELINE else {}
            panel.plot(getattr(result, field), result.curve, marker=".", label=result.name, **style)
        panel.set(xlabel=label, xscale="log" if field == "sent" else "linear")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("validation loss at the probes")
    panels[0].legend()
    figure.savefig(path, dpi=110)


def compare(options: argparse.Namespace, folder: Path) -> None:
    settings = yaml.safe_load(Path(__file__).with_name("strategies.yaml").read_text())
    common = settings["common"] | {"data": options.data.resolve()} | ({"steps": options.steps} if options.steps else {})
    methods = {name: common | own for name, own in settings["methods"].items()}
    outs = {name: [folder / f"{name}-{seed}" for seed in range(options.seeds)] for name in methods}
    runs = [methods[name] | {"seed": seed, "out": out} for name in methods for seed, out in enumerate(outs[name])]
    train_all(launcher(PROCESSES), runs, folder)

    shaped = {name: folder / f"{name}-shaped" for name in methods} if slow_link.available() else {}
    if shaped:
        short = {"stop_at": min(UNTIMED_STEPS + TIMED_STEPS, common["steps"] - 1), "eval_every": 0}
        runs = [methods[name] | short | {"out": out} for name, out in shaped.items()]
        train_all(slow_link.command(PROCESSES, MBIT, sys.executable), runs, folder)
    results = [collect(name, outs[name], shaped.get(name)) for name in methods]

    how = "measured" if shaped else "computed"
    source = (
        f"the speed of about {TIMED_STEPS} updates between network namespaces shaped by `tc`, scaled to the whole run"
    )
    source = source if shaped else "the time on one machine, plus the bytes on the wire at the link's speed"
    text = f"{table(results, how)}\n\n![Validation loss against tokens, bytes and time](strategies.png)\n\n"
    text += f"{PROCESSES} processes on {os.cpu_count()} CPU cores, {results[0].tokens[-1]:,.0f} tokens. "
    text += f"The best weights' loss on the whole validation split: mean and deviation of {options.seeds} seeds.\n"
    text += f"MB are one process's payload. Seconds are {source}.\n"
    print(text)
    options.docs.mkdir(parents=True, exist_ok=True)
    plot(results, how, options.docs / "strategies.png")
    page = MARKS.sub(lambda marks: marks[1] + text + marks[2], (ROOT / "docs/strategies.md").read_text("utf-8"))
    (options.docs / "strategies.md").write_text(page, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="another length than the tuned one")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="where strategies.md and the plot go")
    parser.add_argument("--runs", type=Path, help="keep the run folders here; finished runs in it are reused")
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"there is no file {options.data}")
    if options.seeds < 1:
        parser.error("--seeds must be above 0")
    if options.steps is not None and options.steps <= TIMED_STEPS:
        parser.error(f"--steps must be above {TIMED_STEPS}, so that whole rounds can be timed")
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.runs or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        compare(options, folder)


if __name__ == "__main__":
    main()
