"""Train a model, with the same result on any hardware layout and after any interruption.

    accelerate launch train.py                               # a small GPT on Python's own source
    accelerate launch train.py --data book.txt --out runs/a  # on your text; repeat it to resume
    python train.py --out runs/a --predict "Once upon a"     # use the best weights

To train something else, replace the section marked "Edit here". `--help` lists every setting.
`main`, at the end, is the story of a run; `train` is the loop, and `train_step` one update.
"""

import copy
import csv
import difflib
import gc
import importlib.util
import inspect
import json
import logging
import math
import os
import pickle
import random
import re
import resource
import shutil
import signal
import sys
import time
import traceback
import warnings
import zlib
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from textwrap import indent
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or DDP advises against a setting that exact resumes need

import accelerate
import filelock
import numpy as np
import psutil
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive at exit
import torch.nn.functional as F
import yaml
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from trueloop.encoding import read_text
from trueloop.files import digest, replacing, write_json
from trueloop.messages import Console
from trueloop.text.sampling import sample
from trueloop.text.tokens import TextOptions, load_tokens, vocabulary_size
from trueloop.text.windows import Windows

Totals = dict[str, tuple[Any, Any]]  # name -> (sum, count); names led by "_" are added up, but not logged
Passes = list[tuple[Any, int]]  # one process's part of a batch: (micro-batch, how many of its rows count)
Schedule = Literal["constant", "linear", "cosine", "cosine-step", "step", "wsd", "onecycle", "plateau"]
CPU = torch.device("cpu")
log = logging.getLogger("trueloop")
warnings.filterwarnings("ignore", "torch.distributed is disabled|`broadcast_buffers` is deprecated")


@dataclass
class Config:
    """Each setting is a flag and a YAML key. Those above `out` shape the result; the rest may change mid-run."""

    task: str | None = None  # a name in tasks/, or a file; default: the task in train.py
    data: str | None = None  # what the task reads
    seed: int = 0  # decides the first weights, the order of rows and all noise
    steps: int | None = None  # length of the run in updates
    epochs: int | None = None  # length of the run in passes over the data; 1 if neither is set
    init_from: str | None = None  # start from these weights: a run folder, a .safetensors or a .pt file
    batch_size: int = 32  # rows an update, over all processes
    val_fraction: float = 0.1  # share held out for validation, unless the data brings its own
    test_fraction: float = 0.1  # share held out for testing, unless the data brings its own
    shards: Literal["own", "skewed"] | None = None  # each process has its own data, or a label-skewed part
    strategy: str | None = None  # a low-communication algorithm: a name in strategies/, or a file
    mixed_precision: Literal["no", "bf16", "fp16"] = "no"  # precision of the forward pass

    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"  # muon takes the hidden matrices, AdamW the rest
    lr: float = 1e-3  # peak learning rate
    muon_lr: float = 0.02  # peak rate of Muon's matrices
    momentum: float = 0.9  # SGD's and Muon's momentum, AdamW's first beta
    beta2: float = 0.999  # AdamW's second beta
    weight_decay: float = 0.01  # on matrices, not on biases and gains
    clip_norm: float = 1.0  # largest gradient norm; 0 = off
    base_batch_size: int | None = None  # the batch size that the rates were tuned for; scales them
    scale_betas: bool = False  # let --base-batch-size scale the momentum and betas too
    ema_decay: float = 0.0  # keep a moving average of the weights; 0 = off
    bn_batches: int = 0  # re-estimate BatchNorm for averaged weights from this many batches

    schedule: Schedule = "cosine"  # constant, linear, cosine, cosine-step, step, wsd, onecycle or plateau
    schedule_unit: Literal["update", "epoch"] = "update"  # how often the rate moves after the warm-up
    warmup_steps: float = 0  # updates of warm-up; below 1, a share of the run
    final_lr: float = 0.0  # where the warm-up starts and the decay ends
    decay_share: float = 0.2  # wsd: the last share of the run, in which the rate falls
    milestones: list[int] | None = None  # step: the updates at which the rate is cut
    gamma: float = 0.1  # step and plateau: the factor of each cut
    plateau_patience: int = 10  # plateau: probes without progress that pass before a cut
    monitor: str = "val/loss"  # the score that picks the best weights
    monitor_mode: Literal["min", "max"] | None = None  # which way is better; default: told by its name
    patience: int = 0  # stop after this many probes without a new best; 0 = off

    out: str | None = None  # the run folder; default: runs/<task>-<hash of the settings above>
    config: str | None = None  # a YAML file of settings; flags override it
    micro_batch_size: int | Literal["auto"] | None = None  # most rows a forward pass
    parallel: Literal["ddp", "zero", "fsdp"] = "ddp"  # shard nothing, the optimizer's state, or everything
    workers: int = 0  # loader processes for each training process
    threads: int | None = None  # CPU threads a process; default: cores / local processes
    deterministic: bool = False  # use only reproducible kernels; matters on a GPU
    compile: bool = False  # run the model and the loss through torch.compile
    cuda_graphs: bool = False  # replay each pass as a CUDA graph
    profile: bool = False  # write a trace of a few updates
    peak_tflops: float | None = None  # of one device, for perf/mfu; known for the A100, H100 and H200

    eval_every: int | None = None  # updates between probes; default: an epoch, or a tenth of --steps; 0 = never
    probe_rows: int = 1024  # rows that a probe scores; 0 = the whole split
    preview_every: int = 1  # probes between the task's previews in TensorBoard
    log_every: int | None = None  # updates between log rows; default: a hundredth of the run, 100 at most
    trackers: list[Literal["tensorboard", "wandb", "none"]] | None = None  # default: tensorboard
    checkpoint_every: int | None = None  # updates between checkpoints; default: a tenth of the run; 0 = off
    checkpoint_minutes: float = 30  # also save when the last checkpoint is this old; 0 = off
    keep: int = 2  # how many of the newest checkpoints stay
    keep_steps: list[int] | None = None  # updates to checkpoint and to keep for good
    stop_at: int | None = None  # checkpoint and exit at this update, leaving the schedule alone
    max_minutes: float | None = None  # checkpoint and exit after this long
    timeout_minutes: float = 30  # how long to wait for a silent process before giving up
    evaluate: bool = False  # score the best weights in --out
    predict: str | None = None  # run the best weights in --out on this input


# ==== Edit here: the task. Replace everything down to "End of the task". ==============================================


@dataclass
class Options(TextOptions):
    """The task's own flags."""

    context: int = 64  # bytes that the model sees at once
    layers: int = 4  # Transformer blocks
    width: int = 128  # size of the residual stream
    heads: int = 4  # attention heads
    dropout: float = 0.0  # on each block's two outputs
    token_shift: bool = True  # half of each MLP's input comes from the byte before, which speeds early learning


DEFAULTS = {"steps": 300, "optimizer": "muon", "lr": 0.01, "schedule": "wsd", "decay_share": 0.6}
DEFAULTS |= {"val_fraction": 0.02, "test_fraction": 0.02, "eval_every": 100, "probe_rows": 32, "preview_every": 4}


def load_data(cfg: Any) -> tuple[dict[str, Any], dict]:
    """The splits ("train", optionally "val" and "test"), and JSON facts to save beside the weights."""
    tokens, meta = load_tokens(cfg)
    return {name: Windows(tokens[name], cfg.context) for name in tokens}, meta


