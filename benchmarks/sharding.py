"""On a GPT of 100M weights and four processes: the most memory that any process holds during a whole run.

The run builds the model, probes, saves checkpoints, stops, resumes, writes best/ and final/, and scores them.
It reads /proc, and so needs Linux.

A figure is what a process holds above a tiny run's. ZeRO is measured too. Resident memory also counts the pages of
mapped files, in which a checkpoint's copy of the state lies under FSDP on a CPU. With a GPU it lies in pinned memory.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import TRAIN, curve, launcher, print_machine, print_table, summary

PROCESSES = 4
FLAGS = "--context 8 --batch-size 4 --steps 4 --eval-every 2 --probe-rows 4 --checkpoint-every 2 --keep 1 --log-every 1"
FLAGS += " --val-fraction 0.01 --test-fraction 0.01 --new-tokens 2"
MODELS = {"tiny": "--layers 8 --width 16", "large": "--layers 8 --width 1024"}
OPTIMIZERS = {"SGD": "--optimizer sgd --momentum 0", "AdamW": "--optimizer adamw"}
KINDS = {"private": "RssAnon", "resident": "VmHWM"}  # the second has the pages of mapped files too


def peaks_of(command: list) -> dict[str, int]:
    """In MB, of the training process that holds most. It looks about 200 times a second."""
    peaks = dict.fromkeys(KINDS, 0)
    with tempfile.TemporaryFile("w+") as said:
        launched = psutil.Popen(list(map(str, command)), stdout=said, stderr=subprocess.STDOUT)
        workers: list[psutil.Process] = []
        while launched.poll() is None:
            with suppress(psutil.Error, OSError):
                workers = workers if len(workers) == PROCESSES else launched.children()
                for status in [Path(f"/proc/{worker.pid}/status").read_text() for worker in workers]:
                    for kind, field in KINDS.items():
                        peaks[kind] = max([peaks[kind], *map(int, re.findall(rf"{field}:\s*(\d+)", status))])
            time.sleep(0.005)
        if launched.returncode:
            said.seek(0)
            sys.exit(said.read()[-3000:])
    return {kind: round(kibibytes * 1024 / 1e6) for kind, kibibytes in peaks.items()}


def whole_run(*flags: str) -> tuple[dict[str, int], float]:
    """Its peaks, and the seconds for which its last save held up training."""
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "text.txt"), Path(folder, "run")
        data.write_text(" ".join(map(str, range(1500))))
        command = [*launcher(PROCESSES), TRAIN, *" ".join([FLAGS, *flags]).split(), "--data", data, "--out", out]
        legs = [peaks_of([*command, "--stop-at", 3]), peaks_of(command)]
        assert (summary(out)["processes"], summary(out)["status"]) == (PROCESSES, "finished")
        return {kind: max(leg[kind] for leg in legs) for kind in KINDS}, max(curve(out, "perf/save_seconds"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", default=["ddp", "zero", "fsdp"])
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=list(OPTIMIZERS))
    args = parser.parse_args()
    print_machine()
    rows = []
    for layout in args.layouts:
        tiny, _ = whole_run(MODELS["tiny"], OPTIMIZERS["AdamW"], f"--parallel {layout}")
        for optimizer in args.optimizers:
            large, held = whole_run(MODELS["large"], OPTIMIZERS[optimizer], f"--parallel {layout}")
            rows.append([layout, optimizer, *(large[kind] - tiny[kind] for kind in KINDS), f"{held:.1f}"])
    print_table(["Layout", "Optimizer", "Private MB above a tiny run's", "Resident MB above", "A save holds, s"], rows)


if __name__ == "__main__":
    main()
