"""Under --init-from, step 0 must be the model that the earlier run ended with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trueloop.messages import flag, require
from trueloop.rules.tables import TableRules


def check_start(cfg: Any, needs: str, kept: str = "", same: str = "") -> None:
    """Refuse a warm start that would change the model. Each argument is a few words.

    The earlier meta must have the keys in `needs`. The options in `kept` only shaped that meta, so they may be left
    out. Those in `same` shape the model itself.
    """
    if not getattr(cfg, "warm_start", False):
        return
    require(set(needs.split()) <= cfg.meta.keys(), f"--init-from {cfg.init_from} is a run of another task; drop it")
    for name in [*same.split(), *(name for name in kept.split() if name in cfg.given)]:
        was = cfg.first_settings.get(name, getattr(cfg, name))
        fix = f"set {flag(name)} {was}" if name in same.split() and was is not None else f"drop {flag(name)}"
        problem = f"--init-from {cfg.init_from} was trained with another {flag(name)}"
        require(was == getattr(cfg, name), f"{problem}; {fix}, or drop --init-from")


def lacks_record(cfg: Any) -> bool:
    """Whether --init-from names a run from before trained rows were recorded, and before --split-seed."""
    asks = getattr(cfg, "warm_start", False) and TableRules.of(cfg).finds_unrecorded_rows and not cfg.split_copies
    return asks and "trained" not in cfg.meta and "split_seed" not in cfg.first_settings


def require_record(cfg: Any) -> None:
    if lacks_record(cfg):
        raise cannot_tell(f"--init-from {cfg.init_from}")


def cannot_tell(start: str) -> ValueError:
    """Only an early run's own data can tell what it trained on. `start` is the flag that names it, with its value."""
    problem = f"{start} has no record of what it trained on, so held-out data may not be new to it"
    return ValueError(f"{problem}; set --split-copies to score it all the same")


@contextmanager
def fitting_the_start(cfg: Any) -> Iterator[None]:
    """A refusal of data that does not fit the earlier run's columns or labels says where those came from."""
    try:
        yield
    except ValueError as error:
        if not getattr(cfg, "warm_start", False):
            raise
        raise ValueError(f"{error} (--init-from keeps the columns and labels of {cfg.init_from})") from error
