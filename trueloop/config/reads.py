"""Which settings the user's code reads, from `load_data` to the first trial of `run_batch`.

A flag that is left to that code has an effect only if it is read there, and is refused otherwise.
"""

import sys
from collections.abc import Iterable
from typing import Any

from trueloop.config.invocation import refuse_if_new
from trueloop.messages import flag
from trueloop.processes import here
from trueloop.settings import Settings

FLOORS = ("cli", "config", "forward", "loading", "optim", "replicas", "storage")
NOT_THE_USERS = {"copy", *(f"trueloop.{floor}" for floor in FLOORS)}
ALL = "__dict__"  # by vars(cfg), any may be read
ACTS_THROUGH = {"base_batch_size": ["lr"], "scale_betas": ["momentum", "beta2"]}


class Reads:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.wanted: dict[str, str] = {}  # each given setting that must be read, with the code that it is left to
        self.passed_over: Any = None  # the code of the script's schedule, from whose rates --lr cancels out

    def watch(self) -> None:
        def noting(cfg: Settings, name: str) -> Any:
            caller = sys._getframe(1)
            package = ".".join(caller.f_globals.get("__name__", "").split(".")[:2])
            if package not in NOT_THE_USERS and caller.f_code is not self.passed_over:
                self.names.add(name)
            return object.__getattribute__(cfg, name)

        Settings.__getattribute__ = noting  # type: ignore[method-assign, assignment]
        here.cleanup.callback(self.stop)

    def stop(self) -> None:
        if "__getattribute__" in vars(Settings):
            del Settings.__getattribute__
        vars(self).update(vars(Reads()))

    def leave_to(self, reader: str, cfg: Settings, names: Iterable[str]) -> None:
        self.wanted |= dict.fromkeys(cfg.invocation.given & set(names), reader)

    def include(self, name: str) -> bool:
        return not self.names.isdisjoint([ALL, name, *ACTS_THROUGH.get(name, ())])

    def unread(self) -> list[str]:
        return sorted(name for name in self.wanted if not self.include(name))

    def refuse_unread(self, cfg: Settings) -> None:
        for name in self.unread():
            unread_by = f"{self.wanted[name]} does not read cfg.{ACTS_THROUGH.get(name, [name])[0]}"
            refuse_if_new(cfg, f"{flag(name)} has no effect, since {unread_by}; read it there, or drop the flag")


reads = Reads()
