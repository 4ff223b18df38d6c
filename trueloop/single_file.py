"""`trueloop init --single-file`: train.py, followed by the modules of trueloop that it can come to need."""

import ast
import textwrap
from pathlib import Path

from trueloop.plugins import PACKAGE

LOADER = """
# The trueloop package stands at the end of this file. These lines make `import trueloop` find it there.
import importlib.util, pathlib, re, sys, textwrap


class Bundled:
    file = pathlib.Path(__file__).resolve()
    text = file.read_text(encoding="utf-8")
    modules = {part[1]: part for part in re.finditer(r'(?m)^if __name__ == "(trueloop.*)":\\n((?: .*\\n|\\n)*)', text)}

    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name in self.modules else None

    def create_module(self, spec):
        return None

    def get_source(self, name):
        return textwrap.dedent(self.modules[name][2])

    def exec_module(self, module):
        name = module.__name__
        module.__file__ = str(self.file.parent / (name.replace(".", "/") + ".py"))
        lines_above = self.text.count("\\n", 0, self.modules[name].start(2))  # so that tracebacks point into this file
        exec(compile("\\n" * lines_above + self.get_source(name), self.file, "exec"), vars(module))


sys.meta_path.insert(0, Bundled())
"""
BANNER = "\n\n# ==== The plumbing: the trueloop package, a module under each `if`. ".ljust(122, "=")
ON_DEMAND = ("extras/*.py", "replicas/*.py")  # which a flag, a strategy or an old task file may import by name


def bundle(script: str, others: list[str]) -> str:
    """`others` is the source of further files, such as a task, whose imports must work too."""
    docstring_lines = ast.parse(script).body[0].end_lineno
    lines = script.splitlines(keepends=True)
    parts = [*lines[:docstring_lines], LOADER, *lines[docstring_lines:], BANNER]
    for name, path in sorted(needed_modules([script, *others]).items()):
        parts.append(f'\n\nif __name__ == "{name}":\n{textwrap.indent(path.read_text(encoding="utf-8"), "    ")}')
    return "".join(parts)


def needed_modules(sources: list[str]) -> dict[str, Path]:
    modules = {
        name_of(path): path for path in PACKAGE.rglob("*.py") if "template" not in path.relative_to(PACKAGE).parts
    }
    wanted = [name_of(path) for pattern in ON_DEMAND for path in PACKAGE.glob(pattern)]
    wanted += [name for source in sources for name in imports_of(source)]
    needed: dict[str, Path] = {}
    for name in wanted:
        if name in modules and name not in needed:
            needed[name] = modules[name]
            wanted += [name.rpartition(".")[0], *imports_of(modules[name].read_text(encoding="utf-8"))]
    return needed


def name_of(path: Path) -> str:
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_of(source: str) -> list[str]:
    """Every name that may be a module, wherever in the file it is imported."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names
