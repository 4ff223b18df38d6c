"""Each patch of Accelerate. Where a test first shows what Accelerate does alone, it tells when a patch can go."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.utils import DynamoBackend
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trueloop.base import accelerate_patches as patches
from trueloop.forward import fsdp
from trueloop.processes import CPU


@pytest.fixture(autouse=True)
def leaves_nothing():
    with mock.patch.dict(os.environ):
        yield
    patches.forget_state()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def in_a_group():
    """Of one, which Accelerate treats as it does a larger one."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def test_the_launchers_switches_are_hidden_and_come_back():
    asked = {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_USE_PARALLELISM_CONFIG": "true", patches.DYNAMO: "EAGER"}
    os.environ.update(asked, PARALLELISM_CONFIG_DP_SHARD_SIZE="2")
    with patches.hidden():
        state = Accelerator().state
        assert (state.parallelism_config, state.dynamo_plugin.backend) == (None, DynamoBackend.NO)
    assert asked.items() <= os.environ.items() and not patches.withheld


@pytest.mark.parametrize("sign", [{"LOCAL_RANK": "0"}, {"PMI_SIZE": "4"}])
def test_a_lone_process_starts_no_group(sign):
    os.environ.update(sign)
    with mock.patch.object(dist, "init_process_group", side_effect=ConnectionError):
        patches.start_state(CPU, processes=1, threads=1)
        assert Accelerator().distributed_type == DistributedType.NO and sign.items() <= os.environ.items()
        patches.forget_state()
        with pytest.raises((ConnectionError, ValueError)):  # the second for want of an address
            Accelerator()


def test_cpu_processes_work_together_on_the_threads_that_they_have(in_a_group, recwarn):
    del os.environ["ACCELERATE_USE_CPU"], os.environ["OMP_NUM_THREADS"]
    patches.start_state(CPU, processes=2, threads=3)
    assert Accelerator().distributed_type == DistributedType.MULTI_CPU
    assert os.environ["OMP_NUM_THREADS"] == "3" and not [each for each in recwarn if "OMP_" in str(each.message)]


def test_ddp_is_given_the_index_of_the_card(in_a_group):
    """As under --gpus-per-task, where each process sees one card."""
    os.environ.update(LOCAL_RANK="5", ACCELERATE_TORCH_DEVICE="meta:0")
    with mock.patch("accelerate.PartialState._prepare_backend", return_value=("nccl", DistributedType.MULTI_GPU)):
        assert patches.start_state(torch.device("meta", 0), processes=8, threads=1).local_process_index == 0


def test_a_second_run_may_have_another_precision():
    Accelerator(mixed_precision="no")
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(mixed_precision="bf16")
    patches.forget_state()
    assert Accelerator(mixed_precision="bf16").mixed_precision == "bf16"


def test_fp16_on_a_cpu_is_narrow_and_scaled():
    accelerator, layer = Accelerator(mixed_precision="fp16"), nn.Linear(1, 1)
    assert not accelerator.native_amp and accelerator.scaler is None
    patches.before_prepare(accelerator, True, torch.amp.GradScaler("cpu", 8.0))
    with accelerator.autocast():
        output = layer(torch.ones(1))
    accelerator.backward(output.float().sum())
    assert (output.dtype, layer.bias.grad) == (torch.float16, 8)


def test_prepare_copies_no_weights_and_can_leave_ddp_out(in_a_group):
    accelerator, layers = Accelerator(), [nn.Linear(2, 2) for _ in range(3)]
    before = [layer.weight.detach() for layer in layers]
    accelerator.prepare(layers[0])
    patches.before_prepare(accelerator, False, None)
    assert isinstance(accelerator.prepare(layers[1]), DistributedDataParallel)
    patches.leave_unwrapped(layers[2])
    assert accelerator.prepare(layers[2]) is layers[2]
    assert [layer.weight.is_set_to(old) for layer, old in zip(layers, before, strict=True)] == [False, True, True]


@pytest.mark.parametrize(
    ("launchers", "scripts", "taken"), [("NO", None, None), ("EAGER", None, "eager"), ("NO", "aot_eager", "aot_eager")]
)
def test_prepare_compiles_nothing(launchers, scripts, taken):
    os.environ[patches.DYNAMO] = launchers
    with patches.hidden():
        accelerator, layer = Accelerator(dynamo_backend=scripts), nn.Linear(2, 2)
        assert patches.take_over_compiling(accelerator).get("backend") == taken
        assert accelerator.prepare(layer) is layer


def test_fsdp_shards_on_a_cpu_keeps_no_whole_gradient_and_lets_its_groups_go(in_a_group):
    accelerator, model, mesh = Accelerator(gradient_accumulation_steps=2), nn.Linear(2, 2), fsdp.mesh_of(1)
    patches.use_fsdp(accelerator, fsdp.plugin_for([]), mesh)
    accelerator.prepare(model)
    with mock.patch.object(Accelerator, "use_distributed", True), accelerator.accumulate(model):  # as on two processes
        accelerator.backward(model(torch.ones(1, 2)).sum())
    assert not accelerator.sync_gradients and model.weight.grad.device_mesh == mesh
    assert mesh._pg_registry
    patches.release_mesh()
    assert not mesh._pg_registry


def test_logs_go_to_our_function():
    accelerator, logged = Accelerator(), SimpleNamespace()
    patches.send_logs_to(accelerator, lambda values, step: vars(logged).update(values, step=step))
    accelerator.log({"loss": 1}, step=2)
    assert vars(logged) == {"loss": 1, "step": 2}
