"""Any state_dict as the entries of a checkpoint: one for each tensor, and a skeleton that marks their places."""

import copy
import pickle
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from trueloop.base.digests import digest_of
from trueloop.base.tensors import Shared, is_dense, is_sharded
from trueloop.base.unpickling import to_bytes
from trueloop.processes import gather, here, share_out

MARK = "a tensor of this checkpoint"
PROCESSES = "#processes"
OF_THE_FOLDER = "run folder"  # the parts that a checkpoint holds beside the script's
OF_THE_MODEL = "unlisted state"


def mark(key: str, on_device: bool = True) -> tuple[str, str, bool]:
    return MARK, key, on_device


def is_mark(value: Any) -> bool:
    return type(value) is tuple and len(value) == 3 and type(value[0]) is str and value[0] == MARK


def own_prefix(rank: int) -> str:
    return f"replica-{rank}/"


def mapped(tree: Any, path: tuple, change: Callable[[Any, tuple], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """The same dicts, lists and tuples, with change(leaf, its path) for each leaf."""
    if is_leaf(tree):
        return change(tree, path)
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # which keeps its type, and the versions of a model's modules
        for name, item in tree.items():
            changed[name] = mapped(item, (*path, name), change, is_leaf)
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(mapped(item, (*path, index), change, is_leaf) for index, item in enumerate(tree))
    return tree


class TakenApart:
    """A state's tensors by their keys, and a skeleton for each of its parts."""

    def __init__(self, state: dict[str, Any], all_own: bool) -> None:
        self.all_own = all_own
        self.tensors: dict[str, Any] = {}
        self.shared: set[str] = set()  # the keys of those that stood in a `Shared`
        self.skeletons = {f".{name}": self.skeleton_of(part, (name,)) for name, part in state.items()}

    def skeleton_of(self, tree: Any, path: tuple) -> Any:
        return mapped(tree, path, self.take_out, lambda value: is_dense(value) or isinstance(value, Shared))

    def take_out(self, value: Any, path: tuple) -> Any:
        if isinstance(value, Shared):
            return self.take_shared(value, path)
        key = "/".join(map(str, path))
        while key in self.tensors:
            key += "'"
        self.tensors[key] = value
        return mark(key, value.device.type == here.device.type)

    def take_shared(self, part: Shared, path: tuple) -> dict:
        known = set(self.tensors)
        skeleton = self.skeleton_of(dict(part), path)
        self.shared |= self.tensors.keys() - known
        return skeleton if self.all_own else dict(ChainMap(*gather(skeleton)))


def own_entries(state: dict[str, Any], common: set[str], all_own: bool) -> tuple[dict[str, Any], int]:
    """Those that this process writes, and the size of all. The tensors in `common` are known to be alike everywhere.

    What all processes hold alike is written once, and each takes a share of that work. The rest is written by each.
    """
    apart = TakenApart(state, all_own)
    common = set() if all_own else common | apart.shared
    sharded = {key: tensor for key, tensor in apart.tensors.items() if is_sharded(tensor)}
    whole = {key: value for key, value in (apart.tensors | apart.skeletons).items() if key not in sharded}
    alike = {} if all_own else held_alike(whole, common)
    writers = share_out(alike)
    entries = sharded | {PROCESSES: here.processes} if here.rank == 0 else dict(sharded)
    for key, value in whole.items():
        if writers.get(key, here.rank) == here.rank:
            name = key if key in alike or key in common else own_prefix(here.rank) + key
            entries[name] = value if key in apart.tensors else serialized(key, value)
    own_size = sum(size_of(value) for key, value in whole.items() if key not in alike)
    return entries, sum(gather(own_size)) + sum(alike.values()) + sum(map(size_of, sharded.values()))


def held_alike(values: dict[str, Any], common: set[str]) -> dict[str, int]:
    """The sizes of those that every process has, with the same content."""
    compared = values.keys() - common if here.hosts else set()
    everyone = gather({key: (size_of(value), key in compared and digest_of(value)) for key, value in values.items()})
    return {key: facts[0] for key, facts in everyone[0].items() if all(other.get(key) == facts for other in everyone)}


def serialized(key: str, skeleton: Any) -> bytes:
    try:
        return to_bytes(skeleton)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"the state_dict of {key[1:]!r} cannot be saved; keep only data in it: {error}") from error


def size_of(value: Any) -> int:
    return value.numel() * value.element_size() if is_dense(value) else 0
