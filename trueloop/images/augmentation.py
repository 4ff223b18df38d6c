"""Random changes to training images.

All noise comes from the global generators. The loop seeds those from the step, so a resume is exact.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueloop.images.pixels import Image, ImageOps
from trueloop.optional import require

ImageEnhance = require("PIL.ImageEnhance", "pillow")


def affine(image: Any, shear_x: float = 0, shear_y: float = 0, shift_x: float = 0, shift_y: float = 0) -> Any:
    """Shear about the centre, and shift by a share of the side."""
    side = image.width
    matrix = (1, shear_x, side * (shift_x - shear_x / 2), shear_y, 1, side * (shift_y - shear_y / 2))
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


# RandAugment (Cubuk et al., 2020). Each takes an image and a strength from -1 to 1.
OPERATIONS: dict[str, Callable[[Any, float], Any]] = {
    "identity": lambda image, strength: image,
    "shear_x": lambda image, strength: affine(image, shear_x=0.3 * strength),
    "shear_y": lambda image, strength: affine(image, shear_y=0.3 * strength),
    "shift_x": lambda image, strength: affine(image, shift_x=0.45 * strength),
    "shift_y": lambda image, strength: affine(image, shift_y=0.45 * strength),
    "rotate": lambda image, strength: image.rotate(30 * strength, Image.Resampling.BILINEAR),
    "brightness": lambda image, strength: ImageEnhance.Brightness(image).enhance(1 + 0.9 * strength),
    "colour": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "solarize": lambda image, strength: ImageOps.solarize(image, 256 * (1 - abs(strength))),
    "autocontrast": lambda image, strength: ImageOps.autocontrast(image),
    "equalize": lambda image, strength: ImageOps.equalize(image),
}


def augment(pixels: np.ndarray, cfg: Any) -> np.ndarray:
    """Crop, flip and RandAugment one square image."""
    image = Image.fromarray(pixels)
    if cfg.min_crop < 1:
        image = random_crop(image, cfg.min_crop)
    if cfg.flip and random.random() < 0.5:
        image = ImageOps.mirror(image)
    for operation in random.choices(list(OPERATIONS.values()), k=cfg.randaugment):
        image = operation(image, random.choice((-1, 1)) * cfg.magnitude / 30)
    return np.asarray(image)


def random_crop(image: Any, least_area: float) -> Any:
    area = random.uniform(least_area, 1)
    aspect = max(area, 3 / 4) ** random.uniform(-1, 1)  # never so wide or tall that it leaves the image
    width, height = (min(1, (area * factor) ** 0.5) for factor in (aspect, 1 / aspect))
    left, top = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
    box = [image.width * min(1, edge) for edge in (left, top, left + width, top + height)]
    return image.resize(image.size, Image.Resampling.BILINEAR, box)


def mixup(images: Tensor, alpha: float, on_device: bool = False) -> tuple[Tensor, Tensor]:
    """Blend each image with the one before it in the shuffled batch. Returns the shares of those too."""
    if on_device and images.device.type != "mps":  # Apple's GPU may have no Dirichlet kernel
        alphas = torch.full((len(images),), float(alpha), device=images.device)
        shares = torch.distributions.Beta(alphas, alphas, validate_args=False).sample()  # validating would wait
    else:
        shares = torch.from_numpy(np.random.beta(alpha, alpha, len(images))).float().to(images.device)
    shares = torch.minimum(shares, 1 - shares)  # each row stays mostly itself, so that an epoch uses them all
    return images.lerp(images.roll(1, dims=0), shares.view(-1, 1, 1, 1)), shares
