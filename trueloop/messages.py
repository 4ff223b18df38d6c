"""What a run tells its user: plain lines, `warning:` lines and refusals."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from trueloop.base.secrets import masked_text

log = logging.getLogger("trueloop")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")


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


def say(text: str, stream: TextIO) -> None:
    try:
        tqdm.write(text, stream)  # keeps clear of the progress bar
        stream.flush()
    except BrokenPipeError:  # `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python's last flush would fail too


class Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lead = "warning: " if record.levelno == logging.WARNING else ""
        return lead + printable(masked_text(super().format(record)))


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(Plain())

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), sys.stdout)


class Warnings(logging.Filter):
    """Collects a run's warnings, and lets each through once."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        line = printable(masked_text(record.getMessage()))
        if line in self.lines:
            return False
        self.lines.append(line)
        return True


warnings = Warnings()


def is_main() -> bool:
    """Also before the processes have joined, and after they have parted."""
    return next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "0") == "0"


def start_logging() -> None:
    """Print from the main process only."""
    for handler in log.handlers:
        handler.close()
    log.handlers = [Console() if is_main() else logging.NullHandler()]
    warnings.lines = []
    log.filters = [warnings]
    log.propagate = False
    log.setLevel(logging.DEBUG)


def log_to_file(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(Plain())
    log.addHandler(handler)
