"""Calling the task's model: building it, one pass through run_batch, and evaluation mode."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trueloop.data import fetch_rows, to_device
from trueloop.messages import require
from trueloop.seeding import is_cpu, reseed
from trueloop.state import Run, Totals
from trueloop.tensors import sharded_like

PAIRS = 'run_batch must return (sum, count) pairs, such as {"loss": (losses.sum(), len(losses))}'


class TaskModule(nn.Module):
    """DDP, FSDP and autocast wrap this, so that the task gets its plain model and may call any method of it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable, *arguments: Any) -> Any:
        return function(self.model, *arguments)


def shape_lazy_modules(run: Run) -> None:
    """They learn their shapes from a first batch."""
    model = run.model
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        modes = {module: module.training for module in model.modules()}
        split = run.splits["train"]
        with torch.no_grad():
            run.task.run_batch(model.eval(), fetch_rows(run, split, [0, len(split) - 1]), run.cfg)
        for module, training in modes.items():
            module.training = training
        unshaped = [name for name, weight in model.named_parameters() if nn.parameter.is_lazy(weight)]
        require(not unshaped, f"{unshaped[:1]} is lazy, and run_batch did not use it; run a dummy batch in build_model")


def checked_run_batch(run: Run) -> Callable[[nn.Module, Any], Totals]:
    run_batch, cfg = run.task.run_batch, run.cfg
    if run.has_batch_loss:
        return lambda model, batch: checked_outputs(run_batch(model, batch, cfg), coupled=True)
    return lambda model, batch: checked_loss(checked_outputs(run_batch(model, batch, cfg)), model)


def checked_outputs(outputs: Any, coupled: bool = False) -> Totals:
    """All but what is optimized is detached, or DDP would wait for the gradients of weights that it alone used."""
    require(isinstance(outputs, dict), PAIRS)
    checked: Totals = {}
    for name, value in outputs.items():
        if isinstance(value, tuple):
            require(len(value) == 2, PAIRS)
            checked[name] = (value[0] if name == "loss" else summable(value[0]), summable(value[1]))
        else:
            by_row = isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
            require(by_row, f"{PAIRS}, or a value for each row; {name!r} is neither")
            checked[name] = value.detach() if isinstance(value, Tensor) and not coupled else value
    require(not (coupled and "loss" in checked), "with batch_loss, run_batch must return no loss; add it there")
    return checked


def summable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().long() if value.dtype == torch.bool else value.detach()
    return np.array(value) if isinstance(value, list) else value


def checked_loss(pairs: Totals, model: nn.Module) -> Totals:
    loss = pairs.get("loss")
    require(isinstance(loss, tuple) and isinstance(loss[0], Tensor) and loss[0].ndim == 0, PAIRS)
    if model.training and not pairs["loss"][0].requires_grad:  # DDP needs a backward pass even with no targets
        require(pairs["loss"][1] == 0, "run_batch's loss depends on no trainable weight")
        return pairs | {"loss": (0 * next(p for p in model.parameters() if p.requires_grad).sum().real, 0)}
    return pairs


def forward(run: Run, batch: Any, rows: int) -> Totals:
    """The task's run_batch on one pass. If `rows` is 0, the batch is borrowed and counts for nothing."""
    run.model_state.use_batch_statistics(rows)
    outputs = run.prepared(run.compute, to_device(run, batch))
    for name, value in outputs.items():
        if not isinstance(value, tuple):
            wanted = max(rows, 1)
            require(len(value) == wanted, f"{PAIRS}, or a value for each row; {name!r} has {len(value)} for {wanted}")
            outputs[name] = value[:rows]
        elif not is_cpu(run.device):  # a count that the task left on the host
            outputs[name] = tuple(v.item() if is_host_scalar(v) and not v.requires_grad else v for v in value)
    if rows:
        return outputs
    by_row = {name: value for name, value in outputs.items() if not isinstance(value, tuple)}
    if "loss" in outputs and run.model.training:
        return by_row | {"loss": (0 * outputs["loss"][0], 0)}
    return by_row


def is_host_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.ndim == 0


@contextmanager
def inference(run: Run, weights: dict[str, Any] | None) -> Iterator[None]:
    """The model in evaluation mode, holding other weights if any are given, and afterwards as it was."""
    live = run.model.state_dict() if weights else {}
    own = {name: cloned(live[name]) for name in weights or {}}
    modes = {module: module.training for module in run.model.modules()}
    load(run.model, {name: sharded_like(live[name], value) for name, value in (weights or {}).items()})
    run.model.eval()
    run.tell(step=run.progress.step)
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if "does not require grad" in str(error):
            raise ValueError("a probe runs without gradients; put `with torch.enable_grad():` in run_batch") from error
        raise
    if run.sharded:
        run.caller.reshard()  # type: ignore[operator]
    load(run.model, own)
    run.model.train(modes[run.model])  # for modules that do more there than set the flag
    for module, training in modes.items():
        module.training = training


def load(model: nn.Module, weights: dict[str, Any]) -> None:
    """Some of a model's state, with the versions of its modules that `state_dict` attaches."""
    if weights:
        state = model.state_dict()
        state.update(weights)
        model.load_state_dict(state)


def cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def make_previews(run: Run, name: str, totals: Totals) -> dict[str, Any]:
    if not hasattr(run.task, "preview"):
        return {}
    reseed(run.device, run.cfg.seed, "preview")  # the same on all processes, as FSDP needs
    split = run.splits[name]
    batch = to_device(run, fetch_rows(run, split, list(range(min(len(split), 16)))))
    return run.caller(run.task.preview, batch, totals, run.cfg, run.meta)
