"""--parallel fsdp: Accelerate's FSDP2 plugin, with the launcher's wrap policy, resharding and checkpointing."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from trueloop.base import accelerate_patches
from trueloop.config.launcher import hybrid_replicas
from trueloop.messages import require
from trueloop.processes import here


def configure(accelerator: Accelerator, model: nn.Module, shards: bool) -> None:
    """Each unit's weights are whole only while it runs. A lone process shards nothing, but may recompute."""
    recompute = os.getenv("FSDP_ACTIVATION_CHECKPOINTING", "").lower() in ("true", "1", "yes")
    units = choose_units(model)
    for unit in units if shards or recompute else ():
        unit.__class__ = unit_class(type(unit), recompute)  # type: ignore[arg-type]
    for unit in units if shards and here.on_cpu else ():  # where gathering the next unit early only takes memory
        unit.register_forward_pre_hook(lambda unit, _: unit.set_modules_to_backward_prefetch([unit]))
    if shards:
        shares_a_card = here.device.type == "cuda" and dist.get_backend() == "gloo"
        require(not shares_a_card, "FSDP needs a GPU for each process; start fewer, or use --parallel zero")
        accelerate_patches.use_fsdp(accelerator, plugin_for(units), mesh_of(hybrid_replicas(here.processes)))


def abandon_pass(root: Any) -> None:
    """After an error FSDP takes itself to be in mid-pass, with whole weights, and would not gather them again."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    for unit in reversed(list(root.modules())):  # an older torch: run the hooks that the error skipped
        if hasattr(unit, "_get_fsdp_state") and unit._get_fsdp_state()._training_state.name == "FORWARD":
            unit._get_fsdp_state()._post_forward(unit, (), None)


def choose_units(model: nn.Module) -> list[nn.Module]:
    """By the launcher's policy; by default, the blocks of each ModuleList or Sequential."""
    policy = os.getenv("FSDP_AUTO_WRAP_POLICY", "").upper()
    names = set(filter(None, os.getenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "").split(",")))
    modules = list(model.modules())
    if policy == "NO_WRAP":
        chosen = []
    elif policy == "SIZE_BASED_WRAP":
        least = int(os.getenv("FSDP_MIN_NUM_PARAMS", "0"))
        chosen = [module for module in modules[1:] if sum(weight.numel() for weight in module.parameters()) > least]
    elif names:
        unknown = names - {type(module).__name__ for module in modules}
        require(not unknown, f"the model has no {', '.join(unknown)}; check fsdp_transformer_layer_cls_to_wrap")
        chosen = [module for module in modules if type(module).__name__ in names]
    else:
        chosen = [block for module in modules if isinstance(module, nn.ModuleList | nn.Sequential) for block in module]
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    callable_ones = [module for module in chosen if type(module).forward is not nn.Module.forward]
    # Tied weights stay with the whole model.
    return [module for module in callable_ones if {uses[weight] for weight in module.parameters()} == {1}]


@cache
def unit_class(base: type, recompute: bool) -> type:
    """The plugin picks modules by their class's name, so the chosen ones get a subclass. Their keys stay plain."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Unlike Accelerate's checkpointing, this keeps the noise, without which the gradient would be wrong.
        def contexts() -> tuple[Any, Any]:
            return nullcontext(), spare_buffers(self)

        def call(*args: Any) -> Any:
            return base.forward(self, *args, **kwargs)  # type: ignore[attr-defined]

        return checkpoint(call, *args, use_reentrant=False, context_fn=contexts) if self.training else call(*args)

    return type(f"{base.__name__}Unit", (base,), {"forward": forward} if recompute else {})


@contextmanager
def spare_buffers(unit: nn.Module) -> Iterator[None]:
    """So that running a block again does not move its BatchNorm statistics again."""
    originals = [(module, *named) for module in unit.modules() for named in module.named_buffers(recurse=False)]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


def plugin_for(units: list[nn.Module]) -> FullyShardedDataParallelPlugin:
    from torch.distributed.fsdp import MixedPrecisionPolicy  # too slow to import for every run

    resharding = {os.getenv(f"FSDP_{name}", "").lower() for name in ("RESHARD_AFTER_FORWARD", "SHARDING_STRATEGY")}
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        reshard_after_forward=not resharding & {"false", "shard_grad_op", "2", "hybrid_shard_zero2", "5"},
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=sorted({type(unit).__name__ for unit in units}),
        mixed_precision_policy=MixedPrecisionPolicy(),  # autocast alone, as on other layouts; the policy casts more
        activation_checkpointing=False,
        cpu_ram_efficient_loading=False,  # every process has built the model
    )


def mesh_of(replicas: int) -> DeviceMesh:
    """With the names that Accelerate looks for. The groups of init_device_mesh would not have our timeout."""
    if replicas == 1:
        world: Any = dist.group.WORLD
        return DeviceMesh.from_group(world, here.device.type, mesh_dim_names=("dp_shard_cp",))
    ranks = torch.arange(here.processes, device="cpu").view(replicas, -1)
    groups = [dist.new_subgroups_by_enumeration(members.tolist(), here.timeout)[0] for members in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, here.device.type, ranks, mesh_dim_names=("dp_replicate", "dp_shard_cp"))
