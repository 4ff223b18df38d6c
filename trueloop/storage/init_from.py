"""--init-from: first weights from a run folder, a safetensors file or another project's checkpoint."""

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trueloop.forward.fitting import load_exactly, uncompiled
from trueloop.forward.model_state import frozen_names
from trueloop.messages import require
from trueloop.storage import weights

WRAPPERS = ("model", "MODEL", "model_state", "model_state_dict", "state_dict")  # where trainers nest weights


def weights_for(model: nn.Module, path: Path) -> dict[str, Any]:
    """With the frozen weights that a run did not save, which the model has already."""
    saved, own = {uncompiled(name): value for name, value in read(path).items()}, model.state_dict()
    require(saved, f"--init-from {path} holds no weights")
    if not (checksum := weights.frozen_checksum(file_in(path).parent)):
        return saved
    weights.require_frozen(model, checksum, path)
    return {name: own[name] for name in frozen_names(model)} | saved


def load_frozen(model: nn.Module, path: Path) -> None:
    """Those of the model's frozen weights that the file has, under any prefix."""
    saved = {bare(name): value for name, value in read(path).items()}
    found = {name: saved[bare(name)] for name in frozen_names(model) if bare(name) in saved}
    load_exactly(model, found, may_lack=model.state_dict())


def bare(name: str) -> str:
    return re.sub(r"^(module\.)+", "", uncompiled(name))


def file_in(path: Path) -> Path:
    return (path / "best" if (path / "best").is_dir() else path) / "model.safetensors" if path.is_dir() else path


def read(path: Path) -> dict[str, Any]:
    """The dictionary of weights in a file. Runs no pickled code."""
    path = file_in(path)
    require(path.is_file(), f"--init-from found no {path}; check the path")
    if path.suffix == ".safetensors":
        return weights.read(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise ValueError(f"{path} is damaged, or holds objects other than tensors; save a state_dict") from error
    require(isinstance(saved, dict), f"{path} holds no dictionary of weights; save a state_dict")
    for key in WRAPPERS:
        if isinstance(saved.get(key), dict):
            saved = saved[key]
    return saved