class Block(nn.Module):
    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.heads, self.token_shift, self.dropout = cfg.heads, cfg.token_shift, nn.Dropout(cfg.dropout)
        self.qkv, self.mix = nn.Linear(cfg.width, 3 * cfg.width, False), nn.Linear(cfg.width, cfg.width, False)
        self.up, self.down = nn.Linear(cfg.width, 4 * cfg.width, False), nn.Linear(4 * cfg.width, cfg.width, False)
        nn.init.zeros_(self.mix.weight)  # each block starts as the identity
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        qk, v = self.qkv(norm(x)).unflatten(-1, (3 * self.heads, -1)).split(2 * self.heads, dim=2)
        qk = norm(qk)
        qk = qk * angles.cos() + qk.roll(qk.size(-1) // 2, dims=-1) * angles.sin()  # rotary positions
        q, k = qk.to(v.dtype).transpose(1, 2).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        before, here = norm(x).chunk(2, dim=-1)
        before = F.pad(before, (0, 0, 1, -1)) if self.token_shift else before
        hidden = self.up(torch.cat([before, here], dim=-1)).relu_()
        return x + self.dropout(self.down(hidden * hidden))


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class GPT(nn.Module):
    def __init__(self, cfg: Any, vocabulary: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, cfg.width)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.head = nn.Linear(cfg.width, vocabulary, bias=False)
        angles = torch.arange(cfg.context)[:, None, None] * torch.logspace(0, -3, cfg.width // cfg.heads // 2)
        self.angles = nn.Buffer(torch.cat([-angles, angles], dim=-1), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.angles[: tokens.size(1)])
        return self.head(norm(x))


def build_model(cfg: Any, meta: dict) -> nn.Module:
    require(min(cfg.layers, cfg.width, cfg.heads) > 0, "--layers, --width and --heads must be above 0")
    require(cfg.width % (2 * cfg.heads) == 0, "--width must be a multiple of twice --heads")
    return GPT(cfg, vocabulary_size(meta))


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> Totals:
    """Named (sum, count) pairs, never means. "loss" is optimized, and each is logged as sum / count."""
    inputs, targets = batch
    loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    return {"loss": (loss, (targets >= 0).sum())}


def metrics(totals: Totals, meta: dict) -> dict[str, float]:  # optional, like the three functions below
    return {"perplexity": np.exp(totals["loss"][0] / totals["loss"][1])}


def flops_per_row(cfg: Any, meta: dict) -> float:
    return 6 * cfg.context * cfg.width * (cfg.layers * (12 * cfg.width + 2 * cfg.context) + 256)


def preview(model: Any, batch: Any, totals: Totals, cfg: Any, meta: dict) -> dict[str, str]:
    return {"sample": sample(model, cfg, meta)}


def predict(model: nn.Module, cfg: Any, meta: dict) -> None:
    print(preview(model, None, {}, cfg, meta)["sample"])


# ==== End of the task. Nothing below depends on its insides. ==========================================================


# ---- A run's state ----


@dataclass
class Progress:
    """All that a checkpoint holds beside tensors. Row order and noise need no state: see `reseed`."""

    step: int = 0
    so_far: Totals = field(default_factory=dict)  # rows, loss counts and skipped updates
    window: Totals = field(default_factory=dict)  # training totals since the last log row
    logged_at: int = 0
    history_bytes: int = 0
    loss_scale: float = 1.0
    skipped_in_a_row: int = 0
    ema_updates: int = 0
    best_score: float = math.inf  # negated if higher is better
    probes_since_best: int = 0
    extras: dict = field(default_factory=dict)  # for extras/ and strategies/


class Run(SimpleNamespace):
    """What the functions below share. `main` fills it in from top to bottom."""

    device: torch.device
    accelerator: accelerate.Accelerator
    group: Any = None  # carries `gather`; None for a lone process
    writer_group: Any = None  # carries the background writer's messages
    splits: dict[str, Any]
    meta: dict
    total_steps: int
    model: nn.Module  # as the task built it
    prepared: Callable  # prepared(compute, batch) is the task's run_batch under DDP or FSDP, and autocast
    mesh: Any = None  # FSDP's
    optimizer: Any
    ema: dict[str, Tensor]  # empty without --ema-decay
    strategy: Any = None
    saving: Future | None = None  # the checkpoint that is being written
    signalled = False

    def __init__(self, cfg: Any, files: dict[str, Any], settings: dict, shaping: dict) -> None:
        self.cfg, self.out, self.settings, self.shaping = cfg, Path(cfg.out), settings, shaping
        self.files, self.task = files, files["task"]
        self.progress, self.cleanup = Progress(), ExitStack()
        self.batch_at, self.accumulate = batch_at, accumulate  # extras/ may replace these four functions
        self.sum_over_rows, self.enter_phase = sum_over_rows, enter_phase
        # One thread, since a second team of OpenMP threads would slow every later update.
        self.writer = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self.snapshot: dict[str, Any] = {}  # the copy of the state that the writer writes
        self.trackers: list[Any] = []
        self.phase, self.seconds = "data", defaultdict[str, float](float)
        self.started = self.now = self.saved_at = time.monotonic()


def require(condition: Any, message: str) -> None:
    """Refuse the run, with a message that names the cause and the mend."""
    if not condition:
        raise ValueError(message)


def gather(run: Run, value: Any = None) -> list[Any]:
    """Every process's value, by rank. Nobody passes until all have arrived."""
    values = [value] * run.cfg.processes
    if run.group:
        dist.all_gather_object(values, value, group=run.group)
    return values


def reseed(device: torch.device, *place: Any) -> None:
    """Make all noise a function of the place in the run, so that no probe or restart can shift it."""
    seed = zlib.crc32(repr(place).encode())
    random.seed(seed)
    np.random.seed(seed)
    (torch.default_generator.manual_seed if device == CPU else torch.manual_seed)(seed)


def local(tensor: Any) -> Tensor:
    """This process's shard under FSDP, and otherwise the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "to_local") else tensor


def sharded_like(target: Any, tensor: Tensor) -> Tensor:
    if hasattr(target, "to_local") and not hasattr(tensor, "to_local"):
        return dist.tensor.distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor


# ---- Model, optimizer and learning rate ----


class Caller(nn.Module):
    """DDP, FSDP and autocast wrap this, so that the task gets its plain model and may call any method of it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable, *arguments: Any) -> Any:
        return function(self.model, *arguments)


def prepare_model(run: Run) -> None:
    cfg, model, run_batch = run.cfg, run.model, run.task.run_batch
    run.caller, run.sharded = Caller(model), cfg.parallel == "fsdp" and cfg.processes > 1
    if run.sharded:
        shard(run)
    else:
        model.to(run.device)
    no_ddp = run.sharded or cfg.processes == 1 or bool(cfg.strategy)
    run.prepared = run.accelerator.prepare_model(run.caller, device_placement=False, evaluation_mode=no_ddp)
    run.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    require(run.parameters, "the model has no trainable parameters")
    run.buffers = sorted(model.state_dict().keys() & dict(model.named_buffers()).keys())
    run.batch_norms = [m for m in model.train().modules() if "BatchNorm" in type(m).__name__ and m.training]
    run.compute = lambda model, batch: checked(run_batch(model, batch, cfg), model)
    run.compute = torch.compile(run.compute) if cfg.compile else run.compute


def shard(run: Run) -> None:
    """FSDP by torch, since Accelerate's plugin silently shards nothing on a CPU. Blocks are whole only as they run."""
    from torch.distributed.fsdp import fully_shard  # like the checkpoint package, too slow to import for every run

    run.mesh, modules = dist.device_mesh.init_device_mesh(run.device.type, (run.cfg.processes,)), [*run.model.modules()]
    blocks = [m for m in modules if type(m).__name__ in os.getenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "").split(",")]
    blocks = blocks or [block for m in modules if isinstance(m, nn.ModuleList | nn.Sequential) for block in m]
    uses = Counter(parameter for _, parameter in run.model.named_parameters(remove_duplicate=False))
    reshard = os.getenv("FSDP_RESHARD_AFTER_FORWARD", "true") in ("true", "full_shard")
    for block in reversed(blocks):  # inner ones first; tied weights stay with the whole model
        if {uses[p] for p in block.parameters()} == {1} and type(block).forward is not nn.Module.forward:
            fully_shard(block, mesh=run.mesh, reshard_after_forward=reshard)
    fully_shard(run.caller, mesh=run.mesh)


def checked(pairs: Any, model: nn.Module) -> Totals:
    valid = isinstance(pairs, dict) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs.values())
    valid = valid and "loss" in pairs and isinstance(pairs["loss"][0], Tensor) and pairs["loss"][0].ndim == 0
    require(valid, 'run_batch must return (sum, count) pairs, such as {"loss": (losses.sum(), len(losses))}')
    if model.training and not pairs["loss"][0].requires_grad:  # DDP needs a backward pass even with no targets
        require(pairs["loss"][1] == 0, "run_batch's loss depends on no trainable weight")
        return pairs | {"loss": (0 * next(p for p in model.parameters() if p.requires_grad).sum(), 0)}
    return pairs


def prepare_optimizer(run: Run) -> None:
    cfg = run.cfg
    ratio = cfg.batch_size / (cfg.base_batch_size or cfg.batch_size)
    cfg.lr, cfg.muon_lr = cfg.lr * ratio, cfg.muon_lr * ratio
    if cfg.scale_betas:
        cfg.momentum, cfg.beta2 = cfg.momentum**ratio, cfg.beta2**ratio
    run.optimizer = getattr(run.task, "build_optimizer", default_optimizer)(run.model, cfg)
    for group in run.optimizer.param_groups:
        group["lr_scale"] = group["lr"] / cfg.lr
    averaged = run.model.state_dict() if cfg.ema_decay else {}
    run.ema = {name: (t.float() if t.is_floating_point() else t).clone() for name, t in averaged.items()}
    if cfg.mixed_precision == "fp16":
        run.progress.loss_scale = 2.0 ** (16 - cfg.batch_size.bit_length())  # the usual 2**16, but our loss is a sum


