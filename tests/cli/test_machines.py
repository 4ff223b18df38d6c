"""Other launchers, hosts and habits: MPI, containers, notebooks, Ctrl-C twice, and Accelerate's own options."""

import json
import os
import runpy
import shutil
import signal
import sys
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ROOT,
    TOY,
    TRAIN,
    assert_close,
    configured,
    curve,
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
    with_trueloop,
    words,
)

from trueloop.cli import rendezvous
from trueloop.cli import start as processes
from trueloop.config import launcher as launchers
from trueloop.forward.statistics import BatchNorms
from trueloop.processes import here


def test_a_second_ctrl_c_ends_a_hung_run(tmp_path):
    command = [sys.executable, TRAIN, *words(*toy(tmp_path, "--pause 500 --eval-every 0 --journal", tmp_path))]
    with started(command) as process:
        wait_until((tmp_path / "0.txt").exists, process)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGINT)  # the launcher's echo
        wait_until(lambda: "Ctrl-C again ends the run" in (tmp_path / "train.log").read_text(), process)
        time.sleep(1.2)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        result = finish(process, 60)
    assert result.returncode == 130 and "ended at once" in result.stdout


def test_under_mpirun_all_processes_score_together(tmp_path):
    trained = run(*toy(tmp_path))
    shared = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        command = [sys.executable, TRAIN, "--evaluate", "--task", TOY, "--out", tmp_path]
        envs = [environment(**shared, OMPI_COMM_WORLD_RANK=n, OMPI_COMM_WORLD_LOCAL_RANK=n) for n in range(2)]
        results = [finish(each) for each in [stack.enter_context(started(command, env=env)) for env in envs]]
    assert [result.returncode for result in results] == [0, 0] and results[1].stdout == ""
    scores = json.loads(results[0].stdout)
    assert (scores["val/count"], scores["val/loss"]) == (trained["val/count"], pytest.approx(trained["val/loss"]))


def test_a_multi_cpu_file_that_would_start_one_process_is_refused(tmp_path, monkeypatch):
    (tmp_path / "cpu.yaml").write_text("distributed_type: MULTI_CPU\nnum_processes: 2")
    monkeypatch.setattr(launchers, "launcher_options", lambda: ["launch", f"--config_file={tmp_path / 'cpu.yaml'}"])
    with pytest.raises(ValueError, match=r"started one; give it --config_file accelerate_config\.yaml"):
        configured()


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_a_containers_quota_and_the_users_wish(tmp_path, monkeypatch, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(processes, "CGROUP", tmp_path)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert processes.default_threads() == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert processes.default_threads() == 1
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")  # then the 1 is the launcher's, unless it was given one itself
    for launchers_own, expected in (({}, threads), ({"OMP_NUM_THREADS": "1"}, 1)):
        monkeypatch.setattr("psutil.Process.environ", lambda _, found=launchers_own: found)
        assert processes.default_threads() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="the setting is that of GNU's OpenMP")
@pytest.mark.parametrize(
    ("variables", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "passive"}, 0), ({"GOMP_SPINCOUNT": 7}, 7)]
)
def test_idle_threads_spin_briefly_unless_the_user_says_otherwise(variables, spins):
    code = "import os, trueloop; print(os.getenv('GOMP_SPINCOUNT'))"
    result = execute([sys.executable, "-c", code], env=with_trueloop(OMP_DISPLAY_ENV="verbose", **variables))
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr
    assert result.stdout.strip() == str(variables.get("GOMP_SPINCOUNT"))


def test_in_a_notebook_it_runs_and_a_refusal_spares_the_kernel(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: "a shell"))
    monkeypatch.setattr("sys.stdout", SimpleNamespace(write=shown.append, flush=lambda: None))  # no reconfigure
    monkeypatch.setattr("sys.argv", ["train.py", *words(*toy(tmp_path, "--threads 1"))])
    runpy.run_path(str(TRAIN), run_name="__main__")
    assert "finished at step 7" in "".join(shown)
    sys.argv += ["--lr", "-1"]
    with pytest.raises(SystemExit):
        runpy.run_path(str(TRAIN), run_name="__main__")


def test_an_old_python_gets_a_plain_message():
    result = execute([sys.executable, "-c", "import sys; sys.version_info = (3, 10); import trueloop"], cwd=ROOT)
    assert result.stderr == "error: trueloop needs Python 3.11 or newer\n"


