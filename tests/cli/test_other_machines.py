"""Stand-ins for NFS, SLURM's shells, other Pythons and systems, a Mac, and tasks that choose their own precision."""

import os
import pathlib
import pickle
import re
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from devices import variant
from helpers import ROOT, assert_identical, environment, launch_many, on_ranks, run, toy

from trueloop.base import checksums, unpickling
from trueloop.cli import rendezvous
from trueloop.cli.start import forget_tf32
from trueloop.storage import claim

# ---- NFS ----

ON_NFS = """
import os

missing = set()

def remembering(call):
    def look(path, *args, **more):
        name = os.path.abspath(path) if isinstance(path, str | os.PathLike) else ""
        if any(f"{name}/".startswith(f"{gone}/") for gone in missing):
            raise FileNotFoundError(2, "No such file or directory", name)
        try:
            return call(path, *args, **more)
        except FileNotFoundError:
            while not os.access(os.path.dirname(name), os.F_OK):
                name = os.path.dirname(name)
            missing.add(name)
            raise
    return look

def refreshing(call):
    def look(path="."):
        global missing
        missing = {gone for gone in missing if os.path.dirname(gone) != os.path.abspath(path)}
        return call(path)
    return look

if os.environ["RANK"] == "1" and os.stat.__name__ == "stat":
    os.stat, os.lstat = remembering(os.stat), remembering(os.lstat)
    os.listdir, os.scandir = refreshing(os.listdir), refreshing(os.scandir)
"""


def test_a_whole_run_where_the_second_machine_remembers_every_miss(tmp_path):
    flags = [*variant(tmp_path, ON_NFS)[:2], "--checkpoint-every 2 --out", tmp_path / "new/runs/a"]
    assert "resuming" in launch_many(2, [[*flags, "--stop-at 3"], flags]).stdout


def test_a_file_that_shows_late_is_waited_for_but_not_for_ever(tmp_path, monkeypatch):
    threading.Timer(0.3, (tmp_path / "late").touch).start()
    assert claim.appears(tmp_path / "late")
    monkeypatch.setattr(claim, "SECONDS_TO_APPEAR", 0.2)
    assert not claim.appears(tmp_path / "no/such")


# ---- SLURM ----

STEP = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4, "STEP_NODELIST": "localhost", "PTY_PORT": 1, "JOB_ID": 1}
STEP |= dict.fromkeys(["PROCID", "LOCALID", "NODEID", "STEP_ID"], 0)
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": "3" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")}
MPICH = {"PMI_RANK": "0", "PMI_SIZE": "3", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "3"}


def world_size(task, on_a_terminal=False, **more):
    variables = {f"SLURM_{name}": str(value) for name, value in (STEP | {"TASK_PID": task}).items()}
    with mock.patch.dict(os.environ, variables | more), mock.patch("os.isatty", return_value=on_a_terminal):
        rendezvous.export_rank()
        return int(os.getenv("WORLD_SIZE", "1"))


@pytest.fixture
def tasks():
    """Two waiting processes: one has a terminal, as a shell does, and the other is as a script that srun started."""
    ours, theirs = os.openpty()
    code = "import os, sys, time; [os.open(name, os.O_RDWR) for name in sys.argv[2:]]; os.close(1); time.sleep(60)"
    start = [sys.executable, "-S", "-c", code, ""]
    processes = [
        subprocess.Popen([*start, *terminal], start_new_session=True, stdout=subprocess.PIPE)
        for terminal in ([os.ttyname(theirs)], [])
    ]
    for process in processes:
        process.stdout.read()
    yield [process.pid for process in processes]
    for process in processes:
        process.kill()
        process.communicate()
    os.close(ours)
    os.close(theirs)


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_only_a_command_of_the_shell_itself_runs_alone(tasks):
    shell, script = tasks
    assert world_size(shell, on_a_terminal=True) == 1
    assert world_size(shell) == 1  # under nohup
    assert world_size(shell, PMI_RANK="0", PMI_SIZE="4") == 1  # where srun's default is --mpi=pmi2
    assert world_size(os.getpid()) == world_size(script) == 4  # srun, from that shell
    assert world_size(os.getpid(), on_a_terminal=True) == 4  # srun --pty python
    assert world_size(shell, **OPEN_MPI) == world_size(shell, **MPICH) == 3


# ---- Another Python or system ----


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
@pytest.mark.parametrize("name", ["PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"])
def test_a_path_of_any_python_and_system_is_read(tmp_path, module, name):
    (tmp_path / "pickle").write_text(f"c{module}\n{name}\n(Vruns\nVa\ntR.")
    with (tmp_path / "pickle").open("rb") as file:
        found = unpickling.load(file)
    assert found == (getattr(pathlib, name) if "Pure" in name else pathlib.Path)("runs", "a")


