"""Noise as a function of the place in a run."""

import random
import zlib
from functools import cache
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


@cache
def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"  # torch formats that string anew each time, which a small model's update would feel


def reseed(device: torch.device, *place: Any) -> None:
    """Seed the host's generators and this device's, so that no probe or restart can shift what they draw."""
    seed = zlib.crc32(repr(place).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if not is_cpu(device):
        torch.get_device_module(device).manual_seed(seed)  # torch.manual_seed would visit every kind and card
