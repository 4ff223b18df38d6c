"""Large tensors in mapped files, whose pages the system may drop. So no process of FSDP holds a whole model."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

LEAST_BYTES = 1 << 18


def empty(shape: Any, dtype: torch.dtype) -> Tensor:
    """Its file lies in TMPDIR, has no name, and goes with the tensor."""
    count = torch.Size(shape).numel()
    if count * dtype.itemsize < LEAST_BYTES or not hasattr(os, "posix_fallocate"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    with tempfile.NamedTemporaryFile(prefix="trueloop-") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)  # or a full disk would be a bus error later
        except OSError as error:
            advice = "set TMPDIR to a disk with room"
            raise OSError(f"FSDP keeps whole weights in {tempfile.gettempdir()}; {advice}: {error}") from error
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype, device="cpu").view(shape)


def room_for_shard(tensor: Any) -> Tensor:
    """On a CPU, where the host's memory is what FSDP is there to spare."""
    return type(tensor.detach())(empty(tensor.to_local().shape, tensor.dtype), tensor._spec, requires_grad=False)


def is_mapped(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided
    return is_plain and value.untyped_storage().filename is not None


def copy_of(tensor: Tensor) -> Tensor:
    copy = empty(tensor.shape, tensor.dtype).copy_(tensor.detach())
    release([copy])
    return copy


def release(values: Iterable[Any]) -> None:
    """Leave the pages of those that are mapped to their files."""
    for tensor in filter(is_mapped, values):
        storage = tensor.untyped_storage()
        start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


def is_movable(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided
    return is_plain and value.nbytes >= LEAST_BYTES and value.is_contiguous() and not is_mapped(value)


class InFiles(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **kwargs or {})
        given = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
        is_new = is_movable(result) and result._base is None and not any(map(result.is_set_to, given))
        if is_new and not result.requires_grad:
            result = empty(result.shape, result.dtype) if function is torch.empty else copy_of(result)
        if function.__name__ != "__get__":
            release(given)
        return result


def move_weight(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    if is_movable(weight):  # made by other means, or in another thread, as `from_pretrained` does
        weight.data = copy_of(weight)


@contextmanager
def in_files() -> Iterator[None]:
    """The code within runs as ever, and so draws the same first weights."""
    with InFiles(), nn.modules.module.register_module_parameter_registration_hook(move_weight):
        yield