def test_a_checkpoint_of_python_3_13_on_windows_resumes(tmp_path):
    run(*toy(tmp_path / "moved", "--stop-at 3"))
    [folder] = (tmp_path / "moved/checkpoints").iterdir()
    index = pickle.dumps(pickle.loads((folder / ".metadata").read_bytes()), protocol=2)  # which has names as text
    foreign, count = re.subn(rb"cpathlib\S*\nPosixPath\n", b"cpathlib._local\nWindowsPath\n", index)
    (folder / ".metadata").write_bytes(foreign)
    checksums.seal(folder, [".metadata"])
    assert count == 1 and not run(*toy(tmp_path / "moved"))["warnings"]
    run(*toy(tmp_path / "whole"))
    assert_identical(tmp_path / "moved", tmp_path / "whole")


# ---- HSDP ----

TIMEOUTS = """
def preview(model, batch, totals, cfg, meta):
    groups = model.blocks[0].weight.device_mesh.get_all_groups()
    found = [(group.size(), group._get_backend(torch.device("cpu")).options._timeout.seconds) for group in groups]
    assert found == [(2, 7200), (2, 7200)], found
    return {"checked": "both groups"}
"""


def test_the_groups_of_hybrid_sharding_have_our_timeout(tmp_path):
    sizes = {f"PARALLELISM_CONFIG_DP_{kind}_SIZE": 2 for kind in ("REPLICATE", "SHARD")}
    flags = [*variant(tmp_path, TIMEOUTS), "--parallel fsdp --steps 1 --eval-every 0 --timeout-minutes 120"]
    assert "both groups" in launch_many(4, [flags], env=environment(**sizes)).stdout


# ---- A task's own precision ----

PRECISION = """
from torch.backends import cuda, cudnn
{}
def preview(model, batch, totals, cfg, meta):
    return dict(seen=f"{{torch.get_float32_matmul_precision()}} {{cuda.matmul.allow_tf32}} {{cudnn.allow_tf32}}")
"""


@pytest.fixture
def torchs_defaults():
    yield
    forget_tf32()
    torch.backends.cudnn.allow_tf32 = True


def precision_seen(folder, choice, flags=""):
    folder.mkdir(exist_ok=True)
    run(*variant(folder, PRECISION.format(choice)), "--steps 1 --eval-every 0 --checkpoint-every 0", flags)
    [preview] = folder.glob("run/previews/*")
    return preview.read_text().strip()


@pytest.mark.parametrize(
    ("choice", "flags", "expected"),
    [
        ("torch.set_float32_matmul_precision('medium')", "", "medium True True"),
        ("torch.set_float32_matmul_precision('highest')", "", "highest False True"),
        ("cuda.matmul.allow_tf32 = cudnn.allow_tf32 = False", "", "highest False False"),
        ("cuda.matmul.fp32_precision = 'ieee'", "", "highest False True"),
        ("torch.set_float32_matmul_precision('medium')", "--tf32 false", "highest False False"),
        ("torch.set_float32_matmul_precision('medium')", "--tf32 true", "medium True True"),
        ("cuda.matmul.allow_tf32 = cudnn.allow_tf32 = False", "--tf32 true", "high True True"),
    ],
)
def test_a_tasks_precision_yields_only_to_the_flag(tmp_path, torchs_defaults, choice, flags, expected):
    assert precision_seen(tmp_path, choice, flags) == expected


def test_one_runs_flag_is_not_taken_for_the_next_tasks_choice(tmp_path):
    assert precision_seen(tmp_path / "first", "", "--tf32 false") == "highest False False"
    assert precision_seen(tmp_path / "second", "") == "high True True"


# ---- standalone.py ----

ON_A_MAC = f"""
import runpy, torch
torch.accelerator.is_available = lambda: True
torch.accelerator.current_accelerator = lambda check_available=False: torch.device("mps")
runpy.run_path({str(ROOT / "standalone.py")!r}, run_name="__main__")
"""


def test_the_single_file_is_one_run_on_two_processes_of_a_mac(tmp_path):
    (tmp_path / "mac.py").write_text(ON_A_MAC)
    flags = "--steps 2 --width 8 --heads 2 --layers 1 --context 8"
    result = on_ranks(2, tmp_path / "mac.py", flags, cwd=tmp_path, env=environment(ACCELERATE_USE_CPU="false"))
    assert (result.returncode, result.stdout.count("stands at step")) == (0, 1), result.stderr
