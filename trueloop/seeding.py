"""Noise as a function of the place in a run."""

import random
import zlib
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def reseed(device: torch.device, *place: Any) -> None:
    """Seed the host's generators and this device's, so that no probe or restart can shift what they draw."""
    seed = zlib.crc32(repr(place).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)  # torch.manual_seed would visit every kind and card
