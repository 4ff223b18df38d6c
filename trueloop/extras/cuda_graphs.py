"""--cuda-graphs: record the optimizer's step, and a pass for each shape of batch, and replay each with one launch.

One graph holds the forward and the backward pass. Its gradients come back through autograd, so DDP,
accumulation and clipping work as ever. run_batch must not wait for the GPU or branch on its values.
"""

import random
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from trueloop.errors import in_a_library
from trueloop.fused import Fused
from trueloop.messages import log, require
from trueloop.model import TaskModule
from trueloop.state import Run, Totals

MOST_GRAPHS = 32  # batches of further shapes run eagerly
WAITS = (
    "which waits for the GPU, copies from the host, or has a shape that depends on values; "
    "use torch.where or a product with the mask in its place, or drop --cuda-graphs"
)


def recorder(run: Run) -> Callable[[Callable], tuple[Callable, Any]]:
    require(run.device.type == "cuda", "--cuda-graphs needs a CUDA GPU; drop it")
    pool = torch.cuda.graph_pool_handle()  # safe to share: a graph's outputs are used before the next replay
    return lambda work: record(work, pool)


def record_passes(run: Run) -> "Graphs":
    record_work = recorder(run)
    require(not run.sharded, "--cuda-graphs cannot record FSDP's collectives; use --parallel ddp or zero")
    require(run.cfg.mixed_precision != "fp16", "--cuda-graphs cannot scale fp16's loss; use --mixed-precision bf16")
    require(not run.has_batch_loss, "--cuda-graphs cannot record a task with batch_loss; drop it")
    return Graphs(run.compute, record_work, run.model_state.batch_norms)


def record_optimizer(run: Run) -> Callable[[Tensor, Tensor], None]:
    """A task's own optimizer steps outside the graph, and so does one whose momentum may move."""
    moving = run.schedule.schedulers or run.common.cycle_momentum
    return RecordedStep(run, recorder(run)) if isinstance(run.optimizer, Fused) and not moving else run.step_optimizer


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
    """Wraps the task's run_batch."""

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
        try:
            replay, outputs = self.record(lambda: self.forward_backward(model, batch))
        except RuntimeError as error:
            if line := line_that_waits(error):
                raise ValueError(f"--cuda-graphs cannot record {line}, {WAITS}") from error
            raise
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
            pairs = torch.func.functional_call(TaskModule(model), named, (self.compute, batch))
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


def line_that_waits(error: BaseException) -> str | None:
    """The task's innermost line in the error that broke a recording. Ending the recording then raises another."""
    while error.__context__:
        error = error.__context__
    if "captur" not in str(error).lower():
        return None
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not in_a_library(frame.filename)]
    return f"{frames[-1].filename}, line {frames[-1].lineno} (`{frames[-1].line}`)"


class RecordedStep:
    """The built-in optimizer's step, with all that changes from one update to the next in tensors at fixed places."""

    def __init__(self, run: Run, record: Callable[[Callable], tuple[Callable, Any]]) -> None:
        self.run = run
        self.record = record
        self.divisor = torch.ones((), device=run.device)
        self.applied = torch.zeros((), dtype=torch.bool, device=run.device)
        self.rates = [torch.zeros((), device=run.device) for _ in run.optimizer.param_groups]
        self.gradients: dict[Tensor, Tensor] = {}
        self.replays: dict[tuple[int, ...], Callable[[], None]] = {}  # by the weights that have a gradient

    def __call__(self, divisor: Tensor, applied: Tensor) -> None:
        weights = [weight for weight in self.run.model_state.parameters if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in weights]
        key = tuple(map(id, weights))
        if key not in self.replays:
            self.gradients |= {weight: torch.zeros_like(weight) for weight in weights if weight not in self.gradients}
            self.applied.fill_(False)  # so that the recording's warm-up changes nothing
            self.replays[key], _ = self.record(lambda: self.step(weights))
        torch._foreach_copy_([self.gradients[weight] for weight in weights], gradients)
        for rate, group in zip(self.rates, self.run.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        self.divisor.fill_(divisor)  # a plain number if the count is one, and nothing is clipped
        self.applied.copy_(applied)
        self.replays[key]()
        for weight in weights:
            weight.grad = None

    def step(self, weights: list[nn.Parameter]) -> None:
        groups = self.run.optimizer.param_groups
        numbers = [group["lr"] for group in groups]
        for weight in weights:
            weight.grad = self.gradients[weight]
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate
        self.run.optimizer.step(self.divisor, self.applied)
        for group, number in zip(groups, numbers, strict=True):
            group["lr"] = number
