"""The module that `accelerator.prepare` wraps. Compiling, CUDA graphs and coupled losses all happen inside it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from trueloop.base.clock import clock
from trueloop.base.profiling import named
from trueloop.base.seeding import reseed
from trueloop.config.invocation import shards_weights, tell, trains
from trueloop.forward import back_off, first_weights, fsdp, graphs, layout, precision, strangers
from trueloop.forward.coupled import CoupledLoss
from trueloop.forward.model_state import ModelState, load
from trueloop.forward.modes import evaluation_mode, start_training_mode
from trueloop.forward.ordered import OrderedSum
from trueloop.forward.outputs import Empties, checked_run_batch, counting
from trueloop.forward.snapshot import Snapshot, kept
from trueloop.forward.statistics import BatchNorms, statistics_of
from trueloop.forward.totals import Pairs, by_row
from trueloop.forward.unlisted import UNLISTED
from trueloop.loading.batches import Batches, batches_to_score
from trueloop.loading.device import to_device
from trueloop.loading.pieces import MicroBatch, Part, Piece
from trueloop.messages import require
from trueloop.processes import CPU, gather, here
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings

PREVIEW_ROWS = 16


class Forward(nn.Module):
    """Calls the task's run_batch with the plain model, so that it may use any method of it under DDP or FSDP."""

    def __init__(self, model: nn.Module, task: Any, batches: Batches, accelerator: Accelerator | None) -> None:
        super().__init__()
        cfg: Settings = batches.cfg
        self.model, self.task, self.batches, self.cfg = model, task, batches, cfg
        shape_lazy_modules(model, task, batches)
        self.autocast_type = precision.widen(model, cfg)
        self.scaler = precision.Scaler(cfg.batch_size) if self.autocast_type == torch.float16 else None
        self.compute = checked_run_batch(task, cfg)
        if accelerator:
            self.compute = layout.compiled(self.compute, model, accelerator, cfg)
            layout.adapt(accelerator, self, batches.cutter.ordered)
        rules = TrainingRules.of(cfg)
        start_training_mode(model, rules)
        self.state = ModelState(model, task, cfg)
        self.batch_norms = BatchNorms(model, rules.batchnorm_sees_lone_rows)
        self.empties = Empties(trusted=cfg.invocation.is_all_shipped)
        self.coupled = CoupledLoss(task, cfg) if hasattr(task, "batch_loss") else None
        # Each of these sums something over the pieces of a batch.
        self.sums = list[Any](statistics_of(model, self.batch_norms, in_turn=batches.cutter.noise_by_rank))
        if batches.cutter.ordered:
            self.sums.append(OrderedSum(self.state))
        self.sums += [observer(self) for observer in cfg.invocation.observers]
        self.unfinished: list[Part] = []
        self.can_back_off = not shards_weights(cfg) and not (self.coupled and here.processes > 1)
        require(
            self.can_back_off or cfg.micro_batch_size != "auto",
            "--micro-batch-size auto cannot back off inside the exchanges of FSDP or batch_loss; give a number",
        )
        batches.cutter.shapes_result = bool(self.batch_norms.layers) and not batches.cutter.by_process
        if cfg.cuda_graphs:
            self.compute = graphs.Graphs(self.compute, self)
        if cfg.profile:
            self.compute = named("forward")(self.compute)

    def __call__(self, micro_batch: MicroBatch) -> Pairs:  # type: ignore[override]
        """This runs inside DDP, but outside FSDP's hooks, and so may call the model several times."""
        if micro_batch.part.held_out:
            pairs_of = self.held_out_pairs
            return back_off.score(micro_batch, pairs_of) if micro_batch.cut_finer else pairs_of(micro_batch)
        if not self.state.rollback.is_remembered:
            self.state.rollback.remember()  # its buffers, in case this update is skipped
        if micro_batch.cut_finer:
            pairs = back_off.train(micro_batch, self.training_pairs, self.undo, self.state.weights, self.scaler)
            self.empties.clear()
            return pairs
        pairs = self.training_pairs(micro_batch)
        if not self.state.outline and micro_batch.index == 0:  # in the first update
            strangers.keep_from_optimizers(pairs["loss"][0], self.state.weights)
        return pairs

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Without a walk over the modules, once they are settled."""
        return iter(self.state.weights) if recurse and self.state.outline else super().parameters(recurse)

    def held_out_pairs(self, micro_batch: MicroBatch) -> Pairs:
        outputs = self.outputs_of(micro_batch, micro_batch.part)
        return self.coupled.score(outputs, micro_batch.index, micro_batch.part) if self.coupled else outputs

    def training_pairs(self, micro_batch: MicroBatch) -> Pairs:
        part = micro_batch.part
        if not self.coupled:
            return self.outputs_of(micro_batch, part)
        if len(part.pieces) == 1 and micro_batch.rows and not (part.pooled or part.ordered):
            outputs = self.outputs_of(micro_batch, part)
            return outputs | self.coupled.pairs_of(by_row(outputs), part)
        if micro_batch.index == 0:
            with torch.no_grad():
                # On copies, since run_batch may pop from its batch, or write into it.
                first_look = [self.outputs_of(copy.deepcopy(piece), part) for piece in part.pieces]
            self.undo()
            self.coupled.cache_gradients(first_look, part)
        return self.coupled.with_loss(self.outputs_of(micro_batch, part), micro_batch.rows)

    def outputs_of(self, piece: Piece, part: Part) -> Pairs:
        """What run_batch returns for one piece, with that piece's noise."""
        self.empties.clear()
        if not part.held_out:
            self.unfinished[:] = [part]
            for each in self.sums:
                each.begin(piece, part)
            self.batch_norms.prepare_for(piece.rows)
            if is_padding(piece, part) and not self.coupled:
                return {"loss": (torch.zeros((), device=here.device, requires_grad=True), 0)}
        if piece.noise:
            reseed(self.cfg.seed, "score" if part.held_out else "train", *piece.noise)
        outputs = self.with_model(self.compute, to_device(piece.data))
        outputs = counting(outputs, piece.rows, training=not part.held_out)
        return self.empties.made_harmless(outputs, self.state.weights)

    def with_model(self, function: Callable, *arguments: Any) -> Any:
        """function(model, *arguments), under autocast and FSDP's hooks."""
        try:
            return super().__call__(lambda model: function(model, *arguments))  # FSDP would rebuild their dicts
        except Exception:
            if hasattr(self, "reshard"):  # a check or a preview goes on after an error
                fsdp.abandon_pass(self)
            raise

    def forward(self, work: Callable[[nn.Module], Any]) -> Any:
        """What torch's hooks stand around. Only `with_model` leads here."""
        if not self.autocast_type:
            return work(self.model)
        with torch.autocast(here.device.type, self.autocast_type):
            return convert_to_fp32(work(self.model))

    def undo(self) -> None:
        """What this update's forward passes have done to the model."""
        self.reshard_weights()
        self.state.rollback.restore()
        for each in self.sums:
            each.discard()

    def finish_batch(self) -> None:
        """After its last backward pass: average BatchNorm's statistics, and undo fp16's loss scale.

        Under --deterministic the gradients are exchanged here, in a fixed order, and not by DDP.
        """
        if not self.unfinished:
            return
        part = self.unfinished.pop()
        if self.cfg.parallel == "fsdp":
            same = len(set(gather(tuple(weight.grad is None for weight in self.state.trainable)))) == 1
            require(same, "under FSDP, all processes must use the same weights; use --parallel zero")
        for each in self.sums:
            each.finish(part)
        self.batch_norms.release()
        self.empties.clear()
        if self.scaler:
            self.scaler.unscale(self.state.weights)

    def end_update(self, skipped: Tensor) -> None:
        """The optimizer calls it as it steps."""
        require(not self.unfinished, "call forward.finish_batch() after a batch's last backward pass")
        self.state.require_same_outline()
        self.state.rollback.restore_if(skipped)
        self.state.rollback.forget()
        if self.scaler:
            self.scaler.end_update()

    def reshard_weights(self) -> None:
        """Without a backward pass FSDP leaves the outermost weights whole, or all if it is told not to reshard."""
        for unit in self.modules() if hasattr(self, "reshard") else ():
            if hasattr(unit, "_get_fsdp_state"):
                unit.reshard()  # type: ignore[operator]

    @contextmanager
    def leaving_no_trace(self, *more: Any) -> Iterator[Snapshot]:
        """Afterwards the model, and any more containers, are as they were."""
        clock.enter("eval")
        self.reshard_weights()
        with layout.unseen_by_ddp(self.model, self.cfg), kept(self.model, *more) as snapshot:
            try:
                yield snapshot
            finally:
                self.reshard_weights()

    @contextmanager
    def evaluating(self, weights: dict[str, Any] | None = None) -> Iterator[None]:
        """Evaluation mode without gradients, with other weights if any are given. Afterwards all is as it was."""
        with self.leaving_no_trace():
            if UNLISTED in (weights or {}):
                self.state.unlisted.reset()
            load(self.model, weights or {})
            with evaluation_mode(self.model):
                try:
                    yield
                finally:
                    self.reshard_weights()

    def load_weights(self, saved: dict[str, Any]) -> None:
        """Weights that fit the model, or an error that names those that do not. Then the task's on_first_weights."""
        first_weights.begin_with(saved, self.model, self.task, self.cfg, self.batches.meta)

    def previews(self, weights: dict[str, Any] | None, totals: dict[str, Pairs], step: int | None) -> dict[str, Any]:
        """The task's texts and pictures, if --preview-every asks for them at this step. Without a step, always."""
        due = step is None or (step // (self.cfg.eval_every or 1) + 1) % self.cfg.preview_every == 0
        name = next(iter(self.batches.held_out_names), "train")  # a GAN may hold no rows out
        if not (due and hasattr(self.task, "preview")):
            return {}
        with self.evaluating(weights), suppress(NoTotals.Wanted):
            reseed(self.cfg.seed, "preview")  # the same on all processes, as FSDP needs
            split = self.batches.splits[name]
            rows = batches_to_score(split, 0, PREVIEW_ROWS)[0][:PREVIEW_ROWS]  # which its collate can take together
            batch = to_device(self.batches.fetch(split, list(rows)))
            if name != "train" or not self.cfg.shards:
                sums = totals.get(name, NoTotals())
                return self.with_model(self.task.preview, batch, sums, self.cfg, self.batches.meta)
        return {}


def is_padding(piece: Piece, part: Part) -> bool:
    """Under --deterministic, a piece that is empty on all processes. Others must run: a layer may hold a collective."""
    if piece.rows or not part.ordered:
        return False
    return [each.number for each in part.pieces].index(piece.number) * here.processes >= part.count


class NoTotals(dict):
    """What `preview` gets when no rows were scored. One that needs them is left out."""

    class Wanted(KeyError):
        pass

    def __missing__(self, name: str) -> None:
        raise self.Wanted(name)


def shape_lazy_modules(model: nn.Module, task: Any, batches: Batches) -> None:
    """They learn their shapes from a first batch."""
    if trains(batches.cfg) and any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        before_prepare(model, task, batches, [0, len(batches.splits["train"]) - 1])
        unshaped = [name for name, weight in model.named_parameters() if nn.parameter.is_lazy(weight)]
        require(not unshaped, f"{unshaped[:1]} is lazy, and run_batch did not use it; run a dummy batch in build_model")


def before_prepare(model: nn.Module, task: Any, batches: Batches, rows: list[int]) -> Pairs:
    """run_batch on training rows, leaving no trace. The model may still be on the host; then all else is there too."""
    cfg, device = batches.cfg, next((weight.device for weight in model.parameters()), CPU)
    tell(cfg, device=device)
    try:
        batch = batches.fetch(batches.splits["train"], rows)
        with kept(model), evaluation_mode(model):
            return task.run_batch(model, batch if device == CPU else to_device(batch), cfg)
    finally:
        tell(cfg, device=here.device)
