"""Train a model, with the same result after any interruption and, given --micro-batch-size, on any hardware layout.

    accelerate launch train.py                               # a small GPT on Python's own source
    accelerate launch train.py --data book.txt --out runs/a  # on your text; repeat it to resume
    python train.py --out runs/a --predict "Once upon a"     # use the best weights

To train something else, replace the section marked "Edit here". To train in another way, edit `train`, at the end.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import trueloop  # noqa: F401  # before torch, whose logging and threads it sets up

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from tqdm import tqdm

from trueloop import EMA, Batches, Forward, History, Optimizer, RunFolder, Scheduler, Totals

# isort: split
from trueloop import launch, prepare, reseed, text
from trueloop.settings import Amount, Count, Factor, Positive, PositiveInt, Settings, Share


@dataclass
class Config(Settings):  # Settings has the rarer ones, and those for hardware and logs: --out, --compile and so on
    """Settings that shape the result. A new field is a flag too, with its comment as help.

    Its type sets its limits: Count and Amount are 0 or more, Positive(Int) above 0, Share and Factor below 1.
    """

    data: str | None = None  # what the task reads
    seed: Count = 0  # decides the first weights, the order of rows and all noise
    steps: PositiveInt | None = None  # length of the run in updates
    epochs: PositiveInt | None = None  # length of the run in epochs; 1 if neither is set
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

    # how the rate moves after the warm-up
    schedule: Literal["constant", "linear", "cosine", "wsd", "cosine-step", "step", "onecycle", "plateau"] = "cosine"
    warmup_steps: Amount = 0  # updates of warm-up; below 1, a share of the run
    final_lr: Amount = 0.0  # where the warm-up starts and the decay ends
    decay_share: Positive = 0.2  # wsd: the last share of the run, in which the rate falls
    gamma: Factor = 0.1  # step and plateau: the factor of each cut
    monitor: str = "val/loss"  # the score that picks the best weights
    patience: Count = 0  # stop after this many probes (evaluations) without a new best; 0 = off


# ==== Edit here: the task. Replace everything down to "End of the task". ==============================================


@dataclass
class Options(Config, text.TextOptions):
    """The task's own settings, which become flags in the same way. Those that `train` reads belong in Config."""

    context: PositiveInt = 64  # tokens that the model sees at once
    layers: PositiveInt = 4  # Transformer blocks
    width: PositiveInt = 128  # size of the residual stream
    mlp_width: PositiveInt | None = None  # size of each MLP's hidden layer (default: 4 times --width)
    heads: PositiveInt = 4  # attention heads
    dropout: Share = 0.0  # on each block's two outputs
    token_shift: bool = True  # half of each MLP's input comes from the token before, which speeds early learning
    ngram_rows: Count = 0  # rows in each of two hashed tables, which embed the last two and the last three tokens
    shift_windows: bool = True  # cut the training text at other places in each epoch


# This task's defaults for the common settings. They win over those above.
DEFAULTS = {"steps": 300, "optimizer": "muon", "lr": 0.01, "schedule": "wsd", "decay_share": 0.6}
DEFAULTS |= {"val_fraction": 0.02, "test_fraction": 0.02, "eval_every": 100, "probe_rows": 32, "preview_every": 4}


