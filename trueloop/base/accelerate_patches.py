"""Every place where trueloop changes what Accelerate does. tests/base/test_accelerate_patches.py has a test of each."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DynamoBackend

SWITCHES = {"fsdp": "ACCELERATE_USE_FSDP", "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG"}
DYNAMO = "ACCELERATE_DYNAMO_BACKEND"
SIGNS_OF_PEERS = ["LOCAL_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]
withheld: dict[str, str] = {}


@contextmanager
def hidden(names: Iterable[str] = (*SWITCHES.values(), DYNAMO)) -> Iterator[None]:
    """Variables. At the sight of these, an Accelerator would build its own FSDP plugin and mesh, and turn TF32 on."""
    withheld.update(variables := {name: os.environ.pop(name) for name in names if name in os.environ})
    try:
        yield
    finally:
        os.environ.update({name: withheld.pop(name) for name in variables})


def start_state(device: torch.device, processes: int, threads: int) -> PartialState:
    """The first state decides for every later Accelerator. Told nothing, CPU processes would each run alone."""
    if processes == 1:  # it would start a process group even so, and Apple's GPU and Windows have no backend for it
        with hidden(SIGNS_OF_PEERS):
            return PartialState(cpu=device.type == "cpu")
    if device.type != "cpu":
        os.environ["LOCAL_RANK"] = str(device.index)  # it gives this to DDP as the card's index
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # or it chooses the threads, and warns
    return PartialState(cpu=device.type == "cpu")


def forget_state() -> None:
    """It is global, and would refuse a second run in this program that has another precision or layout."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def before_prepare(accelerator: Accelerator, mixed_precision: bool, scaler: torch.amp.GradScaler | None) -> None:
    accelerator.native_amp = mixed_precision  # it would drop fp16 on a CPU
    accelerator.scaler = scaler  # its own is made for a mean, not a sum
    accelerator.device_placement = False  # its cpu:0 is a device to which `to` copies


def leave_unwrapped(thing: Any) -> None:
    """`prepare` returns a module or an optimizer as it is if it bears this mark."""
    thing._is_accelerate_prepared = True


def take_over_compiling(accelerator: Accelerator) -> dict[str, Any]:
    """The options of --dynamo_backend, if any. `prepare` would compile all of `Forward`, with its bookkeeping."""
    plugin = accelerator.state.dynamo_plugin
    if plugin.backend == DynamoBackend.NO:  # the script gave none
        plugin.backend = DynamoBackend(withheld.get(DYNAMO, "NO").upper())
    options = {} if plugin.backend == DynamoBackend.NO else plugin.to_kwargs()
    plugin.backend = DynamoBackend.NO
    return options


def use_fsdp(accelerator: Accelerator, plugin: Any, mesh: Any) -> None:
    """On a CPU, Accelerate would take the plugin and give DDP. Set by hand, the tests run what a GPU runs."""
    state, shards = accelerator.state, mesh.shape[-1]
    PartialState().distributed_type = state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin, state.device_mesh = plugin, mesh
    state.parallelism_config = ParallelismConfig(dp_replicate_size=mesh.size() // shards, dp_shard_size=shards)
    accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True  # or accumulated gradients would stay whole
    prepare = accelerator.prepare

    def prepare_models_only(*things: Any, **options: Any) -> Any:
        """It refuses an optimizer without its model, though one that was built on the shards needs nothing."""
        if any(isinstance(thing, torch.nn.Module) for thing in things):
            return prepare(*things, **options)
        return things if len(things) > 1 else things[0]

    accelerator.prepare = prepare_models_only


def release_mesh() -> None:
    """DTensor's caches keep FSDP's mesh for good, and with it the process groups, whose threads can abort the exit."""
    getattr(AcceleratorState._shared_state.pop("device_mesh", None), "_pg_registry", {}).clear()


def send_logs_to(accelerator: Accelerator, log: Callable) -> None:
    """Its `log` gives the trackers the values as they are, and only on the main process. Ours needs them on all."""
    accelerator.log = log
