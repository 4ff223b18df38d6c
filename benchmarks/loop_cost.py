"""What an update costs in train.py, Hugging Face's Trainer and Lightning, against a bare torch loop.

All run in turn in this process. Each is timed from its first probe or update to its last checkpoint, with
its default logging and checkpoints, and all fetch a batch by one indexing of a tensor.

The MLP is 64-128-10, in batches of 64. The bare loop has fused AdamW and clipping. train.py also runs its default
probes, while the peers evaluate nothing. It also takes turns of 100 updates with the bare loop, so drift hits both.
What it adds lies in many small parts: seeding, dividing by the count, deciding a skip on the device, a second group of
weights that does not decay, and the history. The default GPT runs on all cores, with its probes and checkpoints.

The MLP is also timed as a whole command, from Python's start to its exit: 20,000 updates, in epochs of 100 batches.
"""

import argparse
import contextlib
import io
import itertools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import bare_loop
import mlp_task
import torch
import torch.nn.functional as F
from measuring import BENCHMARKS, TRAIN, print_machine, print_table, ratios, spread, timed

import train
from trueloop import RunFolder
from trueloop.cli.heap import keep_freed_memory
from trueloop.config.resolve import resolve
from trueloop.optim.building import default_optimizer

MLP_STEPS, PEER_STEPS = 10_000, 3_000
COMMAND_STEPS, COMMAND_ROWS = 20_000, 6_400
TURN = 100


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bare_mlp(_: str) -> float:
    loop = bare_loop.for_mlp(64_000)
    return seconds_of(lambda: loop(64_000, MLP_STEPS)) / MLP_STEPS


def bare_gpt(_: str) -> float:
    """The default model, data and optimizer."""
    cfg: Any = resolve([], train.Config)[1]
    splits, meta = train.load_data(cfg)
    model, data = train.build_model(cfg, meta), splits["train"]

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        inputs, targets = data.__getitems__(rows.tolist())
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    optimizer = default_optimizer(model, cfg)
    seconds = seconds_of(lambda: bare_loop.train(model, optimizer, loss_of, cfg.batch_size, len(data), cfg.steps))
    return seconds / cfg.steps


def trueloop(out: str, *flags: str) -> float:
    start, save_final, times = RunFolder.start, RunFolder.save_final, []

    def started(folder: RunFolder, history: Any) -> None:
        start(folder, history)
        times.append(time.perf_counter())

    def ended(folder: RunFolder, weight_sets: dict) -> dict:
        times.append(time.perf_counter())
        return save_final(folder, weight_sets)

    with patch.multiple(RunFolder, start=started, save_final=ended):
        steps = train.main(["--out", out, *flags])["step"]
    return (times[1] - times[0]) / steps


def trueloop_mlp(out: str) -> float:
    return trueloop(out, "--task", str(BENCHMARKS / "mlp_task.py"), "--steps", str(MLP_STEPS), "--threads", "1")


def in_short_turns(out: str) -> float:
    """trueloop's cost over the bare loop's, where each runs 100 updates in turn, so that drift hits both."""
    loop = bare_loop.for_mlp(64_000)
    accumulate, updates, bare = train.accumulate_gradients, itertools.count(), []

    def take_turns(*arguments: Any) -> Any:
        if next(updates) % TURN == TURN // 2:
            bare.append(seconds_of(lambda: loop(64 * TURN, TURN)) / TURN)
        return accumulate(*arguments)

    with patch.object(train, "accumulate_gradients", take_turns):
        both = trueloop_mlp(out)
    return both / statistics.mean(bare) - 1


def bare_command(_: str) -> float:
    return timed([sys.executable, BENCHMARKS / "bare_loop.py", COMMAND_ROWS, COMMAND_STEPS])[0] / COMMAND_STEPS


def trueloop_command(out: str) -> float:
    flags = ["--task", BENCHMARKS / "mlp_task.py", "--rows", COMMAND_ROWS, "--steps", COMMAND_STEPS, "--threads", 1]
    return timed([sys.executable, TRAIN, *flags, "--out", out])[0] / COMMAND_STEPS


def ready(batch: Any) -> Any:
    """A collate for batches that need none."""
    return batch


def hugging_face(out: str) -> float:
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = mlp_task.build_model(None, {})

        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": F.cross_entropy(self.layers(inputs), labels)}

    options: dict[str, Any] = {"optim": "adamw_torch_fused", "use_cpu": True, "remove_unused_columns": False}
    arguments = TrainingArguments(out, max_steps=PEER_STEPS, per_device_train_batch_size=64, **options)
    trainer = Trainer(Model(), arguments, data_collator=ready, train_dataset=mlp_task.random_rows(64_000))
    seconds = seconds_of(trainer.train)
    trainer.accelerator.state._reset_state(reset_partial_state=True)
    return seconds / PEER_STEPS


def lightning(out: str) -> float:
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = mlp_task.build_model(None, {})

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            loss = F.cross_entropy(self.layers(batch["inputs"]), batch["labels"])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)

    rows: Any = mlp_task.random_rows(64_000)
    loader = torch.utils.data.DataLoader(rows, 64, shuffle=True, collate_fn=ready)
    trainer = Trainer(accelerator="cpu", max_steps=PEER_STEPS, gradient_clip_val=1.0, default_root_dir=out)
    return seconds_of(lambda: trainer.fit(Model(), loader)) / PEER_STEPS


def compare(title: str, contenders: dict[str, Callable[[str], float]], rounds: int, threads: int) -> None:
    costs: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            torch.set_num_threads(threads)
            quiet = io.StringIO()
            with (
                tempfile.TemporaryDirectory() as out,
                contextlib.redirect_stdout(quiet),
                contextlib.redirect_stderr(quiet),
            ):
                costs[name].append(1e6 * contender(out))
    rows = [[name, spread(cost, 0), spread(ratios(cost, costs["bare loop"]), 3)] for name, cost in costs.items()]
    print_table([title, "µs an update", "Against the bare loop"], rows)


def report_short_turns(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = [in_short_turns(f"{folder}/{number}") for number in range(rounds)]
    print(f"In turns of {TURN} updates, trueloop costs {spread(found, 3)} times the bare loop\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=["mlp", "command", "gpt"], default=["mlp", "command", "gpt"])
    args, threads = parser.parse_args(), torch.get_num_threads()
    print_machine("transformers", "lightning")
    keep_freed_memory()  # for all contenders, since trueloop would do it for the whole process
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if "mlp" in args.models:
        peers = {"Hugging Face Trainer": hugging_face, "Lightning": lightning}
        compare("MLP, one thread", {"bare loop": bare_mlp, "trueloop": trueloop_mlp, **peers}, args.rounds, 1)
        report_short_turns(args.rounds)
    if "command" in args.models:
        compare("MLP, whole command", {"bare loop": bare_command, "trueloop": trueloop_command}, args.rounds, 1)
    if "gpt" in args.models:
        compare("Default GPT, all cores", {"bare loop": bare_gpt, "trueloop": trueloop}, args.rounds, threads)


if __name__ == "__main__":
    main()
