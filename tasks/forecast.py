"""Forecast the next --horizon steps of every variable in a table from its last --lookback steps.

python train.py --task forecast --data ETTh1.csv --lookback 336 --horizon 96 --out runs/ett
python train.py --task forecast --data stocks.csv --series symbol --lookback 24 --horizon 6
python train.py --predict ETTh1.csv --out runs/ett
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trueloop.charts import line_chart
from trueloop.classification import as_values
from trueloop.messages import log, printable, require, warn
from trueloop.rules.tables import TableRules
from trueloop.tables.date_parts import are_parts, part_of
from trueloop.tables.frames import from_frame
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import Table, TableOptions, digest, read_sources, read_table
from trueloop.tables.series import Key, name_of, plan_series, read_many_series
from trueloop.tables.spans import check_split_options, in_sequences, split_series
from trueloop.tables.table import fold, listing, suggest
from trueloop.tables.timeline import season_of, steps_from
from trueloop.tables.trained_steps import leave_out_trained
from trueloop.tables.windows import (
    Windows,
    check_lengths,
    cut_windows,
    fit_scalers,
    fit_series_scalers,
    scaler_of,
    spell,
    standardize,
    training_values,
)
from trueloop.tasklib.splits import is_training
from trueloop.tasklib.warm_start import check_start, fitting_the_start

NEGLIGIBLE_MSE = 1e-3  # of a variable whose variance is 1
LEAST_VARIANCE = 0.01  # added to a window's, so that a flat past does not blow up its errors
TRUTH, FORECAST = (0.3, 0.3, 0.3), (0.9, 0.35, 0.0)  # colors in the preview


@dataclass
class Options(TableOptions):
    lookback: int = 336  # steps that the model sees
    horizon: int = 96  # steps that it forecasts
    time: list[str] | None = None  # the column of times, several such as year month day, or none (default: detected)
    series: list[str] | None = None  # the column that tells the table's series apart, or several
    variables: list[str] | None = None  # columns to forecast (default: all that hold numbers)
    weights: list[str] | None = None  # in the loss, as NAME=WEIGHT; other variables have 1
    max_rows: int = 0  # use only this many of the earliest steps of each series (0 = all)
    gaps: Literal["fill", "ignore"] = "fill"  # take missing times as blanks, or the rows as consecutive
    repeats: Literal["refuse", "mean"] = "refuse"  # what to do with rows that have the same time
    width: int = 0  # hidden units of an MLP beside the linear map (0 = none)
    drift: bool = False  # learn how far the level returns to the training mean; harms a series with a trend
    huber: float = 0.5  # in training, an error past this many of its window's deviations counts linearly (0 = MSE)
    season: int | None = None  # steps after which the data repeats, for seasonal_mse (default: by the time's step)


DEFAULTS = {
    "steps": 2000,
    "batch_size": 128,
    "lr": 2e-3,
    "weight_decay": 0.0,
    "warmup_steps": 0.05,
    "beta2": 0.95,
    "ema_decay": 0.99,
    "val_fraction": 0.2,
    "test_fraction": 0.2,
    "probe_rows": 8192,
}
MAY_CHANGE = {"predictions", "season"}


def load_data(cfg: Any) -> tuple[dict[str, Windows], dict]:
    require(min(cfg.lookback, cfg.horizon) >= 1, "--lookback and --horizon must be 1 or more")
    require(min(cfg.max_rows, cfg.width, cfg.huber) >= 0, "--max-rows, --width and --huber must be 0 or more")
    check_start(cfg, needs="time variables", kept="time series variables weights", same="lookback horizon width drift")
    tables = read_sources(cfg, expected_columns(cfg))
    tables = {split: tables[split] for split in sorted(tables, key=lambda split: (split != "train", split == "test"))}
    check_split_options(tables, cfg)
    with fitting_the_start(cfg):
        meta = dict(cfg.meta or plan_series(tables["train"], cfg))
        sequences = [split_series(each, meta, cfg) for each in in_sequences(tables, meta, cfg)]
    for series in sequences:
        check_lengths(series, cfg)
    report_season(cfg, meta)
    if not cfg.meta:
        meta |= fit_scalers(training_values(sequences[0]))
        if TableRules.of(cfg).starts_as_last_season:
            meta["starts_as_last_season"] = True
    if "series" in meta and is_training(cfg):  # a warm start keeps the scalers that it has
        meta["scalers"] = fit_series_scalers(sequences[0], meta) | meta.get("scalers", {})
    meta["weights"] = meta.get("weights") or parse_weights(cfg.weights or [], meta["variables"])
    meta["digest"] = digest(tables.values())
    splits: dict[str, Windows] = {}
    for series in sequences:
        windows = cut_windows(series, meta, cfg)
        meta |= leave_out_trained(windows, series, meta, cfg)
        splits = windows | splits
    return splits, meta


def expected_columns(cfg: Any) -> list[str]:
    known = cfg.meta or vars(cfg)
    return [name for role in ("time", "series", "variables") for name in known.get(role) or []]


def check_length(what: str, steps: int, needed: int, cfg: Any) -> None:
    problem = f"{what} has {steps:,} steps, but needs {needed:,} with --lookback {cfg.lookback}"
    require(steps >= needed, f"{problem}; give it more rows")


def defaults_for(cfg: Any, meta: dict) -> dict[str, Any]:
    """The weights jitter while the rate is high, and the best of the probes would be a lucky draw among them."""
    return {"monitor": "val_ema/loss"} if cfg.ema_decay else {}


def season_steps(cfg: Any, meta: dict) -> int:
    return season_of(meta["step"]) if cfg.season is None else cfg.season


def report_season(cfg: Any, meta: dict) -> None:
    require(0 <= (cfg.season or 0) <= cfg.lookback, f"--season must be from 0 to --lookback, {cfg.lookback}")
    season = season_steps(cfg, meta)
    if season > cfg.lookback:
        log.info(f"no seasonal_mse: a season of {season:,} steps is longer than --lookback (--season)")
    elif season:
        log.info(f"season: {season:,} steps (--season)")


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


class Forecaster(nn.Module):
    """One linear map for all variables, from a window's shape to the future's; its level is carried apart."""

    weights: Tensor

    def __init__(self, cfg: Any, meta: dict):
        super().__init__()
        self.register_buffer("weights", torch.tensor(meta["weights"]))
        self.season = season_steps(cfg, meta)
        self.drift = nn.Parameter(torch.zeros(cfg.horizon)) if cfg.drift else None
        self.linear = nn.Linear(cfg.lookback, cfg.horizon, bias=False)
        nn.init.zeros_(self.linear.weight)
        # Saved with the weights, as --season may change.
        self.last_season = nn.Buffer(last_season(self.season, cfg)) if meta.get("starts_as_last_season") else None
        self.mlp = None
        if cfg.width:
            self.mlp = nn.Sequential(nn.Linear(cfg.lookback, cfg.width), nn.GELU(), nn.Linear(cfg.width, cfg.horizon))

    def forward(self, past: Tensor) -> Tensor:
        level = past.mean(-1, keepdim=True)
        shape = past - level
        if self.drift is not None:
            level = level * (1 + self.drift)
        future = level + self.linear(shape) + (self.mlp(shape) if self.mlp else 0)
        if self.training or self.last_season is None:
            return future
        # Until it has learned anything, it repeats the last season. So later weights must beat that to be the best.
        return torch.where(self.linear.weight.any() | (self.last_season < 0), future, past[..., self.last_season])


def last_season(season: int, cfg: Any) -> Tensor:
    """The steps of the past that continue it by its last season; -1 without one."""
    if not 0 < season <= cfg.lookback:
        return torch.full((cfg.horizon,), -1)
    return cfg.lookback - season + torch.arange(cfg.horizon) % season


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return Forecaster(cfg, meta)


def run_batch(model: Forecaster, batch: tuple[Tensor, Tensor], cfg: Any) -> dict[str, tuple[Tensor, Tensor]]:
    past, future = batch
    known, future = ~future.isnan(), future.nan_to_num()
    errors = (model(past).float() - future) * known
    squares, counts = errors.square().sum((0, 2)), known.sum((0, 2))  # for each variable
    losses = robust_losses(errors, past, cfg.huber).sum((0, 2)) if model.training and cfg.huber else squares
    pairs = {"loss": ((losses * model.weights).sum(), counts.sum())}
    if not model.training:
        naive = (past[..., -1:] - future) * known
        sums = {
            "mse": errors.square().sum(),  # summed as its rivals are, so that a tie is one
            "mae": errors.abs().sum(),
            "last_value_mse": naive.square().sum(),
            "last_value_mae": naive.abs().sum(),
            "by_variable": torch.stack([squares, counts.to(squares)]),  # Apple's GPU has no float64
        }
        if 0 < model.season <= cfg.lookback:
            seasonal = past[..., -model.season :].tile(math.ceil(cfg.horizon / model.season))
            sums["seasonal_mse"] = ((seasonal[..., : cfg.horizon] - future) * known).square().sum()
        pairs |= {name: (total, counts.sum()) for name, total in sums.items()}
    return pairs


def robust_losses(errors: Tensor, past: Tensor, delta: float) -> Tensor:
    """Huber's loss in units of each window's own deviation, so that a few wild stretches do not decide the map."""
    deviation = (past.var(-1, correction=0, keepdim=True) + LEAST_VARIANCE).sqrt()
    return F.huber_loss(errors / deviation, torch.zeros_like(errors), reduction="none", delta=delta)


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    by_variable = zip(meta["variables"], *totals["by_variable"][0], strict=True)
    return {f"loss/{printable(name)}": float(squares / known) for name, squares, known in by_variable if known}


def review(scores: dict[str, float], cfg: Any, meta: dict) -> None:
    """Warn of a model that loses to repeating the last season, or the last value."""
    if scores.get("val/mse", math.nan) == scores.get("val/seasonal_mse"):
        log.info("no trained weights beat the last season on validation, so best/ repeats that season")
    rivals = {"seasonal_mse": f"the last {season_steps(cfg, meta):,} steps", "last_value_mse": "the last value"}
    for name, repeated in rivals.items():
        for split in ("test", "val"):
            mse = scores.get(f"{split}/mse", 0.0)
            rival = scores.get(f"{split}/{name}", math.inf)
            if mse > rival + NEGLIGIBLE_MSE:
                warn(f"the model loses to repeating {repeated}: {split}/mse is {mse:.4g}, {split}/{name} {rival:.4g}")
                break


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


def infer(model: Forecaster, inputs: pd.DataFrame, cfg: Any, meta: dict) -> pd.DataFrame:
    """The forecast that follows these rows. The time may be a column or the index."""
    inputs = pd.DataFrame(inputs)
    if len(meta["time"]) == 1 and isinstance(inputs.index, pd.DatetimeIndex | pd.PeriodIndex):
        inputs = inputs.rename_axis(inputs.index.name or meta["time"][0])
    rows = answer(model, from_frame(inputs, cfg), cfg, meta)
    return rows.assign(**{name: as_values(rows[name], rows[name].unique()) for name in meta.get("series", [])})


def predict(model: Forecaster, cfg: Any, meta: dict) -> None:
    rows = answer(model, read_table(cfg.predict, cfg, expected_columns(cfg)), cfg, meta)
    if (time := time_heading(meta)) in rows:
        rows[time] = spell(pd.Index(rows[time]))
    write_predictions(cfg, {name: rows[name].to_numpy() for name in rows})


def time_heading(meta: dict) -> str:
    return " ".join(meta["time"]) or "(row)"


def answer(model: Forecaster, table: Table, cfg: Any, meta: dict) -> pd.DataFrame:
    """For each series, a row for each of the --horizon steps that follow its last time, in the input's units."""
    series = {key: values for key, (values, _) in read_many_series([table], meta, cfg).items()}
    check_length(table.source, max(map(len, series.values())), cfg.lookback, cfg)
    if short := [name_of(key) for key, values in series.items() if len(values) < cfg.lookback]:
        warn(f"{listing(short)}: fewer steps than --lookback {cfg.lookback}, so the first value fills in the rest")
    return pd.concat((continuation(model, key, values, cfg, meta) for key, values in series.items()), ignore_index=True)


def continuation(model: Forecaster, key: Key, values: pd.DataFrame, cfg: Any, meta: dict) -> pd.DataFrame:
    scaler = scaler_of(key, values, meta)
    past = standardize(values, scaler)[0][None, :, -cfg.lookback :]
    past = F.pad(past, (cfg.lookback - past.size(-1), 0), mode="replicate")
    future = model(past.to(model.weights.device))[0].cpu().double().numpy().T * scaler["std"] + scaler["mean"]
    times = steps_from(values.index[-1], meta["step"], cfg.horizon + 1)
    times = times[times > values.index[-1]][: cfg.horizon]
    columns: dict[str, Any] = dict(zip(meta.get("series", []), key, strict=True))
    if are_parts(meta["time"]):
        columns |= {name: getattr(times, part_of(name)) for name in meta["time"]}
    else:
        columns[time_heading(meta)] = times
    return pd.DataFrame(columns | dict(zip(meta["variables"], future.T, strict=True)))
