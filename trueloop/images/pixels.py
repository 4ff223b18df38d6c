"""Decode an image file, however it was saved, to upright 8-bit RGB."""

import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueloop.optional import require

Image = require("PIL.Image", "pillow")
ImageOps = require("PIL.ImageOps", "pillow")

MAX_PIXELS = 150_000_000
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


def open_image(data: bytes, name: str) -> Any:
    """Read the header only."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[each for each in FORMATS if each in Image.OPEN])
    except Image.DecompressionBombError:
        image = None
    except Image.UnidentifiedImageError:
        raise Unreadable("not an image in a known format") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise Unreadable(f"damaged: {error}") from None
    if image is None or image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{name} has more than {MAX_PIXELS:,} pixels; shrink it or remove it")
    return image


def decode(data: bytes, name: str, size: int, crop: Crop | None = None) -> np.ndarray:
    """(size, size, 3) bytes. Without a `crop` the image is stretched to a square, so that none of it is cut off."""
    image = open_image(data, name)
    try:
        if crop:
            return np.asarray(crop.apply(as_rgb(ImageOps.exif_transpose(image)), size))
        image.draft("RGB", (2 * size, 2 * size))  # a large JPEG decodes far faster at a fraction of its size
        upright = as_rgb(ImageOps.exif_transpose(image))
    except Exception as error:
        raise Unreadable(f"damaged: {error}") from None
    return np.asarray(upright.resize((size, size), Image.Resampling.BICUBIC))


def as_rgb(image: Any) -> Any:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these, which whitens them
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # as a viewer shows it: the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
