"""Calling the task's load_data, and taking in what it gives."""

import copy
import json
import re
from contextlib import nullcontext
from typing import Any

from accelerate import PartialState
from torch.utils.data import DataLoader

from trueloop.base.seeding import reseed
from trueloop.config import warm_start
from trueloop.config.invocation import adopt, tell, trains
from trueloop.config.reads import reads
from trueloop.loading import loaders, streams
from trueloop.loading.mixture import Mixture
from trueloop.loading.rows import Fetcher, is_stream
from trueloop.messages import flag, log, require
from trueloop.processes import CPU, here
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings

RESERVED = ("val_ema", "val_local", "perf", "comm", "best")


def load_splits(task: Any, cfg: Settings) -> tuple[dict[str, Any], dict, dict | None]:
    """The splits, of which only a training stream lacks a length; meta; and --init-from's, if load_data got that."""
    earlier, is_this_tasks = warm_start.earlier_meta(cfg)
    first_meta = earlier if is_this_tasks else None
    splits, meta = call_load_data(task, cfg, first_meta)
    if earlier and not is_this_tasks and earlier.keys() == meta.keys() and warm_start.refitted(earlier, meta):
        first_meta = earlier  # the same task after all, by another name
        splits, meta = call_load_data(task, cfg, first_meta)
    if TrainingRules.of(cfg).data_sets_defaults:
        if trains(cfg) and hasattr(task, "defaults_for"):
            adopt_defaults(cfg, task.defaults_for(cfg, meta))
        splits |= loaders.take_apart({name: each for name, each in splits.items() if isinstance(each, DataLoader)}, cfg)
    for name, split in sorted(splits.items()):
        require(name == "train" or not isinstance(split, Mixture), f"{name} is a Mixture; hold out each source by name")
        if is_stream(split) and (name != "train" or cfg.new_data):
            splits[name] = streams.read_whole(task, cfg.seed, name, split)
    return splits, meta, first_meta


def call_load_data(task: Any, cfg: Settings, earlier_meta: dict | None) -> tuple[dict[str, Any], dict]:
    if earlier_meta:
        tell(cfg, meta=copy.deepcopy(earlier_meta), warm_start=True, first_settings=warm_start.earlier_settings(cfg))
    reseed(cfg.seed, "load")
    if trains(cfg):
        reads.watch()
        reads.leave_to("the task's load_data", cfg, ["data", "val_fraction", "test_fraction"])
        reads.names.discard("meta")
    with PartialState().main_process_first() if here.hosts else nullcontext():  # so that caches are made once
        splits, meta = task.load_data(cfg)
    splits = {name: split for name, split in splits.items() if split is not None}
    check_names(list(splits))
    meta = json.loads(json.dumps(meta))
    if earlier_meta and not reads.include("meta") and (refitted := warm_start.refitted(earlier_meta, meta)):
        raise ValueError(
            f"the weights of --init-from were fitted to another {', '.join(refitted[:3])} in meta; let load_data use "
            "cfg.meta where that is set, or copy model.safetensors out of the run folder to take the weights alone"
        )
    return splits, meta


def check_names(names: list[str]) -> None:
    require("train" in names, f"load_data must return a split called train, and returned {', '.join(map(str, names))}")
    for name in names:
        require(re.fullmatch(r"[^/\n]+", str(name)), f"the split {name!r} cannot lead the name of a score; rename it")
        require(name not in RESERVED, f"load_data's split {name} has the name of other scores; rename it")


def adopt_defaults(cfg: Settings, defaults: dict[str, Any]) -> None:
    given = cfg.invocation.given
    given = given | {"steps", "epochs"} if given & {"steps", "epochs"} else given
    if chosen := {name: value for name, value in defaults.items() if name not in given}:
        adopt(cfg, **chosen)
        log.info("defaults for this data: " + " ".join(f"{flag(name)} {value}" for name, value in chosen.items()))


def fingerprint_rows(task: Any, cfg: Settings, split: Any) -> str:
    """The first and the last row, to the few digits on which all machines agree, without addresses or devices."""
    if not len(split):
        return ""
    if isinstance(split, Mixture):
        return str([(name, len(each), fingerprint_rows(task, cfg, each)) for name, each in split.sources.items()])
    reseed("printed")
    graphs = cfg.cuda_graphs
    cfg.cuda_graphs = False  # a task may pad its rows for a GPU
    tell(cfg, device=CPU)
    fetch, ends = Fetcher(task, cfg), [0, len(split) - 1]
    is_apart = isinstance(split, loaders.LoaderRows) and split.is_honoured  # its collate may take only rows that match
    text = str([fetch(split, [row, row]) for row in ends] if is_apart else fetch(split, ends))
    cfg.cuda_graphs = graphs
    tell(cfg, device=here.device)
    return re.sub(r"0x\w+|, device='\S+'", "", text)
