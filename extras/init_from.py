"""--init-from: first weights from a run folder, a safetensors file or another project's checkpoint."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from train import require

WRAPPERS = ("model", "MODEL", "model_state", "model_state_dict", "state_dict")  # where trainers nest weights


def load(model: nn.Module, path: Path) -> None:
    """Load weights that fit the model exactly, or name those that do not."""
    wanted = model.state_dict(keep_vars=True)
    weights = with_tied(without_prefixes(read(path), wanted), wanted)
    there, here = shapes(weights), shapes(wanted)
    misfits = [
        f"{name} is {there.get(name, 'missing')} there and {here.get(name, 'missing')} in the model"
        for name in here | there
        if there.get(name) != here.get(name)
    ]
    require(not misfits, f"{len(misfits)} weights in {path} do not fit this model: {'; '.join(misfits[:4])}")
    model.load_state_dict(weights)


def read(path: Path) -> dict[str, Any]:
    """The dictionary of weights in a file. Runs no pickled code."""
    if path.is_dir():
        path = (path / "best" if (path / "best").is_dir() else path) / "model.safetensors"
    require(path.is_file(), f"--init-from found no {path}; check the path")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is damaged, or holds objects other than tensors; save a state_dict") from error
    require(isinstance(weights, dict), f"{path} holds no dictionary of weights; save a state_dict")
    for key in WRAPPERS:
        if isinstance(weights.get(key), dict):
            weights = weights[key]
    return weights


def without_prefixes(weights: dict[str, Any], wanted: dict[str, Tensor]) -> dict[str, Any]:
    """Undo torch.compile's and DDP's prefixes, but leave a layer that is really called `module`."""
    weights = {re.sub(r"\b_orig_mod\.", "", str(name)): tensor for name, tensor in weights.items()}
    while not weights.keys() <= wanted.keys() and all(name.startswith("module.") for name in weights):
        weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


def with_tied(weights: dict[str, Any], wanted: dict[str, Tensor]) -> dict[str, Any]:
    """Many files hold a tied weight under one of its names only."""
    found = {id(wanted[name]): tensor for name, tensor in weights.items() if name in wanted}
    return {name: found[id(tensor)] for name, tensor in wanted.items() if id(tensor) in found} | weights


def shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value.shape) if isinstance(value, Tensor) else "no tensor" for name, value in weights.items()}
