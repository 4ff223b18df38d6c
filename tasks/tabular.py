"""Predict one column of a table from the others: classification or regression.

The model is TabM (Gorishniy et al., 2025): an ensemble of MLPs that share their hidden layers.

python train.py --task tabular --data penguins.csv --target species --out runs/penguins
python train.py --predict new_penguins.csv --out runs/penguins
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trueloop import classification
from trueloop.messages import require
from trueloop.rules.tables import TableRules
from trueloop.tables.features import (
    bin_edges,
    choose_columns,
    encode_columns,
    input_keys,
    number_width,
    plan_columns,
    value_edges,
)
from trueloop.tables.frames import from_frame
from trueloop.tables.groups import find_group
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import (
    Table,
    TableOptions,
    data_facts,
    read_sources,
    read_table,
    split_rows,
    without_hidden_splits,
)
from trueloop.tables.target import encode_target, is_numbered, plan_target, with_targets
from trueloop.tasklib.warm_start import check_start, fitting_the_start

BIN_WIDTH = 12  # of a number's embedding
MOST_BINNED_NUMBERS = 100  # past this, the embeddings would cost many times the rest of the model
MOST_ENSEMBLE_CLASSES = 1000  # likewise for the members' heads
ROWS_FOR_FINE_BINS = 1000  # with fewer, a bin holds so few rows that it learns their noise
ROWS_A_COLUMN_FOR_WAVES = 1000  # with fewer, the waves fit noise
ROWS_FOR_FEWER_EPOCHS = 16_384  # with fewer, half the epochs would be under a thousand updates
LEAST_UPDATES_AN_EPOCH = 16
LEAST_BATCH_SIZE = 64
PREDICT_ROWS = 1024


@dataclass
class Options(TableOptions):
    target: str = ""  # the column to predict
    problem: Literal["auto", "classification", "regression"] = "auto"  # auto: by the target's values
    ignore: list[str] | None = None  # columns to leave out
    categorical: list[str] | None = None  # columns to take as categories, whatever they look like
    numeric: list[str] | None = None  # columns to take as numbers, whatever they look like
    width: int = 128  # units in a hidden layer
    layers: int = 3  # hidden layers; 0 gives a linear model
    members: int | None = None  # of the ensemble; 1 gives a plain MLP (default: 8, or 1 past 1,000 classes)
    bins: int | None = None  # linear pieces for each number (default: 48; 4 under 1,000 rows; 0 past 100 numbers)
    dropout: float = 0.0  # after each hidden layer
    label_smoothing: float = 0.0  # in training only; it pulls the probabilities toward even, away from the true rates
    frequencies: int | None = None  # sine waves for each number (default: 0, or 8 for a plain MLP with many rows)


DEFAULTS = {
    "epochs": 30,
    "batch_size": 256,
    "lr": 0.015,
    "weight_decay": 0.03,
    "warmup_steps": 0.05,
    "beta2": 0.95,
    "probe_rows": 8192,
}
MAY_CHANGE = {"predictions"}


class Rows:
    """Tensors with a row each; a batch is one indexing operation."""

    def __init__(self, *tensors: Tensor):
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return self[torch.as_tensor(indices)]


def load_data(cfg: Any) -> tuple[dict[str, Rows], dict]:
    check_start(cfg, needs="columns target", kept="target problem ignore categorical numeric bins")
    with fitting_the_start(cfg):
        tables, meta = reuse_plan(cfg) if cfg.meta else make_plan(cfg)
        splits = {
            split: Rows(*encode_columns(table, meta["columns"], cfg, split), encode_target(table, meta, cfg))
            for split, table in tables.items()
        }
    if not cfg.meta:
        meta |= plan_bins(splits["train"].tensors[0], cfg)
    return splits, meta


def make_plan(cfg: Any) -> tuple[dict[str, Table], dict]:
    """The splits, and how their columns become tensors. Scalers and categories come from the training rows."""
    sources = read_sources(cfg, [cfg.target])
    target = sources["train"].find(cfg.target, "--target")
    numbered = is_numbered(sources["train"], target, cfg)
    sources = rows_with_targets(sources, target, numbered, cfg)
    whole = sources["train"]
    group = find_group(whole, cfg)
    # The split needs the inputs, to tell copies. Older runs chose them after it.
    chosen = choose_columns(whole, whole, target, cfg, group) if TableRules.of(cfg).held_out_rows_are_new else []
    tables = split_rows(sources, cfg, partial(input_keys, plans=chosen, cfg=cfg), group)
    meta = {"target": target, "numbered": numbered, **plan_target(tables, target, numbered, cfg)}
    meta |= {"columns": plan_columns(tables["train"], whole, target, cfg, chosen), "rows": len(tables["train"])}
    return tables, meta | data_facts(tables, cfg)


def reuse_plan(cfg: Any) -> tuple[dict[str, Table], dict]:
    """For --evaluate and --init-from: the weights only make sense with the plan that they were fitted to."""
    meta = cfg.meta
    inputs = [plan["name"] for plan in meta["columns"]]
    sources = rows_with_targets(read_sources(cfg, [*inputs, meta["target"]]), meta["target"], meta["numbered"], cfg)
    group = find_group(sources["train"], cfg, [*inputs, meta["target"]])
    tables = split_rows(sources, cfg, partial(input_keys, plans=meta["columns"], cfg=cfg), group)
    return tables, meta | data_facts(tables, cfg) | {"later_rows": len(tables["train"])}


def rows_with_targets(sources: dict[str, Table], target: str, numbered: bool, cfg: Any) -> dict[str, Table]:
    sources = without_hidden_splits(sources, [target], cfg)
    return {split: with_targets(table, target, numbered) for split, table in sources.items()}


def defaults_for(cfg: Any, meta: dict) -> dict[str, Any]:
    # The cross-entropy punishes a few sure mistakes so hard that it picks weights that have not learned enough.
    defaults: dict[str, Any] = {"monitor": "val/brier"} if "labels" in meta else {}
    rows = meta.get("later_rows", meta["rows"])  # in a warm start, "rows" are those that shaped the model
    batch_size = 2 ** int(math.log2(max(rows / LEAST_UPDATES_AN_EPOCH, LEAST_BATCH_SIZE)))
    if batch_size < cfg.batch_size and "batch_size" not in cfg.given:  # or a small table would get too few updates
        lr = round(cfg.lr * math.sqrt(batch_size / cfg.batch_size), 5)
        defaults |= {"batch_size": batch_size, "lr": lr, "epochs": 2 * DEFAULTS["epochs"]}
    is_binary = len(meta.get("labels", [])) == 2
    if is_binary and rows >= ROWS_FOR_FEWER_EPOCHS and TableRules.of(cfg).two_classes_train_shorter:
        # One bit a row is soon learned by heart, and the best weights would be those of a rate that is still high.
        defaults["epochs"] = DEFAULTS["epochs"] // 2
    return defaults


def plan_bins(numbers: Tensor, cfg: Any) -> dict:
    bins = cfg.bins
    if bins is None:
        by_rows = 48 if len(numbers) >= ROWS_FOR_FINE_BINS else 4
        bins = by_rows if numbers.size(1) <= MOST_BINNED_NUMBERS else 0
    require(bins >= 0, "--bins must be 0 or more")
    edges = value_edges if TableRules.of(cfg).a_value_takes_one_bin else bin_edges
    return {"edges": edges(numbers, bins)} if bins else {}


class PiecewiseLinear(nn.Module):
    """Embeds each number by a function that may bend at its quantiles, and so can follow steps as trees do."""

    def __init__(self, edges: Tensor):
        super().__init__()
        numbers = len(edges)
        widths = edges.diff(dim=1)
        self.starts = nn.Buffer(edges[:, :-1].clone())
        self.slopes = nn.Buffer(torch.where(widths > 0, 1 / widths, 0))  # a repeated value leaves empty bins
        self.pieces = nn.Parameter(torch.zeros(*widths.shape, BIN_WIDTH))  # it starts as a straight line
        self.weight = nn.Parameter(uniform(numbers, BIN_WIDTH, fan_in=BIN_WIDTH))
        self.bias = nn.Parameter(uniform(numbers, BIN_WIDTH, fan_in=BIN_WIDTH))

    def forward(self, numbers: Tensor) -> Tensor:
        numbers = numbers[..., None]
        filled = ((numbers - self.starts) * self.slopes).clamp(0, 1)  # how much of each bin lies below the number
        bends = torch.einsum("rnb,nbw->rnw", filled, self.pieces)
        return (bends + numbers * self.weight + self.bias).flatten(1)


class Ensemble(nn.Module):
    """Each member scales the inputs in its own way and has its own head. The layers between are shared."""

    def __init__(self, members: int, column_widths: list[int], outputs: int, cfg: Any):
        super().__init__()
        scales = torch.randn(members, len(column_widths))
        self.scales = nn.Parameter(scales.repeat_interleave(torch.tensor(column_widths), dim=1))
        layers, width = hidden_layers(sum(column_widths), nn.ReLU, cfg)
        self.shared = nn.Sequential(*layers)
        self.heads = nn.Parameter(uniform(members, width, outputs, fan_in=width))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.shared(inputs * self.scales[:, None]) @ self.heads + self.bias


def uniform(*shape: int, fan_in: int) -> Tensor:
    return (2 * torch.rand(shape) - 1) / math.sqrt(fan_in)


def hidden_layers(inputs: int, activation: type[nn.Module], cfg: Any) -> tuple[list[nn.Module], int]:
    """The layers, and the width of what they give."""
    layers: list[nn.Module] = []
    for _ in range(cfg.layers):
        layers += [nn.Linear(inputs, cfg.width), activation(), nn.Dropout(cfg.dropout)]
        inputs = cfg.width
    return layers, inputs


class TableMLP(nn.Module):
    def __init__(self, cfg: Any, meta: dict):
        super().__init__()
        self.classifies = "labels" in meta
        outputs = len(meta["labels"]) if self.classifies else 1
        self.members = cfg.members or (8 if outputs <= MOST_ENSEMBLE_CLASSES else 1)
        sizes = [len(plan["categories"]) + 1 for plan in meta["columns"] if plan["kind"] == "category"]
        # Code 0, an unseen category, stays at zero: the middle of the others.
        self.embeddings = nn.ModuleList(nn.Embedding(size, min(size, 8), padding_idx=0) for size in sizes)
        for weight in self.embeddings.parameters():
            weight.data *= 0.1  # so that a category matters only once the data says so
        numbers = sum(map(number_width, meta["columns"]))
        self.bins = PiecewiseLinear(torch.tensor(meta["edges"])) if meta.get("edges") else None
        # Learned waves are another way to follow sharp steps (Gorishniy et al., 2022).
        waves = cfg.frequencies
        if waves is None:
            plenty = meta["rows"] >= ROWS_A_COLUMN_FOR_WAVES * len(meta["columns"])
            waves = 8 if plenty and self.members == 1 and not self.bins else 0
        self.frequencies = nn.Parameter(5 * torch.randn(numbers, waves)) if numbers and waves else None
        widths = [BIN_WIDTH if self.bins else 1] * numbers + [min(size, 8) for size in sizes] + [waves] * 2 * numbers
        if self.members > 1:
            self.mlp: nn.Module = Ensemble(self.members, widths, outputs, cfg)
        else:
            layers, width = hidden_layers(sum(widths), nn.SiLU, cfg)
            self.mlp = nn.Sequential(*layers, nn.Linear(width, outputs))

    def each_member(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """The outputs of all members, one after the other: (members x rows, outputs)."""
        inputs = [self.bins(numbers) if self.bins else numbers]
        inputs += [embedding(codes[:, index]) for index, embedding in enumerate(self.embeddings)]
        if self.frequencies is not None:
            angles = (numbers[..., None] * self.frequencies).flatten(1)
            inputs += [angles.sin(), angles.cos()]
        return self.mlp(torch.cat(inputs, dim=1)).flatten(0, -2).float()

    def combine(self, outputs: Tensor) -> Tensor:
        """The members' mean: of their numbers, or of their probabilities, as logits."""
        if self.members == 1:
            return outputs
        outputs = outputs.unflatten(0, (self.members, -1))
        return outputs.log_softmax(-1).logsumexp(0) if self.classifies else outputs.mean(0)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        return self.combine(self.each_member(numbers, codes))