def load_data(cfg: Options) -> tuple[dict, dict]:
    """The splits ("train", optionally "val" and "test"), and `meta`: JSON facts to save beside the weights."""
    tokens, meta = text.load_tokens(cfg)
    return {name: text.Windows(tokens[name], cfg.context, cfg.shift_windows) for name in tokens}, meta


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, cfg: Options) -> None:
        super().__init__()
        self.cfg = cfg
        self.qkv = nn.Linear(cfg.width, 3 * cfg.width, bias=False)
        self.mix = nn.Linear(cfg.width, cfg.width, bias=False)
        self.up = nn.Linear(cfg.width, cfg.mlp_width or 4 * cfg.width, bias=False)
        self.down = nn.Linear(self.up.out_features, cfg.width, bias=False)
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
        self.ngrams = nn.ModuleList(nn.Embedding(cfg.ngram_rows, cfg.width) for _ in range(2 if cfg.ngram_rows else 0))
        for table in self.ngrams.parameters():
            nn.init.zeros_(table)
        self.ngram_rows = cfg.ngram_rows
        angles = torch.arange(cfg.context)[:, None, None] * torch.logspace(0, -3, cfg.width // cfg.heads // 2)
        self.rotation = nn.Buffer(torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, ngram = self.embed(tokens), tokens
        for table in self.ngrams:
            ngram = 1_000_003 * F.pad(ngram, (1, -1)) + tokens  # a hash that reaches one token further back
            x = x + 2 * table(ngram % self.ngram_rows)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # a 16-bit residual stream moves half the bytes
        cos, sin = self.rotation[:, : tokens.size(1)]
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(norm(x))


def build_model(cfg: Options, meta: dict) -> nn.Module:
    if cfg.width % (2 * cfg.heads):
        raise ValueError("--width must be a multiple of twice --heads")
    return GPT(cfg, text.vocabulary_size(meta))


def run_batch(model: nn.Module, batch: Any, cfg: Options) -> dict:
    """Named (sum, count) pairs, never means. Each is logged as sum / count, and "loss" alone is optimized.

    For a second loss term, add its sum to the loss's sum (one count divides both), or a penalty times the count, and
    return it as a pair too, to see its curve. Add it only `if model.training`, or it counts in val/loss as well.
    """
    inputs, targets = batch
    cross_entropy = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    count = (targets >= 0).sum()  # padding has negative targets
    return {"loss": (cross_entropy, count), "_cross_entropy": (cross_entropy, count)}  # a leading _ is not logged


def metrics(totals: dict, meta: dict) -> dict:  # optional, like the three functions below
    cross_entropy, count = totals["_cross_entropy"]
    return {"perplexity": np.exp(cross_entropy / count)}


def flops_per_row(cfg: Options, meta: dict) -> float:
    attention = 4 * cfg.width + 2 * cfg.context
    mlp = 2 * (cfg.mlp_width or 4 * cfg.width)
    return 6 * cfg.context * cfg.width * (cfg.layers * (attention + mlp) + text.vocabulary_size(meta))


def preview(model: nn.Module, batch: Any, totals: dict, cfg: Options, meta: dict) -> dict:
    return {"sample": text.sample(model, cfg, meta)}


def predict(model: nn.Module, cfg: Options, meta: dict) -> str:
    return text.sample(model, cfg, meta)


# ==== End of the task. Below, it is `task`, so that --task can put a file in its place. ===============================


def scheduled_rate(step: int, total_steps: int, cfg: Config) -> float:
    """The learning rate of the update that follows `step` updates. Scheduler has the four rarer schedules."""
    if step < cfg.warmup_steps:
        return cfg.final_lr + (cfg.lr - cfg.final_lr) * step / cfg.warmup_steps
    done = (step - cfg.warmup_steps) / (total_steps - cfg.warmup_steps)
    heights = {
        "constant": 1,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1, max(1 - done, (1 - step / total_steps) / cfg.decay_share)),
    }
    return cfg.final_lr + (cfg.lr - cfg.final_lr) * heights[cfg.schedule]


def accumulate_gradients(accelerator: Accelerator, prepared: nn.Module, forward: Forward, batch: list) -> Totals:
    """Leave in .grad, which must be clear, the gradient of (sum of losses) / (sum of counts) over the whole batch."""
    totals = Totals()
    accelerator.gradient_accumulation_steps = len(batch)  # an epoch's short last batch may need fewer
    accelerator.step = 0
    for micro_batch in batch:
        with accelerator.accumulate(prepared):  # DDP exchanges the gradients after the last one only
            pairs = prepared(micro_batch)  # run_batch on micro_batch.data, with noise that no layout changes
            accelerator.backward(pairs["loss"][0] * len(batch))  # Accelerate divides by that, but we want the sum
        totals.add(pairs, micro_batch)
    forward.finish_batch()  # averages BatchNorm's statistics, and undoes fp16's loss scale

    # The processes have averaged their sums, so divide by their average count. It is NaN if the loss is not finite.
    gradients = [weight.grad for weight in forward.parameters() if weight.grad is not None]
    torch._foreach_div_(gradients, totals.mean_count())
    return totals


def probe(task: Any, forward: Forward, batches: Batches, weight_sets: dict, most_rows: int) -> tuple[dict, dict]:
    """The scores and totals of the held-out splits: "val" with each set of weights, the others with the model's."""
    scores: dict[str, float] = {}
    totals: dict[str, Totals] = {}
    for split in batches.held_out_names:
        to_score = weight_sets if split == "val" else {split: weight_sets["val"]}  # by the name of their scores
        for name, weights in to_score.items():
            sums = totals[name] = Totals()  # sums, unlike Accelerate's gathered means, count each row exactly once
            with forward.evaluating(weights):  # eval() and no_grad(); afterwards the model is as it was
                for micro_batch in batches.held_out(split, most_rows):
                    sums.add(forward(micro_batch), micro_batch)
            sums.all_reduce()
            metrics = task.metrics(sums, batches.meta) if hasattr(task, "metrics") else {}
            scores |= {f"{name}/{key}": float(value) for key, value in (sums.means() | metrics).items()}
    return scores, totals


def save_checkpoint(folder: RunFolder, state: dict, step: int) -> None:
    """Written in the background, whole or not at all, for any layout to read. Accelerate's save_state is not atomic."""
    folder.write_checkpoint(step, {name: part.state_dict() for name, part in state.items()})


def load_checkpoint(folder: RunFolder, state: dict) -> bool:
    """From the newest checkpoint that is whole. Returns whether there was one."""
    saved = folder.read_checkpoint(like=state)  # its tensors are put on the devices, and in the shards, of state's
    for name, part in state.items():
        if name in saved:  # one that you add in mid-run starts anew, with a warning
            part.load_state_dict(saved[name])
    return bool(saved)


def strip_module_prefix(saved: dict, model: nn.Module) -> dict:
    """A script that saves from inside DDP puts `module.` before each name. But a model may have a layer called so."""
    while saved.keys() - model.state_dict().keys() and all(name.startswith("module.") for name in saved):
        saved = {name.removeprefix("module."): value for name, value in saved.items()}
    return saved


@dataclass
class Progress:
    """The loop's own counters. A field that you add is resumed too."""

    step: int = 0  # updates done, skipped ones included
    probes_since_best: int = 0

    def state_dict(self) -> dict:
        return asdict(self)

    def load_state_dict(self, saved: dict) -> None:
        vars(self).update(saved)


def reason_to_end(progress: Progress, total_steps: int, folder: RunFolder, cfg: Config) -> str | None:
    if progress.step >= total_steps:
        return "finished"
    if 0 < cfg.patience <= progress.probes_since_best:
        return "early-stopped"
    if folder.stop_is_requested(progress.step):  # Ctrl-C, a STOP file, --stop-at or the clock; all processes agree
        return "stopped"
    return None


def train(task: Any, cfg: Config) -> dict:
    """A whole run, on each of its processes. Returns its summary."""
    # Looking for unused parameters also keeps DDP's buckets fixed, and so its sums the same after a resume.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    ddp.gradient_as_bucket_view = True  # saves a copy of the gradients, so clone a .grad that you keep for later
    accelerator = Accelerator(mixed_precision=cfg.mixed_precision, kwargs_handlers=[ddp])
    folder = RunFolder(cfg)
    batches = Batches(task, cfg)  # calls load_data
    reseed(cfg.seed, "model")
    model = task.build_model(cfg, batches.meta)  # all weights that train must be in it
    forward = Forward(model, task, batches, accelerator)  # a module that calls run_batch on a micro-batch
    forward.load_weights(strip_module_prefix(folder.first_weights(forward), model))  # if --init-from gives any
    if summary := folder.earlier_result(forward):  # it refuses a folder of other settings, data or code
        return summary

    prepared = accelerator.prepare(forward)  # under DDP or FSDP; `model` stays plain, and has the same weights
    optimizer = Optimizer(forward, task, cfg)  # a torch optimizer: the task's build_optimizer, or else --optimizer
    scheduler = Scheduler(optimizer, scheduled_rate, task, cfg)  # Accelerate's would step once for each process
    ema = EMA(forward, cfg.ema_decay)
    optimizer, scheduler, ema = prepare(forward, optimizer, scheduler, ema)  # torch's own may stand for any of them
    history = History(accelerator, optimizer, cfg)  # makes accelerator.log write history.csv too, and take tensors
    progress = Progress()

    # All that a checkpoint holds. Add anything that has state_dict and load_state_dict; make it below `prepare`.
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
    state |= {"batches": batches, "history": history, "progress": progress}
    resumed = load_checkpoint(folder, state)
    folder.start(history)  # in a new run it first tries run_batch on a few rows, to see that the loss is a sum

    def probe_and_keep_best() -> None:  # all processes must call it
        weight_sets = optimizer.weights_to_score(ema)  # state_dicts, by "val" and "val_ema"; None is the model itself
        scores, totals = probe(task, forward, batches, weight_sets, cfg.probe_rows)
        accelerator.log(scores | forward.previews(weight_sets["val"], totals, progress.step), step=progress.step)
        history.show(scores)
        if (score := folder.monitored(scores)) is not None:  # --monitor, with the sign that makes lower better
            scheduler.observe(score)
            progress.probes_since_best += 1
            if score < folder.best_score:  # never true of a NaN
                folder.save_best(weight_sets, score)
                progress.probes_since_best = 0

    if cfg.eval_every and not resumed:
        probe_and_keep_best()
    bar = tqdm(total=batches.total_steps, initial=progress.step, disable=None if accelerator.is_main_process else True)
    while not (status := reason_to_end(progress, batches.total_steps, folder, cfg)):
        # One update. Its rows and noise follow from the seed and the step, and no line here waits for the GPU.
        batch = batches.take(cfg.batch_size)  # this process's share of the rows, as a list of micro-batches
        totals = accumulate_gradients(accelerator, prepared, forward, batch)
        reseed(cfg.seed, "update", progress.step)  # so noise that is drawn from here on is the same on all processes
        # Read or change the gradients here. A weight whose .grad is None stays as it is.
        grad_norm = optimizer.clip_grad_norm_(cfg.clip_norm)  # as torch's, but for sparse and sharded gradients too
        applied = grad_norm < math.inf  # false for NaN too: a loss that was not finite, or a batch with no targets
        optimizer.found_inf = ~applied  # then the step changes nothing; decided on the device, as under GradScaler
        optimizer.step()
        optimizer.zero_grad()
        # Read or change the new weights here. If not `applied`, the update was skipped.
        lr = scheduler.get_last_lr()[0]
        scheduler.step()
        ema.update(applied)
        progress.step += 1

        history.add(totals, applied, {"grad_norm": grad_norm})  # each is logged as train/<name>, by its mean
        if history.is_due():
            values = history.means() | {"train/lr": lr, "train/epoch": batches.epoch}
            accelerator.log(values, step=progress.step)
            bar.set_postfix(loss=values.get("train/loss"), lr=lr, refresh=False)
        bar.update()
        if cfg.eval_every and (progress.step % cfg.eval_every == 0 or progress.step == batches.total_steps):
            probe_and_keep_best()
        if folder.checkpoint_is_due(progress.step):
            save_checkpoint(folder, state, progress.step)

    bar.close()
    if cfg.checkpoint_every or status == "stopped":
        save_checkpoint(folder, state, progress.step)
    if status == "stopped":
        return folder.finish(status)
    best = folder.save_final(optimizer.weights_to_score(ema))  # writes final/, and returns the weights in best/
    scores, final_totals = probe(task, forward, batches, {"val": best}, most_rows=0)  # 0: the whole splits
    return folder.finish(status, scores, final_totals, forward.previews(best, final_totals, step=None))


def main(argv: list[str] | None = None) -> dict:
    """Read the flags, start the processes and call `train`; or, for --evaluate and --predict, use a saved run."""
    return launch(train, probe, Config, argv)


if __name__ == "__main__":
    main()
