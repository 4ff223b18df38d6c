"""Losses that couple rows: a task's `batch_loss`, and a check that notices such a loss where there is none.

The gradient is cached as in Gao et al., 2021 ("GradCache"). All passes first run without gradients. `batch_loss` then
sees their outputs for the whole batch, and each pass runs again, with the same noise, to take its outputs' gradient in.
"""

import copy
import math
import random
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trueloop.data import fetch_rows, to_device
from trueloop.messages import log, require, warn
from trueloop.model import checked_outputs, forward, inference
from trueloop.processes import gather
from trueloop.seeding import reseed
from trueloop.state import Passes, Run, Totals

GROUP_ROWS = 4  # of each of the check's four groups
NO_WEIGHTS = "batch_loss's loss depends on no trainable weight"
COUPLED = (
    "the loss does not add up over rows, so the result depends on how the batch is cut; return values for each row "
    "from run_batch, and compute the loss in batch_loss (see docs/recipes.md)"
)
MEAN = (
    "the loss is a mean and not a sum, so the result depends on how the batch is cut; return (mean * count, count) "
    "from run_batch"
)


def by_row(outputs: Totals) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if not isinstance(value, tuple)}


def joined(outputs: list[Totals]) -> dict[str, Any]:
    """The values for each row, of several passes or processes."""
    found: dict[str, Any] = {}
    for name in by_row(outputs[0]):
        pieces = [output[name] for output in outputs if len(output[name])] or [outputs[0][name]]
        if isinstance(pieces[0], list):
            found[name] = [row for piece in pieces for row in piece]
            continue
        same = len({tuple(piece.shape[1:]) for piece in pieces}) == 1
        require(same, f"batch_loss needs rows of one shape, and those of {name!r} differ; pad them in run_batch")
        found[name] = torch.cat(pieces) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)
    return found


def whole_batch(run: Run, outputs: list[Totals], shared: bool) -> tuple[dict[str, Any], int]:
    """The values of all rows, and the place of this process's first row among them."""
    own = joined(outputs)
    require(own, "with batch_loss, run_batch must return a value for each row, such as the rows' embeddings")
    if not shared:
        return own, 0
    everyone = gather(run, send_to_device(own, "cpu"))
    before = sum(len(next(iter(part.values()))) for part in everyone[: run.rank])
    return send_to_device(joined(everyone), run.device), before


def batch_loss(run: Run, values: dict[str, Any], *place: Any) -> Totals:
    reseed(run.device, run.cfg.seed, "batch_loss", *place)  # the same noise on every process
    pairs = checked_outputs(run.task.batch_loss(values, run.cfg))
    loss = pairs.get("loss")
    is_sum = isinstance(loss, tuple) and isinstance(loss[0], Tensor) and loss[0].ndim == 0
    require(is_sum and not by_row(pairs), 'batch_loss must return (sum, count) pairs, "loss" among them')
    for name in pairs:
        require(name not in values, f"run_batch and batch_loss both return {name!r}; rename one")
    amount, count = pairs["loss"]
    if torch.is_grad_enabled() and not amount.requires_grad:  # as a Cox loss may, of a batch without events
        require(count == 0, NO_WEIGHTS)
        tracked = [value for value in values.values() if is_continuous(value) and value.requires_grad]
        pairs["loss"] = sum(0 * value.sum().real for value in tracked), 0
    return pairs


def scores(run: Run, outputs: list[Totals], batch: int) -> Totals:
    """`batch_loss` in a probe. The main process alone counts it."""
    pairs = batch_loss(run, whole_batch(run, outputs, run.processes > 1)[0], "evaluate", batch)
    return pairs if run.rank == 0 else {}


def cached_forward(run: Run, passes: Passes) -> Callable[[Run, Any, int], Totals]:
    """Stands in for `forward`, on each of these passes in turn."""
    step = run.progress.step
    if len(passes) == 1 and run.averaged_over == 1 and passes[0][1]:
        return forward_whole_batch
    with torch.no_grad():
        # On copies, since run_batch may pop from its batch, or write into it.
        outputs = [forward(run, copy.deepcopy(batch), rows) for batch, rows in passes]
    if run.sharded:
        run.caller.reshard()  # type: ignore[operator]
    run.model_state.restore()  # the second run moves BatchNorm's statistics
    values, start = whole_batch(run, outputs, run.averaged_over > 1)
    leaves = {name: value.requires_grad_() for name, value in values.items() if is_continuous(value)}
    pairs = batch_loss(run, values, step)
    loss, count = pairs["loss"]
    loss.backward()
    # A value that the loss does not use gives no gradient, which to an optimizer is not the same as one of 0.
    gradients = {name: leaf.grad.conj() for name, leaf in leaves.items() if leaf.grad is not None}
    unreported = pairs | {"loss": (loss.detach(), count)} if run.rank == 0 or run.averaged_over == 1 else {}
    reseed(run.device, run.cfg.seed, "train", step, run.rank)

    def forward_again(run: Run, batch: Any, rows: int) -> Totals:
        nonlocal start, unreported
        again = forward(run, batch, rows)
        tracked = [name for name in gradients if again[name].requires_grad]
        require(tracked, NO_WEIGHTS)
        # The gradient of this sum is the pass's share of the batch's.
        stand_in: Any = sum((again[name] * gradients[name][start : start + rows]).real.sum() for name in tracked)
        amount, count = unreported.get("loss", (0, 0))
        result = again | unreported | {"loss": (stand_in - stand_in.detach() + amount, count)}
        start += rows
        unreported = {}
        return result

    return forward_again