def build_model(cfg: Any, meta: dict) -> nn.Module:
    require(cfg.width >= 1 and (cfg.members is None or cfg.members >= 1), "--width and --members must be 1 or more")
    require(min(cfg.layers, cfg.frequencies or 0) >= 0, "--layers and --frequencies must be 0 or more")
    for share in (cfg.dropout, cfg.label_smoothing):
        require(0 <= share < 1, "--dropout and --label-smoothing must be at least 0 and below 1")
    return TableMLP(cfg, meta)


def run_batch(model: TableMLP, batch: tuple[Tensor, ...], cfg: Any) -> dict[str, Any]:
    numbers, codes, targets = batch
    if model.training:
        return training_pairs(model, model.each_member(numbers, codes), targets, cfg)
    outputs = model(numbers, codes)
    if model.classifies:
        pairs = classification.classification_pairs(outputs, targets) | classification.brier_pair(outputs, targets)
        return pairs | classification.auc_rows(outputs, targets)
    return {"loss": ((outputs[:, 0] - targets).square().sum(), len(targets))}


def training_pairs(model: TableMLP, outputs: Tensor, targets: Tensor, cfg: Any) -> dict[str, tuple[Tensor, int]]:
    """Each member is fitted on its own: fitted as a mean, they would make up for each other and act as one."""
    rows = len(targets)
    repeated = targets.repeat(model.members)
    if not model.classifies:
        return {"loss": ((outputs[:, 0] - repeated).square().sum() / model.members, rows)}
    loss = F.cross_entropy(outputs, repeated, reduction="sum", label_smoothing=cfg.label_smoothing)
    right = model.combine(outputs.detach()).argmax(-1) == targets
    return {"loss": (loss / model.members, rows), "accuracy": (right.sum(), rows)}


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    if "labels" in meta:
        return classification.classification_metrics(totals)
    squares, rows = totals["loss"]
    return {"rmse": meta["std"] * (squares / rows) ** 0.5}


