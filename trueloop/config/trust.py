"""A run folder may come from anyone, so it cannot choose which code runs."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

from trueloop.config import plugins
from trueloop.config.code_record import is_library
from trueloop.messages import flag, require

OF_A_PLUGIN = re.compile(rb"\b(load_data|Replica)\b|import \*")  # a task or a strategy, and no other program


def require_trusted(task: str, out: Path, home: Path, role: str = "task") -> None:
    """Of the task or the strategy that the run in `out` names. `home` is the script's folder."""
    trusted = is_at_hand(Path(task).expanduser(), out, home) if task.endswith(".py") else Path(task).name == task
    advice = f"if you trust it, give this command again with --{role} {shlex.quote(task)} (to trueloop.load, task=)"
    require(trusted, f"{out} names the code {task}, which is no {role} in the current folder or the script's; {advice}")


def is_at_hand(path: Path, out: Path, home: Path) -> bool:
    """Whether this program has already run the file, or it is a task where Python would import it from anyway."""
    if path.resolve() in plugins.loaded:
        return True
    folder = path.parent.resolve()
    imported_from = {Path(place).resolve() for place in sys.path if place not in plugins.lent and not is_library(place)}
    places = {Path.cwd(), home, home / "tasks", plugins.TEMPLATE / "tasks", *imported_from}
    came_with_it = folder.is_relative_to(out.resolve()) and folder != home
    if folder not in places or came_with_it:
        return False
    return not path.is_file() or bool(OF_A_PLUGIN.search(path.read_bytes()))


def require_own_consent(saved: dict[str, Any], defaults: dict[str, Any], given: dict[str, Any]) -> None:
    """A task may pass such a setting on to a library, as transformers' trust_remote_code."""
    for name in sorted(saved.keys() - given.keys()):
        if re.search(r"(^|_)(trust|remote_code|unsafe|allow_pickle)", name) and saved[name] and not defaults.get(name):
            raise ValueError(f"the run asks for {flag(name)}, which runs code; if you trust it, give that flag")
