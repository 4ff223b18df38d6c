"""From the command line to a call of the script's `train`, in processes that start and end cleanly."""

import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from trueloop.base import errors, mapped, opened
from trueloop.cli import saved_runs
from trueloop.cli.check import check
from trueloop.cli.going_back import Driver
from trueloop.cli.recording import Recording
from trueloop.cli.start import processes
from trueloop.config.invocation import shards_weights, trains
from trueloop.config.resolve import resolve
from trueloop.forward.modes import noting_eval
from trueloop.loading.batches import Batches
from trueloop.messages import start_logging
from trueloop.processes import here
from trueloop.settings import Settings


def launch(train: Callable, probe: Callable, config: type[Settings], argv: list[str] | None = None) -> Any:
    """Returns train(task, cfg). Without `argv` it reads the command line, and turns a refusal into one `error:` line.

    It ends the process group once `train` has returned, when DDP has gone with its locals.
    """
    if argv is None:
        return errors.command_line(lambda words: launch(train, probe, config, words), update_of)
    here.started = time.monotonic()
    start_logging()
    task, cfg = resolve(list(map(str, argv)), config, probe=probe)
    common = cfg.invocation.common
    if common.check and not Recording.way:  # which is set within the check's own runs
        return check(sys.modules[config.__module__], list(map(str, argv)), cfg)
    driver = Driver(partial(run, train), config, task, cfg)
    if common.replay:
        return driver.replay()
    return driver.branch() if common.branch and trains(cfg) else run(train, task, cfg)


def run(train: Callable, task: Any, cfg: Settings) -> Any:
    with processes(cfg), opened.watching(task):
        task.build_model = noting_eval()(task.build_model)
        if shards_weights(cfg):
            task.build_model = mapped.in_files()(task.build_model)
        return train(task, cfg) if trains(cfg) else saved_runs.use(task, cfg, cfg.invocation.probe)


def update_of(error: Exception) -> int:
    """The update in which a run failed: from 1, and 0 before the first. It lasts until the next batch is asked for.

    It is read from the error's frames. `cfg.step` would not do: it moves on in mid-update, and --cuda-graphs hides it.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_taking = any(frame.f_code is Batches.take.__code__ for frame in frames)
    for frame in frames:
        for value in frame.f_locals.values():
            if type(value) is Batches and hasattr(value, "place"):  # it has none until the data is loaded
                return value.place.step + is_taking
    return 0