def preview(model: TableMLP, batch: Any, totals: dict, cfg: Any, meta: dict) -> dict[str, str | Tensor]:
    if "labels" in meta:
        return classification.confusion_preview(totals, meta["labels"])
    numbers, codes, targets = (tensor[:10] for tensor in batch)
    pairs = torch.stack([targets, model(numbers, codes)[:, 0]], dim=1).cpu().double() * meta["std"] + meta["mean"]
    rows = [f"{true:12.6g} {guess:12.6g}" for true, guess in pairs.tolist()]
    return {"examples": "\n".join([f"{'true':>12} {'predicted':>12}", *rows])}


def infer(model: TableMLP, inputs: pd.DataFrame, cfg: Any, meta: dict) -> pd.DataFrame:
    """The prediction for each row, under the same index. A classifier adds its probabilities."""
    inputs = pd.DataFrame(inputs)
    answers = pd.DataFrame(answer(model, from_frame(inputs, cfg), cfg, meta), index=inputs.index)
    if "labels" in meta:
        answers["prediction"] = classification.as_values(answers["prediction"].tolist(), meta["labels"])
    return answers


def predict(model: TableMLP, cfg: Any, meta: dict) -> None:
    table = read_table(cfg.predict, cfg, [plan["name"] for plan in meta["columns"]])
    write_predictions(cfg, answer(model, table, cfg, meta), table)


def answer(model: TableMLP, table: Table, cfg: Any, meta: dict) -> dict[str, Any]:
    rows = Rows(*encode_columns(table, meta["columns"], cfg, table.source))
    device = next(model.parameters()).device
    batches = (rows[start : start + PREDICT_ROWS] for start in range(0, len(rows), PREDICT_ROWS))
    outputs = (model(numbers.to(device), codes.to(device)).cpu() for numbers, codes in batches)
    if "labels" in meta:
        return classification.probability_columns(outputs, meta["labels"])
    return {"prediction": torch.cat(list(outputs))[:, 0].double().numpy() * meta["std"] + meta["mean"]}
