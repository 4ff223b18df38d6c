"""`make check-device`, as a user's project runs it."""

import os
import sys

import pytest
from devices import variant
from forks import FORKS, as_script
from helpers import ROOT, TRAIN, execute

from trueloop.cli.init import init_command

RUN_BATCH = "def run_batch(model, batch, cfg):\n    {}\n    return toy_task.run_batch(model, batch, cfg)"


@pytest.fixture
def check(tmp_path):
    """The exit code and the output, for the toy task with one more line."""

    def check(line, *flags):
        task = variant(tmp_path, RUN_BATCH.format(line))[:2]
        command = list(map(str, [ROOT / "tests/check_device.py", TRAIN, *task, "--steps", 20, *flags]))
        process = FORKS.Process(target=as_script, args=(command, tmp_path, dict(os.environ), tmp_path / "log"))
        process.start()
        process.join(120)
        process.kill()
        return process.exitcode, (tmp_path / "log.out").read_text() + (tmp_path / "log.err").read_text()

    return check


def test_it_names_each_line_that_waits(check):
    code, said = check("assert batch[1].isfinite().all()")
    first, _, wait = said.splitlines()
    assert code == 0 and first.startswith("The result is the CPU's")
    assert wait == "  1 an update at task.py, line 4 (`assert batch[1].isfinite().all()`)"


def test_it_tells_of_another_result(check):
    assert check("batch[1] = batch[1] * (1 if batch[1].is_cpu else 2)")[1].startswith("The result differs")


def test_it_names_the_line_that_fails_on_a_gpu(check):
    code, said = check("batch[1] = batch[1] + torch.zeros(6)")
    [line] = said.splitlines()
    assert code == 1 and line.startswith("error: on the simulated GPU, task.py, line 4 (`batch[1] = ")
    assert "same device" in line


def test_it_names_the_line_of_a_users_raise(check):
    code, said = check("raise ValueError('mine')")
    assert code == 1 and said.startswith("error: on the CPU, task.py, line 4 (`raise ")


def test_it_works_in_an_editable_project(tmp_path):
    init_command([str(tmp_path), "--editable"])
    (tmp_path / "book.txt").write_text("One line after another.\n" * 400)
    flags = "--data book.txt --width 16 --layers 1 --context 16 --batch-size 4 --cuda-graphs"
    command = [
        "make",
        "-s",
        "-o",
        ".venv/base",
        "check-device",
        f"BIN={os.path.dirname(sys.executable)}",
        f"ARGS={flags}",
    ]
    result = execute(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
    first, second = result.stdout.splitlines()
    assert first.startswith("The result is the CPU's") and second.startswith("The host never waits")
    assert not (tmp_path / "runs").exists()
