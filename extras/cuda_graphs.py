"""--cuda-graphs: record each pass once for each shape of batch, and replay it with a single launch.

One graph holds the forward and the backward pass. Its gradients come back through autograd, so DDP,
accumulation and clipping work as ever. run_batch must not wait for the GPU or branch on its values.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from train import Caller, Run, Totals, log, require

MOST_GRAPHS = 32  # batches of further shapes run eagerly


def attach(run: Run) -> None:
    require(run.device.type == "cuda", "--cuda-graphs needs a CUDA GPU; drop it")
    require(not run.sharded, "--cuda-graphs cannot record FSDP's collectives; use --parallel ddp or zero")
    require(run.cfg.mixed_precision != "fp16", "--cuda-graphs cannot scale fp16's loss; use --mixed-precision bf16")
    pool = torch.cuda.graph_pool_handle()  # safe to share: a graph's outputs are used before the next replay
    run.compute = Graphs(run.compute, lambda work: record(work, pool), run.batch_norms)


def record(work: Callable[[], Any], pool: Any) -> tuple[Callable[[], None], Any]:
    """A function that does the work again, and the tensors into which it does it."""
    noise, side = torch.cuda.get_rng_state(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):  # lets libraries allocate and tune before the recording
            work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        outputs = work()
    torch.cuda.set_rng_state(noise)  # so that a resume, which records at another step, draws the same noise
    return graph.replay, outputs


def host_noise() -> tuple:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()


class KnownGradients(torch.autograd.Function):
    """A loss whose gradients have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple:  # type: ignore[override]
        return None, None, *torch._foreach_mul(ctx.gradients, weight)  # copies: a replay overwrites its own


@dataclass
class Graphs:
    """Stands in for run.compute."""

    compute: Callable[[nn.Module, Any], Totals]
    record: Callable[[Callable], tuple[Callable, Any]]
    batch_norms: list[nn.Module]
    graphs: dict[str, tuple] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # one set, into which every graph copies its own

    def __call__(self, model: nn.Module, batch: Any) -> Totals:
        leaves, structure = tree_flatten(batch)
        shapes = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        key = repr((structure, shapes, [module.training for module in (model, *self.batch_norms)]))
        if key not in self.graphs:
            if len(self.graphs) == MOST_GRAPHS:
                return self.compute(model, batch)
            self.graphs[key] = self.make_graph(model, batch)
        inputs, replay, (pairs, gradients) = self.graphs[key]
        for static, leaf in zip(inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static.copy_(leaf)
        replay()
        pairs = tree_map_only(Tensor, Tensor.clone, pairs)
        if gradients:
            parameters = [model.get_parameter(name) for name in gradients]
            loss = KnownGradients.apply(pairs["loss"][0], list(gradients.values()), *parameters)
            pairs["loss"] = loss, pairs["loss"][1]
        return pairs

    def make_graph(self, model: nn.Module, batch: Any) -> tuple:
        batch = tree_map_only(Tensor, Tensor.clone, batch)
        buffers = [buffer.clone() for buffer in model.buffers()]
        noise = host_noise()
        replay, outputs = self.record(lambda: self.forward_backward(model, batch))
        require(noise == host_noise(), "--cuda-graphs would freeze noise that run_batch draws on the CPU")
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)  # the warm-up moved BatchNorm's statistics
        if len(self.graphs) == MOST_GRAPHS - 1:
            log.info(f"{MOST_GRAPHS} CUDA graphs are recorded; pad batches to fewer shapes, or others run eagerly")
        return tree_leaves(batch), replay, outputs

    def forward_backward(self, model: nn.Module, batch: Any) -> tuple[Totals, dict[str, Tensor]]:
        # Aliases of the weights, since DDP ties the real ones' gradients to a stream that cannot be recorded.
        aliases = {name: nn.Parameter(p.detach()) for name, p in model.named_parameters() if p.requires_grad}
        device = next(model.parameters()).device.type
        with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
            named: dict[str, Tensor] = {f"model.{name}": alias for name, alias in aliases.items()}
            pairs = torch.func.functional_call(Caller(model), named, (self.compute, batch))
        gradients = {}
        if model.training:
            with torch.autocast(device, enabled=False):
                found = torch.autograd.grad(pairs["loss"][0], list(aliases.values()), allow_unused=True)
            for name, gradient in zip(aliases, found, strict=True):
                if gradient is not None:
                    if name not in self.gradients:  # in the warm-up, and so outside the graphs' pool
                        self.gradients[name] = torch.empty_like(gradient)
                    gradients[name] = self.gradients[name].copy_(gradient)
        return tree_map_only(Tensor, Tensor.detach, pairs), gradients
