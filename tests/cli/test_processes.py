"""Signals, failures and restarts, with real launches."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest
from helpers import (
    ROOT,
    TRAIN,
    assert_close,
    assert_identical,
    checkpoints,
    environment,
    error_lines,
    execute,
    finish,
    free_port,
    launch,
    launch_many,
    launcher,
    run,
    started,
    summary,
    toy,
    wait_until,
    weights,
    words,
)
from torch.distributed.checkpoint import FileSystemReader

from trueloop.cli import rendezvous

NOISY = "--noise --optimizer adamw --lr 0.01 --momentum 0.9 --steps 60 --eval-every 20 --threads 1"
SLOW = "--pause 0.1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    launch_many(2, [toy(out, NOISY)])
    return out


def is_training(out):
    return (out / "history.csv").exists() and "train/loss" in (out / "history.csv").read_text()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def rank(process, number):
    """A launcher starts its workers in the order of their ranks."""
    workers = sorted(psutil.Process(process.pid).children(), key=lambda worker: (worker.create_time(), worker.pid))
    assert len(workers) == 2
    return workers[number]


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_each_way_to_stop_two_processes_in_turn(tmp_path, unbroken):
    ways = {
        "SIGTERM to all": lambda process: os.killpg(process.pid, signal.SIGTERM),
        "Ctrl-C": lambda process: os.killpg(process.pid, signal.SIGINT),
        "SIGTERM to one": lambda process: rank(process, 1).terminate(),
        "STOP": lambda process: (tmp_path / "STOP").touch(),
    }
    command, step = [*launcher(2), TRAIN, *words(*toy(tmp_path, NOISY, "--pause 0.3 --workers 1"))], 0
    for name, stop in ways.items():
        with started(command, cold=name == "Ctrl-C", start_new_session=True) as process:
            history = tmp_path / "history.csv"
            wait_until(lambda: history.exists() and f"\n{step + 1},train/" in history.read_text(), process)  # noqa: B023
            children = descendants(process)
            stop(process)
            result = finish(process)
        stopped = summary(tmp_path)
        assert (stopped["status"], stopped["processes"]) == ("stopped", 2), name
        assert step < stopped["step"] == checkpoints(tmp_path)[-1], name
        assert not error_lines(result) and not (tmp_path / "STOP").exists(), name
        assert result.returncode == 0 or name in ("SIGTERM to all", "Ctrl-C")  # the launcher reports its own signal
        assert_all_gone(children)
        step = stopped["step"]
    launch_many(2, [toy(tmp_path, NOISY, "--max-minutes 1e-9")])
    assert summary(tmp_path)["step"] == step + 1
    launch_many(2, [toy(tmp_path, NOISY)])
    assert_identical(tmp_path, unbroken)


def test_a_signal_to_a_lone_process_and_its_workers(tmp_path):
    command = [sys.executable, TRAIN, *words(*toy(tmp_path, NOISY, SLOW, "--workers 2"))]
    with started(command, cold=True, start_new_session=True) as process:
        wait_until(lambda: is_training(tmp_path), process)
        os.killpg(process.pid, signal.SIGTERM)
        result = finish(process)
    assert (result.returncode, result.stderr, summary(tmp_path)["status"]) == (0, "", "stopped")


def test_a_killed_worker_is_restarted_and_the_run_finishes(tmp_path, unbroken):
    flags = words(*toy(tmp_path, NOISY, SLOW, "--checkpoint-every 5"))
    with started([*launcher(2, "--max_restarts 1"), TRAIN, *flags]) as process:
        wait_until(lambda: checkpoints(tmp_path), process)
        rank(process, 1).kill()
        result = finish(process)
    assert result.returncode == 0 and "resuming from" in result.stdout, result.stderr
    assert summary(tmp_path)["processes"] == 2
    assert_identical(tmp_path, unbroken)


def by_hand(stack, flags, variables):
    """Processes without a launcher that would end one when the other fails."""
    command = [sys.executable, TRAIN, *words(*flags)]
    return [stack.enter_context(started(command, env=environment(**own))) for own in variables]


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_hung_or_dead_peer_ends_the_run(tmp_path, fault):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        flags = toy(tmp_path, NOISY, SLOW, "--timeout-minutes 0.25")
        main, peer = by_hand(stack, flags, [shared | {"RANK": n, "LOCAL_RANK": n} for n in range(2)])
        wait_until(lambda: is_training(tmp_path), main)
        peer.send_signal(fault)
        result = finish(main, 90)
    [line] = error_lines(result)
    assert result.returncode == 1 and line.startswith("error: rank 0: another process")


@pytest.mark.parametrize("place", ["load", "step", "probe", "save"])
def test_an_exception_on_one_process_ends_all(tmp_path, place):
    with started(
        [*launcher(2), TRAIN, *words(*toy(tmp_path, "--workers 1 --checkpoint-every 2 --fail", place))]
    ) as process:
        wait_until(lambda: len(descendants(process)) >= 2, process)
        children = descendants(process)
        result = finish(process, 120)
    assert result.returncode != 0
    assert any(f"planted failure in {place}" in line and "rank" in line for line in error_lines(result)), result.stderr
    assert_all_gone(children)


def test_a_refusal_is_one_line_from_all_processes(tmp_path):
    result = launch(2, "--data", tmp_path / "missing.txt", "--out", tmp_path / "run")
    assert result.returncode != 0 and len(error_lines(result)) == 1, result.stderr
    assert 'train.py", line' not in result.stderr


@pytest.mark.parametrize("option", ["--num_processes 2", "--gradient_accumulation_steps 2"])
def test_what_the_launcher_would_ignore_is_refused(tmp_path, option):
    start = [sys.executable, "-m", "accelerate.commands.launch", *option.split()]
    result = execute([*start, TRAIN, *words(*toy(tmp_path))], env=environment(HF_HOME=tmp_path))
    assert result.returncode != 0 and option.split()[0][2:] in error_lines(result)[0]


def test_the_fsdp_launch_file_writes_shards(tmp_path):
    start = launcher(2, "--mixed_precision bf16", config=ROOT / "accelerate_fsdp.yaml")
    result = execute([*start, TRAIN, *words(*toy(tmp_path))])
    assert (result.returncode, result.stderr, summary(tmp_path)["processes"]) == (0, "", 2)
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert (settings["parallel"], settings["mixed_precision"]) == ("fsdp", "bf16")
    metadata = FileSystemReader(tmp_path / "checkpoints/step-00000007").read_metadata()
    assert [list(chunk.sizes) for chunk in metadata.state_dict_metadata["model/last.weight"].chunks] == [[25, 10]] * 2


def on_two_machines(folders):
    options = f"--num_machines 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()} --machine_rank"
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(started([*launcher(2, options, n), TRAIN, *words(*toy("run", NOISY))], cwd=folder))
            for n, folder in enumerate(folders)
        ]
        return [finish(process) for process in launchers]


def test_two_machines_give_the_result_of_one(tmp_path, unbroken):
    assert [result.returncode for result in on_two_machines([tmp_path, tmp_path])] == [0, 0]
    assert summary(tmp_path / "run")["processes"] == 2
    assert_identical(tmp_path / "run", unbroken)


def test_a_folder_that_a_machine_does_not_see_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    results = on_two_machines([tmp_path, tmp_path / "elsewhere"])
    assert all(result.returncode != 0 for result in results)
    assert "shared file system" in error_lines(results[0])[0]


def test_ranks_come_from_slurms_variables(tmp_path):
    shared = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_STEP_NODELIST": "localhost"}
    shared |= {"SLURM_NODEID": 0, "SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0}
    with ExitStack() as stack:
        tasks = by_hand(
            stack, toy(tmp_path / "two"), [shared | {"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in (0, 1)]
        )
        assert [finish(task).returncode for task in tasks] == [0, 0]
    run(*toy(tmp_path / "one"))
    assert summary(tmp_path / "two")["processes"] == 2
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-6)


def test_slurms_lists():
    assert rendezvous.tasks_on_nodes("4(x2),1") == [4, 4, 1]
    assert [rendezvous.first_host(nodes) for nodes in ("a,b", "gpu[07-09,11],x", "r[2-3]n[1,4]")] == [
        "a",
        "gpu07",
        "r2n1",
    ]
