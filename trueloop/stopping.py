"""Requests to stop or to save, from signals, a STOP file or the clock, and how all processes agree on them."""

import os
import signal
import socket
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from trueloop import errors
from trueloop.messages import log
from trueloop.state import Run

LOOK_SECONDS = 0.01  # between looks for the STOP file, which on a shared disk are slow
ECHO_SECONDS = 1  # under a launcher, one Ctrl-C arrives twice


class StopRequests:
    """After `poll`, `stop` and `save` are the same on all processes."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.stop = False
        self.save = False
        self.signals = Signals(run)
        self.stop_file = str(run.out / "STOP")
        self.saw_stop_file = False
        self.next_look = 0.0
        self.asking: tuple[Any, torch.Tensor] | None = None
        if run.group and not run.strategy:
            self.ask_others()

    def poll(self) -> None:
        """Requests travel while the next update runs, so that no update waits for them."""
        if self.asking:
            work, answers = self.asking
            work.wait()
            self.stop, self.save = map(bool, answers.numpy())
            self.ask_others()
        elif self.run.strategy:
            self.stop, self.save = self.run.strategy.requests
        else:
            self.stop, self.save = self.wants_to_stop(), self.wants_to_save()

    def ask_others(self) -> None:
        answers = torch.tensor([self.wants_to_stop(), self.wants_to_save() and not self.save], dtype=torch.int32)
        self.asking = dist.all_reduce(answers, dist.ReduceOp.MAX, self.run.group, async_op=True), answers

    def wants_to_stop(self) -> bool:
        minutes = self.run.cfg.max_minutes
        late = minutes is not None and time.monotonic() - self.run.started > 60 * minutes
        return self.signals.caught or late or self.sees_stop_file()

    def sees_stop_file(self) -> bool:
        if self.run.rank == 0 and not self.saw_stop_file and time.monotonic() >= self.next_look:
            self.next_look = time.monotonic() + LOOK_SECONDS
            self.saw_stop_file = os.access(self.stop_file, os.F_OK)
            if self.saw_stop_file:
                log.info(f"stopping, since there is a file {self.stop_file}; it is removed once the run has saved")
        return self.saw_stop_file

    def wants_to_save(self) -> bool:
        return 0 < 60 * self.run.cfg.checkpoint_minutes < time.monotonic() - self.run.saver.saved_at


class Signals:
    """SIGTERM or a first Ctrl-C asks for a checkpoint and a clean exit. A later Ctrl-C ends the run at once."""

    def __init__(self, run: Run) -> None:
        self.caught = False
        self.first_at: float | None = None
        if threading.current_thread() is not threading.main_thread():  # which alone may catch signals
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            run.cleanup.callback(signal.signal, number, signal.signal(number, self.catch))
        if not errors.in_a_notebook():
            self.listen(run)

    def catch(self, number: int, _: Any) -> None:
        self.caught = True
        if errors.in_a_notebook() and self.insists(number):
            raise KeyboardInterrupt

    def listen(self, run: Run) -> None:
        """A thread hears of signals even while the main one hangs in a kernel or a collective."""
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        run.cleanup.enter_context(theirs)
        run.cleanup.callback(theirs.shutdown, socket.SHUT_WR)  # loader workers hold copies, so closing is not enough
        run.cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))

        def watch() -> None:
            with ours:
                while received := ours.recv(1):
                    if received[0] in (signal.SIGINT, signal.SIGTERM) and self.insists(received[0]):
                        log.info("ended at once; the same command goes on from the last checkpoint, if there is one")
                        errors.leave(130)

        threading.Thread(target=watch, daemon=True).start()

    def insists(self, number: int) -> bool:
        if self.first_at is None:
            self.first_at = time.monotonic()
            log.info("stopping after this update, with a checkpoint; Ctrl-C again ends the run at once")
        return number == signal.SIGINT and time.monotonic() - self.first_at > ECHO_SECONDS
