"""Train one GPT on the same tokens under DDP and each strategy, and write the tables and the plot of the docs.

    python benchmarks/compare_strategies.py --data tinyshakespeare.txt

The settings are in strategies.yaml. Some methods train on Python's own source too, for which nothing was tuned.
With --link, a short run of each method is timed between network namespaces; that needs a quiet Linux machine.

The GPT has 2 layers of width 120, and takes updates of 32 x 32 bytes with Muon. A loss is that of the final weights on
the whole validation split. A strategy without flags has its defaults. DDP's payload is its fp32 gradients.

The settings were tuned on the validation split, with a seed that the benchmark does not use. DDP's were tuned on this
model, and those of SparseLoCo and DiLoCo on one of width 64. The other strategies' rates are estimates from one of
width 32, so they may have more to give.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import slow_link
import yaml
from measuring import ROOT, curve, launcher, print_machine, summary, timed

PROCESSES, MBIT = 4, 100
TIMED_STEPS = 256  # whole rounds of the method that syncs least
GATHERING = ("demo", "sparseloco")  # the others all-reduce, or cost the link what that does
BASELINE = "ddp"
MARKS = re.compile(r"(<!-- results.*?-->\n).*?(<!-- end of results -->)", re.DOTALL)


@dataclass
class Result:
    name: str  # the strategy, and any flags that leave its defaults
    losses: np.ndarray  # of the final weights, on the whole validation split; one for each seed
    payload: float  # bytes of one process

    @property
    def strategy(self) -> str:
        return self.name.split()[0]

    @property
    def wire(self) -> float:
        """The bytes that leave one machine."""
        return self.payload * (PROCESSES - 1) * (1 if self.strategy in GATHERING else 2 / PROCESSES)

    def excess(self, base: "Result") -> float:
        return self.losses.mean() / base.losses.mean() - 1


def train_all(starter: list, methods: dict[str, dict], seeds: int, folder: Path) -> dict[str, list[Path]]:
    """Returns each method's run folders. All runs share their processes, since starting them takes seconds."""
    outs: dict[str, list[Path]] = {name: [] for name in methods}
    runs = []
    for seed in range(seeds):
        for name, settings in methods.items():
            outs[name].append(folder / re.sub(r"[ -]+", "-", f"{name} seed {seed}"))
            strategy = [] if name == BASELINE else ["--strategy", *name.split()]
            flags = [f"--{flag}={value}" for flag, value in settings.items()]
            runs.append([*flags, *strategy, f"--seed={seed}", f"--out={outs[name][-1]}"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "runs.json").write_text(json.dumps([str(ROOT / "train.py"), runs]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    seconds, _ = timed([*starter, ROOT / "tests/many_runs.py", folder / "runs.json"], env=environment)
    print(f"{len(runs)} runs took {seconds:.0f} s", flush=True)
    return outs


def collect(name: str, outs: list[Path]) -> Result:
    summaries = [summary(out) for out in outs]
    assert {(each["processes"], each["status"]) for each in summaries} == {(PROCESSES, "finished")}
    gradients = 4 * summaries[0]["parameters"] * summaries[0]["step"]
    payload = gradients if name == BASELINE else curve(outs[0], "comm/bytes")[-1]
    return Result(name, np.array([each["val/loss"] for each in summaries]), payload)


def compare(methods: dict[str, dict], seeds: int, folder: Path) -> dict[str, Result]:
    return {name: collect(name, outs) for name, outs in train_all(launcher(PROCESSES), methods, seeds, folder).items()}


def time_on_a_slow_link(methods: dict[str, dict], folder: Path) -> dict[str, float]:
    """Milliseconds an update."""
    short = {name: settings | {"steps": TIMED_STEPS, "restart": True} for name, settings in methods.items()}
    outs = train_all(slow_link.command(PROCESSES, MBIT, sys.executable), short, 1, folder)
    return {name: 1000 * sum(curve(out, "perf/train_seconds")) / TIMED_STEPS for name, [out] in outs.items()}


def table(results: dict[str, Result], times: dict[str, float]) -> str:
    base = results[BASELINE]
    header = ["Method", "Validation loss", "Against DDP", "MB sent", "Fewer bytes", "Fewer on the wire"]
    header += [f"ms an update at {MBIT} Mbit/s"] if times else []
    rows = [header, ["---"] * len(header)]
    for name, result in results.items():
        spread = f" ± {result.losses.std(ddof=1):.4f}" if len(result.losses) > 1 else ""
        cells = [f"`{name}`", f"{result.losses.mean():.4f}{spread}", f"{result.excess(base):+.1%}"]
        cells += [f"{result.payload / 1e6:,.1f}", f"{base.payload / result.payload:,.0f}x"]
        cells += [f"{base.wire / result.wire:,.0f}x"]
        rows.append(cells + ([f"{times[name]:.0f}"] if times else []))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    base, figure = results[BASELINE], Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    strategies = dict.fromkeys(result.strategy for result in results.values() if result is not base)
    for panel, (field, label) in zip(panels, {"payload": "as payload", "wire": "on the wire"}.items(), strict=True):
        for strategy in strategies:
            own = [result for result in results.values() if result.strategy == strategy]
            points = sorted((getattr(base, field) / getattr(each, field), 100 * each.excess(base)) for each in own)
            panel.plot(*zip(*points, strict=True), "o-" if len(points) > 1 else "s", label=strategy)
        panel.axhline(0, color="black", linestyle="--", label=BASELINE)
        panel.set(xlabel=f"times fewer bytes than DDP, {label}", xscale="log")
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.set_xticks([10, 20, 50, 100, 200, 500, 1000])
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("validation loss above DDP's, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)


def write_docs(options: argparse.Namespace, folder: Path) -> None:
    settings = yaml.safe_load(Path(__file__).with_name("strategies.yaml").read_text())
    common = settings["common"] | ({"steps": options.steps} if options.steps else {})
    methods = {name: common | own for name, own in settings["methods"].items()}
    on_text = {name: own | {"data": options.data.resolve()} for name, own in methods.items()}
    on_source = {name: methods[name] | settings["source"]["common"] for name in settings["source"]["methods"]}
    tuned = compare(on_text, options.seeds, folder / "text")
    untuned = compare(on_source, options.seeds, folder / "source")
    times = time_on_a_slow_link(on_text, folder / "link") if options.link else {}

    text = f"{table(tuned, times)}\n\n![Validation loss against bytes](strategies.png)\n\n"
    text += f"The same settings on Python's own source, for which nothing was tuned:\n\n{table(untuned, {})}\n\n"
    text += f"Each loss is {f'the mean of {options.seeds} seeds' if options.seeds > 1 else 'of one seed'}.\n"
    print(text)
    options.docs.mkdir(parents=True, exist_ok=True)
    plot(tuned, options.docs / "strategies.png")
    page = MARKS.sub(lambda marks: marks[1] + text + marks[2], (ROOT / "docs/strategies.md").read_text("utf-8"))
    (options.docs / "strategies.md").write_text(page, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="another length than the tuned one")
    parser.add_argument("--link", action="store_true", help=f"also time each method at {MBIT} Mbit/s")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="where strategies.md and the plot go")
    parser.add_argument("--runs", type=Path, help="keep the run folders here; finished runs in it are reused")
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"there is no file {options.data}")
    if options.seeds < 1:
        parser.error("--seeds must be above 0")
    if options.link and not slow_link.available():
        parser.error("--link needs unshare, nsenter, ip and tc, and the right to make network namespaces")
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        write_docs(options, (options.runs or Path(scratch)).resolve())


if __name__ == "__main__":
    main()
