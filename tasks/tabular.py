"""Predict one column of a table from the others, with an MLP: classification or regression.

python train.py --task tabular --data penguins.csv --target species --out runs/penguins
python train.py --predict new_penguins.csv --out runs/penguins
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trueloop import classification
from trueloop.tables.features import MOSTLY, encode_columns, number_width, plan_columns
from trueloop.tables.numeric import missing, number_share, to_numbers
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import Table, TableOptions, digest, read_sources, read_table, split_rows
from trueloop.tables.table import listing, log

MOST_NUMBERED_CLASSES = 20  # a target with more distinct whole numbers is taken for a quantity
ROWS_A_COLUMN_FOR_WAVES = 1000  # with fewer, the waves fit noise
PREDICT_ROWS = 4096


@dataclass
class Options(TableOptions):
    target: str = ""  # the column to predict
    problem: Literal["auto", "classification", "regression"] = "auto"  # auto: by the target's values
    ignore: list[str] | None = None  # columns to leave out
    categorical: list[str] | None = None  # columns to take as categories, whatever they look like
    numeric: list[str] | None = None  # columns to take as numbers, whatever they look like
    width: int = 128  # units in a hidden layer
    layers: int = 3  # hidden layers; 0 gives a linear model
    dropout: float = 0.0  # after each hidden layer
    label_smoothing: float = 0.02  # in training only; keeps a small table from giving probabilities of 1
    frequencies: int | None = None  # sine waves that encode each number (default: 8 if rows are plenty, else 0)


DEFAULTS = {
    "epochs": 30,
    "batch_size": 128,
    "lr": 6e-3,
    "weight_decay": 0.1,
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
    meta = cfg.meta
    expect = [*(plan["name"] for plan in meta["columns"]), meta["target"]] if meta else [cfg.target]
    sources = read_sources(cfg, expect)
    target = meta["target"] if meta else sources["train"].find(cfg.target, "--target")
    numbered = meta["numbered"] if meta else is_numbered(sources["train"], target, cfg)
    sources = {split: with_targets(table, target, numbered) for split, table in sources.items()}
    tables = split_rows(sources, cfg)
    meta = meta or {
        "target": target,
        "numbered": numbered,
        **plan_target(tables, target, numbered, cfg),
        "columns": plan_columns(tables["train"], sources["train"], target, cfg),
        "rows": len(tables["train"]),
        "digest": digest(tables.values()),
    }
    return {
        split: Rows(*encode_columns(table, meta["columns"], cfg, split), encode_target(table, meta, cfg))
        for split, table in tables.items()
    }, meta


def is_numbered(table: Table, target: str, cfg: Any) -> bool:
    """Whether the target holds numbers. There NA is a blank; among words it is a label."""
    if target in (table.find(name, "--categorical") for name in cfg.categorical or []):
        if cfg.problem == "regression":
            raise ValueError(f"--problem regression needs numbers; take {target!r} out of --categorical")
        return False
    share = number_share(table, target)
    many = table.frame[target].nunique() > MOST_NUMBERED_CLASSES
    return cfg.problem == "regression" or share == 1 or (cfg.problem == "auto" and share >= MOSTLY and many)


def with_targets(table: Table, target: str, numbered: bool) -> Table:
    if numbered:
        return table.without(missing(table.frame[table.find(target)]), f"no {target!r}")
    return table.without_blanks([target])


def plan_target(tables: dict[str, Table], target: str, numbered: bool, cfg: Any) -> dict:
    if numbered and cfg.problem != "classification":
        values = to_numbers(tables["train"], target, cfg, "mend it, or set --problem classification")
        few = len(np.unique(values)) <= max(2, min(MOST_NUMBERED_CLASSES, len(values) // 3))
        if cfg.problem == "regression" or not (few and (values % 1 == 0).all()):
            log.info(f"target {target!r}: regression (--problem)")
            return {"mean": float(values.mean()), "std": float(values.std()) or 1.0}
    labels = classification.label_map(label for table in tables.values() for label in table.labels(target))
    log.info(f"target {target!r}: classification (--problem) into {listing(labels)}")
    return {"labels": labels}


def encode_target(table: Table, meta: dict, cfg: Any) -> Tensor:
    if "labels" in meta:
        return classification.encode_labels(table.labels(meta["target"]), meta["labels"], table.where)
    return torch.from_numpy((to_numbers(table, meta["target"], cfg) - meta["mean"]) / meta["std"]).float()


class TableMLP(nn.Module):
    def __init__(self, cfg: Any, meta: dict):
        super().__init__()
        self.classifies = "labels" in meta
        sizes = [len(plan["categories"]) + 1 for plan in meta["columns"] if plan["kind"] == "category"]
        # Code 0, an unseen category, stays at zero: the middle of the others.
        self.embeddings = nn.ModuleList(nn.Embedding(size, min(size, 8), padding_idx=0) for size in sizes)
        for weight in self.embeddings.parameters():
            weight.data *= 0.1  # so that a category matters only once the data says so
        numbers = sum(map(number_width, meta["columns"]))
        # Learned waves let an MLP follow sharp steps, as trees do (Gorishniy et al. 2022).
        plenty = meta["rows"] >= ROWS_A_COLUMN_FOR_WAVES * len(meta["columns"])
        waves = 8 * plenty if cfg.frequencies is None else cfg.frequencies
        self.frequencies = nn.Parameter(5 * torch.randn(numbers, waves)) if numbers and waves else None
        inputs = numbers * (1 + 2 * waves) + sum(min(size, 8) for size in sizes)
        layers: list[nn.Module] = []
        for _ in range(cfg.layers):
            layers += [nn.Linear(inputs, cfg.width), nn.SiLU(), nn.Dropout(cfg.dropout)]
            inputs = cfg.width
        self.mlp = nn.Sequential(*layers, nn.Linear(inputs, len(meta["labels"]) if self.classifies else 1))

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        embedded = [embedding(codes[:, index]) for index, embedding in enumerate(self.embeddings)]
        if self.frequencies is not None:
            angles = (numbers[..., None] * self.frequencies).flatten(1)
            embedded += [angles.sin(), angles.cos()]
        return self.mlp(torch.cat([numbers, *embedded], dim=1))


def build_model(cfg: Any, meta: dict) -> nn.Module:
    if cfg.width < 1 or cfg.layers < 0 or (cfg.frequencies or 0) < 0:
        raise ValueError("--width must be 1 or more, and --layers and --frequencies 0 or more")
    if not (0 <= cfg.dropout < 1 and 0 <= cfg.label_smoothing < 1):
        raise ValueError("--dropout and --label-smoothing must be at least 0 and below 1")
    return TableMLP(cfg, meta)


def run_batch(model: TableMLP, batch: tuple[Tensor, ...], cfg: Any) -> dict[str, tuple[Tensor, int]]:
    numbers, codes, targets = batch
    outputs = model(numbers, codes)
    if model.classifies:
        return classification.classification_pairs(outputs, targets, model.training, cfg.label_smoothing)
    return {"loss": ((outputs[:, 0].float() - targets).square().sum(), len(targets))}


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


def predict(model: TableMLP, cfg: Any, meta: dict) -> None:
    table = read_table(cfg.predict, cfg, [plan["name"] for plan in meta["columns"]])
    rows = Rows(*encode_columns(table, meta["columns"], cfg, table.source))
    device = next(model.parameters()).device
    batches = (rows[start : start + PREDICT_ROWS] for start in range(0, len(rows), PREDICT_ROWS))
    outputs = torch.cat([model(numbers.to(device), codes.to(device)).cpu() for numbers, codes in batches])
    if "labels" in meta:
        columns = classification.probability_columns(outputs, meta["labels"])
    else:
        columns = {"prediction": outputs[:, 0].double().numpy() * meta["std"] + meta["mean"]}
    write_predictions(cfg, columns, table)