def default_optimizer(model: nn.Module, cfg: Any) -> Any:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
    ends = {layer.weight for layer in layers if layer is layers[-1] or isinstance(layer, nn.Embedding)}
    hidden = {p for p in trained if cfg.optimizer == "muon" and p.ndim > 1 and min(p.shape[:2]) > 1} - ends
    common = {"lr": cfg.lr, "weight_decay": cfg.weight_decay, "beta1": cfg.momentum, "beta2": cfg.beta2}
    muon = {"lr": cfg.muon_lr, "muon": torch.bfloat16 if cfg.mixed_precision == "bf16" else torch.float32}
    groups = [
        common | {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        common | {"params": [p for p in trained if p.ndim > 1 and p not in hidden]},
        common | {"params": [p for p in trained if p in hidden], **muon},
    ]
    return torch.optim.SGD(groups, momentum=cfg.momentum) if cfg.optimizer == "sgd" else AdamWMuon(groups)


class AdamWMuon:
    """Muon (Jordan et al., 2024) for the groups marked "muon", and torch's fused AdamW kernel for the rest.
    It is no torch.optim.Optimizer, whose wrappers cost a second to import and a third of a small update."""

    def __init__(self, param_groups: list[dict]) -> None:
        self.param_groups, self.state = param_groups, defaultdict[Tensor, dict](dict)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self.muon if "muon" in group else self.adamw)(weights, group)

    def adamw(self, weights: list, group: dict) -> None:
        for weight in [weight for weight in weights if not self.state[weight]]:
            self.state[weight] = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            self.state[weight]["step"] = torch.zeros((), device=weight.device)
        first, second, steps = ([local(self.state[w][k]) for w in weights] for k in ("exp_avg", "exp_avg_sq", "step"))
        values, gradients = [local(weight) for weight in weights], [local(weight.grad) for weight in weights]
        options: dict = {name: group[name] for name in ("lr", "beta1", "beta2", "weight_decay")} | {"eps": 1e-8}
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(values, gradients, first, second, [], steps, **options, amsgrad=False, maximize=False)

    def muon(self, weights: list, group: dict) -> None:
        by_shape: dict[Any, dict] = defaultdict(dict)  # equal shapes are orthogonalized in one batch
        for weight in weights:
            self.state[weight] = self.state[weight] or {"momentum": torch.zeros_like(weight)}
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - group["beta1"])
            nesterov = weight.grad.lerp_(momentum, group["beta1"])
            by_shape[weight.shape][weight] = whole(nesterov).flatten(1)
        for updates in by_shape.values():
            stack = orthogonalize(torch.stack(list(updates.values())).to(group["muon"])).float()
            rate = group["lr"] * max(1, stack.size(1) / stack.size(2)) ** 0.5
            for weight, update in zip(updates, stack, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(sharded_like(weight, update.reshape(weight.shape)), alpha=rate)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def scheduled_rate(run: Run, step: int) -> float:
    """The rate of the update that follows `step` updates."""
    cfg, total, warmup = run.cfg, run.total_steps, run.cfg.warmup_steps
    if cfg.schedule_unit == "epoch" and step >= warmup:
        step = max(step - step % run.steps_per_epoch, warmup)
    if hasattr(run.task, "learning_rate"):
        return run.task.learning_rate(step, total, cfg)
    if step < warmup:
        return cfg.final_lr + (cfg.lr - cfg.final_lr) * step / warmup
    done = (step - warmup) / (total - warmup)
    if "schedules" in run.files:
        return run.files["schedules"].rate(run, step, done)
    heights = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    heights["wsd"] = min(1, max(1 - done, (1 - step / total) / cfg.decay_share))
    return cfg.final_lr + (cfg.lr - cfg.final_lr) * heights[cfg.schedule]


# ---- Batches ----


def prepare_data(run: Run) -> None:
    cfg = run.cfg
    reseed(run.device, cfg.seed, "load")
    for my_turn in (cfg.rank == 0, cfg.rank > 0):  # the main process goes first, so that caches are made once
        if my_turn:
            splits, meta = run.task.load_data(cfg)
        gather(run)
    run.splits = {name: split for name, split in splits.items() if split is not None}
    require({"train"} <= run.splits.keys() <= {"train", "val", "test"}, "load_data's splits are train, val and test")
    run.meta = cfg.meta or json.loads(json.dumps(meta))
    run.micro_rows = cfg.micro_batch_size if isinstance(cfg.micro_batch_size, int) else cfg.batch_size
    run.order = None, None  # an epoch, and its rows
    streamed = is_stream(run.splits["train"])
    if any(map(is_stream, run.splits.values())):
        load_file("extras", "streams").prepare_data(run)
    if not streamed:
        run.steps_per_epoch = math.ceil(len(run.splits["train"]) / cfg.batch_size)
        if "shards" in run.files:
            run.files["shards"].prepare_data(run)
    for name, split in run.splits.items():
        require(len(split), f"the {name} split has no rows; give more data, or change the fractions")


def is_stream(split: Any) -> bool:
    indexed = hasattr(split, "__len__") and (hasattr(split, "__getitem__") or hasattr(split, "__getitems__"))
    return isinstance(split, IterableDataset) or not indexed


def batch_at(run: Run, step: int) -> Passes:
    """This process's part of an update's rows, which depend on the seed and the step alone."""
    cfg, (epoch, batch) = run.cfg, divmod(step, run.steps_per_epoch)
    if run.order[0] != epoch:
        run.order = epoch, np.random.default_rng([cfg.seed, epoch]).permutation(len(run.splits["train"]))
    reseed(CPU, cfg.seed, "data", step, cfg.rank)
    rows = run.order[1][batch * cfg.batch_size : (batch + 1) * cfg.batch_size]
    return cut_into_passes(run, run.splits["train"], rows.tolist())


def cut_into_passes(run: Run, split: Any, rows: list[int]) -> Passes:
    """All processes get equally many passes, as FSDP needs. An empty pass borrows a row and counts for nothing."""
    each = math.ceil(len(rows) / (run.micro_rows * run.cfg.processes))
    pieces, mine = each * run.cfg.processes, range(run.cfg.rank * each, (run.cfg.rank + 1) * each)
    shares = [rows[len(rows) * piece // pieces : len(rows) * (piece + 1) // pieces] for piece in mine]
    return [(fetch_rows(run, split, share or rows[:1]), len(share)) for share in shares]


def fetch_rows(run: Run, split: Any, rows: list[int]) -> Any:
    batch = split.__getitems__(rows) if hasattr(split, "__getitems__") else [split[row] for row in rows]
    return getattr(run.task, "collate", default_collate)(batch) if isinstance(batch, list) else batch


def to_device(run: Run, batch: Any) -> Any:
    if run.device == CPU:
        return batch
    pinned = recursively_apply(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)
    return send_to_device(pinned, run.device, non_blocking=True)  # from pinned memory, it need not wait for the GPU


# ---- One update ----


def train_step(run: Run, passes: Passes) -> Totals:
    """Gradients are summed over all rows and divided by the summed count last, so no way of cutting a batch matters."""
    cfg, progress = run.cfg, run.progress
    reseed(run.device, cfg.seed, "train", progress.step, cfg.rank)
    buffers_before = {name: run.model.get_buffer(name).clone() for name in run.buffers}
    parts = run.accumulate(run, passes)
    gradients = [local(parameter.grad) for parameter in run.parameters if parameter.grad is not None]
    totals, summed_norm = pool(run, parts, gradients)
    loss, count = totals.get("loss", (0, 0))
    averaged_over = 1 if run.strategy else cfg.processes  # DDP and FSDP take the mean of the processes' sums
    to_mean = averaged_over / (count or 1) / progress.loss_scale
    norm = to_mean * summed_norm
    skipped = not math.isfinite(loss + norm)
    if count and not skipped:
        clipping = min(1, (cfg.clip_norm or math.inf) / (norm + 1e-6))
        torch._foreach_mul_(gradients, to_mean * clipping)
        apply_update(run)
        totals["grad_norm"] = norm, 1
    else:
        run.model.load_state_dict(buffers_before, strict=False)
        totals = {name: pair for name, pair in totals.items() if name.startswith("_")}
    for parameter in run.parameters:
        parameter.grad = None
    if cfg.mixed_precision == "fp16":
        progress.loss_scale *= 0.5 if skipped else 2 if progress.step % 2000 == 1999 else 1
    progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
    require(progress.skipped_in_a_row < 20, "20 updates in a row were not finite; check the data, or lower --lr")
    return totals | {"_count": (count, 0), "_skipped": (int(skipped), 0)}


def accumulate(run: Run, passes: Passes) -> list[Totals]:
    return [forward_backward(run, *one, exchange=index == len(passes) - 1) for index, one in enumerate(passes)]


def forward_backward(run: Run, batch: Any, rows: int, exchange: bool) -> Totals:
    """Add one micro-batch to the gradients, and exchange them between the processes if asked."""
    if run.sharded:
        run.caller.set_requires_gradient_sync(exchange)
    for module in run.batch_norms:
        module.train(rows > 1)  # one row has no batch statistics
    with nullcontext() if exchange else run.accelerator.no_sync(run.prepared):
        pairs = run.prepared(run.compute, to_device(run, batch))
        scale = run.progress.loss_scale if rows else 0.0
        run.accelerator.backward(pairs["loss"][0] if scale == 1 else pairs["loss"][0] * scale)
    return pairs | {"_rows": (rows, 0)} if rows else {"_rows": (0, 0)}


def pool(run: Run, parts: list[Totals], gradients: list[Tensor]) -> tuple[Totals, float]:
    """The totals and wishes of all processes, and the norm of the gradient. All then decide alike."""
    norms = torch.stack(torch._foreach_norm(gradients))
    totals = to_host(run, *parts, {"_square": (norms.dot(norms), 0)}) | wishes(run)  # the norm shares the one wait
    square, _ = totals.pop("_square")
    if run.group and not run.strategy:
        used = tuple(parameter.grad is None for parameter in run.parameters)
        everyone, squares, uses = zip(*gather(run, (totals, square, used)), strict=True)
        require(len(set(uses)) == 1, "under FSDP, all processes must use the same weights; use --parallel zero")
        totals, square = add_up(*everyone), sum(squares) if run.sharded else squares[0]
    return totals, math.sqrt(square)


def apply_update(run: Run) -> None:
    rate = scheduled_rate(run, run.progress.step)
    for group in run.optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]
    run.optimizer.step()
    if run.buffers and run.group and not run.cfg.strategy:  # all go on with the main process's statistics
        everyone: Any = dist.group.WORLD
        dist._broadcast_coalesced(everyone, [run.model.get_buffer(name) for name in run.buffers], 1 << 26, 0)
    if run.ema and not run.strategy:  # which calls it itself, after its exchange
        update_ema(run)


def update_ema(run: Run) -> None:
    updates = run.progress.ema_updates = run.progress.ema_updates + 1
    decay = min(run.cfg.ema_decay, (1 + updates) / (10 + updates))
    for name, tensor in run.model.state_dict().items():
        average, current = local(run.ema[name]), local(tensor)
        average.copy_(average.lerp(current.float(), 1 - decay) if tensor.is_floating_point() else current)


def add_up(*parts: Totals) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (amount, count) in part.items():
            before = totals.get(name, (0, 0))
            totals[name] = before[0] + amount, before[1] + count
    return totals


def to_host(run: Run, *parts: Totals) -> Totals:
    """The sum of pairs of tensors, as numbers and NumPy arrays. This is an update's one wait for the GPU."""
    if run.device.type == "cuda":
        parts = recursively_apply(lambda tensor: tensor.detach().to("cpu", non_blocking=True), parts)
        torch.cuda.synchronize()
    return add_up(*({name: (plain(pair[0]), plain(pair[1])) for name, pair in part.items()} for part in parts))


def plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return np.array(value) if isinstance(value, list) else value


# ---- Evaluation ----


def probe_is_due(run: Run) -> bool:
    every, step = run.cfg.eval_every, run.progress.step
    return every > 0 and (step % every == 0 or step == run.total_steps)


def probe(run: Run) -> None:
    """Score fixed rows of the held-out splits, and keep the weights if they are the best so far."""
    run.enter_phase(run, "eval")
    cfg, sets = run.cfg, weight_sets(run)
    scores: dict[str, Any] = {}
    with_previews = (run.progress.step // cfg.eval_every + 1) % cfg.preview_every == 0
    jobs = [("val", prefix, weights) for prefix, weights in sets.items()] + [("test", "test", sets["val"])]
    for name, prefix, weights in [job for job in jobs if job[0] in run.splits]:
        with inference(run, weights):
            new_scores, totals = evaluate(run, name, prefix, cfg.probe_rows)
            scores |= new_scores | (make_previews(run, name, totals) if prefix == "val" and with_previews else {})
    if "val" in run.splits:
        keep_if_best(run, monitored_score(cfg, scores), sets)
    record(run, scores)
    log.info(f"step {run.progress.step}/{run.total_steps}  {format_scores(scores)}")


def weight_sets(run: Run) -> dict[str, Any]:
    """The weights to score and export, by the prefix of their scores. None is the model as it stands."""
    sets = run.strategy.weight_sets() if run.strategy else {"val": None} | ({"val_ema": run.ema} if run.ema else {})
    return run.files["batchnorm"].reestimate(run, sets) if "batchnorm" in run.files else sets


@contextmanager
def inference(run: Run, weights: dict[str, Tensor] | None) -> Iterator[None]:
    """The model in evaluation mode, holding other weights if any are given, and afterwards as it was."""
    own = {name: tensor.clone() for name, tensor in run.model.state_dict().items()} if weights else {}
    run.model.load_state_dict({name: sharded_like(own[name], t) for name, t in (weights or {}).items()}, strict=False)
    run.model.eval()
    with torch.no_grad():
        yield
    if run.sharded:
        run.caller.reshard()
    run.model.train().load_state_dict(own, strict=False)


def evaluate(run: Run, name: str, prefix: str, most_rows: int = 0) -> tuple[dict[str, float], Totals]:
    """The scores and totals of a split, or of a fixed sample of it, with each row counted once."""
    size = len(run.splits[name])
    rows = np.sort(np.random.default_rng(0).choice(size, min(most_rows or size, size), replace=False))
    totals = add_up(*gather(run, run.sum_over_rows(run, run.splits[name], rows)))
    require(totals["loss"][1], f"the {len(rows)} {name} rows that were scored hold no targets; check the data")
    derived = run.task.metrics(totals, run.meta) if hasattr(run.task, "metrics") else {}
    return {f"{prefix}/{name}": float(value) for name, value in (means(totals) | derived).items()}, totals


def sum_over_rows(run: Run, split: Any, rows: np.ndarray) -> Totals:
    reseed(run.device, run.cfg.seed, "evaluate", run.cfg.rank)
    totals: Totals = {}
    for start in range(0, len(rows), run.cfg.batch_size):
        for batch, counted in cut_into_passes(run, split, rows[start : start + run.cfg.batch_size].tolist()):
            pairs = run.prepared(run.compute, to_device(run, batch))
            totals = to_host(run, totals, pairs) if counted else totals
    return totals


def means(totals: Totals) -> dict[str, float]:
    return {name: a / n for name, (a, n) in totals.items() if name[0] != "_" and np.ndim(a + n) == 0 and n}


def make_previews(run: Run, name: str, totals: Totals) -> dict[str, Any]:
    reseed(run.device, run.cfg.seed, "preview")  # the same on all processes, as FSDP needs
    batch = to_device(run, fetch_rows(run, run.splits[name], list(range(min(len(run.splits[name]), 16)))))
    return run.caller(getattr(run.task, "preview", lambda *_: {}), batch, totals, run.cfg, run.meta)


def monitored_score(cfg: Any, scores: dict[str, float]) -> float:
    """With the sign that makes lower better."""
    choices = [name for name in scores if name.startswith(("val/", "val_ema/"))]
    require(cfg.monitor in choices, f"--monitor must be a validation score: {', '.join(choices)}")
    names = {"min": "loss|err|mse|mae|perplexity", "max": "acc|f1|top|match|auc|r2|score"}
    mode = cfg.monitor_mode or next((mode for mode in names if re.search(names[mode], cfg.monitor)), None)
    require(mode, f"say whether a lower or a higher {cfg.monitor} is better, with --monitor-mode min or max")
    return scores[cfg.monitor] if mode == "min" else -scores[cfg.monitor]


def keep_if_best(run: Run, score: float, sets: dict[str, Any]) -> None:
    progress, note = run.progress, run.out / "best" / "probe.json"
    if run.cfg.schedule == "plateau":
        run.files["schedules"].observe(run, score)
    progress.probes_since_best += 1
    if score < progress.best_score:  # never true of a NaN
        progress.best_score, progress.probes_since_best = score, 0
        # After a kill, best/ may hold better weights from beyond the checkpoint.
        if gather(run, not note.exists() or score <= json.loads(note.read_text())["score"])[0]:
            save_weights(run, "best", sets)
            if run.cfg.rank == 0:
                write_json(note, {"step": progress.step, "score": score})


def score_best(run: Run) -> tuple[dict[str, float], dict[str, Any]]:
    """The scores and previews of best/, on the whole held-out splits."""
    scores: dict[str, float] = {}
    previews: dict[str, Any] = {}
    with inference(run, safetensors.torch.load_file(run.out / "best" / "model.safetensors")):
        for name in [name for name in ("val", "test") if name in run.splits]:
            new_scores, totals = evaluate(run, name, name)
            scores |= new_scores | {f"{name}/count": totals["loss"][1]}
            previews = previews or make_previews(run, name, totals)
    return scores, previews


# ---- History ----


def open_folder(run: Run, config: dict[str, Any]) -> None:
    """Say what runs here, and cut the history back to the checkpoint, so that each step is in it once."""
    (run.out / "summary.json").unlink(missing_ok=True)
    write_json(run.out / "config.json", config)
    (run.out / "model.txt").write_text(f"{run.model}\n", encoding="utf-8")
    run.history = run.cleanup.enter_context((run.out / "history.csv").open("a", encoding="utf-8", newline=""))
    kept = run.history.truncate(min(run.progress.history_bytes, run.history.tell()))
    if "tensorboard" in (run.cfg.trackers or ["tensorboard"]):
        board = SummaryWriter(run.out / "tensorboard", purge_step=run.progress.step + 1 if kept else 0)
        run.trackers.append(run.cleanup.enter_context(board))
    if "wandb_tracker" in run.files:
        run.trackers.append(run.cleanup.enter_context(run.files["wandb_tracker"].Tracker(run)))
    if not kept:
        run.history.write("step,name,value\n")
        record(run, {"settings": json.dumps(config["settings"], indent=2)})


def record(run: Run, values: dict[str, Any]) -> None:
    """Numbers go to history.csv and the trackers; text and images to the trackers alone."""
    if run.cfg.rank > 0:
        return
    for name, value in values.items():
        kind = "text" if isinstance(value, str) else "image" if isinstance(value, Tensor) else "scalar"
        if kind == "scalar":
            csv.writer(run.history, lineterminator="\n").writerow([run.progress.step, name, value])
        value = indent(value, "    ") if kind == "text" else value  # indented, text is safe from Markdown
        for tracker in run.trackers:
            getattr(tracker, f"add_{kind}")(name, value, run.progress.step)
    run.history.flush()


def log_update(run: Run, totals: Totals, bar: tqdm) -> None:
    """Add an update to the running totals, and write them out when a log row is due."""
    progress, every = run.progress, run.cfg.log_every
    counts: Totals = {name: totals.pop(name) for name in ("_rows", "_count", "_skipped") if name in totals}
    progress.so_far, progress.window = add_up(progress.so_far, counts), add_up(progress.window, totals)
    bar.update()
    due = progress.step // every > progress.logged_at // every or progress.step == run.total_steps
    if not due or "_rows" not in counts:  # a strategy has totals only when its processes meet
        return
    train = means(progress.window) | {name[1:]: amount for name, (amount, _) in progress.so_far.items()}
    train |= {"lr": scheduled_rate(run, progress.step - 1), "epoch": progress.step / run.steps_per_epoch}
    record(run, {f"train/{name}": value for name, value in train.items()} | measure_speed(run))
    bar.set_postfix(loss=train.get("loss"), lr=train["lr"], refresh=False)
    progress.window, progress.logged_at, run.timed_from = {}, progress.step, progress.so_far


def measure_speed(run: Run) -> dict[str, float]:
    """Time, throughput and memory since the last log row."""
    run.enter_phase(run, "train")
    perf: dict[str, float] = {f"{name}_seconds": run.seconds.pop(name, 0) for name in ("data", "train", "eval", "save")}
    for name in ("_rows", "_count"):
        done = run.progress.so_far[name][0] - run.timed_from.get(name, (0, 0))[0]
        perf[f"{name[1:]}_per_second"] = done / (perf["data_seconds"] + perf["train_seconds"])
    gpu = torch.cuda.get_device_name() if run.device.type == "cuda" else ""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    perf["peak_memory_mb"] = (torch.cuda.max_memory_allocated() if gpu else resident) / 2**20
    peak = run.cfg.peak_tflops or (312 if "A100" in gpu else 989 if "H100" in gpu or "H200" in gpu else None)
    if peak and hasattr(run.task, "flops_per_row"):
        flops = perf["rows_per_second"] * run.task.flops_per_row(run.cfg, run.meta)
        perf["mfu"] = flops / (peak * 1e12 * run.cfg.processes)
    return {f"perf/{name}": value for name, value in perf.items()}


def enter_phase(run: Run, phase: str) -> None:
    """Split the time between data, training, evaluation and saving."""
    now = time.monotonic()
    run.seconds[run.phase] += now - run.now
    run.phase, run.now = phase, now


def format_scores(scores: dict[str, Any]) -> str:
    shown = [name for name, value in scores.items() if isinstance(value, float) and name.count("/") == 1]
    return "  ".join(f"{name} {scores[name]:.5g}" for name in shown)


# ---- Weights and checkpoints ----


def save_weights(run: Run, name: str, sets: dict[str, Any]) -> None:
    """Write best/ or final/. The best model is the monitored one, so it may be the EMA."""
    chosen = sets.get(run.cfg.monitor.split("/")[0] if name == "best" else "val") or run.model.state_dict()
    for stem, weights in {"model": chosen, "ema": sets.get("val_ema", {})}.items():
        # Copies, since safetensors refuses tied weights.
        tensors = {key: whole(tensor).to("cpu", copy=True).contiguous() for key, tensor in weights.items()}
        if tensors and run.cfg.rank == 0:
            write_json(run.out / name / "meta.json", run.meta)
            with replacing(run.out / name / f"{stem}.safetensors") as draft:
                safetensors.torch.save_file(tensors, draft, metadata={"format": "pt"})


def training_state(run: Run) -> dict[str, Any]:
    """Everything by parameter name, which is what lets any layout read any checkpoint."""
    groups = [group | {"params": None} for group in run.optimizer.param_groups]
    state = {"progress": asdict(run.progress), "groups": groups}
    state |= {f"model/{name}": tensor for name, tensor in run.model.state_dict().items()}
    state |= {f"ema/{name}": tensor for name, tensor in run.ema.items()}
    for name, parameter in run.model.named_parameters():
        state |= {f"optimizer/{name}/{slot}": value for slot, value in run.optimizer.state.get(parameter, {}).items()}
    return state


def save_if_due(run: Run, status: str | None, asked: Any) -> None:
    every, step = run.cfg.checkpoint_every, run.progress.step
    periodic = every and (status or step % every == 0)
    if periodic or asked or status == "stopped" or step in (run.cfg.keep_steps or []):
        save_checkpoint(run)
    elif every and not (run.snapshot or run.saving or run.strategy):
        run.saving = run.writer.submit(take_snapshot, run, training_state(run))  # only to have its memory ready


def save_checkpoint(run: Run) -> None:
    """Copy the state, and write the copy in the background while training goes on."""
    run.enter_phase(run, "save")
    finish_saving(run)
    for tracker in run.trackers:
        tracker.flush()
    run.progress.history_bytes = gather(run, run.cfg.rank == 0 and (run.out / "history.csv").stat().st_size)[0]
    state = run.strategy.checkpoint_state() if run.strategy else training_state(run)
    folder = run.out / "checkpoints" / f"step-{run.progress.step:08d}"
    sizes = {key: value.numel() * value.element_size() for key, value in state.items() if isinstance(value, Tensor)}
    size = sum(ChainMap(*gather(run, sizes)).values())
    require(size < shutil.disk_usage(run.out).free, f"no space for {folder}: free {size >> 20} MB, and run this again")
    take_snapshot(run, state)
    run.saving, run.saved_at = run.writer.submit(write_checkpoint, run, folder), time.monotonic()


def take_snapshot(run: Run, state: dict[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor) and key in run.snapshot and run.snapshot[key].shape == value.shape:
            local(run.snapshot[key]).copy_(local(value))  # several times faster than into fresh memory
        else:
            run.snapshot[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def finish_saving(run: Run) -> None:
    saving, run.saving = run.saving, None
    if saving:
        saving.result()  # raises the writer's error, if it had one


def write_checkpoint(run: Run, folder: Path) -> None:
    """Each process writes its shards into a draft, which is then renamed: whole or not at all."""
    import torch.distributed.checkpoint as dcp

    draft, planner = folder.with_name(f".{folder.name}.draft"), dcp.DefaultSavePlanner(False, False)
    try:
        files = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)  # copying ahead would touch the first GPU
        dcp.save(run.snapshot, storage_writer=files, planner=planner, process_group=run.writer_group)
    except dcp.CheckpointException as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise OSError(f"cannot write {folder}; is the disk full? {next(iter(error.failures.values()))[0]}") from error
    if run.cfg.rank == 0:
        os.fsync(run.history)
        if int(folder.name.removeprefix("step-")) in (run.cfg.keep_steps or []):
            (draft / "KEEP").touch()
        shutil.rmtree(folder, ignore_errors=True)  # a damaged one, which the resume passed over
        draft.rename(folder)
        expendable = [path for path in list_checkpoints(run) if path < folder and not (path / "KEEP").exists()]
        for path in expendable[run.cfg.keep - 1 :]:
            shutil.rmtree(path)


def list_checkpoints(run: Run) -> list[Path]:
    return sorted(run.out.glob("checkpoints/step-" + "[0-9]" * 8), reverse=True)


def load_checkpoint(run: Run, folder: Path, prefix: str = "") -> None:
    """Each process reads its own shards, whichever layout wrote them."""
    import torch.distributed.checkpoint as dcp

    state, slots = {prefix + key: value for key, value in training_state(run).items()}, {}
    stepped = {parameter for group in run.optimizer.param_groups for parameter in group["params"]}
    for key, entry in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        match = re.fullmatch(f"{prefix}optimizer/(.+)/(.+)", key)
        if match and (parameter := run.model.get_parameter(match[1])) in stepped:  # make room for the entry
            slots[key], state[key] = (parameter, match[2]), None
            if isinstance(entry, dcp.TensorStorageMetadata):
                room = parameter if entry.size == parameter.shape else local(parameter).new_empty(entry.size)
                state[key] = torch.empty_like(room, dtype=entry.properties.dtype)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(False, False), no_dist=True)
    for key, (parameter, slot) in slots.items():
        run.optimizer.state[parameter][slot] = state[key]
    for group, saved in zip(run.optimizer.param_groups, state[f"{prefix}groups"], strict=True):
        group |= saved | {"params": group["params"]}
    run.progress = Progress(**state[f"{prefix}progress"])


def resume(run: Run) -> None:
    """Go on from the newest checkpoint that every process can read."""
    for folder in list_checkpoints(run):
        from torch.distributed.checkpoint import CheckpointException

        try:
            run.strategy.load_checkpoint(folder) if run.strategy else load_checkpoint(run, folder)
            fault = None
        except (CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
            fault = f"{type(error).__name__} {error}".strip().splitlines()[-1]
        if not (faults := [fault for fault in gather(run, fault) if fault]):
            log.info(f"resuming from {folder}")
            return
        run.optimizer.state.clear()
        log.info(f"{folder} is damaged; falling back to the one before it ({faults[0]})")
    require(not list_checkpoints(run), f"all checkpoints in {run.out} are damaged; --init-from it, to a new --out")


# ---- Stopping ----


def catch_signals(run: Run) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        previous = signal.signal(number, lambda *_: setattr(run, "signalled", True))
        run.cleanup.callback(signal.signal, number, previous)


def wishes(run: Run) -> Totals:
    """Whether this process wants to stop or to save. It rides on the update's totals, so all act at the same step."""
    cfg = run.cfg
    if run.saving and run.saving.done():
        finish_saving(run)
    late = cfg.max_minutes and run.now - run.started > 60 * cfg.max_minutes
    if run.signalled or late or (cfg.rank == 0 and os.access(f"{cfg.out}/STOP", os.F_OK)):
        return {"_stop": (1, 0)}
    return {"_save": (1, 0)} if 0 < 60 * cfg.checkpoint_minutes < run.now - run.saved_at else {}


def outcome(run: Run, asked_to_stop: Any) -> str | None:
    cfg, progress = run.cfg, run.progress
    if progress.step >= run.total_steps:
        return "finished"
    if 0 < cfg.patience <= progress.probes_since_best:
        return "early-stopped"
    return "stopped" if asked_to_stop or (cfg.stop_at is not None and progress.step >= cfg.stop_at) else None


# ---- The loop ----


def plan_run(run: Run) -> None:
    """Fill in the settings that depend on the length of the run."""
    cfg = run.cfg
    total = run.total_steps = cfg.steps or (cfg.epochs or 1) * run.steps_per_epoch
    if cfg.eval_every is None or ("epochs" in cfg.given and "eval_every" not in cfg.given):
        cfg.eval_every = math.ceil(total / 10) if cfg.steps else run.steps_per_epoch
    cfg.checkpoint_every = math.ceil(total / 10) if cfg.checkpoint_every is None else cfg.checkpoint_every
    cfg.log_every = cfg.log_every or min(math.ceil(total / 100), 100)
    cfg.warmup_steps = round(cfg.warmup_steps * total if cfg.warmup_steps < 1 else cfg.warmup_steps)
    cfg.monitor = cfg.monitor if "/" in cfg.monitor else f"val/{cfg.monitor}"
    watching = cfg.patience or cfg.schedule == "plateau" or "monitor" in cfg.given
    probed = "val" in run.splits and cfg.eval_every
    require(probed or not watching, "--monitor, --patience and plateau need validation rows and --eval-every above 0")


def start_training(run: Run, config: dict[str, Any]) -> None:
    """Bring the model, the optimizer and the history to where the run stands."""
    if run.cfg.init_from and not list_checkpoints(run):
        run.files["init_from"].load(run.model, Path(run.cfg.init_from))
    prepare_model(run)
    prepare_optimizer(run)
    for file in run.files.values():
        if file is not run.task and hasattr(file, "attach"):
            file.attach(run)
    resume(run)
    catch_signals(run)
    if run.cfg.rank == 0:
        open_folder(run, config)
    log.info(f"training on {run.cfg.processes} x {run.device.type} into {run.out}")


def train(run: Run, bar: tqdm) -> str:
    """The loop. Returns why it ended."""
    cfg, progress, fresh = run.cfg, run.progress, not list_checkpoints(run)
    run.timed_from, run.now = progress.so_far, time.monotonic()
    if fresh and cfg.eval_every:
        probe(run)
    status = outcome(run, asked_to_stop=False)
    if fresh and status:
        save_checkpoint(run)
    while not status:
        run.enter_phase(run, "data")
        passes = run.batch_at(run, progress.step)
        run.enter_phase(run, "train")
        totals = train_step(run, passes)
        progress.step += 1
        if run.strategy:
            totals = run.strategy.after_update(totals)
        asked_to_stop, asked_to_save = totals.pop("_stop", None), totals.pop("_save", None)
        log_update(run, totals, bar)
        if probe_is_due(run):
            probe(run)
        status = outcome(run, asked_to_stop)
        save_if_due(run, status, asked_to_save)
    finish_saving(run)
    return status


def conclude(run: Run, status: str) -> dict[str, Any]:
    """Write the final weights, score the best ones, and write the summary."""
    summary = {"status": status, "step": run.progress.step, "processes": run.cfg.processes}
    summary["parameters"] = sum(parameter.numel() for parameter in run.model.parameters())
    summary |= {f"train/{name}": run.progress.so_far.get(f"_{name}", [0])[0] for name in ("count", "skipped")}
    if status != "stopped":
        require(summary["train/count"], "the train split holds no targets; check the data")
        sets = weight_sets(run)
        for name in ["final", "best"] if run.progress.best_score == math.inf else ["final"]:
            save_weights(run, name, sets)
        gather(run)
        scores, previews = score_best(run)
        summary |= scores
        record(run, {f"best/{name}": item for name, item in previews.items()})
        log.info("".join(f"\n{name}:\n{text}\n" for name, text in previews.items() if isinstance(text, str)))
    if run.cfg.rank == 0:
        for name in ("best", "final") if status != "stopped" and hasattr(run.task, "export") else ():
            run.task.export(plain_model(run, name), run.out / name, run.cfg, run.meta)
        write_json(run.out / "summary.json", summary)
        (run.out / "STOP").unlink(missing_ok=True)
    return summary


# ==== Housekeeping: settings, processes and files. A first reading can skip to `main`. ================================

# ---- Settings ----

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
POSITIVE = r"steps|epochs|.*batch_size|(muon_)?lr|gamma|decay_share|threads|(log|preview)_every|keep|(max|timeout)_.*"
BELOW_ONE = r"(val|test)_fraction|momentum|beta2|ema_decay|gamma"
FOREIGN = (  # what the launcher can be asked for, and this script does not do
    r"(deepspeed|megatron_lm|parallelism_config|offload_params|checkpointing|forward_prefetch)=true|ignored_modules"
    r"|wrap_policy=(size|no)|(strategy|after_forward)=(no_shard|hybrid|[345])|strategy=(shard_grad|2)"
)


def read_settings(argv: list[str]) -> Run:
    """Defaults < the task's DEFAULTS < the saved run, under --evaluate and --predict < YAML < flags."""
    flags = read_flags(argv)
    words = overlay(read_yaml(Path(" ".join(flags["config"]))) if "config" in flags else {}, flags)
    for name, value in read_launcher().items():
        require(words.setdefault(name, value) == value, f"{flag(name)} contradicts the launcher's {value[0]}; drop one")
    kinds = get_type_hints(Config)
    given = {name: convert(name, words[name], kinds[name]) for name in words if name in kinds}
    training = not (given.get("evaluate") or "predict" in given)
    saved = read_config(Path(given["out"]))["shaping"] if "out" in given and not training else {}
    files = load_requested_files((saved | given).get("task"), given, training)
    classes = [Config, *(file.Options for file in files.values() if hasattr(file, "Options"))]
    defaults = defaults_of(files)
    if words.keys() & {"h", "help"}:
        exit_with_help(classes, defaults)
    kinds = {name: kind for cls in classes for name, kind in get_type_hints(cls).items()}
    for name in (defaults | words).keys() - kinds.keys():
        raise ValueError(f"unknown setting {flag(name)}; is it {flag(*difflib.get_close_matches(name, kinds, 1, 0))}?")
    given = {name: convert(name, words[name], kinds[name]) for name in words}
    settings = {name: value for cls in classes for name, value in asdict(cls()).items()}
    settings |= overlay(overlay(defaults, saved), given)
    cfg = SimpleNamespace(**settings, rank=0, processes=1, meta=None, new_data=False, run_format=2, given=set(given))
    check_settings(cfg, files["task"], given)
    shaping = shaping_settings(settings, files)
    name = digest({name: value for name, value in shaping.items() if value is not None})[:8]
    cfg.out = cfg.out or f"runs/{Path(cfg.task or 'train').stem}-{name}"
    return Run(cfg, files, settings, shaping)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_flags(argv: list[str]) -> dict[str, list[str]]:
    """The words behind each flag. They get their types later, once the task has added its own flags."""
    flags: dict[str, list[str]] = {}
    for word in argv:
        if word.startswith("--") or word == "-h":
            name, *words = word.lstrip("-").split("=", 1)
            flags[name.replace("-", "_")] = words
        else:
            require(flags, f"{word} is not a flag; see --help")
            words.append(word)
    return flags


def read_yaml(path: Path) -> dict[str, list[str]]:
    """The same from a file, as text, since YAML's own typing reads 1e-4 as a string and `no` as false."""
    try:
        tree = yaml.compose(read_text(path))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(tree, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines of `setting: value`")
    flags = {}
    for key, value in tree.value:
        name, items = str(key.value).replace("-", "_"), value.value if value.id == "sequence" else [value]
        require(all(item.id == "scalar" for item in items), f"{path} must hold lines of `setting: value`: see {name}")
        require(name not in flags, f"{path} sets {name} 2 times; keep one")
        require(name != "config", f"{path} cannot name another --config; join the two files")
        flags[name] = [item.value for item in items if not item.tag.endswith("null")]
    return {name: words for name, words in flags.items() if words}


def read_launcher() -> dict[str, list[str]]:
    """What `accelerate launch` was asked for, as flags of ours. What we cannot honour is refused."""
    asked = " ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith(("ACCEL", "FSDP")))
    with suppress(psutil.Error):  # some flags never reach the environment
        command = psutil.Process(os.getppid()).cmdline()
        if {"launch", "accelerate.commands.launch"} & set(command):
            asked += " " + " ".join(command[: -len(sys.argv)])  # without this script and its own flags
    asked = asked.lower().replace("-", "_")
    if foreign := re.search(FOREIGN, asked):
        raise ValueError(f"the launcher's {foreign[0]} is not supported; drop it")
    accumulating = re.search(r"gradient_accumulation_steps[ =](?!1\b)", asked)
    require(not accumulating, "drop the launcher's gradient_accumulation_steps; --micro-batch-size does its job")
    alone = "WORLD_SIZE" not in os.environ and re.search(r"__num_processes[ =](?!1\b)", asked)
    require(not alone, "the launcher ignored --num_processes; give it --config_file accelerate_config.yaml")
    flags = {"mixed_precision": re.findall(r"accelerate_mixed_precision=(?!no)(\w+)", asked)}
    flags["parallel"] = ["fsdp"] if os.environ.pop("ACCELERATE_USE_FSDP", "") == "true" else []
    return {name: words for name, words in flags.items() if words}


def convert(name: str, words: list[str], kind: Any) -> Any:
    """Words as the first member of the type that they fit."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    for member in members:
        if (sequence := get_origin(member)) in (list, tuple):
            return sequence(convert(name, [part], get_args(member)[0]) for word in words for part in word.split(","))
        with suppress(ValueError, KeyError, TypeError):
            [word] = words or (["true"] if member is bool else [])
            if get_origin(member) is Literal:
                return {str(choice): choice for choice in get_args(member)}[word]
            return BOOLEANS[word.lower()] if member is bool else member(word)
    wanted = [str(choice) for m in members if m is not NoneType for choice in get_args(m) or [m.__name__]]
    raise ValueError(f"{flag(name)} takes {', '.join(wanted)}, not {' '.join(words) or 'nothing'}")


def overlay(below: dict, above: dict) -> dict:
    """Two layers of settings. A length above replaces the one below, whichever unit each is in."""
    lengths = {"steps", "epochs"}
    return {name: value for name, value in below.items() if not (name in lengths and lengths & above.keys())} | above


def exit_with_help(classes: list[type], defaults: dict) -> None:
    source = "".join(inspect.getsource(base) for cls in classes for base in cls.__mro__[-2::-1])
    fields = re.findall(r"^    (\w+): (.*?)(?:  # (.*))?$", source, re.MULTILINE)
    print(__doc__, *(f"{flag(name)} {kind}\n        {text}" for name, kind, text in fields), sep="\n")
    print("\nThe task changes these defaults:", defaults)
    sys.exit()


def shaping_settings(settings: dict, files: dict[str, Any]) -> dict:
    """Those that shape the result, and so name the run and must stay as they are."""
    names = list(get_type_hints(Config))
    free = set(names[names.index("out") :]).union(*(getattr(file, "MAY_CHANGE", ()) for file in files.values()))
    if settings["patience"] or settings["schedule"] == "plateau":
        free -= {"eval_every", "probe_rows"}
    return {name: settings[name] for name in sorted(settings.keys() - free)}


def check_settings(cfg: Any, task: Any, given: dict) -> None:
    for name in ("load_data", "build_model", "run_batch"):
        require(hasattr(task, name), f"the task has no function {name}; add it")
    for name in get_type_hints(Config):
        if isinstance(number := getattr(cfg, name), int | float):
            require(0 <= number < math.inf, f"{flag(name)} must be 0 or more, not {number}")
            require(number > 0 or not re.fullmatch(POSITIVE, name), f"{flag(name)} must be above 0")
            require(number < 1 or not re.fullmatch(BELOW_ONE, name), f"{flag(name)} must be below 1")
    require(cfg.val_fraction + cfg.test_fraction < 1, "--val-fraction and --test-fraction leave no rows to train on")
    require(not cfg.strategy or cfg.parallel == "ddp", f"--strategy cannot be combined with --parallel {cfg.parallel}")
    needs = {  # a setting that would have no effect is refused
        "steps": (not cfg.epochs, "no --epochs beside it"),
        "evaluate": (cfg.predict is None, "no --predict beside it"),
        "predict": (hasattr(task, "predict"), "a task with a function predict"),
        "profile": (not cfg.evaluate and cfg.predict is None, "a run that trains"),
        "optimizer": (not hasattr(task, "build_optimizer"), "a task without its own build_optimizer"),
        "schedule": (not hasattr(task, "learning_rate"), "a task without its own learning_rate"),
        "muon_lr": (cfg.optimizer == "muon", "--optimizer muon"),
        "beta2": (cfg.optimizer != "sgd", "--optimizer adamw or muon"),
        "scale_betas": (cfg.base_batch_size, "--base-batch-size"),
        "bn_batches": (cfg.ema_decay or cfg.strategy, "--ema-decay or --strategy"),
        "peak_tflops": (hasattr(task, "flops_per_row"), "a task with flops_per_row"),
        "milestones": (cfg.schedule == "step", "--schedule step"),
        "gamma": (cfg.schedule in ("step", "plateau"), "--schedule step or plateau"),
        "plateau_patience": (cfg.schedule == "plateau", "--schedule plateau"),
        "warmup_steps": (cfg.schedule != "onecycle", "another schedule than onecycle"),
        "final_lr": (cfg.final_lr <= cfg.lr and cfg.schedule != "onecycle", "to be at most --lr, and no onecycle"),
        "decay_share": (cfg.schedule == "wsd" and cfg.decay_share <= 1, "--schedule wsd, and to be at most 1"),
    }
    for name, (met, need) in needs.items():
        require(met or given.get(name) in (None, 0), f"{flag(name)} needs {need}")


# ---- Tasks, strategies and extras ----


def load_requested_files(task: str | None, given: dict, training: bool) -> dict[str, Any]:
    """The task, and the other files that the settings ask for. Each may add flags of its own."""
    files = {"task": load_file("tasks", task) if task else sys.modules[__name__]}
    asked = defaults_of(files) | given if training else given  # a trained run needs none that its defaults ask for
    if asked.get("strategy"):
        files["replicas"] = load_file("strategies", "replicas")
        files["strategy"] = load_file("strategies", asked["strategy"])
        asked = defaults_of(files) | given if training else given
    extras = {
        "init_from": asked.get("init_from"),
        "shards": asked.get("shards"),
        "schedules": asked.get("schedule") in ("cosine-step", "step", "onecycle", "plateau"),
        "zero": asked.get("parallel") == "zero",
        "cuda_graphs": asked.get("cuda_graphs"),
        "auto_micro_batch": asked.get("micro_batch_size") == "auto",
        "loader_workers": asked.get("workers"),
        "batchnorm": asked.get("bn_batches"),
        "profiling": asked.get("profile"),
        "wandb_tracker": "wandb" in asked.get("trackers", []),
    }
    return {name: load_file("extras", name) for name, wanted in extras.items() if wanted} | files


def load_file(folder: str, name: str) -> Any:
    """Import a task, strategy or extra, by its name in that folder or by its path."""
    home, by_path = Path(__file__).parent, name.endswith(".py")
    path = Path(name).resolve() if by_path else home / folder / f"{name.replace('-', '_')}.py"
    require(path.is_file(), f"there is no {path}; check the name, or copy {folder}/{path.name} from trueloop")
    sys.modules.setdefault("train", sys.modules[__name__])  # so that `import train` finds this very run
    for place in (home, path.parent) if by_path else (home,):  # so that the file can import its neighbours
        if str(place) not in sys.path:
            sys.path.append(str(place))
    module = f"{folder}.{path.stem}_file" if by_path else f"{folder}.{path.stem}"
    if by_path or module not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(module, path)
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    return sys.modules[module]


def defaults_of(files: dict[str, Any]) -> dict:
    """A strategy's override the task's, since it comes later in `files`."""
    return {name: value for file in files.values() for name, value in getattr(file, "DEFAULTS", {}).items()}


# ---- Processes ----


@contextmanager
def processes(run: Run) -> Iterator[None]:
    """At the end, all that holds a process group must go first, or gloo's threads can abort or hang the exit."""
    start_processes(run)
    with run.cleanup, run.writer:
        yield
        gather(run)
    accelerator = run.accelerator
    getattr(run.mesh, "_pg_registry", {}).clear()  # DTensor's caches keep the mesh for good
    vars(run).clear()
    accelerator.free_memory()
    while dist.is_initialized() and gc.collect():  # FSDP's cycles come apart in several rounds
        pass
    accelerator.end_training()
    accelerator.state._reset_state(reset_partial_state=True)  # so that main() can be called again


def start_processes(run: Run) -> None:
    cfg = run.cfg
    if int(os.getenv("SLURM_STEP_NUM_TASKS", "1")) > 1 and "RANK" not in os.environ:
        load_file("extras", "slurm").export_rank()
    cpu = os.getenv("ACCELERATE_USE_CPU", "").lower() == "true" or not torch.cuda.is_available()
    neighbours = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        sharing = cfg.strategy and neighbours > torch.cuda.device_count()  # a GPU, which NCCL cannot do
        join_peers(run, "gloo" if cpu or sharing else "nccl")
    # Looking for unused parameters also keeps DDP's buckets fixed, and so its sums the same after a resume.
    ddp = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    run.accelerator = accelerate.Accelerator(cpu=cpu, mixed_precision=cfg.mixed_precision, kwargs_handlers=[ddp])
    # Accelerate ignores fp16 on a CPU, and its scaler misses a fused optimizer's overflow. train_step scales instead.
    run.accelerator.native_amp, run.accelerator.scaler = cfg.mixed_precision != "no", None
    run.device = CPU if cpu else run.accelerator.device
    cfg.rank, cfg.processes = run.accelerator.process_index, run.accelerator.num_processes
    torch.set_num_threads(cfg.threads or default_threads(neighbours))
    torch.backends.cuda.matmul.allow_tf32 = True
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    log.handlers, log.propagate = [Console()] if cfg.rank == 0 else [], False
    log.setLevel(logging.DEBUG)


def join_peers(run: Run, backend: str) -> None:
    """Before Accelerate does, since after a restart it would dial the dead processes' addresses."""
    timeout = timedelta(minutes=run.cfg.timeout_minutes)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    run.group, run.writer_group = (dist.new_group(backend="gloo", timeout=timeout) for _ in range(2))


def default_threads(neighbours: int) -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):  # a scheduler may grant fewer
        cores = min(cores, len(os.sched_getaffinity(0)))
    asked = int(os.getenv("OMP_NUM_THREADS", "1"))  # the launcher sets 1 when nobody asked
    return asked if asked > 1 else max(cores // neighbours, 1)


# ---- The run folder ----


def claim_folder(run: Run) -> None:
    """Lock the run folder, and make sure that all processes see the same one."""
    marker = run.out / f".{gather(run, os.urandom(8).hex())[0]}.draft"
    if run.cfg.rank == 0:
        run.out.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(run.out / ".lock")
        with suppress(filelock.Timeout):
            run.cleanup.enter_context(lock.acquire(timeout=2))
        require(lock.is_locked, f"another run is using {run.out}; stop it, or give another --out")
        marker.touch()
    gather(run)
    require(all(gather(run, marker.exists())), f"not all machines see {run.out}; put --out on a shared file system")
    for draft in [*run.out.glob(".*.draft"), *run.out.glob("*/.*.draft")] if run.cfg.rank == 0 else []:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
    name = f"train-rank{run.cfg.rank}.log" if run.cfg.rank else "train.log"
    log.addHandler(logging.FileHandler(run.out / name, encoding="utf-8"))


def read_config(out: Path) -> dict[str, Any]:
    require((out / "config.json").is_file(), f"{out} is not a run folder; check --out")
    saved = json.loads((out / "config.json").read_text())
    require(saved.get("format_version") == 1, f"{out} has an unknown format; use the train.py that wrote it")
    return saved


def describe_run(run: Run) -> dict[str, Any]:
    """The content of config.json. The data is known by its file, its meta, its sizes and a few rows."""
    facts: list = [Path(run.cfg.data) if os.path.isfile(run.cfg.data or "") else None, run.meta]
    facts += [(name, len(split), printed(run, split)) for name, split in sorted(run.splits.items())]
    data = sorted(set(gather(run, digest(*facts))))
    require(len(data) == 1 or run.cfg.shards, "the processes loaded different data; see --shards own")
    model = digest({name: tuple(tensor.shape) for name, tensor in run.model.state_dict().items()})
    config = {"format_version": 1, "settings": run.settings, "shaping": run.shaping, "total_steps": run.total_steps}
    config["versions"] = {module.__name__: module.__version__ for module in (torch, accelerate, np)}
    return json.loads(json.dumps(config | {"data": data, "model": model}, default=str))


def printed(run: Run, split: Any) -> str:
    """The first and the last row, to the few digits on which all machines agree, without addresses or devices."""
    reseed(run.device, "printed")
    return re.sub(r"0x\w+|, device='\S+'", "", str(fetch_rows(run, split, [0, len(split) - 1]))) if len(split) else ""


def earlier_result(run: Run, config: dict[str, Any]) -> dict[str, Any] | None:
    """Refuse a folder that holds another run's work. Return the summary if this very run is already over."""
    if not list_checkpoints(run) and not (run.out / "best").exists() and not (run.out / "final").exists():
        return None
    saved, mend = read_config(run.out), "set it back, or give a new --out"
    for name in sorted(saved["shaping"].keys() & run.shaping.keys() - {"steps", "epochs", "data"}):
        before, now = saved["shaping"][name], config["shaping"][name]
        require(before == now, f"{run.out} was trained with {flag(name)} {before}, not {now}; {mend}")
    for name in ("data", "model"):
        require(saved[name] == config[name], f"the {name} changed since {run.out} was saved; {mend}")
    require(saved["total_steps"] <= run.total_steps, f"--steps and --epochs cannot shorten {run.out}; {mend}")
    path = run.out / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() and saved["total_steps"] == run.total_steps else None
    if summary and summary["status"] != "stopped":
        return summary
    require(list_checkpoints(run) or not (run.out / "final").exists(), f"{run.out} has no checkpoint to extend")
    return None


def plain_model(run: Run, folder: str) -> nn.Module:
    """A model of its own, outside DDP and FSDP, with the weights of best/ or final/."""
    model = run.task.build_model(run.cfg, run.meta)
    weights = safetensors.torch.load_file(run.out / folder / "model.safetensors")
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (weights, model.state_dict())]
    require(shapes[0] == shapes[1], f"{run.out / folder} does not fit the model; use the task that trained it")
    model.load_state_dict(weights)
    return model.eval()


def use_saved_run(run: Run) -> dict[str, Any]:
    """--evaluate and --predict, which leave the run folder as it is."""
    cfg, saved = run.cfg, read_config(run.out)["shaping"]
    for name in get_type_hints(Config).keys() & saved.keys() - {"task", "data", "batch_size", "mixed_precision"}:
        require(saved[name] == run.settings[name], f"{flag(name)} cannot change a trained run; drop it")
    cfg.meta = run.meta = json.loads((run.out / "best" / "meta.json").read_text())
    run.model = plain_model(run, "best")
    if cfg.predict is not None:
        reseed(run.device, cfg.seed, "predict")
        if cfg.rank == 0:
            with torch.no_grad(), run.accelerator.autocast():
                run.task.predict(run.model.to(run.device), cfg, run.meta)
        return {}
    if cfg.data != saved["data"]:  # new data is scored whole
        cfg.new_data, cfg.val_fraction, cfg.test_fraction = True, 0, 0
    prepare_data(run)
    if list(run.splits) == ["train"]:
        require(cfg.new_data, f"{run.out} held no rows out; give --data to score")
        run.splits = {"test": run.splits["train"]}
    prepare_model(run)
    for name in [name for name in run.files if name in ("cuda_graphs", "auto_micro_batch")]:
        run.files[name].attach(run)
    scores, _ = score_best(run)
    log.info(json.dumps(scores, indent=2))
    return scores


# ---- A whole run ----


def main(argv: list[str]) -> dict[str, Any]:
    """A whole run. Returns its summary, or under --evaluate its scores."""
    run = read_settings(argv)
    cfg = run.cfg
    with processes(run):
        if cfg.evaluate or cfg.predict is not None:
            return use_saved_run(run)
        claim_folder(run)
        prepare_data(run)
        plan_run(run)
        reseed(run.device, cfg.seed, "model")
        run.model = run.task.build_model(cfg, run.meta)
        config = describe_run(run)
        if summary := earlier_result(run, config):
            log.info("this run is already over; a new --out trains it again")
        else:
            start_training(run, config)
            with tqdm(total=run.total_steps, initial=run.progress.step, disable=cfg.rank > 0 or None) as bar:
                status = train(run, bar)
            summary = conclude(run, status)
        log.info(f"{summary['status']} at step {summary['step']}  {format_scores(summary)}")
        log.info("the same command continues it" if summary["status"] == "stopped" else f"the files are in {run.out}")
        return summary


def command_line() -> None:
    """Run `main`, and turn a refusal into one `error:` line."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a sample may hold any character
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:  # before training began, so there is nothing to save
        os._exit(130)
    except Exception as error:
        rank, message = os.getenv("RANK", "0"), " ".join(str(error).split()) or repr(error)
        log.debug("the run failed", exc_info=True)  # to the log file
        time.sleep(0 if rank == "0" else 3)  # if rank 0 fails too, the launcher ends us before we repeat its error
        if re.search(r"gloo/transport|Connection (closed|reset)|pair closure|Timed out waiting", message):
            message = f"another process died, or was silent for --timeout-minutes; see its log. {message}"
        elif not isinstance(error, ValueError | OSError | ImportError):
            traceback.print_exc()
        where = "" if os.getenv("WORLD_SIZE", "1") == "1" else f"rank {rank}: "
        print(f"error: {where}{message}", file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit would wait for processes that may never answer


if __name__ == "__main__":
    command_line()
