"""--help, with the flags that most runs need, and --help all. A flag's help is the comment at its field."""

import inspect
import re
import sys
import textwrap
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

from trueloop.config import flags
from trueloop.messages import flag, say
from trueloop.settings import GROUPS, Folder

COMMON = ["task", "data", "out", "steps", "epochs", "batch_size", "micro_batch_size", "lr", "mixed_precision"]
COMMON += ["init_from", "config", "restart", "evaluate", "predict", "check", "branch"]
FIELD = re.compile(r"(?:^ +# (.*)\n)?^ +(\w+): .*?(?:  # (.*))?$", re.MULTILINE)  # its comment is behind it, or above
LEGEND = "* may change in mid-run; --steps and --epochs may grow. Other settings shape the result, and so name the run."
WIDTH, INDENT = 120, 30


@dataclass
class Help:
    config: type
    owners: dict[str, type]  # the class that declares each setting
    kinds: dict[str, Any]
    defaults: dict[str, Any]  # as they may be written down
    may_change: set[str]

    def show(self, intro: ModuleType, topic: list[str]) -> NoReturn:
        if topic not in ([], ["all"]):
            raise ValueError(f"--help takes all or nothing, not {' '.join(topic)}")
        lines = self.all_flags() if topic else self.main_flags()
        say("\n".join([inspect.getdoc(intro) or "", *lines, LEGEND]), sys.stdout)
        sys.exit()

    def groups(self) -> dict[str, list[str]]:
        groups = {"Common settings.": COMMON, "The task's and the strategy's own.": [], "The script's Config.": []}
        groups |= {str(group.__doc__): [] for group in GROUPS}
        _, of_files, of_config, *_ = groups.values()
        for name, owner in self.owners.items():
            if name not in COMMON:
                own = of_config if issubclass(self.config, owner) else of_files
                (groups[str(owner.__doc__)] if owner in GROUPS else own).append(name)
        return {heading: [name for name in names if name in self.owners] for heading, names in groups.items()}

    def all_flags(self) -> list[str]:
        lines = []
        for heading, names in self.groups().items():
            lines += [f"\n{heading}"] if names else []
            for name in names:
                lines.append(self.usage(name) + self.default(name))
                lines += textwrap.wrap(self.comment(name), WIDTH, initial_indent=" " * 8, subsequent_indent=" " * 8)
        return [*lines, ""]

    def main_flags(self) -> list[str]:
        """Of the task's options, those that a reader lends it are only named."""
        (first, common), (second, of_files), (_, of_config), *_ = self.groups().items()
        lent = [name for name in of_files if self.owners[name].__module__.startswith("trueloop.")]
        own = [name for name in of_files if name not in lent]
        lines = [f"\n{first}", *map(self.row, common)]
        lines += [f"\n{second}", *map(self.row, own)] if own else []
        named = " ".join(map(flag, lent + of_config))
        more = f"--help all explains every flag: those for hardware, logs and saving, and {named}"
        return [*lines, "", textwrap.fill(more, WIDTH, break_on_hyphens=False)]

    def row(self, name: str) -> str:
        text = f"{self.usage(name):{INDENT - 2}}  {self.comment(name)}{self.default(name)}"
        return textwrap.fill(text, WIDTH, subsequent_indent=" " * INDENT, break_on_hyphens=False)

    def usage(self, name: str) -> str:
        mark = " *" if name in self.may_change and self.owners[name] is not Folder else ""
        return f"{flag(name)} {'|'.join(flags.choices(self.kinds[name]))}{mark}"

    def default(self, name: str) -> str:
        return "" if self.defaults[name] in (None, "") else f"  (default: {self.defaults[name]})"

    def comment(self, name: str) -> str:
        try:
            source = inspect.getsource(self.owners[name])
        except (OSError, TypeError):  # a class that was typed into a notebook
            return ""
        return next((behind or above for above, field, behind in FIELD.findall(source) if field == name), "")
