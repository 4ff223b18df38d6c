"""Reading a checkpoint's pickles without running code that they name.

A checkpoint may hold data, objects of the classes in the user's own files, and what torch has been told is safe.
"""

import io
import pathlib
import pickle
import re
import sys
from types import SimpleNamespace
from typing import Any

import torch

from trueloop.base.errors import in_a_library
from trueloop.processes import here

FIX = "if you trust that, give it to torch.serialization.add_safe_globals in the task, with --allow-edits"
DATA = re.compile(
    r"(builtins|__builtin__) (bool|bytearray|bytes|complex|dict|float|(frozen)?set|int|list|long|x?range|slice|tuple)"
    r"|_codecs encode|collections (Counter|OrderedDict|defaultdict|deque)"
    r"|numpy (dtype|ndarray)|numpy\._?core\.multiarray (_reconstruct|scalar)|types SimpleNamespace"
    r"|torch (Size|device|bool|b?float\w+|complex\d+|u?int\d+)|torch\.serialization _get_layout"
    r"|torch\.storage UntypedStorage|torch\._utils _rebuild_(parameter|sparse_tensor|tensor_v[23])"
    r"|torch\.distributed\.checkpoint\.(metadata (\w*Metadata\w*|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|filesystem _StorageInfo)"
    # What a strategy may keep in its state: optimizers, schedulers and generators.
    r"|torch\.optim\.\w+ [A-Z]\w+|torch(\._C)? Generator|random Random|numpy\.random\.\w+ ([A-Z]\w+|__\w+_ctor)"
    r"|numpy\.random\.bit_generator __pyx_unpickle_SeedSequence"
)
PATHS = re.compile(r"pathlib(\.\w+)? (Pure)?(Posix|Windows)?Path")
OF_FORMATS_1_AND_2 = re.compile(r"trueloop\.checkpoints Sparse|(trueloop\.replicas|strategies)\.checkpoints Facts")


class Stored:
    """Stands for an object of a class that an earlier release had."""

    tensor: Any  # of one that wrapped a tensor


class DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if OF_FORMATS_1_AND_2.fullmatch(f"{module} {name}"):
            return Stored
        if PATHS.fullmatch(f"{module} {name}"):  # its module differs by Python's version, and its class by system
            return getattr(pathlib, name) if name.startswith("Pure") else pathlib.Path
        if DATA.fullmatch(f"{module} {name}"):
            return super().find_class(module, name)
        found = getattr(sys.modules.get(module), name, None)  # an import would run code
        if found is not None and (is_users_class(found) or found in torch.serialization.get_safe_globals()):
            return found
        raise pickle.UnpicklingError(f"it would run {module}.{name}; {FIX}")


def is_users_class(found: Any) -> bool:
    if not isinstance(found, type) or found.__module__.partition(".")[0] == "trueloop":
        return False
    file = getattr(sys.modules.get(found.__module__), "__file__", None)
    return file is not None and not in_a_library(file)


def load(file: Any, **_: Any) -> Any:
    return DataUnpickler(file).load()


def from_bytes(saved: bytes) -> Any:
    """What `to_bytes` or torch.save wrote. Tensors that were on a device go to this process's."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or here.on_cpu else storage.to(device=here.device)

    pickles = SimpleNamespace(__name__="pickle", Unpickler=DataUnpickler, load=load)
    return torch.load(io.BytesIO(saved), place, pickle_module=pickles, weights_only=False)


def to_bytes(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()
