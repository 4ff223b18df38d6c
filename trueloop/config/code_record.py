"""The code of a run as hashes, so that an edit is noticed. Comments, docstrings and layout do not count.

`make shipped` rewrites shipped.json, the hashes of the files that come with trueloop.
"""

import ast
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trueloop.base.errors import in_a_library, is_installed
from trueloop.base.files import checksum, digest, kept_checksum, read_json
from trueloop.config.plugins import PACKAGE, TEMPLATE

SHIPPED = PACKAGE / "shipped.json"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
Record = dict[str, dict[str, Any]]  # by the module's role or name: its file's name, its hash, whether it is shipped
ROLES = ("script", "task", "strategy")
PARTS = {"model": {"build_model"}, "scores": {"build_model", "load_data", "collate", "run_batch", "batch_loss"}}


def of(script: ModuleType, files: dict[str, Any]) -> tuple[Record, dict[str, Path]]:
    """The script, the task, the strategy, the user's modules that they import, and an edited copy of the package.

    Returns their record, and the paths of those that are the user's.
    """
    shipped = read_json(SHIPPED) if SHIPPED.is_file() else {}
    known = {hashed for hashes in shipped.values() for hashed in hashes}
    roots = {"script": script} | {role: files[role] for role in ("task", "strategy") if role in files}
    paths = {role: path for role, module in roots.items() if (path := source_of(module))}
    places = [str(path.parent) for path in paths.values()]
    places += [os.path.realpath(place) for place in sys.path if not is_library(place)]
    record: Record = {}
    for name, path in with_imports([*paths.items(), *edited_in_package(known)], places):
        paths[name] = path
        hashed = hash_of(tree_of(path))
        in_package = name.startswith("trueloop/")
        if hashed not in known or not in_package:
            record[name] = {"file": name if in_package else path.name, "hash": hashed, "shipped": hashed in known}
    users = {name: paths[name] for name, entry in record.items() if not entry["shipped"]}
    if task := paths.get("task"):
        imported = {path for _, path in with_imports([("task", task)], places)} - {task}
        others = sorted(record[name]["hash"] for name, path in users.items() if path in imported or "/" in name)
        parts = {part: digest(others, reached_from(frozenset(names), tree_of(task))) for part, names in PARTS.items()}
        record["task" if "task" in record else "script"]["parts"] = parts
    return record, users


def with_imports(waiting: list[tuple[str, Path]], places: list[str]) -> Iterator[tuple[str, Path]]:
    seen = set()
    for name, path in waiting:
        if path not in seen:
            seen.add(path)
            yield name, path
            waiting += users_imports(tree_of(path), path, places)


def edited_in_package(known: set[str]) -> list[tuple[str, Path]]:
    """Of a project's own copy. Only files whose bytes have changed are parsed."""
    if is_installed(PACKAGE) or not known:
        return []
    return [(name, path) for name, path in package_files().items() if kept_checksum(path)[:16] not in known]


def package_files() -> dict[str, Path]:
    return {path.relative_to(PACKAGE.parent).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}


@lru_cache(maxsize=64)
def reached_from(names: frozenset[str], tree: ast.Module) -> str:
    """The hash of a file without the functions, classes and constants that these names do not lead to."""
    statements = [each for each in tree.body if "__main__" not in ast.dump(getattr(each, "test", ast.Pass()))]
    reached = [each for each in statements if not defined_by(each)]
    while True:
        names = names | {node.id for each in reached for node in ast.walk(each) if isinstance(node, ast.Name)}
        more = [each for each in statements if not defined_by(each) or defined_by(each) & names]
        if len(more) == len(reached):
            return digest(list(essence(reached)))
        reached = more


def defined_by(statement: ast.stmt) -> set[str]:
    """Empty for one that may do more than define names."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        is_plain = all(ast.unparse(each).startswith(("dataclass", "torch.")) for each in statement.decorator_list)
        return {statement.name} if is_plain else set()
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names} - {"*"}
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = [each.id for each in targets if isinstance(each, ast.Name)]
    return set(names) if len(names) == len(targets) else set()


def part(record: Record, name: str) -> str | None:
    """The hash of what one of PARTS depends on."""
    return next((entry["parts"][name] for entry in record.values() if "parts" in entry), None)


def source_of(module: Any) -> Path | None:
    path = Path(getattr(module, "__file__", None) or "")
    return path.resolve() if path.suffix == ".py" and path.is_file() else None


def tree_of(path: Path) -> ast.Module:
    return parsed(path.read_bytes())


@lru_cache(maxsize=64)
def parsed(source: bytes) -> ast.Module:
    return ast.parse(source)


@lru_cache(maxsize=64)
def hash_of(tree: ast.AST) -> str:
    return digest(list(essence(tree)))


def essence(node: Any) -> Iterator[Any]:
    """As `ast.dump`, whose text differs between versions of Python, and without docstrings."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if value is not None and value != [] and value != "":
                yield from (name, *essence(value), ")")
    elif isinstance(node, list):
        for item in node:
            yield from essence(item)
    else:
        yield node


def users_imports(tree: ast.AST, path: Path, places: list[str]) -> Iterator[tuple[str, Path]]:
    """Found as files, since one that a function imports may not be loaded yet."""
    for node in imports_in(tree):
        if isinstance(node, ast.Import):
            names, bases = [alias.name for alias in node.names], places
        else:
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            bases = [str(path.parents[node.level - 1])] if node.level else places
        for name in names:
            parts = name.strip(".").split(".")
            if parts[0] not in ("", "trueloop", *sys.stdlib_module_names) or bases is not places:
                endings = f"{parts[-1] or '__init__'}.py", f"{parts[-1] or '.'}/__init__.py"
                candidates = (os.path.join(base, *parts[:-1], end) for base in bases for end in endings)
                if found := next(filter(os.path.isfile, candidates), None):
                    yield f"{name}.py" if name in ROLES else name, Path(found).resolve()


@lru_cache(maxsize=64)
def imports_in(tree: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def is_library(folder: str) -> bool:
    return folder == STANDARD_LIBRARY or in_a_library(os.path.join(os.path.realpath(folder), "module.py"))


def edited(before: Record | None, now: Record) -> str:
    """The names of the files that the user changed. A shipped file that an upgrade replaced is not among them."""
    if not before:
        return ""
    hashes = [{entry["hash"] for entry in side.values()} for side in (before, now)]
    files_before = {entry["file"] for entry in before.values()}
    # A file that is newly imported shows in the one that imports it.
    new = [entry for key, entry in now.items() if "/" in key or entry["file"] in files_before]
    new += [now[role] for role in ROLES if role in now and before.get(role, {}).get("shipped")]
    changed = [entry for entry in [*before.values(), *new] if not all(entry["hash"] in side for side in hashes)]
    return ", ".join(sorted({entry["file"] for entry in changed if not entry["shipped"]}))


def name(record: Record) -> str:
    return digest(sorted(entry["hash"] for entry in record.values() if not entry["shipped"]))[:6]


def shipped_hashes() -> dict[str, list[str]]:
    """Of each file's syntax, and of its bytes."""
    paths = [TEMPLATE / "train.py", *sorted(TEMPLATE.glob("tasks/*.py")), *sorted(TEMPLATE.glob("strategies/*.py"))]
    named = {path.relative_to(TEMPLATE).as_posix(): path for path in paths} | package_files()
    return {name: [hash_of(tree_of(path)), checksum(path)[:16]] for name, path in named.items()}


def write_shipped() -> None:
    lines = [f"{json.dumps(file)}: {json.dumps(hashes)}" for file, hashes in shipped_hashes().items()]
    SHIPPED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
