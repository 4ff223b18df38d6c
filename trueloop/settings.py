"""The settings that train.py's `Config` inherits, in the groups of --help, and the limits that a field can state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from trueloop.messages import require


@dataclass(frozen=True)
class Limit:
    holds: Callable[[float], bool]
    wording: str


NOT_NEGATIVE = Limit(lambda number: 0 <= number < math.inf, "0 or more")
ABOVE_ZERO = Limit(lambda number: 0 < number < math.inf, "above 0")
BELOW_ONE = Limit(lambda number: number < 1, "below 1")

Count = Annotated[int, NOT_NEGATIVE]
PositiveInt = Annotated[int, ABOVE_ZERO]
Amount = Annotated[float, NOT_NEGATIVE]
Positive = Annotated[float, ABOVE_ZERO]
Share = Annotated[float, NOT_NEGATIVE, BELOW_ONE]
Factor = Annotated[float, ABOVE_ZERO, BELOW_ONE]

SECRET = "a token or a password"
Secret = Annotated[str, SECRET]  # masked in all that a run writes; it shapes nothing, and may change at any time

# Marks a flag that is newer than some users' tasks. If a task or `Config` has a field of that name, the flag is theirs,
# and ours keeps its default. So the package reads these from `cfg.invocation.common`.
YIELDS = "yields to a user's field"


@dataclass
class RarerRecipe:
    """Rarer settings that shape the result."""

    task: str | None = None  # tabular, forecast, images, classify, finetune, seq2seq or a file; default: train.py's
    init_from: str | None = None  # start from these weights: a run folder, a .safetensors or a .pt file
    branch: Annotated[str | None, YIELDS] = None  # RUN@STEP: a new run, from that run's state and settings then
    skip_rows: Annotated[list[Count] | None, YIELDS] = None  # train rows that count for nothing; no other row moves
    train_rows: Annotated[PositiveInt | None, YIELDS] = None  # train on this many rows only, to see a model overfit
    shards: Literal["own", "skewed"] | None = None  # each process has its own data, or a label-skewed part
    shuffle_buffer: Annotated[PositiveInt | None, YIELDS] = None  # shuffle a stream through this many rows
    strategy: str | None = None  # a low-communication algorithm: a name in strategies/, such as diloco, or a file
    base_batch_size: PositiveInt | None = None  # the batch size that the rates were tuned for; scales them
    scale_betas: bool = False  # let --base-batch-size scale the momentum and betas too
    clip_follows_lr: Annotated[bool | None, YIELDS] = None  # scale --clip-norm by the rate over its peak
    bn_batches: Count = 0  # re-estimate BatchNorm for averaged weights from this many batches
    schedule_unit: Literal["update", "epoch"] = "update"  # how often the rate moves after the warm-up
    milestones: list[Count] | None = None  # with --schedule step: the updates at which the rate is cut
    plateau_patience: Count = 10  # with --schedule plateau: probes without progress that pass before a cut
    cycle_momentum: Annotated[bool | None, YIELDS] = None  # onecycle: move the momentum from 0.95 to 0.85 and back
    monitor_mode: Literal["min", "max"] | None = None  # which way --monitor is better; needed unless its name tells


@dataclass
class Layout:
    """Hardware and speed."""

    # cut each process's share of --batch-size into this many micro-batches; the batch does not grow
    gradient_accumulation_steps: Annotated[PositiveInt | None, YIELDS] = None
    # most rows a forward pass, to save memory; auto finds what fits. A number keeps dropout and BatchNorm on any layout
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    parallel: Literal["ddp", "zero", "fsdp"] = "ddp"  # shard nothing, the optimizer's state, or everything
    workers: Count = 0  # loader processes for each training process
    threads: PositiveInt | None = None  # CPU threads a process; default: cores / local processes
    deterministic: bool = False  # reproducible kernels, and the same bits on any number of processes
    tf32: Annotated[bool, YIELDS] = True  # let a GPU round fp32 matrix products and convolutions to TF32
    compile: bool = False  # run the model and the loss through torch.compile
    cuda_graphs: bool = False  # replay the micro-batches and the optimizer as CUDA graphs


@dataclass
class Reporting:
    """Probes (evaluations in mid-run) and logs. Under --patience or plateau, the first two cannot change."""

    eval_every: Count | None = None  # updates between probes; default: an epoch, or a tenth of --steps; 0 = never
    probe_rows: Count = 1024  # rows that a probe scores; 0 = the whole split
    preview_every: PositiveInt = 1  # probes between the task's previews
    log_every: PositiveInt | None = None  # updates between log rows; default: a hundredth of the run, 100 at most
    trackers: list[str] | None = None  # none, or any of Accelerate's: tensorboard (default), wandb, mlflow and more
    profile: bool = False  # write a trace of a few updates to profile/ in the run folder
    peak_tflops: Amount | None = None  # of one device, for perf/mfu; known for the A100, H100 and H200


@dataclass
class Saving:
    """Checkpoints and stopping."""

    checkpoint_every: Count | None = None  # updates between checkpoints; default: a tenth of the run; 0 = off
    checkpoint_minutes: Amount = 30  # also save when the last checkpoint is this old; 0 = off
    keep: PositiveInt = 2  # how many of the newest checkpoints stay
    keep_steps: list[int] | None = None  # updates to checkpoint and to keep for good
    stop_at: Count | None = None  # checkpoint and exit at this update, leaving the schedule alone
    max_minutes: Positive | None = None  # checkpoint and exit after this long
    timeout_minutes: Positive = 30  # how long to wait for a silent process before giving up


@dataclass
class Folder:
    """The run folder, and what to do with it."""

    out: str | None = None  # the run folder; the same command resumes it; default: runs/<task>-<hash of settings>
    config: str | None = None  # a YAML file with lines such as `batch_size: 64`; flags override it
    restart: Annotated[bool, YIELDS] = False  # begin anew, and move the folder's old run to old-1/
    allow_edits: Annotated[bool, YIELDS] = False  # use the run in --out although its code was edited since
    # test the script: compare the first 6, or so many, updates in five ways
    check: Annotated[PositiveInt | bool | None, YIELDS] = None
    replay: Annotated[PositiveInt | None, YIELDS] = None  # show the rows and layers behind this update of --out
    evaluate: bool = False  # score the weights in --out on the run's held-out rows, or on all of other --data
    predict: str | None = None  # run the weights in --out on this input
    use: Annotated[Literal["best", "final", "ema"], YIELDS] = "best"  # the weights for --evaluate and --predict


@dataclass
class ShardOptions:
    """Only with --shards."""

    skew: float = 1.0  # skewed: the share of rows that is dealt by label; the rest is dealt at random


@dataclass
class WandbOptions:
    """Only with --trackers wandb."""

    wandb_project: str | None = None  # default: WANDB_PROJECT, or W&B's own choice
    wandb_name: str | None = None  # default: the run folder's name
    wandb_tags: list[str] | None = None  # tags of the W&B run
    wandb_upload: bool = False  # upload best/ as an artifact when the run is over


GROUPS = (RarerRecipe, Layout, Reporting, Saving, Folder)


@dataclass
class Settings(Folder, Saving, Reporting, Layout, RarerRecipe):
    """Beside its fields, a `cfg` has those of the task and the strategy, and what `invocation.tell` puts there."""

    def __getattr__(self, name: str) -> Any:
        frozen = name == "step" and self.cuda_graphs
        require(not frozen, "a recording would freeze cfg.step, which the task reads; drop --cuda-graphs")
        raise AttributeError(f"there is no setting {name!r}; add it to Config, or to the task's Options")
