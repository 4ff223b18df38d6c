"""Train a model, with the same result on any hardware layout and after any interruption.

    accelerate launch train.py                               # a small GPT on Python's own source
    accelerate launch train.py --data book.txt --out runs/a  # on your text; repeat it to resume
    python train.py --out runs/a --predict "Once upon a"     # use the best weights

To train something else, replace the section marked "Edit here". `train_step` is one update, `train` the loop, and
`main` a whole run. The trueloop package holds the plumbing: flags, processes and files.
"""

import csv
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import trueloop  # noqa: F401  # before torch, whose logging it sets up

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from tqdm import tqdm

from trueloop import (
    checkpoints,
    compat,
    data,
    identity,
    optimizers,
    results,
    run_folder,
    saved_runs,
    schedules,
    startup,
    state,
    weights,
)
from trueloop.configure import configure
from trueloop.direction import monitored_score
from trueloop.ema import Average
from trueloop.errors import command_line
from trueloop.extras import auto_micro_batch, coupling, cuda_graphs, fsdp, loader_workers, zero
from trueloop.gradients import Undivided, all_reduce_totals, are_finite
from trueloop.messages import require
from trueloop.model import TaskModule, checked_run_batch, forward, inference
from trueloop.model_state import ModelState
from trueloop.processes import attach_accelerator, gather, processes, use_cpu
from trueloop.replicas.rounds import Replicas
from trueloop.saved_model import set_first_weights
from trueloop.seeding import CPU, reseed
from trueloop.settings import Amount, Count, Factor, Positive, PositiveInt, Settings, Share
from trueloop.state import Passes, Progress, Totals
from trueloop.text.sampling import sample
from trueloop.text.tokens import TextOptions, load_tokens, vocabulary_size
from trueloop.text.windows import Windows
from trueloop.totals import Tally, add_up, means, pool, warn_of_summed_rows
from trueloop.trackers import show_previews


@dataclass
class Config(Settings):  # Settings has the rarer ones, and those for hardware and logs: --out, --compile and so on
    """Settings that shape the result. A new field is a flag too, with its comment as help."""

    data: str | None = None  # what the task reads
    seed: Count = 0  # decides the first weights, the order of rows and all noise
    steps: PositiveInt | None = None  # length of the run in updates
    epochs: PositiveInt | None = None  # length of the run in passes over the data; 1 if neither is set
    batch_size: PositiveInt = 32  # rows an update, over all processes
    val_fraction: Share = 0.1  # share held out for validation, unless the data brings its own
    test_fraction: Share = 0.1  # share held out for testing, unless the data brings its own
    mixed_precision: Literal["no", "bf16", "fp16"] = "no"  # precision of the forward pass

    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"  # muon takes the hidden matrices, AdamW the rest
    lr: Positive = 1e-3  # peak learning rate
    muon_lr: Positive = 0.02  # peak rate of Muon's matrices
    momentum: Share = 0.9  # SGD's and Muon's momentum, AdamW's first beta
    beta2: Share = 0.999  # AdamW's second beta
    weight_decay: Amount = 0.01  # on matrices, not on biases and gains
    clip_norm: Amount = 1.0  # largest gradient norm; 0 = off
    ema_decay: Share = 0.0  # keep a moving average of the weights; 0 = off

    schedule: schedules.Name = "cosine"  # how the rate moves after the warm-up
    warmup_steps: Amount = 0  # updates of warm-up; below 1, a share of the run
    final_lr: Amount = 0.0  # where the warm-up starts and the decay ends
    decay_share: Positive = 0.2  # wsd: the last share of the run, in which the rate falls
    gamma: Factor = 0.1  # step and plateau: the factor of each cut
    monitor: str = "val/loss"  # the score that picks the best weights
    patience: Count = 0  # stop after this many probes without a new best; 0 = off


# ==== Edit here: the task. Replace everything down to "End of the task". ==============================================


