"""How cost grows with the length of a run, the step of a resume, and the number of processes.

The first two use mlp_task.py: one run of each length, and five resumes at each step, which are timed without imports.
The last uses the default GPT, with a core for each process or thread.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import BENCHMARKS, TRAIN, curve, launcher, print_machine, print_table, ratios, spread, summary, timed

import train

MLP = ["--task", str(BENCHMARKS / "mlp_task.py"), "--threads", "1"]
STREAM = ["--task", str(BENCHMARKS / "stream_task.py"), "--threads", "1"]
ROUNDS = 2


def microseconds_an_update(out: Path) -> float:
    phases = ("data", "train", "eval", "save")
    return 1e6 * sum(sum(curve(out, f"perf/{phase}_seconds")) for phase in phases) / summary(out)["step"]


def longer_runs(folder: Path) -> None:
    """With the same number of updates between probes and between checkpoints in both."""
    rows = []
    for steps in (10_000, 100_000):
        out = folder / f"steps-{steps}"
        flags = f"--steps {steps} --eval-every 1000 --checkpoint-every 1000".split()
        timed([sys.executable, TRAIN, *MLP, *flags, "--out", out])
        rows.append([f"{steps:,}", round(microseconds_an_update(out)), round(curve(out, "perf/peak_memory_mb")[-1])])
    print_table(["Updates", "µs an update", "Peak memory, MB"], rows)


def run_to(out: Path, step: int, task: list[str]) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        train.main([*task, "--steps", "2000000", "--out", str(out), "--stop-at", str(step)])
    return time.perf_counter() - start


def late_resumes(folder: Path) -> None:
    rows = []
    for name, task in {"rows in memory": MLP, "a stream of `datasets`": STREAM}.items():
        seconds: dict[int, list[float]] = {100: [], 100_000: []}
        for step in seconds:
            run_to(folder / f"{name}-{step}", step, task)
        for more in range(1, 6):
            for step, found in seconds.items():
                found.append(run_to(folder / f"{name}-{step}", step + more, task))
        rows.append(
            [name, *(spread(found, 3) for found in seconds.values()), spread(ratios(*[*seconds.values()][::-1]))]
        )
    print_table(["Seconds to resume, update once and save", "At update 100", "At 100,000", "Ratio"], rows)


def more_cores(folder: Path) -> None:
    layouts = {"one process, one core": (1, "--threads 1"), "one process, by default": (1, "")}
    layouts["two processes, one core each"] = 2, "--threads 1"
    layouts["the same, with --deterministic"] = 2, "--threads 1 --deterministic --micro-batch-size 16"
    layouts["and in four micro-batches"] = 2, "--threads 1 --deterministic --micro-batch-size 8"
    speeds: dict[str, list[float]] = {name: [] for name in layouts}
    for number in range(ROUNDS):
        for index, (name, (processes, flags)) in enumerate(layouts.items()):
            out = folder / f"cores-{number}-{index}"
            flags += " --steps 40 --log-every 5 --eval-every 0 --checkpoint-every 0 --val-fraction 0 --test-fraction 0"
            timed([*launcher(processes), TRAIN, *flags.split(), "--out", out])
            assert summary(out)["processes"] == processes
            speeds[name].append(statistics.median(curve(out, "perf/count_per_second")))
    alone = speeds["one process, one core"]
    rows = [[name, spread(found, 0), spread(ratios(found, alone))] for name, found in speeds.items()]
    print_table(["Default GPT", "Tokens a second", "Speed-up"], rows)
    *_, plain, two_pieces, four_pieces = speeds.values()
    costs = [spread(ratios(plain, ordered)) for ordered in (two_pieces, four_pieces)]
    print(f"Under --deterministic an update takes {costs[0]} times as long, and in four micro-batches {costs[1]}\n")


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (longer_runs, late_resumes, more_cores):
            measure(Path(scratch))
