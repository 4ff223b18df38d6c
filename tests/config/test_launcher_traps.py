"""Ways of launching that would otherwise fail late, wait for nobody, or pass in silence."""

import os
from unittest import mock

import pytest
import torch
from devices import variant
from helpers import assert_close, configured, environment, launch_many, run, toy, weights

from trueloop.forward import fsdp
from trueloop.processes import here


@pytest.mark.parametrize(
    ("option", "refusal"),
    [
        ("--gradient_clipping 1", "gradient_clipping is not supported"),
        ("--zero_stage=2", "zero_stage is not supported"),
        ("--parallelism_config_tp_size 2", "parallelism_config_tp_size is not supported"),
        ("--parallelism_config_dp_shard_size 2", "no effect without its --use_parallelism_config"),
        ("--fsdp_activation_checkpointing true", "no effect without its --use_fsdp"),
    ],
)
def test_an_option_that_the_launcher_would_drop_is_refused(monkeypatch, option, refusal):
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: ["accelerate", "launch", *option.split(), "train.py"])
    with pytest.raises(ValueError, match=refusal):
        configured()


ONLY_COMPILED = """
class Block(nn.Linear):
    def forward(self, x):
        assert torch.compiler.is_compiling()
        return nn.functional.linear(x, self.weight, self.bias)
def build_model(cfg, meta):
    torch.compiler.reset()
    model = toy_task.build_model(cfg, meta)
    for block in model.blocks:
        block.__class__ = Block
    return model
"""


@pytest.mark.parametrize("regional", [False, True])
def test_the_launchers_dynamo_backend_trains_and_probes_under_ddp_and_fsdp(tmp_path, regional):
    flags = "--rows 16 --held-out 8 --steps 3"
    run(*toy(tmp_path / "eager", flags))
    env = environment(ACCELERATE_DYNAMO_BACKEND="EAGER", ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION=regional)
    task = [*variant(tmp_path, ONLY_COMPILED)[:2], flags]
    launch_many(2, [[*task, "--parallel", layout, "--out", tmp_path / layout] for layout in ("ddp", "fsdp")], env=env)
    for layout in ("ddp", "fsdp"):
        assert_close(weights(tmp_path / layout), weights(tmp_path / "eager"), 1e-6)


def test_a_lone_python_in_sruns_shell_waits_for_no_peer(tmp_path, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda descriptor: descriptor == 0)
    step = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4, "STEP_NODELIST": "localhost", "PTY_PORT": 1, "JOB_ID": 1}
    step |= dict.fromkeys(["PROCID", "LOCALID", "NODEID", "STEP_ID"], 0)
    with mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in step.items()}):
        assert run(*toy(tmp_path, "--timeout-minutes 0.05"))["processes"] == 1


def test_fsdp_on_a_shared_card_is_refused(monkeypatch):
    monkeypatch.setattr(here, "device", torch.device("cuda", 0))
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "gloo")
    with pytest.raises(ValueError, match="FSDP needs a GPU for each process"):
        fsdp.configure(mock.Mock(), torch.nn.Linear(2, 2), shards=True)
