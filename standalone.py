"""Train a model, with the same gradient on any number of processes and the same bits after any interruption.

    accelerate launch standalone.py                                # a small GPT on Python's own source
    accelerate launch standalone.py --data book.txt --out runs/a   # on your text; repeat it to resume

This file needs no trueloop package. To train something else, replace the section marked "Edit here".
"""

import argparse
import csv
import gc
import hashlib
import math
import os
import random
import signal
import sys
import zlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.nn  # imported later, it would keep gloo's threads alive at the exit
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange


@dataclass
class Config:
    """Each field is a flag. Those in MAY_CHANGE leave the result alone."""

    data: str = argparse.__file__  # a text file
    seed: int = 0
    steps: int = 300
    batch_size: int = 32  # rows an update, over all processes
    mixed_precision: str = "no"  # or bf16, or on a GPU fp16
    optimizer: str = "adamw"  # or sgd
    lr: float = 3e-3
    warmup_steps: int = 20
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    context: int = 64
    layers: int = 4
    width: int = 128
    heads: int = 4

    out: str = "runs/standalone"  # the run folder
    gradient_accumulation_steps: int = 1  # micro-batches into which each process cuts its share
    log_every: int = 10
    eval_every: int = 100
    checkpoint_every: int = 100
    stop_at: int = -1  # save and exit at this update


MAY_CHANGE = {"data", "out", "gradient_accumulation_steps", "log_every", "eval_every", "checkpoint_every", "stop_at"}


# ==== Edit here: the task. ============================================================================================


def load_data(cfg: Config) -> dict:
    tokens = torch.tensor(list(Path(cfg.data).read_bytes()))
    require(len(tokens) > 3 * cfg.context, f"{cfg.data} is too short; give more text, or a smaller --context")
    windows = tokens.unfold(0, cfg.context + 1, cfg.context)
    held_out = max(len(windows) // 50, 1)
    train, val, test = windows.split([len(windows) - 2 * held_out, held_out, held_out])
    splits = {"train": train, "val": val, "test": test}
    return {name: TensorDataset(rows[:, :-1], rows[:, 1:]) for name, rows in splits.items()}


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.qkv = nn.Linear(cfg.width, 3 * cfg.width, bias=False)
        self.mix = nn.Linear(cfg.width, cfg.width, bias=False)
        self.up = nn.Linear(cfg.width, 4 * cfg.width, bias=False)
        self.down = nn.Linear(4 * cfg.width, cfg.width, bias=False)
        nn.init.zeros_(self.mix.weight)  # each block starts as the identity
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qk, v = self.qkv(norm(x)).unflatten(-1, (3 * self.heads, -1)).split(2 * self.heads, dim=2)
        left, right = norm(qk).chunk(2, dim=-1)
        qk = torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)  # rotary positions
        q, k = qk.to(v.dtype).transpose(1, 2).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(norm(x)).relu().square())


