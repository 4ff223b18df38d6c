"""Which values are black and white in an image of 16-bit or float pixels.

One range serves a whole data set, so that a dark image stays darker than a bright one.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

Range = tuple[float, float]
Ranges = dict[str, Range]  # for "integer" and "float" pixels
USUAL = [(0, 1), (-1, 1), (0, 255), (0, 4095), (0, 65535)]
OVERSHOOT = 0.2  # resizing a float image leaves values this far outside its range
SAMPLED_PIXELS = 4096
STRAY_SHARE = 0.001  # of the pixels, at each end: hot pixels, say


def kind_of(values: np.ndarray) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def sample_of(values: np.ndarray) -> np.ndarray:
    """Some of the finite values, with the least and the greatest."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(1, values.dtype)
    return np.append(finite[:: 1 + finite.size // SAMPLED_PIXELS], [finite.min(), finite.max()])


def fit(samples: Iterable[np.ndarray]) -> Ranges:
    """For training: a usual range if the values fill half of it, and otherwise their own."""
    by_kind = defaultdict(list)
    for values in samples:
        by_kind[kind_of(values)].append(values)
    ranges = {}
    for kind, parts in sorted(by_kind.items()):
        low, high = extent(np.concatenate(parts))
        holding = [(black, white) for black, white in USUAL if black <= low and high <= white]
        filled = ((black, white) for black, white in holding if (high - low) / (white - black) > 1 / 2)
        ranges[kind] = next(filled, (low, high if high > low else low + 1))
    return ranges


def extent(values: np.ndarray) -> Range:
    """From the least value to the greatest, but for strays that would squeeze the rest into a few levels."""
    values = values[np.abs(values.astype(np.float64)) < 1e30]  # maps mark their gaps with the largest float
    least, low, high, most = map(float, np.quantile(values, [0, STRAY_SHARE, 1 - STRAY_SHARE, 1], method="nearest"))
    return (low, high) if 0 < 4 * (high - low) < most - least else (least, most)


def range_for(values: np.ndarray, name: str, ranges: Ranges) -> Range:
    """That of the training images. If none was of this kind, the narrowest usual one that holds the values."""
    if kind_of(values) in ranges:
        return ranges[kind_of(values)]
    sample = sample_of(values)
    low, high = float(sample.min()), float(sample.max())
    is_float = kind_of(values) == "float"
    for black, white in USUAL if is_float else USUAL[2:]:
        margin = OVERSHOOT * is_float * (white - black)
        if black - margin <= low and high <= white + margin:
            if is_float and white > 1 and high < white / 16:  # standardized, perhaps, and no dark image
                break
            return black, white
    raise ValueError(
        f"{name} has pixels from {low:.6g} to {high:.6g}, which is no usual range; scale them to 0..1 or 0..255"
    )


def as_bytes(values: np.ndarray, within: Range) -> np.ndarray:
    black, white = within
    inside = np.nan_to_num(values.astype(np.float64), nan=black).clip(black, white)
    return ((inside - black) * (255 / (white - black))).round().astype(np.uint8)
