"""Two cases in which a loop can be quietly wrong, run in train.py, Hugging Face's Trainer and Lightning.

Each is set up as its own docs advise. The figure is the largest difference between two sets of weights:
- accumulation: rows with 1 to 16 targets, as one batch of 8 and as four micro-batches of 2, under plain SGD;
- resume: a run with dropout, unbroken and resumed from a checkpoint inside its second epoch.
This file is also train.py's task for both.

The Trainer has a `compute_loss_func` that divides by `num_items_in_batch`. Lightning has `accumulate_grad_batches`,
`seed_everything` and torchdata's `StatefulDataLoader`; it averages the micro-batches' means, and does not restore the
generators.
"""

import contextlib
import io
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from measuring import print_machine, print_table
from safetensors.torch import load_file
from torch import Tensor, nn

import train

STEPS, BREAK, LR = 10, 6, 0.5  # an epoch has four updates
Weights = dict[str, Tensor]


@dataclass
class Options:
    dropout: float = 0.0  # on the embeddings


def make_rows() -> list[dict[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(20, (32, 17), generator=generator)
    padding = torch.arange(16) > torch.randint(16, (32, 1), generator=generator)
    labels = tokens[:, 1:].masked_fill(padding, -100)
    return [{"tokens": row[:-1], "labels": targets} for row, targets in zip(tokens, labels, strict=True)]


class Model(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(dropout), nn.Linear(8, 20))

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.layers(tokens)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def load_data(cfg: Any) -> tuple[dict[str, Any], dict]:
    return {"train": make_rows()}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return Model(cfg.dropout)


def run_batch(model: nn.Module, batch: dict[str, Tensor], cfg: Any) -> dict[str, tuple]:
    return {"loss": (summed_loss(model(batch["tokens"]), batch["labels"]), (batch["labels"] >= 0).sum())}


def trueloop(out: Path, micro: int, dropout: float, resume: bool) -> Weights:
    flags = f"--steps {STEPS} --batch-size 8 --micro-batch-size {micro} --dropout {dropout} --optimizer sgd --lr {LR}"
    flags += " --momentum 0 --weight-decay 0 --clip-norm 0 --schedule constant"
    for stop in ([BREAK] if resume else []) + [STEPS]:
        train.main(["--task", __file__, "--out", str(out), *flags.split(), "--stop-at", str(stop)])
    return load_file(out / "final/model.safetensors")


def hugging_face(out: Path, micro: int, dropout: float, resume: bool) -> Weights:
    """With a compute_loss_func that divides by num_items_in_batch."""
    from transformers import Trainer, TrainingArguments

    def loss(logits: Tensor, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
        return summed_loss(logits, labels) / num_items_in_batch

    options: dict[str, Any] = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": 8 // micro, "use_cpu": True}
    for checkpoint in [None] + ([str(out / f"checkpoint-{BREAK}")] if resume else []):
        model, arguments = Model(dropout), TrainingArguments(str(out), max_steps=STEPS, save_steps=BREAK, **options)
        trainer = Trainer(model, arguments, train_dataset=make_rows(), compute_loss_func=loss)
        trainer.train(resume_from_checkpoint=checkpoint)
    return model.state_dict()


def lightning(out: Path, micro: int, dropout: float, resume: bool) -> Weights:
    """With accumulate_grad_batches, seed_everything, and torchdata's StatefulDataLoader."""
    from lightning import LightningModule, Trainer, seed_everything
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(dropout)

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            total, count = run_batch(self.model, batch, None)["loss"]
            return total / count

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), LR)

    for checkpoint in [None] + ([out / f"step={BREAK}.ckpt"] if resume else []):
        seed_everything(0)
        module, saver = Module(), ModelCheckpoint(out, "{step}", every_n_train_steps=BREAK)
        trainer = Trainer(
            accelerator="cpu", max_steps=STEPS, accumulate_grad_batches=8 // micro, callbacks=[saver], logger=False
        )
        trainer.fit(module, StatefulDataLoader(make_rows(), micro, shuffle=True), ckpt_path=checkpoint)
    return module.state_dict()


def difference(contender: Any, one: tuple, other: tuple) -> str:
    results = []
    for case in (one, other):
        quiet = io.StringIO()
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            results.append(contender(Path(out), *case))
    return f"{max((results[0][name] - results[1][name]).abs().max() for name in results[0]):.1g}"


if __name__ == "__main__":
    print_machine("transformers", "lightning")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cases = [((8, 0, False), (2, 0, False)), ((8, 0, False), (8, 0, True)), ((8, 0.2, False), (8, 0.2, True))]
    contenders = {"trueloop": trueloop, "Hugging Face Trainer": hugging_face, "Lightning": lightning}
    rows = [[name, *(difference(contender, *case) for case in cases)] for name, contender in contenders.items()]
    print_table(["", "Accumulation", "Resume", "Resume with dropout"], rows)
