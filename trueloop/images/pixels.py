"""Decode an image file, however it was saved, to upright 8-bit RGB."""

import hashlib
import io
import math
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trueloop.images.ranges import Range, Ranges, as_bytes, range_for, sample_of
from trueloop.optional import require

Image = require("PIL.Image", "pillow")
ImageOps = require("PIL.ImageOps", "pillow")

MAX_PIXELS = 150_000_000  # of a JPEG, which can be decoded at a fraction of its size
MAX_DECODED_PIXELS = 40_000_000
MAX_PROGRESSIVE_PIXELS = 100_000_000  # such a JPEG is held whole, whatever the fraction
MAX_DEEP_COLOUR_PIXELS = 25_000_000
MAX_SIDE = 65_535
LARGE_PIXELS = 1 << 22
ONE_LARGE_IMAGE = threading.Lock()  # at a time, or each thread would take its own share of memory
STRIP_PIXELS = 1 << 20
GRAIN_SIDE = 24
SKETCH_SIDE = 6
SKETCH_BYTES = SKETCH_SIDE**2 + 3
DEEP_COLOURS = re.compile("RGBA?;16[BLN]")  # as Pillow names such layouts
LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "GIF")
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # no EPS, which Pillow hands to a program
SUFFIXES = {f".{name.lower()}" for name in FORMATS} | {".jpg", ".jpe", ".jfif", ".tif", ".pgm", ".pbm", ".pnm"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place


class Unreadable(Exception):
    """A file that is damaged or is no image. The caller leaves it out, and says so."""


@dataclass(frozen=True)
class Crop:
    """How a pretrained model's images were made square, in timm's terms."""

    crop_pct: float  # the share of the resized side that is kept
    crop_mode: str  # what is resized to that side: the shorter edge (center), both (squash) or the longer (border)
    interpolation: str
    fill: tuple[int, ...] = (0, 0, 0)  # the border's colour

    def apply(self, image: Any, size: int) -> Any:
        resized = image.resize(self.resized_shape(image, size), Image.Resampling[self.interpolation.upper()])
        # Rounded as timm does it: a margin to cut goes to the even pixel, and a margin to fill goes down.
        corner = [round((size - edge) / 2) if edge > size else (size - edge) // 2 for edge in resized.size]
        square = Image.new("RGB", (size, size), tuple(self.fill))
        square.paste(resized, tuple(corner))
        return square

    def resized_shape(self, image: Any, size: int) -> tuple[int, ...]:
        side = math.floor(size / self.crop_pct)
        if self.crop_mode == "squash":
            return side, side
        if self.crop_mode == "border":
            return tuple(max(1, round(edge / (max(image.size) / side))) for edge in image.size)
        if side * side * max(image.size) / min(image.size) > MAX_PIXELS:
            raise ValueError("too long and thin to crop")
        return tuple(int(side * edge / min(image.size)) for edge in image.size)


class Reading(NamedTuple):
    """How a run turns images into its model's input."""

    size: int
    crop: Crop | None = None  # without one, an image is stretched to a square, so that none of it is cut off
    ranges: Ranges | None = None  # None in a run of format 1 or 2, which keeps the ranges and limits of then


@contextmanager
def opened(source: Any, name: str) -> Iterator[Any]:
    """Read the header only. The source is a file's path or its bytes, or an image already."""
    if isinstance(source, Image.Image):
        check_size(source.width, source.height, name)
        yield source.copy()  # decoding changes it in place
        return
    Image.init()
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        try:
            image = Image.open(file, formats=[each for each in FORMATS if each in Image.OPEN])
        except Image.DecompressionBombError:
            image = None
        except Image.UnidentifiedImageError:
            raise Unreadable("not an image in a known format") from None
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise Unreadable(f"damaged: {error}") from None
        if image is None or image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{name} has more than {MAX_PIXELS:,} pixels; shrink it or remove it")
        yield image


def check_size(width: int, height: int, name: str, most: int = MAX_DECODED_PIXELS) -> None:
    if width * height > most or max(width, height) > MAX_SIDE:
        limits = f"the limits are {most:,} in all and {MAX_SIDE:,} a side"
        raise ValueError(f"{name} has {width:,} x {height:,} pixels, and {limits}; shrink it or remove it")


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except MemoryError:  # which says nothing of the file
        raise
    except Exception as error:
        raise Unreadable(f"damaged: {error}") from None


def decode(source: Any, name: str, size: int, crop: Crop | None = None, ranges: Ranges | None = None) -> np.ndarray:
    """(size, size, 3) bytes."""
    return decode_with_form(source, name, Reading(size, crop, ranges))[0]


def decode_with_form(source: Any, name: str, reading: Reading) -> tuple[np.ndarray, str, bytes]:
    """The form is the image's own size, or empty if detail was lost in saving it. The grain is lost in shrinking."""
    size, crop, ranges = reading
    with opened(source, name) as image:
        form = "" if image.format in LOSSY_FORMATS else str(image.size)
        area = image.width * image.height
        if ranges is not None and image.info.get("progressive"):
            check_size(image.width, image.height, name, MAX_PROGRESSIVE_PIXELS)
        if not crop or (ranges is not None and area > MAX_DECODED_PIXELS):
            image.draft("RGB", (2 * size, 2 * size))  # a large JPEG decodes far faster at a fraction of its size
        if ranges is not None:
            check_size(image.width, image.height, name)
        with ONE_LARGE_IMAGE if image.width * image.height > LARGE_PIXELS else nullcontext():
            image = in_8_bits(image, source, name, ranges)
            with decoding():
                image = as_rgb(image)
                square = crop.apply(image, size) if crop else image.resize((size, size), Image.Resampling.BICUBIC)
                grain = grain_of(image, source) if image.width * image.height > size * size else b""
    return np.asarray(square), form, grain


def grain_of(image: Any, source: Any) -> bytes:
    """Single pixels, which tell one photo of a scene from the next. If those are all alike, its file does."""
    sample = image.resize((GRAIN_SIDE, GRAIN_SIDE), Image.Resampling.NEAREST).tobytes()
    if sample == sample[:3] * GRAIN_SIDE**2 and isinstance(source, Path | bytes):
        sample = source.read_bytes() if isinstance(source, Path) else source
    return hashlib.sha256(sample).digest()[:8]


def in_8_bits(image: Any, source: Any, name: str, ranges: Ranges | None) -> Any:
    """Upright too. Pillow's own conversion clips deeper pixels, which whitens them."""
    values = deep_values(image, source, name, in_colour=ranges is not None)
    if values is None:
        return upright(image)
    if ranges is not None:
        return from_values(values, range_for(values, name, ranges))
    values = np.nan_to_num(values.astype(np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def upright(image: Any) -> Any:
    with decoding():
        ImageOps.exif_transpose(image, in_place=True)
    return image


def deep_values(image: Any, source: Any, name: str, in_colour: bool = True) -> np.ndarray | None:
    """The pixels, if they have more than 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(upright(image))
    tiles = getattr(image, "tile", None) or []
    if not (in_colour and tiles and DEEP_COLOURS.fullmatch(str(layout_of(tiles[0])))):
        return None
    check_size(image.width, image.height, name, MAX_DEEP_COLOUR_PIXELS)
    # Pillow keeps only the high byte of 16-bit colours. Told the other byte order, it keeps the low one.
    values = np.asarray(upright(image)).astype(np.uint16)
    image.close()
    values <<= 8
    with opened(source, name) as again:
        again.tile = list(map(with_other_byte_order, again.tile))
        values |= np.asarray(upright(again))
    return values


def layout_of(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) else tile.args


def with_other_byte_order(tile: Any) -> Any:
    layout = layout_of(tile)
    is_big = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
    layout = layout[:-1] + ("L" if is_big else "B")
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)


def deep_sample(source: Any, name: str) -> np.ndarray | None:
    """For fitting a range."""
    with opened(source, name) as image:
        if image.format in LOSSY_FORMATS:
            return None
        check_size(image.width, image.height, name)
        values = deep_values(image, source, name)
    return None if values is None else sample_of(values[..., :3] if values.ndim == 3 else values)


def from_values(values: np.ndarray, within: Range) -> Any:
    """An image from (height, width) or (height, width, channels) numbers."""
    values = np.atleast_3d(values)
    scaled = np.empty(values.shape, np.uint8)
    for top, bottom in strips(values.shape[1], len(values)):
        scaled[top:bottom] = as_bytes(values[top:bottom], within)
        if values.shape[2] == 4:  # opacity has a range of its own
            opaque = 65535 if values.dtype == np.uint16 else within[1]
            scaled[top:bottom, :, 3] = as_bytes(values[top:bottom, :, 3], (0, opaque))
    return Image.fromarray(scaled[..., 0] if values.shape[2] == 1 else scaled)


def strips(width: int, height: int) -> Iterator[tuple[int, int]]:
    """Work on a few rows at a time needs no second copy of a large image."""
    rows = max(STRIP_PIXELS // width, 1)
    return ((top, min(top + rows, height)) for top in range(0, height, rows))


def as_rgb(image: Any) -> Any:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    seen = Image.new("RGB", image.size)  # as a viewer shows it: the colour under a clear pixel is arbitrary
    for top, bottom in strips(*image.size):
        strip = image.crop((0, top, image.width, bottom)).convert("RGBA")
        seen.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, top))
    return seen


def sketch(square: np.ndarray) -> bytes:
    """What compression leaves as it is: a tiny grey image, and the mean colour."""
    small = Image.fromarray(square).resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)
    return small.convert("L").tobytes() + small.reduce(SKETCH_SIDE).tobytes()
