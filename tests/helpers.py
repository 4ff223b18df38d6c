"""Ways to run train.py and to read what it wrote."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from forks import LAUNCHERS, Forked, Ranks
from safetensors.torch import load_file

import train
from trueloop.config.plugins import execute as execute_module
from trueloop.config.resolve import resolve

ROOT = Path(__file__).parent.parent
TRAIN = ROOT / "train.py"
TOY = Path(__file__).parent / "toy_task.py"
ALWAYS_COLD = ("test_smoke.py", "test_install.py", "test_gpu.py")  # their commands start as a user's do
READ_AT_START = ("PYTHON", "OMP_", "GOMP_", "HF_", "CUDA_", "MALLOC_", "LD_", "LANG", "LC_")


def words(*flags):
    """Strings are split at spaces; paths and numbers are one word each."""
    return [word for flag in flags for word in (flag.split() if isinstance(flag, str) else [str(flag)])]


def run(*flags):
    """One run in this process. Returns its summary."""
    return train.main(words("--threads 1", *flags))


def edited(folder, changes):
    """A copy of train.py in which each of these texts, which it holds once, is replaced."""
    source = TRAIN.read_text()
    for old, new in changes.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "train.py").write_text(source)
    return folder / "train.py"


def run_script(script, *flags):
    """As `run`, with another train.py."""
    return execute_module("edited_train", script).main(words("--threads 1", *flags))


def forget_other_projects(tmp_path_factory):
    """Or a task's `import task` finds an earlier test's file: here, and in new processes, which inherit sys.path."""
    scratch = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [place for place in sys.path if not place.startswith(scratch)]
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(scratch):
            del sys.modules[name]


def configured(*flags):
    """The `cfg` that these flags ask for, before anything has started."""
    return resolve(words(*flags), train.Config)[1]


def launcher(processes, *options, config=ROOT / "accelerate_config.yaml"):
    start = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config)]
    return [*start, "--num_processes", str(processes), *words(*options)]


def may_fork(command, options):
    """Whether a fork of the warm server does what a new Python would."""
    program, first, second = [*command, "", ""][:3]
    changed = {name for name, _ in options.get("env", os.environ).items() ^ os.environ.items()} - {"PYTHONPATH"}
    if first == "-m" and second in LAUNCHERS:  # a lone worker is a new Python, which asks the system for its launcher
        is_known = re.search(r"--config_file \S+ --num_processes (?!1 )|--nnodes", " ".join(command))
    else:
        is_known = first.endswith(".py") or (first == "-m" and second in ("trueloop", "pytest"))
    return (
        program == sys.executable
        and is_known
        and options.keys() <= {"cwd", "env", "start_new_session"}
        and not any(name.startswith(READ_AT_START) for name in changed)
        and not any(name in os.getenv("PYTEST_CURRENT_TEST", "") for name in ALWAYS_COLD)
    )


@contextmanager
def started(command, cold=False, **options):
    """A command in the background: a fork if it can be, unless `cold`. Whatever it started is ended on the way out."""
    command = [str(word) for word in command]
    if not cold and may_fork(command, options):
        process = Forked(command, **options)
    else:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(signal.SIGKILL)
            process.kill()
        process.communicate()


def finish(process, seconds=300):
    out, err = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def execute(command, seconds=300, **options):
    with started(command, **options) as process:
        return finish(process, seconds)


def launch(processes, *flags, **options):
    """train.py under `accelerate launch`. Returns the finished process."""
    return execute([*launcher(processes), TRAIN, *words(*flags)], **options)


def on_ranks(processes, *command, seconds=300, **options):
    """`python COMMAND` on real processes, without a launcher's seconds. Returns what a finished process does."""
    with Ranks(processes, free_port(), words(*command), **options) as ranks:
        code = ranks.wait(seconds)
        return subprocess.CompletedProcess(command, code, ranks.said("out"), ranks.said("err"))


def launch_many(processes, runs, script=TRAIN, entry=None, **options):
    """Several runs on the same real processes. Each is a list of flags, and must succeed.

    With an `entry`, such as many_runs.py, the launcher starts that file anew in each process, as a GPU needs.
    """
    runs = [words("--threads 1", *flags) for flags in runs]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump([str(script), runs], file)
        file.flush()
        if entry:
            result = execute([*launcher(processes), ROOT / "tests" / entry, file.name], **options)
        else:
            result = on_ranks(processes, ROOT / "tests/many_runs.py", Path(file.name), **options)
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-5000:]
    for argv in runs:
        if "--out" in argv and "--evaluate" not in argv and "--predict" not in argv:
            assert summary(Path(options.get("cwd", ""), argv[argv.index("--out") + 1]))["processes"] == processes
    return result


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def error_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error:")]


def environment(**variables):
    return os.environ | {name: str(value) for name, value in variables.items()}


def with_trueloop(**variables):
    """An environment in which a lone copy of train.py finds this tree's package, as it does after `make`."""
    installed = (Path(sys.prefix) / "trueloop").exists() and Path(sys.prefix).resolve().parent == ROOT.resolve()
    return environment(**variables) if installed else environment(PYTHONPATH=ROOT, **variables)


def summary(out):
    return json.loads((Path(out) / "summary.json").read_text())


def untimed(result):
    return {name: value for name, value in result.items() if not name.startswith("perf/")}


def weights(out, folder="final", name="model"):
    return load_file(Path(out) / folder / f"{name}.safetensors")


def history(out):
    """The rows of history.csv without the timings, as (step, name, value)."""
    with (Path(out) / "history.csv").open() as file:
        rows = [(int(row["step"]), row["name"], float(row["value"])) for row in csv.DictReader(file)]
    return [row for row in rows if not row[1].startswith("perf/")]


def curve(out, name):
    return {step: value for step, logged, value in history(out) if logged == name}


def checkpoints(out):
    return sorted(int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*"))


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def assert_identical(one, other):
    """Two run folders hold the same weights, bit for bit, and the same history."""
    for folder in ("final", "best"):
        assert_close(weights(one, folder), weights(other, folder), 0)
    assert history(one) == history(other)


def toy(out, *flags):
    """The flags of a run of the toy task."""
    return ["--task", TOY, "--out", Path(out), *flags]


def read_journal(folder, rank=0):
    """The toy task's passes, as (noise, row numbers)."""
    lines = [line.split() for line in (Path(folder) / f"{rank}.txt").read_text().splitlines()]
    return [(float(noise), [int(number) for number in numbers]) for noise, *numbers in lines]


def batches_of(folder, *flags):
    """The rows of each update of a toy run on one process."""
    Path(folder).mkdir()
    run(*toy(Path(folder) / "run", *flags), "--journal", folder)
    return [numbers for _, numbers in read_journal(folder)]


SCRIPTED_TASK = """
from math import nan
import toy_task
from toy_task import *

def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.register_buffer("updates", torch.tensor(0))
    return model

def run_batch(model, batch, cfg):
    model.updates += model.training
    value = {scores}[int(model.updates)]
    return toy_task.run_batch(model, batch, cfg) | dict(error=(value, 1), accuracy=(-value, 1), oddity=(value, 1))
"""


def scripted(folder, scores):
    """The flags of a toy run whose probe after update n scores scores[n]. The weights hold n as `updates`."""
    (folder / "scripted.py").write_text(SCRIPTED_TASK.format(scores=scores))
    return ["--task", folder / "scripted.py", "--eval-every 1 --held-out 4"]
