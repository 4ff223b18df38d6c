"""Where releases behave differently. A run keeps the rules that it began with, and so stays the model that it was.

Only this folder turns the number of a format into behaviour. All other code asks for a rule by its name.
"""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self

FORMAT = 4  # of the run folders that this release begins


def since(run_format: int) -> Any:
    """A rule that holds for the runs that began in this format, or a later one."""
    return field(default=True, metadata={"since": run_format})


@dataclass(frozen=True)
class Rules:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)  # so that each `since` is a field

    @classmethod
    def of(cls, cfg: Any) -> Self:
        """A reader may also be called with plain options, outside any run."""
        return cls.of_format(getattr(cfg, "run_format", FORMAT))

    @classmethod
    @cache
    def of_format(cls, run_format: int) -> Self:
        return cls(**{rule.name: run_format >= rule.metadata["since"] for rule in fields(cls)})
