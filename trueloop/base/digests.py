"""Telling whether two processes hold the same value."""

import hashlib
import pickle
from contextlib import suppress
from typing import Any

import torch

from trueloop.base.tensors import bytes_of, is_dense
from trueloop.base.unpickling import is_users_class


def digest_of(value: Any) -> bytes:
    """Of the content. A pickle's bytes would also depend on the order of a set, and on which objects are one."""
    if is_dense(value):
        hashed = hashlib.sha256(f"{value.dtype} {value.shape}".encode())  # zeros of two shapes have the same bytes
        hashed.update(bytes_of(value).cpu().numpy().data)
        return hashed.digest()
    if torch.is_tensor(value):
        sparse = value.to_sparse_coo().coalesce()
        return digest_of([sparse.indices(), sparse.values()])
    if isinstance(value, dict):
        return digest_of({(digest_of(key), digest_of(item)) for key, item in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        parts = list(map(digest_of, value))
        return hashlib.sha256(b"".join(parts if isinstance(value, list | tuple) else sorted(parts))).digest()
    if is_users_class(type(value)) and hasattr(value, "__dict__"):
        return digest_of(vars(value))
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # saving it names the cause
        return hashlib.sha256(pickle.dumps(value)).digest()
    return b""