@dataclass
class Options(Config, TextOptions):
    """The task's own settings, which become flags in the same way."""

    context: PositiveInt = 64  # tokens that the model sees at once
    layers: PositiveInt = 4  # Transformer blocks
    width: PositiveInt = 128  # size of the residual stream
    heads: PositiveInt = 4  # attention heads
    dropout: Share = 0.0  # on each block's two outputs
    token_shift: bool = True  # half of each MLP's input comes from the token before, which speeds early learning
    shift_windows: bool = True  # cut the training text at other places in each epoch


# This task's defaults for the common settings. They win over those above.
DEFAULTS = {"steps": 300, "optimizer": "muon", "lr": 0.01, "schedule": "wsd", "decay_share": 0.6}
DEFAULTS |= {"val_fraction": 0.02, "test_fraction": 0.02, "eval_every": 100, "probe_rows": 32, "preview_every": 4}


def load_data(cfg: Options) -> tuple[dict, dict]:
    """The splits ("train", optionally "val" and "test"), and `meta`: JSON facts to save beside the weights."""
    tokens, meta = load_tokens(cfg)
    return {name: Windows(tokens[name], cfg.context, cfg.shift_windows) for name in tokens}, meta


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, cfg: Options) -> None:
        super().__init__()
        self.cfg = cfg
        self.qkv = nn.Linear(cfg.width, 3 * cfg.width, bias=False)
        self.mix = nn.Linear(cfg.width, cfg.width, bias=False)
        self.up = nn.Linear(cfg.width, 4 * cfg.width, bias=False)
        self.down = nn.Linear(4 * cfg.width, cfg.width, bias=False)
        self.dropout = nn.Dropout(cfg.dropout)
        nn.init.zeros_(self.mix.weight)  # each block starts as the identity
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qk, v = self.qkv(norm(x)).unflatten(-1, (3 * self.cfg.heads, -1)).split(2 * self.cfg.heads, dim=2)
        left, right = norm(qk).chunk(2, dim=-1)
        qk = torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)  # rotary positions
        q, k = qk.to(v.dtype).transpose(1, 2).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        before, here = norm(x).chunk(2, dim=-1)
        if self.cfg.token_shift:
            before = F.pad(before, (0, 0, 1, -1))
        hidden = self.up(torch.cat([before, here], dim=-1)).relu_()
        return x + self.dropout(self.down(hidden * hidden))


