"""--profile: a trace of a few updates, in profile/rank<N>.json of the run folder, for ui.perfetto.dev.

The ranges `data`, `train`, `eval`, `save`, `forward` and `optimizer` are NVTX ranges too, for Nsight Systems.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from train import Run, enter_phase, log

SKIPPED_UPDATES, TRACED_UPDATES = 3, 5  # the first updates compile and allocate


def attach(run: Run) -> None:
    tracer = Tracer(run)
    run.enter_phase = tracer.enter_phase
    run.compute = tracer.within("forward", run.compute)
    run.optimizer.step = tracer.within("optimizer", run.optimizer.step)
    run.cleanup.callback(tracer.close)


class Tracer:
    def __init__(self, run: Run) -> None:
        self.path = run.out / "profile" / f"rank{run.cfg.rank}.json"
        self.nvtx = run.device.type == "cuda"
        self.phase = ExitStack()
        self.profiler: Any = None
        self.first_step: int | None = None

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        with torch.profiler.record_function(name), torch.cuda.nvtx.range(name) if self.nvtx else nullcontext():
            yield

    def within(self, name: str, function: Callable) -> Callable:
        return self.named(name)(function)

    def enter_phase(self, run: Run, phase: str) -> None:
        self.phase.close()
        if phase == "data":  # an update begins
            self.start_or_stop(run)
        self.phase.enter_context(self.named(phase))
        enter_phase(run, phase)

    def start_or_stop(self, run: Run) -> None:
        step = run.progress.step
        if self.first_step is None:
            last = min(run.total_steps, run.cfg.stop_at or run.total_steps)
            self.first_step = max(step, min(step + SKIPPED_UPDATES, last - TRACED_UPDATES))
        if step == self.first_step:
            self.profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self.profiler.start()
        elif step == self.first_step + TRACED_UPDATES:
            self.close()

    def close(self) -> None:
        self.phase.close()
        if self.profiler:
            self.profiler.stop()
            self.path.parent.mkdir(exist_ok=True)
            self.profiler.export_chrome_trace(str(self.path))
            self.profiler = None
            log.info(f"the trace is in {self.path}")
