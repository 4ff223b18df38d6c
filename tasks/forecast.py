"""Forecast the next --horizon steps of every variable in a table from its last --lookback steps.

python train.py --task forecast --data ETTh1.csv --lookback 336 --horizon 96 --out runs/ett
python train.py --predict ETTh1.csv --out runs/ett
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from trueloop.charts import line_chart
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import TableOptions, digest, read_sources, read_table
from trueloop.tables.series import plan_series, read_series, split_ends
from trueloop.tables.table import fold, log, suggest
from trueloop.tables.timeline import steps_from

TRUTH, FORECAST = (0.3, 0.3, 0.3), (0.9, 0.35, 0.0)  # colors in the preview


@dataclass
class Options(TableOptions):
    lookback: int = 336  # steps that the model sees
    horizon: int = 96  # steps that it forecasts
    time: list[str] | None = None  # the column of times, or those of date and clock time (default: detected)
    variables: list[str] | None = None  # columns to forecast (default: all that hold numbers)
    weights: list[str] | None = None  # in the loss, as NAME=WEIGHT; other variables have 1
    max_rows: int = 0  # use only this many of the earliest steps of --data (0 = all)
    gaps: Literal["fill", "ignore"] = "fill"  # take missing times as blanks, or the rows as consecutive
    repeats: Literal["refuse", "mean"] = "refuse"  # what to do with rows that have the same time
    width: int = 0  # hidden units of an MLP beside the linear map (0 = none)


DEFAULTS = {
    "steps": 2000,
    "batch_size": 128,
    "lr": 1e-3,
    "weight_decay": 0.0,
    "warmup_steps": 0.05,
    "beta2": 0.95,
    "val_fraction": 0.2,
    "test_fraction": 0.2,
    "probe_rows": 8192,
}
MAY_CHANGE = {"predictions"}


class Windows:
    """(past, future) pairs whose futures lie in steps start to end. They are views: only a batch is copied."""

    def __init__(self, filled: Tensor, actual: Tensor, start: int, end: int, cfg: Any):
        start = max(start, cfg.lookback)
        self.past = filled[:, start - cfg.lookback : end - cfg.horizon].unfold(1, cfg.lookback, 1).transpose(0, 1)
        self.future = actual[:, start:end].unfold(1, cfg.horizon, 1).transpose(0, 1)

    def __len__(self) -> int:
        return len(self.future)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.past[index], self.future[index]  # each is (variables, steps)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        return self[torch.as_tensor(indices)]


def load_data(cfg: Any) -> tuple[dict[str, Windows], dict]:
    if min(cfg.lookback, cfg.horizon) < 1 or min(cfg.max_rows, cfg.width) < 0:
        raise ValueError("--lookback and --horizon must be 1 or more, and --max-rows and --width 0 or more")
    sources = read_sources(cfg, expected_columns(cfg))
    tables = {split: sources[split] for split in ("train", "val", "test") if split in sources}
    meta: dict = cfg.meta or plan_series(tables["train"], cfg)
    series, table_ends = read_series(list(tables.values()), meta, cfg)
    ends: dict[str, int] = dict(zip(tables, table_ends, strict=True))
    if 0 < cfg.max_rows < ends["train"] and not cfg.new_data:
        if len(tables) > 1:
            raise ValueError("--max-rows would leave a gap before the validation or test data; drop it")
        log.info(f"left out the last {ends['train'] - cfg.max_rows:,} steps (--max-rows)")
        ends["train"] = cfg.max_rows
    ends = split_ends(ends, cfg)
    spans = dict(zip(ends, zip([0, *ends.values()], ends.values(), strict=False), strict=True))
    for split, (start, end) in spans.items():
        check_length(f"the {split} split", end - start, cfg.horizon + max(cfg.lookback - start, 0), cfg)
        log.info(f"{split}: {end - start:,} steps, {' to '.join(spell(series.index[[start, end - 1]]))}")
    if not cfg.meta:
        meta |= fit_scalers(series.iloc[: ends["train"]])
        meta |= {"weights": parse_weights(cfg.weights or [], meta["variables"]), "digest": digest(tables.values())}
    filled, actual = standardize(series, meta)
    return {split: Windows(filled, actual, *span, cfg) for split, span in spans.items()}, meta


def spell(times: pd.Index) -> list[str]:
    return list(times.astype(str)) if isinstance(times, pd.DatetimeIndex) else [f"{time:.15g}" for time in times]


def expected_columns(cfg: Any) -> list[str]:
    return [*cfg.meta["time"], *cfg.meta["variables"]] if cfg.meta else [*(cfg.time or []), *(cfg.variables or [])]


def check_length(what: str, steps: int, needed: int, cfg: Any) -> None:
    if steps < needed:
        mend = "give it more rows" if cfg.meta else "lower them, or change --val-fraction and --test-fraction"
        raise ValueError(
            f"{what} has {steps:,} steps, but needs {needed:,} with --lookback {cfg.lookback} "
            f"and --horizon {cfg.horizon}; {mend}"
        )


def fit_scalers(train: pd.DataFrame) -> dict[str, list[float]]:
    for name in train.columns[train.isna().all()]:
        raise ValueError(f"{name!r} has no values in the training split; leave it out of --variables")
    std = train.std(ddof=0).where(train.max() > train.min(), 1.0)
    return {"mean": train.mean().tolist(), "std": std.tolist()}


def parse_weights(entries: list[str], variables: list[str]) -> list[float]:
    """A weight for each variable, scaled to a mean of 1 so that equal weights make the loss the MSE."""
    weights = dict.fromkeys(variables, 1.0)
    names = {fold(name): name for name in variables} | {name: name for name in variables}
    for entry in entries:
        name, _, number = entry.rpartition("=")
        weight = pd.to_numeric(number, errors="coerce")
        if not name or not 0 <= weight < math.inf:
            raise ValueError(f"--weights {entry}: write NAME=WEIGHT, with a weight of 0 or more")
        if fold(name) not in names:
            raise ValueError(f"--weights: {name!r} is not among the variables; {suggest(name, variables)}")
        weights[names.get(name) or names[fold(name)]] = float(weight)
    if not any(weights.values()):
        raise ValueError("--weights are all 0; give some variable a weight")
    return [weight * len(weights) / sum(weights.values()) for weight in weights.values()]


def standardize(series: pd.DataFrame, meta: dict) -> tuple[Tensor, Tensor]:
    """(variables, steps), twice: for inputs, where a blank repeats the past, and for targets, with NaN."""
    scaled = (series - meta["mean"]) / meta["std"]
    filled, actual = (np.array(each.T, np.float32, order="C") for each in (scaled.ffill().fillna(0.0), scaled))
    return torch.from_numpy(filled), torch.from_numpy(actual)


class Forecaster(nn.Module):
    """One linear map for all variables, from a window's shape to the future's; its level is carried apart."""

    weights: Tensor

    def __init__(self, cfg: Any, meta: dict):
        super().__init__()
        self.register_buffer("weights", torch.tensor(meta["weights"]))
        self.drift = nn.Parameter(torch.zeros(cfg.horizon))  # how far the level returns to the training mean
        self.linear = nn.Linear(cfg.lookback, cfg.horizon, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.mlp = None
        if cfg.width:
            self.mlp = nn.Sequential(nn.Linear(cfg.lookback, cfg.width), nn.GELU(), nn.Linear(cfg.width, cfg.horizon))

    def forward(self, past: Tensor) -> Tensor:
        level = past.mean(-1, keepdim=True)
        shape = past - level
        return level * (1 + self.drift) + self.linear(shape) + (self.mlp(shape) if self.mlp else 0)


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return Forecaster(cfg, meta)


def run_batch(model: Forecaster, batch: tuple[Tensor, Tensor], cfg: Any) -> dict[str, tuple[Tensor, Tensor]]:
    past, future = batch
    known, future = ~future.isnan(), future.nan_to_num()
    errors = (model(past).float() - future) * known
    squares, counts = errors.square().sum((0, 2)), known.sum((0, 2))  # for each variable
    pairs = {"loss": ((squares * model.weights).sum(), counts.sum())}
    if not model.training:
        naive = (past[..., -1:] - future) * known
        sums = {
            "mse": squares.sum(),
            "mae": errors.abs().sum(),
            "last_value_mse": naive.square().sum(),
            "last_value_mae": naive.abs().sum(),
            "by_variable": torch.stack([squares.double(), counts.double()]),
        }
        pairs |= {name: (total, counts.sum()) for name, total in sums.items()}
    return pairs


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    by_variable = zip(meta["variables"], *totals["by_variable"][0], strict=True)
    return {f"loss/{name}": float(squares / known) for name, squares, known in by_variable if known}


def preview(model: Forecaster, batch: tuple[Tensor, Tensor], totals: dict, cfg: Any, meta: dict) -> dict[str, Tensor]:
    """One window's forecast (orange) over the truth (grey), for the first eight variables."""
    past, future = (tensor[:1, :8] for tensor in batch)
    shown = past[..., -2 * cfg.horizon :]
    unknown = torch.full_like(shown[..., 1:], math.nan)
    truths = torch.cat([shown, future], dim=-1)[0].cpu().numpy()
    forecasts = torch.cat([unknown, shown[..., -1:], model(past).float()], dim=-1)[0].cpu().numpy()
    return {
        f"forecast_{name}": line_chart({TRUTH: truth, FORECAST: forecast})
        for name, truth, forecast in zip(meta["variables"], truths, forecasts, strict=False)
    }


def predict(model: Forecaster, cfg: Any, meta: dict) -> None:
    """A row for each of the --horizon steps that follow the input's last time, in the input's units."""
    table = read_table(cfg.predict, cfg, expected_columns(cfg))
    series, _ = read_series([table], meta, cfg)
    check_length(table.source, len(series), cfg.lookback, cfg)
    past = standardize(series, meta)[0][None, :, -cfg.lookback :]
    future = model(past.to(model.weights.device))[0].cpu().double().numpy().T * meta["std"] + meta["mean"]
    times = steps_from(series.index[-1], meta["step"], cfg.horizon + 1)
    times = times[times > series.index[-1]][: cfg.horizon]
    columns = {" ".join(meta["time"]) or "(row)": spell(times)}
    write_predictions(cfg, columns | dict(zip(meta["variables"], future.T, strict=True)))
