"""Keys that stand for the content of rows, and a compact record of many keys."""

import base64
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

EXACT_IN_FLOAT32 = 2**24
# The bytes that a record keeps of each key, by how many it holds. With 3, one new row in 17 million looks recorded.
KEPT_BYTES = {100_000: 3, 500_000: 2, np.inf: 1}


def keys_of(*columns: Iterable[Any]) -> np.ndarray:
    """A 64-bit key for each row, the same on every machine. A column holds texts or bytes, or is an array."""
    keys = np.ones(1, np.uint64)  # from 0, a row of zeros would get the key 0, which stands for none
    for column in columns:
        keys = mix(keys, column_keys(column))
    return keys


def column_keys(column: Iterable[Any]) -> np.ndarray:
    if isinstance(column, np.ndarray) and column.dtype.kind in "iub":
        return column.astype(np.uint64)
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        # To the digits that survive a spreadsheet or a float32, and with one spelling of NaN and of zero.
        large = np.abs(column) >= EXACT_IN_FLOAT32
        rounded = np.where(large, column.round(), np.where(large, 0, column).astype(np.float32))
        return np.where(np.isnan(column), np.nan, rounded + 0.0).astype(np.float64).view(np.uint64)
    cells = (cell.encode(errors="surrogatepass") if isinstance(cell, str) else cell for cell in column)
    return np.frombuffer(b"".join(hashlib.blake2b(cell, digest_size=8).digest() for cell in cells), "<u8")


def mix(keys: np.ndarray, other: np.ndarray | int) -> np.ndarray:
    """New keys that depend on both, by the output function of SplitMix64."""
    keys = keys * np.uint64(0x9E3779B97F4A7C15) + (np.uint64(other % 2**64) if isinstance(other, int) else other)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def variety(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, how many different `others` the rows with its key have."""
    codes = np.unique(keys, return_inverse=True)[1]
    pairs = np.unique(mix(keys, others), return_index=True)[1]
    return np.bincount(codes[pairs])[codes]


def pack(keys: np.ndarray, keys_a_row: int = 1) -> str:
    """A record of the keys, in the code of Elias and Fano. A compressor's output would differ between machines."""
    keys = np.sort(keys, axis=None)
    keys = np.delete(keys, np.flatnonzero(np.diff(keys) == 0))  # np.unique takes ten times as long
    kept = next(size for most, size in KEPT_BYTES.items() if len(keys) <= most * keys_a_row)
    short = np.sort(shortened(keys, len(keys), kept))
    low = short.astype("<i8").view(np.uint8).reshape(-1, 8)[:, :kept]
    high = np.zeros(2 * len(keys), bool)
    high[(short >> 8 * kept) + np.arange(len(keys))] = True
    return f"{len(keys)}:{kept}:{base64.b64encode(low.tobytes() + np.packbits(high).tobytes()).decode()}"


def is_recorded(keys: np.ndarray, record: str) -> np.ndarray:
    """Which of the keys the record holds. It never misses one."""
    *sizes, text = record.split(":")
    size, kept = map(int, sizes)
    data = np.frombuffer(base64.b64decode(text), np.uint8)
    low = data[: size * kept].reshape(size, kept) @ 256 ** np.arange(kept)
    high = np.flatnonzero(np.unpackbits(data[size * kept :])) - np.arange(size)
    return np.isin(shortened(keys, size, kept), (high << 8 * kept) + low)


def shortened(keys: np.ndarray, size: int, kept: int) -> np.ndarray:
    return (keys % np.uint64(size << 8 * kept)).astype(np.int64)
