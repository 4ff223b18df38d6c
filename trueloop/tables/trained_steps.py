"""Keep the steps that a forecaster was trained on out of its held-out scores, whatever file they come back in."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from trueloop.messages import log, require
from trueloop.rules.tables import TableRules
from trueloop.tables.copies import telling_decimals
from trueloop.tables.series import name_of
from trueloop.tables.spans import Series, spans_of
from trueloop.tables.windows import Windows
from trueloop.tasklib.keys import keys_of, mix, pack
from trueloop.tasklib.splits import Trained, held_out_files, is_training
from trueloop.tasklib.warm_start import lacks_record

STEPS_A_KEY = 16  # where there are no times, a step is known by its values and by those before it


def leave_out_trained(splits: dict[str, Windows], series: list[Series], meta: dict, cfg: Any) -> dict:
    """Change the windows that `cut_windows` gave for these series. Returns the record, for meta."""
    if not TableRules.of(cfg).held_out_rows_are_new:
        return {}
    facts = {"decimals": meta["decimals"]} if "decimals" in meta else {}
    if is_training(cfg) and TableRules.of(cfg).copies_are_records:
        facts["decimals"] = facts.get("decimals") or decimals_of(series, bool(meta["time"]))
    roundings = [None, *facts.get("decimals", [])]
    keys = [np.stack([step_keys(each, bool(meta["time"]), decimals) for decimals in roundings]) for each in series]
    own = np.hstack([steps[:, slice(*each.spans["train"])] for each, steps in zip(series, keys, strict=True)])
    record = "" if cfg.new_data else pack(own, len(roundings))
    earlier = [each for each in (cfg.meta or {}).get("trained", []) if each != record]
    if lacks_record(cfg) and meta["digest"] == cfg.meta.get("digest"):
        earlier = [pack(np.hstack([steps[:, : unrecorded_steps(steps.shape[1], cfg)] for steps in keys]))]
    trained = Trained(earlier, own) if held_out_files(cfg) and not cfg.new_data else Trained(earlier)
    known = trained.among(np.hstack(keys))
    counts = []
    for name in [name for name in splits if name != "train" or cfg.new_data]:
        before = len(splits[name])
        splits[name].leave_out(known)
        require(len(splits[name]), "every held-out step was trained on, in this run or by --init-from; give later rows")
        counts += [f"{before - len(splits[name]):,} of {before:,}"] * (before > len(splits[name]))
    if counts:
        log.info(f"left out {' and '.join(counts)} held-out windows that were trained on")
    return {"trained": [*earlier, record]} | facts


def unrecorded_steps(steps: int, cfg: Any) -> int:
    """How many of a series' first steps the run of --init-from would have trained on."""
    first = SimpleNamespace(**{"val_fraction": 0, "test_fraction": 0, "max_rows": 0} | cfg.first_settings)
    return max(spans_of(min(steps, first.max_rows or steps), False, first)["train"][1], 1)


def decimals_of(series: list[Series], has_times: bool) -> list[int]:
    values = pd.concat([each.training_part() for each in series])
    context = [pd.factorize(values.index)[0]] if has_times else [np.roll(values.iloc[:, 0], back) for back in (1, 2, 3)]
    return telling_decimals([*values.to_numpy().T, *context])


def step_keys(series: Series, has_times: bool, decimals: int | None) -> np.ndarray:
    values, times = series.values.to_numpy(), series.values.index
    keys = keys_of([name_of(series.key)], *(values if decimals is None else values.round(decimals)).T)
    if has_times:
        return keys_of(keys, times.to_numpy() if times.dtype.kind == "f" else times.as_unit("us").asi8)
    recent = keys
    for back in range(1, STEPS_A_KEY):
        recent = mix(recent, np.pad(keys, (back, 0))[: len(keys)])
    return recent
