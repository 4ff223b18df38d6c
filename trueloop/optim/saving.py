"""An optimizer's own state_dict, with each weight's part taken out under the weight's name."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trueloop.optim.fused import Fused


def taken_apart(optimizer: Any, weights: dict[str, Tensor]) -> tuple[dict[str, dict], dict[str, Any]]:
    """The weights' states by name, and the rest."""
    if isinstance(optimizer, Fused):  # torch's state_dict would take a second to import what it needs
        slots = {name: optimizer.state[weight] for name, weight in weights.items() if optimizer.state.get(weight)}
        return slots, {"param_groups": [group | {"params": None} for group in optimizer.param_groups]}
    saved = dict(optimizer.state_dict())
    names = names_by_number(optimizer, weights) if isinstance(saved.get("state"), dict) else {}
    if names:
        slots = {names[key]: value for key, value in saved["state"].items() if key in names}
        return slots, saved | {"state": {key: value for key, value in saved["state"].items() if key not in names}}
    return {}, saved


def put_together(optimizer: Any, weights: dict[str, Tensor], slots: dict[str, dict], rest: dict[str, Any]) -> None:
    if isinstance(optimizer, Fused):
        for group, saved in zip(optimizer.param_groups, rest["param_groups"], strict=True):
            group |= saved | {"params": group["params"]}
        optimizer.state.update({weights[name]: own for name, own in slots.items()})
        return
    names = names_by_number(optimizer, weights)
    own = {number: slots[name] for number, name in names.items() if name in slots}
    if not getattr(optimizer, "defaults", {}).get("capturable") and not getattr(optimizer, "defaults", {}).get("fused"):
        for state in own.values():  # torch keeps it on the host, and would wait for it on a device
            state |= {"step": state["step"].cpu()} if torch.is_tensor(state.get("step")) else {}
    groups = list(optimizer.param_groups)
    safe = {number: {key: value for key, value in state.items() if survives(value)} for number, state in own.items()}
    optimizer.load_state_dict(rest | {"state": rest["state"] | safe} if own else rest)
    for index, group in enumerate(groups):  # torch has made new ones, but the optimizer may hold on to the old
        group |= optimizer.param_groups[index]
        optimizer.param_groups[index] = group
    for number, state in own.items():  # torch has cast each tensor to its weight's type, even masks and counts
        loaded = optimizer.state.get(weights[names[number]], {})
        for key, value in state.items():
            if not survives(value):
                loaded[key] = value
            elif torch.is_tensor(value) and torch.is_tensor(loaded.get(key)) and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)


def settings_of(group: dict) -> dict[str, Any]:
    return {name: value for name, value in group.items() if isinstance(value, int | float | str | tuple | torch.dtype)}


def survives(value: Any) -> bool:
    """torch's load_state_dict builds each iterable anew from its items, which garbles texts, arrays and the like."""
    if type(value) in (list, tuple, dict):
        return all(map(survives, value.values() if isinstance(value, dict) else value))
    return torch.is_tensor(value) or not isinstance(value, Iterable)


def names_by_number(optimizer: Any, weights: dict[str, Tensor]) -> dict[int, str]:
    names = {weight: name for name, weight in weights.items()}
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {number: names[weight] for number, weight in enumerate(held) if weight in names}


def rests_of_format_2(optimizers: list, weights: dict[str, Tensor], groups: list[dict]) -> list[dict[str, Any]]:
    """Formats 1 and 2 kept only the settings of all groups, in one list."""
    saved, rests = iter(groups), [taken_apart(optimizer, weights)[1] for optimizer in optimizers]
    for rest in rests:
        rest["param_groups"] = [group | next(saved) | {"params": group["params"]} for group in rest["param_groups"]]
    return rests
