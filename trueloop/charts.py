"""A line chart as an image tensor, for TensorBoard, with no plotting package."""

import numpy as np
import torch
from torch import Tensor

Color = tuple[float, float, float]


def line_chart(lines: dict[Color, np.ndarray], height: int = 120, width: int = 640) -> Tensor:
    """Lines of one length on one scale, as a CHW image in [0, 1]. NaN leaves a hole."""
    image = np.ones((height, width, 3), dtype=np.float32)
    image[-1] = 0.8  # a rule between charts that are stacked
    values = np.stack(list(lines.values()))
    finite = values[np.isfinite(values)]
    low, span = (finite.min(), np.ptp(finite) or 1.0) if finite.size else (0.0, 1.0)
    rows = np.arange(height)[:, None]
    for color, line in lines.items():
        edges = np.interp(np.linspace(0, len(line) - 1, width + 1), np.arange(len(line)), line)
        edges = (height - 6) - (edges - low) / span * (height - 12)
        top, bottom = np.minimum(edges[:-1], edges[1:]), np.maximum(edges[:-1], edges[1:])
        image[(rows >= top - 0.75) & (rows <= bottom + 0.75)] = color
    return torch.from_numpy(image).permute(2, 0, 1)