class GPT(nn.Module):
    def __init__(self, cfg: Options, vocabulary: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, cfg.width)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.head = nn.Linear(cfg.width, vocabulary, bias=False)
        angles = torch.arange(cfg.context)[:, None, None] * torch.logspace(0, -3, cfg.width // cfg.heads // 2)
        self.rotation = nn.Buffer(torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # a 16-bit residual stream moves half the bytes
        cos, sin = self.rotation[:, : tokens.size(1)]
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(norm(x))


def build_model(cfg: Options, meta: dict) -> nn.Module:
    require(cfg.width % (2 * cfg.heads) == 0, "--width must be a multiple of twice --heads")
    return GPT(cfg, vocabulary_size(meta))


def run_batch(model: nn.Module, batch: Any, cfg: Options) -> Totals:
    """Named (sum, count) pairs, never means. Each is logged as sum / count, and "loss" alone is optimized.

    For a second loss term, add its sum to the loss's sum (one count divides both), and return it as a pair of its
    own too, to see its curve.
    """
    inputs, targets = batch
    cross_entropy = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    count = (targets >= 0).sum()  # padding has negative targets
    return {"loss": (cross_entropy, count), "_cross_entropy": (cross_entropy, count)}  # a leading _ is not logged


def metrics(totals: Totals, meta: dict) -> dict:  # optional, like the three functions below
    cross_entropy, count = totals["_cross_entropy"]
    return {"perplexity": np.exp(cross_entropy / count)}


def flops_per_row(cfg: Options, meta: dict) -> float:
    return 6 * cfg.context * cfg.width * (cfg.layers * (12 * cfg.width + 2 * cfg.context) + vocabulary_size(meta))


def preview(model: nn.Module, batch: Any, totals: Totals, cfg: Options, meta: dict) -> dict:
    return {"sample": sample(model, cfg, meta)}


def predict(model: nn.Module, cfg: Options, meta: dict) -> None:
    print(sample(model, cfg, meta))


# ==== End of the task. Below, it is `run.task`, so that --task can put a file in its place. ===========================

Run = state.Run[Config]  # what a run shares, such as cfg, task, splits, model and progress; `main` fills it in


# ---- Batches ----


def batch_at(run: Run, step: int) -> Passes:
    """This process's part of an update. Its rows follow from the seed and the step, so a resume needs no loader."""
    if run.source:  # a stream, or --shards
        return run.source.passes_at(step, cut_into_passes)
    epoch, index = divmod(step, run.steps_per_epoch)
    split, order = data.shuffled(run, epoch)
    size = run.cfg.batch_size
    reseed(CPU, run.cfg.seed, "data", step, run.rank)  # for augmentation
    return cut_into_passes(run, split, order[index * size : (index + 1) * size].tolist())


def cut_into_passes(run: Run, split: Any, rows: Sequence[int]) -> Passes:
    """(micro-batch, its number of rows) for each pass. All processes get equally many passes, as FSDP needs."""
    each = run.passes_for(math.ceil(len(rows) / run.processes))
    pieces = each * run.processes
    passes = []
    for piece in range(run.rank * each, (run.rank + 1) * each):
        share = rows[len(rows) * piece // pieces : len(rows) * (piece + 1) // pieces]
        # An empty pass borrows a row and counts for nothing. Accelerate's loader would count that row twice.
        passes.append((data.fetch_rows(run, split, share or rows[:1]), len(share)))
    return passes


# ---- One update ----


def scheduled_rate(run: Run, step: int) -> float:
    """The learning rate of the update that follows `step` updates."""
    cfg = run.cfg
    step = schedules.held_through_epoch(run, step)
    if run.has_learning_rate:
        return run.task.learning_rate(step, run.total_steps, cfg)
    if step < cfg.warmup_steps:
        return cfg.final_lr + (cfg.lr - cfg.final_lr) * step / cfg.warmup_steps
    done = (step - cfg.warmup_steps) / (run.total_steps - cfg.warmup_steps)
    heights = {
        "constant": 1,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1, max(1 - done, (1 - step / run.total_steps) / cfg.decay_share)),
    }
    if cfg.schedule in heights:
        return cfg.final_lr + (cfg.lr - cfg.final_lr) * heights[cfg.schedule]
    return schedules.rate(run, step, done)  # the rarer ones


def train_step(run: Run, passes: Passes) -> None:
    """One update. Every decision is arithmetic on tensors, so the host never waits for the GPU."""
    cfg = run.cfg
    accelerator = run.accelerator
    reseed(run.device, cfg.seed, "train", run.progress.step, run.rank)  # so no generator's state needs saving
    run.tell(step=run.progress.step)  # as cfg.step, for the task
    run.model_state.remember()  # its buffers, in case this update is skipped

    # Accumulate the gradient of the summed loss. `forward` is run_batch on the device, under DDP and autocast.
    # A task's batch_loss couples the rows, as CLIP's does, and so needs a first look at all passes.
    run_pass = coupling.cached_forward(run, passes) if run.has_batch_loss else forward
    accelerator.gradient_accumulation_steps = len(passes)
    accelerator.step = 0  # its count of passes, which may differ from one update to the next
    accumulate: Any = accelerator.accumulate if len(passes) > 1 else nullcontext  # one pass is quicker without
    totals: Totals = {}
    for batch, size in passes:
        with accumulate(run.prepared):  # the processes exchange gradients in the last pass only
            pairs = run_pass(run, batch, size)
            scaled = run.loss_scale.scaled(pairs["loss"][0])  # by 1, except in fp16
            accelerator.backward(Undivided(scaled))  # Accelerate would divide by the number of passes
        totals = add_up(totals, pairs)

    # Divide by the whole batch's count, so that no way of cutting the batch matters.
    loss, count, summed_norm = all_reduce_totals(run, totals)
    divisor = run.loss_scale.scaled(count, times=1 / run.averaged_over)  # DDP has averaged the processes' sums
    grad_norm = summed_norm / divisor

    # Set the rate, and clip by dividing further. The largest norm is --clip-norm, or follows the rate.
    run.schedule.set_rate(scheduled_rate(run, run.progress.step))
    if cfg.clip_norm:
        divisor = (summed_norm / run.schedule.clip_norm).clamp(min=divisor)

    # Skip an update that is not finite or has no targets, and undo what it did to buffers such as BatchNorm's.
    applied = are_finite(loss, grad_norm)
    run.model_state.restore_unless(applied)

    # Step along gradient / divisor, if applied. The optimizer's kernel does both, and the gradients are cleared.
    run.step_optimizer(divisor, applied)
    run.meter.add(totals, passes, count, grad_norm, applied)  # read at the next log line
    run.progress.step += 1
    if run.strategy:  # each process has trained alone; now they talk, if the algorithm says so
        run.strategy.after_update()

    # Move the EMA. Its decay warms up, so that a short run's average is not stale.
    if run.ema:
        run.ema.updates += applied
        decay = ((1 + run.ema.updates) / (10 + run.ema.updates)).clamp(max=cfg.ema_decay)
        run.ema.move_toward_model((1 - decay) * applied)


# ---- Evaluation ----


def sum_over_rows(run: Run, split: Any, rows: Sequence[int]) -> Totals:
    """This process's totals. Sums, unlike Accelerate's gathered means, count each row exactly once."""
    reseed(run.device, run.cfg.seed, "evaluate", run.rank)
    tally = Tally(run)
    for start in range(0, len(rows), run.cfg.batch_size):
        passes = cut_into_passes(run, split, list(rows[start : start + run.cfg.batch_size]))
        tally.add([forward(run, batch, size) for batch, size in passes])
    return tally.totals


def evaluate(run: Run, name: str, prefix: str, most_rows: int = 0) -> tuple[dict, Totals]:
    """The scores and totals of a split, or of a fixed sample of it."""
    rows = data.fixed_sample(len(run.splits[name]), most_rows)
    score_rows = run.back_off.scoring(sum_over_rows) if run.back_off else sum_over_rows
    totals = pool(run, score_rows(run, run.splits[name], rows))
    require(totals["loss"][1], f"the {len(rows)} {name} rows that were scored hold no targets; check the data")
    warn_of_summed_rows(run, run.splits[name], totals)
    scores = means(totals)
    if hasattr(run.task, "metrics"):
        scores |= run.task.metrics(totals, run.meta)
    return {f"{prefix}/{key}": float(value) for key, value in scores.items()}, totals


def probe(run: Run) -> None:
    """Score fixed rows of the held-out splits, and keep the weights if they are the best so far."""
    run.timer.enter("eval")
    sets = weights.to_score(run, cut_into_passes)  # {"val": the model's, "val_ema": the EMA's}
    scores = results.unscored_previews(run, sets["val"])  # empty, unless no rows are held out
    for name, prefix, chosen in results.probe_jobs(run, sets):  # each set on val, and the model's on test
        with inference(run, chosen):
            new_scores, totals = evaluate(run, name, prefix, run.cfg.probe_rows)
            scores |= new_scores | results.previews_if_due(run, prefix, totals)
    if "val" in run.splits:  # test rows select nothing
        keep_if_best(run, monitored_score(run, scores), sets)
    record(run, scores)
    results.report_probe(run, scores)


def keep_if_best(run: Run, score: float, sets: dict) -> None:
    """`score` is --monitor, with the sign that makes lower better."""
    run.schedule.observe(score)
    run.progress.probes_since_best += 1
    if score < run.progress.best_score:  # never true of a NaN
        run.progress.best_score = score
        run.progress.probes_since_best = 0
        weights.save_best(run, sets, score)


# ---- Checkpoints ----


def training_state(run: Run) -> dict:
    """All that a checkpoint holds. Tensors go by parameter name, so that any layout reads any checkpoint."""
    saved = {
        "progress": asdict(run.progress),  # the step, the best score, and the totals since the last log line
        "groups": optimizers.group_settings(run.optimizer),
        "scheduler": run.schedule.state_dict(),
    }
    saved |= {f"model/{name}": value for name, value in run.model_state.to_save().items()}
    saved |= {f"ema/{name}": tensor for name, tensor in run.ema.items()}
    for name, parameter in run.model.named_parameters():
        slots = run.optimizer.state.get(parameter, {})  # such as Adam's moments
        saved |= {f"optimizer/{name}/{slot}": value for slot, value in slots.items()}
    return saved


def save_checkpoint(run: Run) -> None:
    """Copy the state, and write it in the background, whole or not at all. Accelerate's save_state is not atomic."""
    run.timer.enter("save")
    run.meter.read()
    run.progress.history_bytes = gather(run, run.history and run.history.tell())[0]  # a resume cuts it back to here
    saved = training_state(run)
    if run.strategy:
        saved = run.strategy.with_own_state(saved)
    run.saver.write(run.out / "checkpoints" / f"step-{run.progress.step:08d}", saved)


def load_checkpoint(run: Run, folder: Path, prefix: str = "") -> None:
    """`prefix` names one replica's part, under --strategy."""
    saved = checkpoints.read(run, folder, prefix)
    load_weights(run.model, saved["model"], run.model_state.unsaved)
    run.progress = Progress(**saved["progress"])
    run.ema.load(saved["ema"], run.progress.ema_updates)
    optimizers.load_state(run, saved["optimizer"], saved["groups"])
    run.schedule.load_state_dict(saved.get("scheduler"))


def load_weights(model: nn.Module, saved: dict, may_lack: Any = ()) -> None:
    """Load a state_dict, even one that another script saved from inside torch.compile or DDP."""
    saved = {weights.uncompiled(name): value for name, value in saved.items()}
    # Strip DDP's `module.`, unless the model has a layer that is really called so.
    while not weights.has_names(model, saved) and all(name.startswith("module.") for name in saved):
        saved = {name.removeprefix("module."): value for name, value in saved.items()}
    weights.load_exactly(model, saved, may_lack)


# ---- History ----


def record(run: Run, values: dict) -> None:
    """Numbers go to history.csv and the trackers; texts and pictures to previews/ and the trackers."""
    if run.history:  # on the main process
        step = run.progress.step
        numbers = {name: value for name, value in values.items() if not isinstance(value, str | Tensor)}
        csv.writer(run.history, lineterminator="\n").writerows([step, *row] for row in numbers.items())
        run.history.flush()
        run.accelerator.log(numbers, step=step)
        show_previews(run, values)


def log_progress(run: Run, bar: tqdm) -> None:
    """Write the means since the last log line. This is where the host waits for the GPU."""
    row = run.meter.close_window()  # the task's pairs, the gradient's norm, and the rows and skips so far
    row["lr"] = run.schedule.rate
    row["epoch"] = run.progress.step / run.steps_per_epoch
    record(run, {f"train/{name}": value for name, value in row.items()} | run.timer.speeds())
    bar.set_postfix(loss=row.get("loss"), lr=row["lr"], refresh=False)


# ---- The loop ----


def prepare_model(run: Run) -> None:
    """`forward` calls prepared(compute, batch): DDP or FSDP around a module that hands run_batch the plain model."""
    run.caller = TaskModule(run.model)
    if run.cfg.parallel == "fsdp":
        run.prepared = fsdp.prepare(run)  # by Accelerate's FSDP2 plugin
    else:
        no_ddp = run.averaged_over == 1  # Accelerate's evaluation_mode means just that: autocast, but no DDP
        run.caller.to(run.device)
        run.prepared = run.accelerator.prepare_model(run.caller, device_placement=False, evaluation_mode=no_ddp)
    run.model_state = ModelState(run)
    run.compute = checked_run_batch(run)
    if run.cfg.compile:
        run.compute = torch.compile(run.compute)
    if run.cfg.cuda_graphs:
        run.compute = cuda_graphs.record_passes(run)
    if run.cfg.micro_batch_size == "auto":
        run.back_off = auto_micro_batch.BackOff(run)  # halves the passes when memory runs out


def prepare_optimizer(run: Run) -> None:
    run.optimizer = optimizers.build(run)  # the task's build_optimizer, or else --optimizer
    run.schedule = schedules.Schedule(run, scheduled_rate)  # the task's build_scheduler comes first, if it has one
    run.ema = Average(run)  # empty without --ema-decay
    if run.cfg.strategy:
        run.strategy = Replicas(run)
    run.step_optimizer = optimizers.Step(run)
    if run.cfg.parallel == "zero":
        run.step_optimizer = zero.shard_optimizer(run)
    elif run.cfg.cuda_graphs:
        run.step_optimizer = cuda_graphs.record_optimizer(run)


def reason_to_end(run: Run) -> str | None:
    if run.progress.step >= run.total_steps:
        return "finished"
    if 0 < run.cfg.patience <= run.progress.probes_since_best:
        return "early-stopped"
    if run.stop_requests.stop or (run.cfg.stop_at is not None and run.progress.step >= run.cfg.stop_at):
        return "stopped"
    return None


def train(run: Run, bar: tqdm) -> str:
    """The loop. Returns why it ended."""
    fetch = loader_workers.Prefetcher(run, batch_at) if run.cfg.workers else batch_at
    update = run.back_off.training(train_step, fetch) if run.back_off else train_step
    if not run.resumed and run.cfg.eval_every:
        probe(run)
    status = reason_to_end(run)
    if status and not run.resumed:
        save_checkpoint(run)
    while not status:
        run.timer.enter("data")
        passes = fetch(run, run.progress.step)
        run.timer.enter("train")
        update(run, passes)
        bar.update()
        run.stop_requests.poll()  # Ctrl-C, a STOP file or the clock; all processes act at the same step
        if run.strategy:
            record(run, run.strategy.report())
        if run.meter.log_is_due():
            log_progress(run, bar)
        if run.probe_is_due():
            probe(run)
        status = reason_to_end(run)
        if run.saver.is_due(status):
            save_checkpoint(run)
        run.saver.get_ready(training_state)
    run.saver.finish()
    return status


def main(argv: list[str]) -> dict:
    """A whole run. Returns its summary, or under --evaluate its scores."""
    run = configure(argv, Config)
    with processes(run):
        # Looking for unused parameters also keeps DDP's buckets fixed, and so its sums the same after a resume.
        ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        accelerator = Accelerator(cpu=use_cpu(), mixed_precision=run.cfg.mixed_precision, kwargs_handlers=[ddp])
        attach_accelerator(run, accelerator)
        if not run.trains:  # --evaluate or --predict
            return saved_runs.use(run, prepare_model, evaluate, load_weights)

        run_folder.claim(run)
        data.load_splits(run)  # the task's load_data, on the main process first
        startup.plan(run)
        reseed(run.device, run.cfg.seed, "model")
        run.model = run.task.build_model(run.cfg, run.meta)
        set_first_weights(run, load_weights)  # --init-from
        run.identity = identity.describe(run)
        if summary := identity.earlier_result(run):  # it refuses a folder of other settings, data or shapes
            return results.announce_again(run, summary)

        prepare_model(run)
        prepare_optimizer(run)
        checkpoints.resume(run, load_checkpoint)  # from the newest that is whole, if there is one
        startup.start_loop(run)
        hidden = True if run.rank > 0 else None  # None: shown only on a terminal
        with tqdm(total=run.total_steps, initial=run.progress.step, disable=hidden) as bar:
            status = train(run, bar)

        scores: dict = {}
        if status != "stopped":
            weights.save_final(run, weights.to_score(run, cut_into_passes))
            scores, previews = results.score_best(run, evaluate)  # on the whole held-out splits
            record(run, previews)
        return results.conclude(run, status, scores, load_weights)


__getattr__ = compat.released_names(__name__)  # for files that import what an earlier train.py defined

if __name__ == "__main__":
    command_line(main)
