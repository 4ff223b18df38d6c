"""A warm start must begin as the model that the earlier run ended with."""

import copy
from typing import Any

import torch

from trueloop.base.seeding import reseed
from trueloop.config import code_record, warm_start
from trueloop.forward.module import Forward, before_prepare
from trueloop.loading.device import leaves
from trueloop.messages import flag, log, require
from trueloop.storage.saved_model import new_model


def check(forward: Forward) -> None:
    """Weights that fit may still be computed with in another way, such as under another number of heads."""
    cfg, found = forward.cfg, warm_start.earlier_run(forward.cfg)
    if not found or not warm_start.is_same_task(found[0], cfg):
        return
    config, lead = found[0], f"--init-from {cfg.init_from} was trained with"
    edited = code_record.edited(config.get("code"), cfg.invocation.code)
    model_then = edited and code_record.part(config["code"], "model")
    if model_then and model_then != code_record.part(cfg.invocation.code, "model"):
        advice = "set it back, or take its weights all the same with --allow-edits"
        require(cfg.invocation.common.allow_edits, f"{lead} other code for the model, in {edited}; {advice}")
    options = getattr(getattr(forward.task, "Options", None), "__dataclass_fields__", {})
    of_all = {name for base in type(cfg).__mro__ for name in getattr(base, "__annotations__", {})}
    names = (options.keys() - of_all) & config["shaping"].keys() & cfg.invocation.shaping.keys()
    changed = {name: config["shaping"][name] for name in sorted(names) if config["shaping"][name] != getattr(cfg, name)}
    if changed and not computes_alike(forward, changed):
        settings = " ".join(f"{flag(name)} {value}" for name, value in changed.items())
        raise ValueError(f"{lead} {settings}, and its weights make another model without; give that again")


def computes_alike(forward: Forward, settings: dict[str, Any]) -> bool:
    """Whether a model of these settings gives the same for a few rows, with the same weights."""
    then = copy.copy(forward.cfg)
    vars(then).update(settings)
    ours = outputs_of(forward.model, forward)
    try:
        other = new_model(forward.task, then, forward.batches.meta)
        other.load_state_dict(forward.model.state_dict())
        theirs = outputs_of(other.to(next(forward.model.parameters()).device), forward)
    except Exception as error:  # as with a shorter context than these rows need
        log.info(f"the model of --init-from cannot run these rows, so the two are not compared: {error}")
        return True
    alike = [a.shape == b.shape and a.allclose(b, 1e-4, 1e-6, True) for a, b in zip(ours, theirs, strict=False)]
    return len(ours) == len(theirs) and all(alike)


def outputs_of(model: torch.nn.Module, forward: Forward) -> list[torch.Tensor]:
    reseed("same model")
    rows = list(range(min(len(forward.batches.splits["train"]), 4)))
    outputs = before_prepare(model, forward.task, forward.batches, rows)
    return [leaf.float() for leaf in leaves(outputs) if torch.is_tensor(leaf)]
