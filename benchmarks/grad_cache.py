"""The memory of a contrastive loss over 4,096 rows in micro-batches of 128, beside 128 rows and all at once.

Each run takes three updates of clip_task.py. The model's activations are those of one micro-batch. The loss's own
4,096 x 4,096 logits still take 64 MB, four times over with their softmax and gradients.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import BENCHMARKS, TRAIN, curve, print_machine, print_table, timed

LAYOUTS = [(128, 128), (4096, 128), (4096, 4096)]  # rows a batch, and rows a micro-batch


def measure(batch_size: int, micro_batch_size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        flags = ["--batch-size", batch_size, "--micro-batch-size", micro_batch_size, "--out", out]
        timed([sys.executable, TRAIN, "--task", BENCHMARKS / "clip_task.py", *flags])
        memory = max(curve(out, "perf/peak_memory_mb"))
        speed = statistics.median(curve(out, "perf/rows_per_second"))
        return [f"{memory:,.0f}", f"{speed:,.0f}", f"{curve(out, 'train/loss')[-1]:.5f}"]


def main() -> None:
    print_machine()
    rows = [[*layout, *measure(*layout)] for layout in LAYOUTS]
    print_table(["Rows a batch", "Rows a micro-batch", "Peak MB", "Rows a second", "Loss of the third update"], rows)


if __name__ == "__main__":
    main()
