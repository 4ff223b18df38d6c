"""A run from its first probe to its final scores, with previews, saves and a resume, where a GPU's rules hold."""

from pathlib import Path

import pytest
from devices import TASKS, Devices, assert_like_the_cpu, task_flags
from helpers import ROOT, assert_close, checkpoints, environment, execute, launcher, run, summary, weights, words

from trueloop.cli import samples

LIFE = "--steps 2 --batch-size 5 --eval-every 2 --preview-every 1 --checkpoint-every 1 --probe-rows 4"
LIFE += " --val-fraction 0.04 --test-fraction 0.04"
GPT = "--width 16 --layers 1 --heads 2 --context 16 --new-tokens 2 --optimizer sgd --lr 0.01 --trackers none"
SMALL = {"seq2seq": "--layers 1 --width 16", "images": "--width 8", "finetune": "--new-tokens 2"}
ON_A_MAC = f"""
import sys
sys.path[:0] = [{str(ROOT)!r}, {str(ROOT / "tests")!r}]
import train, torch
from simulated import kernels
torch.distributed.Backend.default_device_backend_map["sim"] = "gloo"  # as torch has it for "mps"
train.main()
"""


@pytest.fixture(scope="module")
def two():
    with Devices(2) as devices:
        yield devices


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags_of(task, folder):
    return (
        [samples.text(folder), GPT, LIFE] if task == "gpt" else [*task_flags(task, folder), SMALL.get(task, ""), LIFE]
    )


def assert_the_same_life(out, cpus):
    assert_like_the_cpu(out, cpus, 1e-5)
    assert_close(weights(out, "best"), weights(cpus, "best"))
    found, expected = (
        {name: value for name, value in summary(each).items() if name.startswith(("val/", "test/"))}
        for each in (out, cpus)
    )
    assert "test/loss" in found and found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    previews = [sorted(path.name for path in Path(each).glob("previews/*")) for each in (out, cpus)]
    assert previews[0] == previews[1] != [] and checkpoints(out) == checkpoints(cpus) != []


def test_the_launch_of_make_train_on_a_mac(tmp_path):
    """The launcher gives a lone process a rank, for which Accelerate would start a group that has no collectives."""
    flags = flags_of("gpt", tmp_path)
    run(*flags, "--out cpu")
    run(*flags, "--out mac --stop-at 1")
    (tmp_path / "mac.py").write_text(ON_A_MAC)
    apple = environment(SIMULATED="apple", ACCELERATE_TORCH_DEVICE="sim:0", ACCELERATE_USE_CPU="false")
    result = execute([*launcher(1), "mac.py", *words(*flags, "--threads 1 --out mac")], env=apple)
    assert (result.returncode, result.stderr) == (0, "") and "1 x sim" in result.stdout
    assert_the_same_life("mac", "cpu")


@pytest.mark.parametrize("task", ["gpt", *TASKS])
def test_each_task_under_fsdp(tmp_path, two, task):
    flags = flags_of(task, tmp_path)
    run(*flags, "--gradient-accumulation-steps 2 --out cpu")  # the same pieces, for BatchNorm and the noise
    for stop in ("--stop-at 1", ""):
        two.run(*flags, "--gradient-accumulation-steps 1 --parallel fsdp --out sharded", stop)
    assert_the_same_life("sharded", "cpu")
