"""Real processes that hold the simulated device or a card, which must stay out of pytest's own."""

import gc
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest
from forks import FORKS
from helpers import assert_close, free_port, history, weights, words

import train
from trueloop.cli import samples

SECONDS = 240
PASSED_ON = {"XDG_CACHE_HOME", "ACCELERATE_USE_CPU"}  # what conftest.py sets, which the server of forks lacks
QUIET = "--eval-every 0 --log-every 1000 --checkpoint-every 1000"  # so that all updates are ordinary
TASKS = ["tabular", "forecast", "seq2seq", "images", "classify", "finetune"]


class Outcome(NamedTuple):
    summary: dict
    waits: list  # of each ordinary update, by file, line and cause
    graphs: int
    replays: int


def work(variables, folder, function, arguments):
    os.environ.update(variables)
    os.chdir(folder)
    runs = importlib.import_module("one_card" if variables["SIMULATED"] == "no" else "simulated.runs")
    gc.freeze()  # or the collections at the end of each run would walk all that the imports made
    return function(runs, *arguments)


def trained(runs, argv, device):
    return Outcome(*runs.run(train.main, argv, device))


class Devices:
    """One process for each. They start at the first call, and serve until `close`.

    `simulated` is "gpu", "apple", or "no" for the first real card.
    """

    def __init__(self, count=1, simulated="gpu"):
        self.count, self.simulated, self.pools = count, simulated, []
        self.device = "cuda:0" if simulated == "no" else "sim:0"
        self.context = multiprocessing.get_context("spawn") if simulated == "no" else FORKS  # CUDA survives no fork

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def call(self, function, *arguments):
        """function(runs, *arguments) on each process. Returns their results, or raises the first's error."""
        if not self.pools:
            self.pools, self.port = [ProcessPoolExecutor(1, self.context) for _ in range(self.count)], free_port()
        variables = {"SIMULATED": self.simulated} | {name: os.environ[name] for name in PASSED_ON & os.environ.keys()}
        calls = [
            pool.submit(work, variables | self.place(rank), os.getcwd(), function, arguments)
            for rank, pool in enumerate(self.pools)
        ]
        try:
            return [call.result(SECONDS) for call in calls]
        except BaseException as error:
            if self.count > 1 or not isinstance(error, ValueError):  # after a refusal, a lone process is as good as new
                self.close(kill=True)
            raise

    def place(self, rank):
        """Each is the only one on its machine."""
        if self.count == 1:
            return {}
        ranks = {"RANK": str(rank), "WORLD_SIZE": str(self.count), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        return ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port)}

    def run(self, *flags, device=None):
        """train.py. Returns the main process's outcome, with the waits of all."""
        outcomes = self.call(trained, words("--threads 1", *flags), device or self.device)
        assert all(each.summary.get("processes", self.count) == self.count for each in outcomes)
        return outcomes[0]._replace(waits=[waits for each in outcomes for waits in each.waits])

    def close(self, kill=False):
        for pool in self.pools:
            for process in list(pool._processes.values()) if kill else ():
                process.kill()
            pool.shutdown()
        self.pools = []


def variant(folder, code):
    """The flags of the toy task with this code added."""
    (folder / "task.py").write_text(f"import toy_task\nfrom toy_task import *\n{code}\n")
    return ["--task", folder / "task.py", "--out", folder / "run"]


def assert_like_the_cpu(out, cpus, tolerance=2e-6):
    """The final weights, and all that was logged."""
    assert_close(weights(out), weights(cpus), tolerance)
    logged, expected = ({(step, name): value for step, name, value in history(each)} for each in (out, cpus))
    assert logged == pytest.approx(expected, rel=10 * tolerance, abs=tolerance, nan_ok=True)


def assert_never_waits(outcome):
    assert outcome.waits, "the run had no ordinary update"
    assert not any(outcome.waits), outcome.waits


def task_flags(task, folder):
    """A short run without noise, with accumulation and a short last batch. `folder` must be the current one."""
    flags = [getattr(samples, task)(folder), "--steps 6 --eval-every 0 --batch-size 13 --gradient-accumulation-steps 2"]
    flags.append("--optimizer sgd --lr 0.01 --trackers none --checkpoint-every 0 --val-fraction 0.1 --test-fraction 0")
    if task in ("classify", "finetune"):
        pytest.importorskip("transformers")
        import tiny_models

        save = tiny_models.save_encoder if task == "classify" else tiny_models.save_causal
        flags += ["--model", save(folder / "model")]
    return flags
