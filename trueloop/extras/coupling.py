"""Losses that couple rows: a task's `batch_loss`, and a check that notices such a loss where there is none.

The gradient is cached as in Gao et al., 2021 ("GradCache"). All passes first run without gradients. `batch_loss` then
sees their outputs for the whole batch, and each pass runs again, with the same noise, to take its outputs' gradient in.
"""

from collections.abc import Callable, Mapping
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
    require(isinstance(pairs.get("loss"), tuple), 'batch_loss must return (sum, count) pairs, "loss" among them')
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
        outputs = [forward(run, batch, rows) for batch, rows in passes]
    if run.sharded:
        run.caller.reshard()  # type: ignore[operator]
    run.model_state.restore()  # the second run moves BatchNorm's statistics
    values, start = whole_batch(run, outputs, run.averaged_over > 1)
    leaves = {name: value.requires_grad_() for name, value in values.items() if is_continuous(value)}
    pairs = batch_loss(run, values, step)
    loss, count = pairs["loss"]
    if loss.requires_grad:
        loss.backward()
    unreported = pairs | {"loss": (loss.detach(), count)} if run.rank == 0 or run.averaged_over == 1 else {}
    reseed(run.device, run.cfg.seed, "train", step, run.rank)

    def forward_again(run: Run, batch: Any, rows: int) -> Totals:
        nonlocal start, unreported
        again = forward(run, batch, rows)
        tracked = {name: again[name] for name in leaves if again[name].requires_grad}
        require(tracked, "run_batch's values depend on no trainable weight")
        # The gradient of this sum is the pass's share of the batch's.
        stand_in = sum((value * gradient_of(leaves[name], start, rows)).real.sum() for name, value in tracked.items())
        stand_in = torch.as_tensor(stand_in)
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


def gradient_of(leaf: Tensor, start: int, rows: int) -> Tensor | float:
    return 0.0 if leaf.grad is None else leaf.grad[start : start + rows].conj()


def check_additive(run: Run) -> None:
    """Where a batch is cut, see that the loss adds up over rows: L(A,B) + L(C,D) = L(A,D) + L(C,B)."""
    cfg = run.cfg
    is_cut = run.processes > 1 or run.passes_for(cfg.batch_size) > 1 or run.back_off
    no_statistics = any(getattr(module, "running_mean", 0) is None for module in run.model_state.batch_norms)
    if not is_cut or hasattr(run.task, "batch_loss") or no_statistics:
        return
    share = -(-cfg.batch_size // (run.processes * run.passes_for(-(-cfg.batch_size // run.processes))))
    size = min(GROUP_ROWS, max(share // 2, 1), min(gather(run, len(run.splits["train"]))) // 4)
    if not size:
        return
    run.model_state.remember()
    with inference(run, None):
        try:
            losses = swapped_losses(run, size)
        except Exception:  # a task need not work in evaluation mode, if it holds no rows out
            log.debug("the loss could not be checked for coupled rows", exc_info=True)
            losses = None
    run.model_state.restore()
    narrow = cfg.mixed_precision != "no" or any(weight.element_size() < 4 for weight in run.model.parameters())
    rounding = 1e-2 if narrow else 2e-5
    if losses and abs(losses[0] + losses[1] - losses[2] - losses[3]) > rounding * sum(map(abs, losses)):
        warn(
            "the loss does not add up over rows, so the result depends on how the batch is cut; return values for "
            "each row from run_batch, and compute the loss in batch_loss (see docs/recipes.md)"
        )


def swapped_losses(run: Run, size: int) -> list[float] | None:
    """Under one seed, a place in the batch gets the same noise each time, provided that the shapes are the same."""
    split = run.splits["train"]
    rows = np.random.default_rng(0).choice(len(split), 4 * size, replace=False)
    a, b, c, d = np.arange(4 * size).reshape(4, size).tolist()
    orders = [a + b, c + d, a + d, c + b]
    reseed(run.device, "additive")
    whole = fetch_rows(run, split, rows.tolist())
    if has_rows_first(whole, len(rows)):  # then all four are padded alike
        batches = [recursively_apply(lambda tensor, order=order: tensor[order], whole) for order in orders]
    else:
        batches = [seeded(run, fetch_rows, run, split, rows[order].tolist()) for order in orders]
    losses = [seeded(run, run.caller, run.task.run_batch, to_device(run, batch), run.cfg) for batch in batches]
    alike = len({str([leaf.shape for leaf in tree_leaves(batch) if torch.is_tensor(leaf)]) for batch in batches}) == 1
    return [float(pairs["loss"][0]) for pairs in losses] if alike else None


def seeded(run: Run, function: Callable, *arguments: Any) -> Any:
    reseed(run.device, "additive")
    return function(*arguments)


def has_rows_first(batch: Any, rows: int) -> bool:
    if isinstance(batch, Mapping):
        return all(has_rows_first(value, rows) for value in batch.values())
    if isinstance(batch, list | tuple):
        return len(batch) != rows and all(has_rows_first(value, rows) for value in batch)
    return isinstance(batch, Tensor) and batch.ndim > 0 and len(batch) == rows
