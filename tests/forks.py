"""Real processes that start in a moment: they are forked from a server that has torch loaded."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from importlib.machinery import PathFinder
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from pathlib import Path
from unittest import mock

import psutil

TESTS = Path(__file__).parent
SERVERS_PATH = os.pathsep.join(filter(None, [str(TESTS.parent), str(TESTS), os.getenv("PYTHONPATH")]))
SERVERS_ENVIRONMENT = os.environ | {"PYTHONPATH": SERVERS_PATH, "PYTHONSAFEPATH": "1"}
LAUNCHERS = {"accelerate.commands.launch", "torch.distributed.run"}


def start_server():
    """At the first fork. What that test has set, or holds in its folder, must not reach it."""
    with mock.patch.dict(os.environ, SERVERS_ENVIRONMENT, clear=True):
        forkserver.ensure_running()


class Process(ForkServerProcess):
    def start(self):
        start_server()
        with mock.patch.dict(vars(sys.modules["__main__"]), __file__=None, __spec__=None):  # or each fork imports it
            super().start()


class Context(ForkServerContext):
    Process = Process


FORKS = Context()
FORKS.set_forkserver_preload(["warm"])


def enter(cwd, env, log):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for stream, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)


def as_script(command, cwd, env, log):
    """`python COMMAND`, which can also import all that the tests can."""
    enter(cwd, env, log)
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")


def as_python(command, cwd, env, log, new_session):
    """`python SCRIPT ...` or `python -m MODULE ...`, with the import path, signals and noise of a new Python."""
    import numpy
    import torch

    if new_session:
        os.setsid()
    enter(cwd, env, log)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    numpy.random.seed()
    torch.default_generator.seed()

    words = command[1:]
    if words[0] == "-u":
        words = words[1:]
        sys.stdout.reconfigure(line_buffering=True)
    is_module = words[0] == "-m"
    home = Path.cwd() if is_module else Path(words[0]).resolve().parent
    asked = [os.path.abspath(place) for place in env.get("PYTHONPATH", "").split(os.pathsep) if place]
    sys.path[:] = [str(home), *asked, *sys.modules["warm"].INSTALLED]
    forget_trueloop_unless_found()
    sys.argv = words[1:] if is_module else words
    if not is_module:
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    elif words[1] in LAUNCHERS:
        fork_the_workers(command, env, log)
        sys.modules[words[1]].main()
    else:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)


def forget_trueloop_unless_found():
    """A project may have its own copy, or none."""
    found = PathFinder.find_spec("trueloop")
    if getattr(found, "origin", None) != getattr(sys.modules.get("trueloop"), "__file__", None):
        for name in [name for name in sys.modules if name.partition(".")[0] == "trueloop"]:
            del sys.modules[name]


def fork_the_workers(command, env, log):
    """Of this launcher. They ask how it was started, which for a fork the system cannot tell them."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    def start_worker(_, command, env):
        return Forked(command, env=env, start_new_session=True, context=multiprocessing.get_context("fork"), log=log)

    def answer(question, value):
        launcher, real = os.getpid(), getattr(psutil.Process, question)
        setattr(psutil.Process, question, lambda process: value if process.pid == launcher else real(process))

    SubprocessHandler._popen = start_worker
    answer("cmdline", command)
    answer("environ", env)


def said(log, suffix):
    path = Path(f"{log}.{suffix}")
    return path.read_text(errors="replace") if path.exists() else ""


class Forked:
    """A Python command as a fork. It answers as a Popen does."""

    def __init__(self, command, cwd=None, env=None, start_new_session=False, context=FORKS, log=None):
        self.folder = None if log else tempfile.TemporaryDirectory()
        self.args, self.log = list(command), log or f"{self.folder.name}/log"
        arguments = self.args, os.path.abspath(cwd or "."), dict(env or os.environ), self.log, start_new_session
        self.process = context.Process(target=as_python, args=arguments)
        self.process.start()
        self.pid, self.kill, self.terminate = self.process.pid, self.process.kill, self.process.terminate

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return said(self.log, "out"), said(self.log, "err")


class Ranks:
    """`python COMMAND` on several processes, with the variables that a launcher gives them."""

    def __init__(self, count, port, command, cwd=None, env=None):
        self.folder = tempfile.TemporaryDirectory()
        shared = dict(env or os.environ) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": shared.get("LOCAL_WORLD_SIZE", str(count))}
        self.workers = []
        for rank in range(count):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            arguments = list(map(str, command)), cwd or os.getcwd(), own, f"{self.folder.name}/log"
            self.workers.append(FORKS.Process(target=as_script, args=arguments))

    def __enter__(self):
        for worker in self.workers:
            worker.start()
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.folder.cleanup()

    def wait(self, seconds):
        """Until all have ended, or one has failed. Returns the first exit code that is not 0, or 0."""
        deadline = time.monotonic() + seconds
        while None in (codes := [worker.exitcode for worker in self.workers]) and not any(codes):
            assert time.monotonic() < deadline, f"timed out\n{self.said('out')[-2000:]}\n{self.said('err')[-2000:]}"
            time.sleep(0.02)
        return next(filter(None, codes), 0)

    def said(self, suffix):
        return said(f"{self.folder.name}/log", suffix)
