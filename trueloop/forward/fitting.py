"""Loading weights from a file into a model, whose names and shapes they must fit."""

import re
from typing import Any

from torch import Tensor, nn

from trueloop.forward.model_state import load
from trueloop.forward.unlisted import UNLISTED
from trueloop.messages import require


def uncompiled(name: str) -> str:
    return re.sub(r"\b_orig_mod\.", "", str(name))


def load_exactly(model: nn.Module, saved: dict[str, Any], may_lack: Any = ()) -> None:
    """Load weights that fit the model, or name those that do not. torch.compile's prefix counts on neither side."""
    wanted = model.state_dict(keep_vars=True)
    names = {uncompiled(name): name for name in wanted}
    saved = with_tied({names.get(uncompiled(name), name): value for name, value in saved.items()}, wanted)
    misfits = [
        f"{name} is {shape_in(saved, name)} there and {shape_in(wanted, name)} in the model"
        for name in {**wanted, **saved}
        if name != UNLISTED and (name in saved or name not in may_lack) and not fits(name, saved, wanted)
    ]
    require(not misfits, f"{len(misfits)} weights do not fit this model: {'; '.join(misfits[:4])}")
    try:
        load(model, saved)
    except RuntimeError as error:
        raise ValueError(f"the weights do not fit this model: {error}") from error


def with_tied(saved: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Many files hold a tied weight under one of its names only."""
    tensors = {name: id(value) for name, value in wanted.items() if isinstance(value, Tensor)}
    found = {tensors[name]: value for name, value in saved.items() if name in tensors}
    return {name: found[identity] for name, identity in tensors.items() if identity in found} | saved


def fits(name: str, saved: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Buffers and extra state may take any shape that their module accepts."""
    if name not in saved or name not in wanted:
        return False
    shaped = isinstance(wanted[name], nn.Parameter) and not nn.parameter.is_lazy(wanted[name])
    return not shaped or shape_in(saved, name) == shape_in(wanted, name)


def shape_in(weights: dict[str, Any], name: str) -> Any:
    if name not in weights:
        return "missing"
    shaped = isinstance(weights[name], Tensor) and not nn.parameter.is_lazy(weights[name])
    return list(weights[name].shape) if shaped else "no tensor"
