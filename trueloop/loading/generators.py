"""Finding and seeding the random generators that a data set or a sampler holds, which `reseed` does not reach."""

import inspect
import os
import random
import sysconfig
import zlib
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from trueloop.settings import Settings

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL_ONES = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
PLAIN = (str, bytes, int, float, np.generic, np.ndarray, torch.Tensor, ModuleType, Settings)
LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), f"{Path(__file__).parents[1]}{os.sep}")
MOST_ITEMS, MOST_OBJECTS = 1_000, 20_000  # of a container, and in all: a data set may hold millions of rows


def generators_in(root: Any, but: Any = None) -> dict[str, Any]:
    """By their paths from `root`, which are the same in every process."""
    found = {}
    seen = {id(each): each for each in (*GLOBAL_ONES, but)}
    queue = deque([("", root)])
    while queue and len(seen) < MOST_OBJECTS:
        path, thing = queue.popleft()
        if id(thing) in seen or issubclass(type(thing), PLAIN):
            continue
        seen[id(thing)] = thing
        if issubclass(type(thing), GENERATORS):
            found[path] = thing
        else:
            queue.extend((f"{path}.{name}", part) for name, part in parts_of(thing).items())
    return found


def parts_of(thing: Any) -> dict[Any, Any]:
    kind = type(thing)
    if kind is MethodType or kind is partial:
        return {name: getattr(thing, name, None) for name in ("__self__", "__func__", "func", "args", "keywords")}
    parts: dict[Any, Any] = {}
    with suppress(Exception):  # a proxy may refuse any of this
        if kind is FunctionType:
            return {} if thing.__code__.co_filename.startswith(LIBRARIES) else variables_of(thing)
        if issubclass(kind, dict | list | tuple):
            parts |= enumerate(islice(thing.values() if isinstance(thing, dict) else thing, MOST_ITEMS))
        parts |= {"class": thing.__bases__ if issubclass(kind, type) else kind}
        parts |= {name: getattr(thing, name, None) for name in getattr(kind, "__slots__", ())}
        parts |= vars(thing)
    return parts


def variables_of(function: Any) -> dict[str, Any]:
    used = inspect.getclosurevars(function)
    return {**used.globals, **used.nonlocals, "defaults": (function.__defaults__, function.__kwdefaults__)}


def seed_all(generators: dict[str, Any]) -> None:
    """From the seed that `reseed` gave last."""
    for path, generator in generators.items():
        seed = zlib.crc32(f"{torch.initial_seed()} {path}".encode())
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)
