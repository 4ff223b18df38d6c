"""What a run tells its user: plain lines, `warning:` lines and refusals."""

import logging
import re
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("trueloop")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def require(condition: Any, message: str) -> None:
    """Refuse the run, with a message that names the cause and the fix."""
    if not condition:
        raise ValueError(message)


def warn(message: str) -> None:
    """The run goes on, but should be doubted. The line is repeated at the end, and kept in summary.json."""
    log.warning(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def printable(text: str) -> str:
    """Without the control characters by which a user's text could command a terminal."""
    return CONTROL_CHARACTERS.sub("?", text)


class Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lead = "warning: " if record.levelno == logging.WARNING else ""
        return lead + printable(super().format(record))


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(Plain())

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))  # keeps clear of the progress bar
        sys.stdout.flush()