def test_processes_agree_on_their_attempt_whatever_the_dead_ones_left():
    store, found = dist.HashStore(), {}
    store.set("hello/1", "of a dead process")
    store.set("welcome/of a dead process", "an old attempt")

    def join(rank):
        time.sleep(0.1 * rank)
        found[rank] = rendezvous.agree_on_attempt(store, rank, 3, timedelta(seconds=30))

    threads = [threading.Thread(target=join, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(found) == 3 and len(set(found.values())) == 1 and found[1] != "an old attempt"


@pytest.mark.parametrize(("other_card", "backend"), [("b", "nccl"), ("a", "gloo")])
def test_processes_that_share_a_card_talk_over_gloo(monkeypatch, other_card, backend):
    monkeypatch.setenv("NCCL_HOSTID", "host")
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    store = dist.HashStore()
    store.set("card/1", f"host {other_card}")
    assert rendezvous.choose_backend(store, 0, 2, torch.device("cuda", 0)) == backend


def test_a_wrong_network_interface_is_named(tmp_path):
    result = launch(2, *toy(tmp_path), env=environment(GLOO_SOCKET_IFNAME="nothing0"))
    assert result.returncode != 0 and "set GLOO_SOCKET_IFNAME" in error_lines(result)[0]


def test_sync_batch_norm_stays_in_its_collective_on_a_pass_of_one_row(monkeypatch):
    model = torch.nn.Sequential(torch.nn.SyncBatchNorm(2), torch.nn.BatchNorm1d(2))
    monkeypatch.setattr(here, "processes", 2)
    BatchNorms(model, sees_lone_rows=True).prepare_for(1)
    for layer in model:
        layer.forward = lambda row: row  # there is no group to exchange with
    model(torch.ones(1, 2))
    assert [layer.training for layer in model] == [True, False]


CHECKPOINTING = """
import toy_task
from toy_task import *
from torch.utils.checkpoint import checkpoint

class Recomputing(Model):
    def forward(self, x):
        return self.last(checkpoint(self.blocks[0], self.first(x), use_reentrant={}))

def build_model(cfg, meta):
    return Recomputing()
"""


def test_reentrant_checkpointing_under_ddp_names_the_fix(tmp_path):
    shutil.copy(TOY, tmp_path)
    (tmp_path / "task.py").write_text(CHECKPOINTING.format(True))
    result = launch(2, "--task", tmp_path / "task.py", "--out", tmp_path / "run")
    assert "set use_reentrant=False" in error_lines(result)[0] and "recomputing" not in result.stderr.lower()


BLOCKS = """
import json
import toy_task
from toy_task import *

class Block(nn.Sequential):
    calls = 0
    def forward(self, x):
        Block.calls += self.training
        return super().forward(x)

def build_model(cfg, meta):
    Block.calls = 0
    model = toy_task.build_model(cfg, meta)
    model.blocks = nn.ModuleList(Block(layer, nn.BatchNorm1d(10), nn.Dropout(0.3)) for layer in model.blocks)
    return model

def preview(model, batch, totals, cfg, meta):
    units = [name for name, module in model.named_modules() if hasattr(module, "reshard")]
    model(batch[1])
    whole = not hasattr(model.blocks[0][0].weight, "to_local")
    return {"facts": json.dumps([units, whole, Block.calls])}
"""
BLOCK_UNITS = ["blocks.0", "blocks.1", "blocks.2"]
LAUNCHES = {  # the launcher's options; the units, whether they stay whole after a pass, and the blocks' training calls
    "plain": ("", [BLOCK_UNITS, False, 21]),
    "recomputed": (
        "--fsdp_activation_checkpointing true --fsdp_reshard_after_forward false "
        "--fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --fsdp_transformer_layer_cls_to_wrap Block",
        [BLOCK_UNITS, True, 42],
    ),
    "by-size": ("--fsdp_auto_wrap_policy SIZE_BASED_WRAP --fsdp_min_num_params 200", [["last"], True, 21]),
}


def test_the_launchers_fsdp_options_work_and_change_no_result(tmp_path):
    shutil.copy(TOY, tmp_path)
    (tmp_path / "task.py").write_text(BLOCKS)
    for name, (options, expected) in LAUNCHES.items():
        start = launcher(2, options, config=ROOT / "accelerate_fsdp.yaml")
        flags = words("--task", tmp_path / "task.py", "--out", tmp_path / name, "--rows 24 --threads 1")
        result = execute([*start, TRAIN, *flags])
        assert (result.returncode, result.stderr, summary(tmp_path / name)["processes"]) == (0, "", 2)
        units, whole, calls = json.loads((tmp_path / name / "previews/step-00000007-facts.txt").read_text())
        outermost = [unit for unit in units if unit.rpartition(".")[0] not in units]
        assert [outermost, whole, calls] == expected, name
        assert_close(weights(tmp_path / name), weights(tmp_path / "plain"), 1e-6)
    (tmp_path / "fixed.py").write_text(CHECKPOINTING.format(False))
    fixed = ["--task", tmp_path / "fixed.py", "--out"]
    launch_many(2, [["--task", tmp_path / "task.py", "--rows 24 --out", tmp_path / "ddp"], [*fixed, tmp_path / "two"]])
    assert_close(weights(tmp_path / "ddp"), weights(tmp_path / "recomputed"), 1e-5)
    run(*fixed, tmp_path / "one")
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-6)


def test_mlflow_on_a_local_folder_goes_on_in_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    mlflow = pytest.importorskip("mlflow")
    run(*toy(tmp_path / "run", "--trackers mlflow --stop-at 3"))
    run(*toy(tmp_path / "run", "--trackers mlflow"))
    [tracked] = mlflow.search_runs(experiment_names=["trueloop"], output_format="list")
    logged = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "train/loss")
    assert {metric.step: metric.value for metric in logged} == curve(tmp_path / "run", "train/loss")
    assert tracked.data.params["lr"] == "0.05" and not os.path.exists(tmp_path / "run/tensorboard")