class GPT(nn.Module):
    def __init__(self, cfg: Config, vocabulary: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, cfg.width)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.head = nn.Linear(cfg.width, vocabulary, bias=False)
        angles = torch.arange(cfg.context)[:, None, None] * torch.logspace(0, -3, cfg.width // cfg.heads // 2)
        self.rotation = nn.Buffer(torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, *self.rotation[:, : tokens.size(1)])
        return self.head(norm(x))


def build_model(cfg: Config) -> nn.Module:
    return GPT(cfg)


def run_batch(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """The sum of the losses and their count, never a mean."""
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum"), (targets >= 0).sum()


# ==== End of the task. ================================================================================================


def require(condition: Any, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def reseed(*place: Any) -> None:
    """Noise follows from the place in the run, so no generator's state needs saving."""
    seed = zlib.crc32(repr(place).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def micro_batches(accelerator: Accelerator, split: Any, rows: np.ndarray) -> list[tuple[Any, bool]]:
    """This process's share of the rows, and whether each part counts. An empty one borrows a row, and does not."""
    share = np.array_split(rows, accelerator.num_processes)[accelerator.process_index]
    parts = np.array_split(share, accelerator.gradient_accumulation_steps)
    batches = [default_collate([split[row] for row in part.tolist() or [rows[0]]]) for part in parts]
    return [
        (send_to_device(batch, accelerator.device), len(part) > 0) for batch, part in zip(batches, parts, strict=True)
    ]


@torch.no_grad()
def probe(accelerator: Accelerator, model: nn.Module, split: Any, cfg: Config) -> float:
    """The loss of a split, with each row counted once."""
    model.eval()
    totals = torch.zeros(2, device=accelerator.device)
    for rows in np.split(np.arange(len(split)), range(cfg.batch_size, len(split), cfg.batch_size)):
        for batch, counts in micro_batches(accelerator, split, rows):
            totals += torch.stack(run_batch(model, batch)) * counts
    model.train()
    loss, count = accelerator.reduce(totals, "sum")
    return float(loss / count)


def save(path: Path, value: Any) -> None:
    """Whole or not at all."""
    if PartialState().is_main_process:
        with path.with_suffix(".draft").open("wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file)
        path.with_suffix(".draft").replace(path)


def plain_weights(model: nn.Module) -> dict:
    """Without the `module.` that DDP puts before each name, so that any layout loads them."""
    prefix = "module." if isinstance(model, nn.parallel.DistributedDataParallel) else ""
    return {name.replace("_orig_mod.", "").removeprefix(prefix): value for name, value in model.state_dict().items()}


def load_checkpoint(out: Path, settings: dict) -> dict:
    """Empty for a new run. A folder of other settings, or of other files, is refused."""
    if not (out / "checkpoint.pt").exists():
        require(
            not any((out / name).exists() for name in ("best.pt", "history.csv")), f"{out} is in use; give a new --out"
        )
        return {}
    saved = torch.load(out / "checkpoint.pt", map_location="cpu", weights_only=True)
    for name, value in settings.items():
        before = saved["settings"].get(name)
        require(
            before == value,
            f"{out} was trained with --{name.replace('_', '-')} {before}, not {value}; give a new --out",
        )
    return saved


def train(accelerator: Accelerator, cfg: Config) -> None:
    out, splits = Path(cfg.out), load_data(cfg)
    out.mkdir(parents=True, exist_ok=True)
    settings = {name: value for name, value in asdict(cfg).items() if name not in MAY_CHANGE}
    settings["data"] = "of SHA-256 " + hashlib.sha256(Path(cfg.data).read_bytes()).hexdigest()[:16]
    saved = load_checkpoint(out, settings)
    step, best, history = saved.get("step", 0), saved.get("best", math.inf), saved.get("history", [])
    reseed(cfg.seed, "model")
    model = build_model(cfg).to(accelerator.device)
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[cfg.optimizer]
    optimizer = kind(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay)
    state = {"optimizer": optimizer} | ({"scaler": accelerator.scaler} if accelerator.scaler else {})  # add your own
    for name, part in ({"model": model} | state).items() if saved else ():
        part.load_state_dict(saved[name])
    model, optimizer = accelerator.prepare(model, optimizer)
    board = accelerator.is_main_process and SummaryWriter(out / "tensorboard", purge_step=step + 1)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))

    def log(name: str, value: float) -> None:
        history.append((step, name, value))
        if board:
            board.add_scalar(name, value, step)

    def save_checkpoint() -> None:
        parts = {name: part.state_dict() for name, part in state.items()} | {"model": plain_weights(model)}
        save(out / "checkpoint.pt", parts | {"settings": settings, "step": step, "best": best, "history": history})
        if accelerator.is_main_process:
            with (out / "history.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("step", "name", "value"), *history])

    accelerator.wait_for_everyone()  # all have read the folder
    save_checkpoint()
    for _ in trange(step, cfg.steps, disable=None if accelerator.is_main_process else True):
        # One update. Its rows and its noise follow from the seed and the step.
        epoch, index = divmod(step, math.ceil(len(splits["train"]) / cfg.batch_size))
        order = np.random.default_rng([cfg.seed, epoch]).permutation(len(splits["train"]))
        reseed(cfg.seed, "train", step, accelerator.process_index)
        totals = torch.zeros(2, device=accelerator.device)
        for batch, counts in micro_batches(
            accelerator, splits["train"], order[index * cfg.batch_size :][: cfg.batch_size]
        ):
            with accelerator.accumulate(model):
                loss, count = run_batch(model, batch)
                accelerator.backward(loss * counts)
            totals += torch.stack([loss.detach(), count]) * counts

        # Accelerate has averaged the sums over micro-batches and processes. Divide by the count, averaged likewise.
        loss, count = accelerator.reduce(totals, "mean") / cfg.gradient_accumulation_steps
        torch._foreach_div_([weight.grad for weight in model.parameters() if weight.grad is not None], count)
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), cfg.clip_norm or math.inf)
        decayed = (step - cfg.warmup_steps) / max(cfg.steps - cfg.warmup_steps, 1)
        height = step / cfg.warmup_steps if step < cfg.warmup_steps else (1 + math.cos(math.pi * decayed)) / 2
        optimizer.param_groups[0]["lr"] = cfg.lr * height
        if accelerator.scaler or grad_norm.isfinite():  # fp16's scaler skips an overflow itself
            optimizer.step()
        optimizer.zero_grad()
        step += 1

        if step % cfg.log_every == 0:
            log("train/loss", float(loss / count))
        if step % cfg.eval_every == 0 or step == cfg.steps:
            val, test = (probe(accelerator, model, splits[name], cfg) for name in ("val", "test"))
            log("val/loss", val)
            log("test/loss", test)
            accelerator.print(f"step {step}/{cfg.steps}  val/loss {val:.4f}  test/loss {test:.4f}")
            if val < best:  # test rows select nothing
                best = val
                save(out / "best.pt", plain_weights(model))
        stopping = step == cfg.stop_at or accelerator.reduce(torch.tensor(len(signals), device=accelerator.device))
        if stopping or step % cfg.checkpoint_every == 0 or step == cfg.steps:
            save_checkpoint()
        if stopping:
            break
    if board:
        board.close()
    accelerator.print(f"{out} stands at step {step} of {cfg.steps}; its best val/loss is {best:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Config):
        parser.add_argument("--" + field.name.replace("_", "-"), type=type(field.default), default=field.default)
    cfg = Config(**vars(parser.parse_args()))
    require(Path(cfg.data).is_file(), f"there is no file {cfg.data}; check --data")
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True)  # fixed buckets: the same sums after a resume
    processes = int(os.getenv("WORLD_SIZE", "1"))
    if processes == 1:
        os.environ.pop("LOCAL_RANK", None)  # or Accelerate starts a process group, for which Windows has no NCCL
    device = torch.accelerator.current_accelerator(check_available=True)
    on_cpu = device is None or (device.type == "mps" and processes > 1)  # Apple's GPU has no collectives
    accelerator = Accelerator(cpu=on_cpu, mixed_precision=cfg.mixed_precision, kwargs_handlers=[ddp])
    require(accelerator.num_processes == processes, f"processes on {device} cannot work together; start one")
    accelerator.gradient_accumulation_steps = cfg.gradient_accumulation_steps
    train(accelerator, cfg)
    accelerator.free_memory()  # DDP must go before its process group
    gc.collect()
    accelerator.end_training()
