"""--init-from: first weights from a run folder, a safetensors file or another project's checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from trueloop import weights
from trueloop.messages import require

WRAPPERS = ("model", "MODEL", "model_state", "model_state_dict", "state_dict")  # where trainers nest weights


def start_from(model: nn.Module, path: Path, load_weights: weights.Load) -> None:
    saved = read(path)
    try:
        load_weights(model, saved, weights.left_out_of(file_in(path).parent, model))
    except ValueError as error:
        raise ValueError(f"--init-from {path}: {error}") from error


def file_in(path: Path) -> Path:
    return (path / "best" if (path / "best").is_dir() else path) / "model.safetensors" if path.is_dir() else path


def read(path: Path) -> dict[str, Any]:
    """The dictionary of weights in a file. Runs no pickled code."""
    path = file_in(path)
    require(path.is_file(), f"--init-from found no {path}; check the path")
    if path.suffix == ".safetensors":
        return weights.read(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is damaged, or holds objects other than tensors; save a state_dict") from error
    require(isinstance(saved, dict), f"{path} holds no dictionary of weights; save a state_dict")
    for key in WRAPPERS:
        if isinstance(saved.get(key), dict):
            saved = saved[key]
    return saved
