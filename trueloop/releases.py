"""The settings of runs that began in an earlier format, so that they go on as the models that they were."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Earlier:
    """How a shipped task's settings differed."""

    defaults: dict[str, Any] | None = None  # its whole DEFAULTS, and each option whose default has changed since
    added: dict[str, Any] = field(default_factory=dict)  # each newer option, with the value that acts as it did


# By --task; None is the task in train.py.
FORMAT_1: dict[str | None, Earlier] = {
    None: Earlier(added={"shift_windows": False}),
    #
    "tabular": Earlier(),
    "forecast": Earlier(),
    #
    "finetune": Earlier(),
    "classify": Earlier(),
    "seq2seq": Earlier(),
    "images": Earlier(),
}
