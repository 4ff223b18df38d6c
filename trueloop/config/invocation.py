"""The record of a command: what it asked for, beyond the values of its settings. It hangs on `cfg.invocation`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trueloop.messages import require, warn
from trueloop.processes import here
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class Invocation:
    common: Settings  # trueloop's own settings, even where a user's field has taken the name of one
    settings: dict[str, Any]  # as resolved, for config.json
    shaping: dict[str, Any]  # those that shape the result
    given: set[str]  # the names of those that the user gave
    own: set[str]  # the names of those that the user's code declares
    format: int  # of the run folder when this run began
    strategy: str | None  # the name of its module
    code: dict[str, Any]  # see code_record
    sources: dict[str, Path]  # the files of that code
    probe: Callable | None = None  # the script's function
    observers: tuple[Callable, ...] = ()  # each is given the Forward, and then told of every piece, as --replay is

    @property
    def is_all_shipped(self) -> bool:
        """Whether no code of the user's takes part."""
        return bool(self.code) and all(file["shipped"] for file in self.code.values())


def tell(cfg: Settings, **facts: Any) -> None:
    """Put facts on `cfg` for the task to read, unless it has settings of those names."""
    for name, value in facts.items():
        if name not in cfg.invocation.own and not (name == "step" and cfg.cuda_graphs):
            setattr(cfg, name, value)


def adopt(cfg: Settings, **settings: Any) -> None:
    """Settings that follow from the data. They are recorded like any other, so a resume must have the same."""
    vars(cfg).update(settings)
    before = cfg.invocation
    shaping = {name: settings.get(name, value) for name, value in before.shaping.items()}
    vars(cfg)["invocation"] = replace(before, settings=before.settings | settings, shaping=shaping)
    scale_to_batch_size(cfg)


def scale_to_batch_size(cfg: Settings) -> None:
    """--base-batch-size. It starts from the recorded values, so it may be done again for another batch size."""
    if not (cfg.base_batch_size and trains(cfg)):
        return
    ratio, recorded = cfg.batch_size / cfg.base_batch_size, cfg.invocation.settings
    vars(cfg).update(lr=recorded["lr"] * ratio, muon_lr=recorded["muon_lr"] * ratio)
    if cfg.scale_betas:
        vars(cfg).update(momentum=recorded["momentum"] ** ratio, beta2=recorded["beta2"] ** ratio)


def refuse_if_new(cfg: Settings, message: str) -> None:
    """A run that an earlier release let begin may go on."""
    require(not TrainingRules.of(cfg).refuses_faults, message)
    warn(message)


def out_of(cfg: Settings) -> Path:
    return Path(str(cfg.out))


def trains(cfg: Settings) -> bool:
    return not cfg.evaluate and cfg.predict is None


def shards_weights(cfg: Settings) -> bool:
    return cfg.parallel == "fsdp" and here.processes > 1
