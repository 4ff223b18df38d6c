"""Noise in a data set that no seed of ours reaches, and which forked workers would therefore repeat."""

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trueloop.base.seeding import reseed_host
from trueloop.base.tensors import bytes_of, is_dense
from trueloop.loading.device import leaves
from trueloop.loading.rows import Fetcher
from trueloop.loading.workers import in_workers
from trueloop.messages import require, warn

FAULT = "the same train rows differ when fetched twice under one seed"
FIX = "draw their noise from torch, NumPy or random, or from such a generator that the data set holds"


def look_for(fetch: Fetcher, split: Any, rows: Sequence[int], start_worker: Callable | None) -> bool:
    """Whether there is any. `start_worker` is given if the run has workers."""

    def contents() -> list[Any]:
        reseed_host("own noise")
        return [content_of(leaf) for row in rows for leaf in leaves(fetch(split, [row, row]))]

    contents()  # which may fill a cache, or make a generator
    fetch.forget()
    if contents() == contents():
        return False
    if start_worker:
        one, other = in_workers(lambda _: contents(), range(2), 2, start_worker)
        require(one != other, f"{FAULT}, and each of --workers would repeat that noise; {FIX}")
    warn(f"{FAULT}, so a resume or another layout gives another result; {FIX}")
    return True


def content_of(leaf: Any) -> Any:
    if is_dense(leaf):
        return zlib.crc32(bytes_of(leaf).cpu().numpy().data)
    if isinstance(leaf, np.ndarray) and leaf.dtype != object:
        return zlib.crc32(leaf.tobytes())
    return re.sub(r"0x\w+", "", str(leaf))
