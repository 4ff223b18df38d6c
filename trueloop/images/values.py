"""Images as a program has them: PIL images, arrays, tensors and paths, alone or many."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from trueloop.images import image_sets, pixels
from trueloop.images.image_sets import Picture
from trueloop.images.pixels import Image
from trueloop.images.ranges import Range, Ranges, as_bytes, kind_of, range_for, sample_of
from trueloop.messages import require

CHANNELS = (1, 3, 4)


def pictures_of(inputs: Any, cfg: Any, ranges: Ranges) -> list[Picture]:
    """One that has no file is named by its place, from 0."""
    pictures = list(unnamed_pictures(inputs, cfg, ranges))
    for place, picture in enumerate(pictures):
        picture.name = picture.name or str(place)
    return pictures


def unnamed_pictures(value: Any, cfg: Any, ranges: Ranges) -> Iterator[Picture]:
    if isinstance(value, str | os.PathLike):
        yield from image_sets.read_unlabelled(os.fspath(value), cfg)
    elif isinstance(value, Image.Image) and is_unread_file(value):  # a large JPEG is then decoded as by --predict
        yield from image_sets.read_unlabelled(value.filename, cfg)
    elif isinstance(value, bytes | Image.Image):
        yield Picture("", "", lambda: value)
    elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        batch = as_batch(value)
        within = (0, 255) if batch.dtype == np.uint8 else telling_range(batch, ranges)
        yield from (Picture("", "", partial(pixels.from_values, values, within)) for values in batch)
    else:
        is_many = isinstance(value, Iterable) and not isinstance(value, Mapping)
        require(is_many, f"{type(value).__name__} is no image; give PIL images, arrays, tensors or paths")
        for item in value:
            yield from unnamed_pictures(item, cfg, ranges)


def telling_range(batch: np.ndarray, ranges: Ranges) -> Range:
    """Values in another scale than the training images had would all come out black, or white."""
    within, sample = range_for(batch, "the array", ranges), sample_of(batch)
    is_flat = np.ptp(as_bytes(sample, within)) < 2 and sample.min() < sample.max() and kind_of(batch) in ranges
    require(
        not is_flat,
        f"the array has pixels from {sample.min():.6g} to {sample.max():.6g}, and the training images had them "
        f"from {within[0]:.6g} to {within[1]:.6g}; scale it as they were",
    )
    return within


def is_unread_file(value: Any) -> bool:
    return bool(getattr(value, "tile", None)) and os.path.isfile(value.filename) and value.tell() == 0


def as_batch(value: Any) -> np.ndarray:
    """(images, height, width, channels), with the channels wherever their number shows them to be."""
    is_tensor = isinstance(value, torch.Tensor)
    array = (value.float() if value.is_floating_point() else value).numpy(force=True) if is_tensor else value
    shape = array.shape
    unclear = f"an array of shape {shape} is no image or batch of them; give (height, width, channels), or a list"
    if array.ndim == 2:
        array = array[None, :, :, None]
    elif array.ndim == 3 and shape[2] in CHANNELS:
        array = array[None]
    elif array.ndim == 3 and is_tensor and shape[0] in (1, 3):
        array = array[None].transpose(0, 2, 3, 1)
    elif array.ndim == 3 and shape[0] not in (3, 4):  # else colours and a few grey images look the same
        array = array[..., None]
    elif array.ndim == 4 and shape[3] not in CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    require(array.ndim == 4 and array.shape[3] in CHANNELS and all(array.shape[1:]), unclear)
    pixels.check_size(array.shape[2], array.shape[1], "the array")
    return array.astype(np.uint8) * 255 if array.dtype == bool else array
