"""Running a project's code inside another program, so that neither changes the other."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

import torch

from trueloop.base.clock import clock
from trueloop.base.errors import is_installed
from trueloop.base.seeding import host_noise, set_host_noise
from trueloop.config.code_record import is_library
from trueloop.processes import Here, here

TEMPLATE_NAMES = {"train", "tasks", "strategies"}


class Isolated:
    """What the project's code sees of the process. It lasts from one call to the next, and holds only within them."""

    def __init__(self, script: Path, task: Path | None, device: torch.device) -> None:
        home, task_homes = script.parent, [task.parent] if task else []
        installed = [place for place in sys.path if is_installed_path(place)]
        others = [place for place in sys.path if place not in installed]
        self.paths = [str(home), *installed, *map(str, task_homes), *others]  # as in training, then the caller's
        self.names = TEMPLATE_NAMES.union(*map(importable_in, [home, *task_homes]))
        self.modules: dict[str, ModuleType] = {}
        self.environment: dict[str, str] = {}  # what the project's code has set
        self.dtype = torch.float32
        self.device = device

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self.own_imports(), self.own_environment(), self.own_torch(), self.alone():
            yield

    @contextmanager
    def own_imports(self) -> Iterator[None]:
        """Two projects may each have a model.py, and one that was imported earlier may have been edited since."""
        paths, hidden = list(sys.path), self.take_modules()
        sys.path[:] = self.paths
        sys.modules.update(self.modules)
        for name, module in self.modules.items():
            rename(module, alias_of(module), name)
        try:
            yield
        finally:
            self.paths, self.modules = list(sys.path), self.take_modules()
            sys.path[:] = paths
            sys.modules.update(hidden)
            for name, module in self.modules.items():  # torch.compile looks a function's module up by its name
                rename(module, name, alias_of(module))
                sys.modules[alias_of(module)] = module

    def take_modules(self) -> dict[str, ModuleType]:
        """Out of sys.modules: those under a name that the project uses, unless they are a library's."""
        ours = {name for name in self.names if name in TEMPLATE_NAMES or not is_a_library(sys.modules.get(name))}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in ours}

    @contextmanager
    def own_environment(self) -> Iterator[None]:
        before = dict(os.environ)
        os.environ.update(self.environment)
        try:
            yield
        finally:
            self.environment |= dict(os.environ.items() - before.items())
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before.items() - os.environ.items())

    @contextmanager
    def own_torch(self) -> Iterator[None]:
        """The generators, the default type, and the switches that tasks are known to set."""
        with ExitStack() as undo:
            undo.callback(set_host_noise, host_noise())
            if self.device.type != "cpu":
                undo.enter_context(torch.random.fork_rng([self.device], device_type=self.device.type))
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            undo.callback(set_threads, torch.get_num_threads())
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)
            yield
            self.dtype = torch.get_default_dtype()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within a run of several processes, this one waits for no other. A checkpoint's thread keeps its group."""
        before, phase = dict(vars(here)), clock.phase
        vars(here).update(vars(Here(device=self.device, on_cpu=self.device.type == "cpu", writers=here.writers)))
        on_card = getattr(torch.get_device_module(self.device), "device", nullcontext)
        try:
            with here.cleanup, on_card(self.device):  # so that `reseed` reaches this card's generator, and no other
                yield
        finally:
            vars(here).update(before)
            clock.phase = phase


def alias_of(module: ModuleType) -> str:
    """A name that no import asks for."""
    return f"trueloop_loaded_{id(module):x}"


def rename(module: ModuleType, old: str, new: str) -> None:
    if getattr(module, "__name__", None) == old:
        module.__name__ = new


def is_installed_path(place: str) -> bool:
    return is_library(place) or bool(place and place in os.getenv("PYTHONPATH", "").split(os.pathsep))


def importable_in(folder: Path) -> set[str]:
    names = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/*.py")}
    return names - {"__main__", "trueloop", *sys.stdlib_module_names}


def is_a_library(module: ModuleType | None) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", [])]
    return any(is_installed(Path(place)) for place in places if place)


def set_threads(count: int) -> None:
    if torch.get_num_threads() != count:  # setting it also ends MKL's own choice
        torch.set_num_threads(count)
