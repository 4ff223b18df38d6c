"""Loading the files that a run's settings ask for: its task and its strategy."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from trueloop.base.files import digest
from trueloop.messages import require
from trueloop.settings import ShardOptions, WandbOptions

PACKAGE = Path(__file__).resolve().parents[1]
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent  # a wheel, or a checkout
lent: set[str] = set()  # the folders that are on sys.path only for a task or a strategy that lies there
loaded: set[Path] = set()  # the tasks and strategies that this program has run


def load_requested_files(script: ModuleType, task: str | None, given: dict, training: bool) -> dict[str, Any]:
    """By role. Each may have `Options` and `DEFAULTS`, and later ones win."""
    forget_earlier_neighbours()
    files: dict[str, Any] = {"task": load_file(script, "tasks", task) if task else script}
    asked = defaults_of(files) | given if training else given  # a trained run needs none that its defaults ask for
    if asked.get("strategy"):
        files["replicas"] = SimpleNamespace(DEFAULTS={"bn_batches": 20})  # averaged weights have never run
        files["strategy"] = load_file(script, "strategies", asked["strategy"])
        asked = defaults_of(files) | given if training else given
    if asked.get("shards"):
        files["shards"] = SimpleNamespace(Options=ShardOptions)
    if "wandb" in (asked.get("trackers") or []):
        files["wandb"] = SimpleNamespace(Options=WandbOptions, MAY_CHANGE=set(WandbOptions.__annotations__))
    return files


def forget_earlier_neighbours() -> None:
    """Or a program's second run would import the modules beside the first one's task, in place of its own."""
    while lent:
        place = lent.pop()
        sys.path[:] = [each for each in sys.path if each != place]
        for name, module in list(sys.modules.items()):
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            stem = os.path.join(place, *name.split(".")) if file.startswith(place) else None
            if stem and file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                del sys.modules[name]


def defaults_of(files: dict[str, Any]) -> dict:
    return {name: value for file in files.values() for name, value in getattr(file, "DEFAULTS", {}).items()}


def home_of(script: ModuleType) -> Path:
    return Path(getattr(script, "__file__", "train.py")).resolve().parent


def load_file(script: ModuleType, folder: str, name: str) -> ModuleType:
    """Import a task or a strategy by its path, or by its name: beside the script, or else among trueloop's own."""
    home = home_of(script)
    by_path = name.endswith(".py")
    if by_path:
        places = [Path(name).expanduser().resolve()]
    else:
        places = [root / folder / f"{name.replace('-', '_')}.py" for root in (home, TEMPLATE)]
    path = next((place for place in places if place.is_file()), places[0])
    require(path.is_file(), f"there is no {path}; check the name, or copy {folder}/{path.name} from trueloop")
    loaded.add(path)
    if getattr(sys.modules.get("train"), "__name__", "__main__") == "__main__":
        sys.modules["train"] = script  # so that `import train` finds this very script
    for place in (home, path.parent, TEMPLATE) if by_path else (home, TEMPLATE):  # for the file's own imports
        if str(place) not in sys.path:
            sys.path.append(str(place))
            if place not in (home, TEMPLATE):
                lent.add(str(place))
    module = f"{folder}.{path.stem}_file" if by_path else f"{folder}.{path.stem}"
    is_loaded = getattr(sys.modules.get(module), "__file__", None) == str(path)
    return sys.modules[module] if is_loaded and not by_path else execute(module, path)


def load_script(path: Path) -> ModuleType:
    """For `load`. A task's `import train` then finds this very script."""
    require(path.is_file(), f"there is no {path}; check script=")
    sys.path.append(str(path.resolve().parent))
    sys.modules["train"] = execute(f"train_{digest(str(path.resolve()))}", path.resolve())
    return sys.modules["train"]


def execute(module: str, path: Path) -> ModuleType:
    """From the source, since cached bytecode misses an edit of equal size within a second."""
    spec: Any = importlib.util.spec_from_file_location(module, path)
    sys.modules[module] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(sys.modules[module]))
    return sys.modules[module]
