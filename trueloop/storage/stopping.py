"""Requests to stop or to save, from signals, a STOP file or the clock, and how all processes agree on them."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trueloop.base import errors
from trueloop.config.invocation import out_of
from trueloop.messages import log
from trueloop.processes import here
from trueloop.settings import Settings

WISHES = ("stop", "save")
SECONDS_BETWEEN_CALLS = 0.1
LOOK_SECONDS = 0.01  # between looks for the STOP file, which on a shared disk are slow
ECHO_SECONDS = 1  # under a launcher, one Ctrl-C arrives twice


class Requests:
    """The processes agree on them while an update runs, so that no update waits."""

    def __init__(self, cfg: Settings, step: int) -> None:
        self.cfg, self.step = cfg, step
        self.signals = Signals()
        self.stop_file = str(out_of(cfg) / "STOP")
        self.saw_stop_file = False
        self.next_look = 0.0
        self.saved_at = time.monotonic()
        self.due: set[str] = set()
        self.agreement = Agreement(cfg.timeout_minutes) if here.hosts and cfg.strategy else None
        self.answer = self.ask(step + 1)

    def due_at(self, step: int) -> set[str]:
        """Of "stop" and "save", and the same on all processes. A start always makes one update."""
        if step != self.step:
            self.step, self.due = step, self.answer()
            self.answer = self.ask(step + 1)
        return self.due

    def ask(self, step: int) -> Callable[[], set[str]]:
        if not here.hosts:
            return self.wishes
        wishes = self.wishes() - self.due
        if self.agreement:
            return self.agreement.due_at(step, wishes).copy
        votes = torch.tensor([wish in wishes for wish in WISHES], dtype=torch.int32)
        work = dist.all_reduce(votes, dist.ReduceOp.MAX, here.hosts, async_op=True)

        def answer() -> set[str]:
            work.wait()
            return {wish for wish, vote in zip(WISHES, votes.numpy(), strict=True) if vote}

        return answer

    def wishes(self) -> set[str]:
        now, cfg = time.monotonic(), self.cfg
        late = cfg.max_minutes is not None and now - here.started > 60 * cfg.max_minutes
        wishes = {"stop"} if self.signals.caught or late or self.sees_stop_file(now) else set()
        return wishes | {"save"} if 0 < 60 * cfg.checkpoint_minutes < now - self.saved_at else wishes

    def sees_stop_file(self, now: float) -> bool:
        if here.rank == 0 and not self.saw_stop_file and now >= self.next_look:
            self.next_look = now + LOOK_SECONDS
            self.saw_stop_file = os.path.isfile(self.stop_file)
            if self.saw_stop_file:
                log.info(f"stopping, since there is a file {self.stop_file}; it is removed once the run has saved")
        return self.saw_stop_file


class Agreement:
    """On the step at which to stop or save, although a strategy's replicas do not meet between syncs.

    A thread in each process asks the others, a few times a second, whether anyone has a wish. If so, they
    take the first step that no process has passed yet. The thread answers even while its process is
    waiting in a sync, and training never waits for it unless there is a wish.
    """

    def __init__(self, timeout_minutes: float) -> None:
        self.group = dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))
        self.thread = threading.Thread(target=self.listen, daemon=True)
        self.changed, self.closing, self.ended = threading.Condition(), threading.Event(), False
        self.next_step = 0
        self.wishes: set[str] = set()  # this process's, still to be agreed on
        self.due: list[tuple[int, str]] = []
        here.cleanup.push(self.close)

    def due_at(self, step: int, wishes: set[str]) -> set[str]:
        """Put in this process's wishes, and return those of any process that fall on this step."""
        with self.changed:
            self.next_step = step
            if self.thread.ident is None:
                self.thread.start()
            self.wishes = wishes - {wish for _, wish in self.due}
            self.changed.wait_for(lambda: self.ended or not self.wishes)
            if self.wishes:
                raise ConnectionError("cannot agree on a checkpoint, since another process has failed; see its error")
            self.next_step = step + 1
            now = {wish for at, wish in self.due if at == step}
            self.due = [(at, wish) for at, wish in self.due if at > step]
            return now

    def listen(self) -> None:
        with suppress(RuntimeError):  # a process is gone, which the main thread reports when it needs that one
            while self.call_round():
                self.closing.wait(SECONDS_BETWEEN_CALLS)
        with self.changed:
            self.ended = True
            self.changed.notify()

    def call_round(self) -> bool:
        """Ask once. Returns whether to go on."""
        closing, *raised = self.largest(self.closing.is_set(), *(wish in self.wishes for wish in WISHES))
        if any(raised) and not closing:
            with self.changed:  # no update ends while the step is chosen
                [step] = self.largest(self.next_step)
                agreed = {wish for wish, wanted in zip(WISHES, raised, strict=True) if wanted}
                self.due += [(step, wish) for wish in agreed]
                self.wishes -= agreed
                self.changed.notify()
        return not closing

    def largest(self, *numbers: int) -> list[int]:
        message = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(message, dist.ReduceOp.MAX, self.group)
        return message.tolist()

    def close(self, error: Any, *_: Any) -> None:
        self.closing.set()
        if error is None:  # after an error the others may never answer
            if self.thread.is_alive():
                self.thread.join()
            del self.group


class Signals:
    """SIGTERM or a first Ctrl-C asks for a checkpoint and a clean exit. A later Ctrl-C ends the run at once."""

    def __init__(self) -> None:
        self.caught = False
        self.first_at: float | None = None
        if threading.current_thread() is not threading.main_thread():  # which alone may catch signals
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            here.cleanup.callback(signal.signal, number, signal.signal(number, self.catch))
        if not errors.in_a_notebook():
            self.listen()

    def catch(self, number: int, _: Any) -> None:
        self.caught = True
        if errors.in_a_notebook() and self.insists(number):
            raise KeyboardInterrupt

    def listen(self) -> None:
        """A thread hears of signals even while the main one hangs in a kernel or a collective."""
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        here.cleanup.enter_context(theirs)
        here.cleanup.callback(theirs.shutdown, socket.SHUT_WR)  # loader workers hold copies, so closing is not enough
        here.cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))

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
