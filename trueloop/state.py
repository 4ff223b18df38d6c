"""What the parts of a run share."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TextIO

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from typing_extensions import TypeVar

from trueloop.seeding import CPU
from trueloop.settings import Settings

if TYPE_CHECKING:
    from trueloop.checkpoints import Saver
    from trueloop.data import Source
    from trueloop.ema import Average
    from trueloop.extras.auto_micro_batch import BackOff
    from trueloop.meter import LossScale, Meter
    from trueloop.model import TaskModule
    from trueloop.model_state import ModelState
    from trueloop.replicas.rounds import Replicas
    from trueloop.schedules import Schedule
    from trueloop.stopping import StopRequests
    from trueloop.timing import Timer

Totals = dict[str, Any]  # name -> (sum, count), or a value for each row; names led by "_" are not logged
Passes = list[tuple[Any, int]]  # one process's part of a batch: (micro-batch, how many of its rows count)
C = TypeVar("C", bound=Settings, default=Settings, covariant=True)


@dataclass
class Progress:
    """All that a checkpoint holds beside tensors. Row order and noise need no state: see `reseed`."""

    step: int = 0
    so_far: Totals = field(default_factory=dict)  # rows, loss counts and skipped updates
    window: Totals = field(default_factory=dict)  # training totals since the last log row
    logged_at: int = 0
    logged_loss: float | None = None
    history_bytes: int = 0
    loss_scale: float = 1.0
    skipped_in_a_row: int = 0
    ema_updates: int = 0
    best_score: float = math.inf  # negated if higher is better
    probes_since_best: int = 0
    warnings: list[str] = field(default_factory=list)
    extras: dict = field(default_factory=dict)  # for schedules, extras and strategies


@dataclass(eq=False, repr=False)
class Run(Generic[C]):
    """`main` fills it in from top to bottom."""

    # From the command line.
    cfg: C
    common: Settings  # trueloop's own settings, even where a user's field has taken the name of one
    files: dict[str, Any]  # the task, the strategy, and the extras that add flags
    settings: dict[str, Any]  # as resolved, for config.json
    shaping: dict[str, Any]  # those that shape the result
    given: set[str]  # the names of those that the user gave
    own_settings: set[str]  # the names of those that the user's code declares
    format: int  # of the run folder when this run began, which decides its defaults
    out: Path = field(init=False)
    code: dict[str, Any] = field(init=False)  # hashes of the user's code
    warnings: list[str] = field(default_factory=list)
    cleanup: ExitStack = field(default_factory=ExitStack)
    started: float = field(default_factory=time.monotonic)

    # The processes.
    accelerator: Accelerator = field(init=False)
    device: torch.device = CPU
    rank: int = 0
    processes: int = 1
    group: Any = None  # carries `gather`, over gloo; None for a lone process
    writer_group: Any = None  # carries the background writer's messages

    # The data.
    splits: dict[str, Any] = field(init=False)
    meta: dict = field(init=False)
    source: "Source | None" = None  # where batches come from, if not from the shuffled train split
    epoch: tuple[int, Any, Any] | None = None  # the current one's number, split and order of rows
    micro_rows: int = field(init=False)  # most rows a pass
    steps_per_epoch: Any = field(init=False)  # infinite for a stream
    total_steps: int = field(init=False)

    # The model.
    model: nn.Module = field(init=False)  # as the task built it
    identity: dict[str, Any] = field(init=False)  # the content of config.json
    model_state: "ModelState" = field(init=False)
    parameters: list[nn.Parameter] = field(init=False)  # those that were trainable at the start
    caller: "TaskModule" = field(init=False)
    compute: Callable[[nn.Module, Any], Totals] = field(init=False)  # the task's run_batch, checked
    prepared: Any = field(init=False)  # `caller` under DDP or FSDP, and autocast
    mesh: Any = None  # FSDP's
    back_off: "BackOff | None" = None

    # The update.
    optimizer: Any = field(init=False)
    schedule: "Schedule" = field(init=False)
    ema: "Average" = field(init=False)
    strategy: "Replicas | None" = None
    step_optimizer: Callable[[Tensor, Tensor], None] = field(init=False)

    # The loop.
    progress: Progress = field(default_factory=Progress)
    resumed: bool = False
    loss_scale: "LossScale" = field(init=False)
    meter: "Meter" = field(init=False)
    timer: "Timer" = field(init=False)
    saver: "Saver" = field(init=False)
    stop_requests: "StopRequests" = field(init=False)
    history: TextIO | None = None  # history.csv, on the main process

    @property
    def task(self) -> Any:
        return self.files["task"]

    # Each update asks these two, and a module is slow to say that it lacks a name.
    @cached_property
    def has_learning_rate(self) -> bool:
        return hasattr(self.task, "learning_rate")

    @cached_property
    def has_batch_loss(self) -> bool:
        return hasattr(self.task, "batch_loss")

    @property
    def trains(self) -> bool:
        return not self.cfg.evaluate and self.cfg.predict is None

    @property
    def sharded(self) -> bool:
        return self.cfg.parallel == "fsdp" and self.processes > 1

    @property
    def averaged_over(self) -> int:
        """The number of processes that share one gradient."""
        return 1 if self.cfg.strategy else self.processes

    def passes_for(self, rows: int) -> int:
        """Into how many passes a process cuts this many rows."""
        if asked := self.common.gradient_accumulation_steps:
            return min(asked, rows)
        return math.ceil(rows / self.micro_rows)

    def probe_is_due(self) -> bool:
        every, step = self.cfg.eval_every, self.progress.step
        return bool(every and (step % every == 0 or step == self.total_steps))

    def adopt(self, **settings: Any) -> None:
        """Settings that follow from the data. They are recorded like any other, so a resume must have the same."""
        vars(self.cfg).update(settings)
        self.settings |= settings
        self.shaping |= {name: value for name, value in settings.items() if name in self.shaping}

    def tell(self, **facts: Any) -> None:
        """Put facts on `cfg` for the task to read, unless it has settings of those names."""
        for name, value in facts.items():
            if name not in self.own_settings and not (name == "step" and self.cfg.cuda_graphs):
                setattr(self.cfg, name, value)
