"""--profile: a trace of a few updates, in profile/rank<N>.json of the run folder, for ui.perfetto.dev.

The ranges `data`, `train`, `eval`, `save`, `forward` and `optimizer` are NVTX ranges too, for Nsight Systems.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from trueloop.messages import log
from trueloop.state import Run
from trueloop.timing import Timer

SKIPPED_UPDATES, TRACED_UPDATES = 3, 5  # the first updates compile and allocate


class Tracer(Timer):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        run.cleanup.callback(self.close)
        self.path = run.out / "profile" / f"rank{run.rank}.json"
        self.nvtx = run.device.type == "cuda"
        self.range = ExitStack()
        self.profiler: Any = None
        self.first_step: int | None = None
        run.compute = self.within("forward", run.compute)
        run.step_optimizer = self.within("optimizer", run.step_optimizer)

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        with torch.profiler.record_function(name), torch.cuda.nvtx.range(name) if self.nvtx else nullcontext():
            yield

    def within(self, name: str, function: Callable) -> Callable:
        return self.named(name)(function)

    def enter(self, phase: str) -> None:
        self.range.close()
        if phase == "data":  # an update begins
            self.start_or_stop(self.run)
        self.range.enter_context(self.named(phase))
        super().enter(phase)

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
        self.range.close()
        if self.profiler:
            self.profiler.stop()
            self.path.parent.mkdir(exist_ok=True)
            self.profiler.export_chrome_trace(str(self.path))
            self.profiler = None
            log.info(f"the trace is in {self.path}")