def forward_whole_batch(run: Run, batch: Any, rows: int) -> Totals:
    outputs = forward(run, batch, rows)
    return outputs | batch_loss(run, by_row(outputs), run.progress.step)


def is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def check_additive(run: Run) -> None:
    """Where a batch is cut, see that the loss is a sum over rows."""
    size = group_size(run)
    if not size:
        return
    run.model_state.remember()
    with inference(run, None):
        try:
            fault = fault_of_loss(run, size)
        except Exception:  # a task need not work in evaluation mode, if it holds no rows out
            log.debug("the loss could not be checked for coupled rows", exc_info=True)
            fault = None
    run.model_state.restore()
    if fault:
        warn(fault)


def group_size(run: Run) -> int:
    """Two groups fit into a pass. 0 if there is nothing to check."""
    share = math.ceil(run.cfg.batch_size / run.processes)
    is_cut = run.processes > 1 or run.passes_for(share) > 1 or run.back_off
    no_statistics = any(getattr(module, "running_mean", 0) is None for module in run.model_state.batch_norms)
    if not is_cut or run.has_batch_loss or no_statistics:
        return 0
    rows_a_pass = math.ceil(share / run.passes_for(share))
    return min(GROUP_ROWS, max(rows_a_pass // 2, 1), min(gather(run, len(run.splits["train"]))) // 4)


def fault_of_loss(run: Run, size: int) -> str | None:
    """For four groups of rows, a sum has L(A,B) + L(C,D) = L(A,D) + L(C,B), and a mean has L(A,A) = L(A)."""
    rows = np.random.default_rng(0).choice(len(run.splits["train"]), 4 * size, replace=False).tolist()
    a, b, c, d = np.arange(4 * size).reshape(4, size).tolist()
    trials = [trial(run, batch) for batch in batches_of(run, rows, [a + b, c + d, a + d, c + b, a + a, a])]
    ab, cd, ad, cb, twice, once = (loss for loss, _ in trials)
    narrow = run.cfg.mixed_precision != "no" or any(weight.element_size() < 4 for weight in run.model.parameters())
    rounding = 1e-2 if narrow else 4e-6
    alike = len({conditions for _, conditions in trials[:4]}) == 1
    if alike and abs(ab + cd - ad - cb) > rounding * sum(map(abs, (ab, cd, ad, cb))):
        return COUPLED
    return MEAN if abs(twice - once) < 1e-5 * abs(once) else None


def batches_of(run: Run, rows: list[int], choices: list[list[int]]) -> list[Any]:
    """Cut from one batch where that can be done, since all are then padded alike."""

    def fetch(chosen: list[int]) -> Any:
        reseed(run.device, "additive")
        return fetch_rows(run, run.splits["train"], chosen)

    whole = fetch(rows)
    if has_rows_first(whole, len(rows)) and has_rows_first(fetch(rows[1:]), len(rows) - 1):  # once may be chance
        return [recursively_apply(itemgetter(choice), whole) for choice in choices]
    return [fetch([rows[place] for place in choice]) for choice in choices]


def trial(run: Run, batch: Any) -> tuple[float, str]:
    """The loss, and the conditions: with the same shapes and as much noise drawn, a place gets the same noise."""
    shapes = [leaf.shape for leaf in tree_leaves(batch) if torch.is_tensor(leaf)]
    reseed(run.device, "additive")
    pairs = run.caller(run.task.run_batch, to_device(run, batch), run.cfg)
    next_draws = random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=run.device).item()
    return float(pairs["loss"][0]), repr((shapes, next_draws))


def has_rows_first(batch: Any, rows: int) -> bool:
    if isinstance(batch, Mapping):
        return all(has_rows_first(value, rows) for value in batch.values())
    if isinstance(batch, list | tuple):
        return len(batch) != rows and all(has_rows_first(value, rows) for value in batch)
    return isinstance(batch, Tensor) and batch.ndim > 0 and len(batch) == rows
