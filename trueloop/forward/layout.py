"""What `accelerator.prepare` is to do for this run: its precision, DDP or FSDP or neither, and compiling."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn

from trueloop.base import accelerate_patches
from trueloop.config.invocation import shards_weights, trains
from trueloop.forward import fsdp
from trueloop.messages import require
from trueloop.processes import broadcast, here
from trueloop.settings import Settings


def adapt(accelerator: Accelerator, forward: Any, ordered: bool) -> None:
    """Before `accelerator.prepare(forward)`."""
    cfg, model = forward.cfg, forward.model
    accelerate_patches.before_prepare(accelerator, cfg.mixed_precision != "no", forward.scaler)
    if cfg.parallel == "fsdp":
        fsdp.configure(accelerator, model, shards=shards_weights(cfg))
    if shards_weights(cfg):
        return
    model.to(here.device)
    if here.hosts and (cfg.strategy or ordered or not trains(cfg)):
        accelerate_patches.leave_unwrapped(forward)  # its buckets would hold a copy of the gradients
        broadcast(list(model.parameters()))  # as DDP does, in case build_model drew noise of its own
    elif here.hosts and dist.get_backend() != "gloo":
        make_gradients_dense(model, forward.task)


def make_gradients_dense(model: nn.Module, task: Any) -> None:
    """Only gloo can add up sparse ones."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            require(not hasattr(task, "build_optimizer"), "GPUs cannot exchange sparse gradients; drop sparse=True")
            layer.sparse = False


def unseen_by_ddp(model: nn.Module, cfg: Settings) -> ExitStack:
    """For backward passes that belong to no update, such as a preview's.

    DDP takes each weight that gets a gradient for one that the next update uses, and fails if that update does not.
    So the gradient is put aside while DDP's hook runs.
    """
    hooks = ExitStack()
    if not (here.hosts and trains(cfg)) or shards_weights(cfg):
        return hooks

    def hide_gradient(weight: nn.Parameter) -> None:
        aside: list[Any] = []

        def take(_: Any) -> None:
            aside.append(weight.grad)
            weight.grad = None

        def give_back(*_: Any) -> None:
            if aside:
                weight.grad = aside.pop()

        node = torch.autograd.graph.get_gradient_edge(weight).node
        hooks.enter_context(weight.register_post_accumulate_grad_hook(take))  # runs before the node's hooks
        hooks.enter_context(node.register_hook(give_back))  # runs after DDP's, which is the node's first
        hooks.callback(lambda: node)  # keeps it alive: under a strategy there is no DDP to do so

    for weight in model.parameters():
        if weight.requires_grad:
            hide_gradient(weight)
    return hooks


def compiled(compute: Callable, model: nn.Module, accelerator: Accelerator, cfg: Settings) -> Callable:
    """For --compile and the launcher's --dynamo_backend."""
    options = accelerate_patches.take_over_compiling(accelerator)
    if not options:
        return torch.compile(compute) if cfg.compile else compute
    blocks = [block for module in model.modules() if isinstance(module, nn.ModuleList) for block in module]
    if not (accelerator.state.dynamo_plugin.use_regional_compilation and blocks):
        return torch.compile(compute, **options)
    for block in blocks:
        block.compile(**options)  # in place, so that the weights keep their names
    return compute
