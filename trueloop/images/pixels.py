"""Decode an image file, however it was saved, to upright 8-bit RGB."""

import io
import warnings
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


def decode(data: bytes, name: str, size: int) -> np.ndarray:
    """(size, size, 3) bytes. The image is stretched to a square, so that none of it is cut off."""
    image = open_image(data, name)
    try:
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
