"""Low-rank adapters (Hu et al., 2021) on a frozen Hugging Face model, by peft."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trueloop import messages
from trueloop.language import chat
from trueloop.optional import require
from trueloop.rules.texts import LanguageRules

# Of the usual distance between two tokens' rows. SmolLM2's end of a turn is 0.02 from a twin, and 0.15 once tuned.
NEAR_A_TWIN, NEAR_THE_MEAN = 0.1, 0.25


def check_options(cfg: Any) -> None:
    for name in ("lora", "lora_alpha"):
        value = getattr(cfg, name)
        messages.require(value is None or value > 0, f"{messages.flag(name)} must be above 0")
    for name in ("lora_alpha", "lora_modules"):
        messages.require(cfg.lora or not getattr(cfg, name), f"{messages.flag(name)} needs --lora RANK")


def add_adapters(model: Any, cfg: Any, meta: dict | None = None) -> Any:
    """Given the `meta`, the rows of special tokens that the model has never learned to write are trained too."""
    tokens = chat.special_tokens(meta) if meta and LanguageRules.of(cfg).learns_special_tokens else []
    peft = require("peft")
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type)
    modules = cfg.lora_modules or usual or ["all-linear"]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=cfg.lora,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora,
        target_modules="all-linear" if modules == ["all-linear"] else modules,
        trainable_token_indices=rows_to_train(model, tokens),
    )
    for wanted in set(cfg.lora_modules or []) - {"all-linear"}:  # peft minds only if none of them matches
        messages.require(
            any(f".{name}".endswith(f".{wanted}") for name, _ in model.named_modules()),
            f"--lora-modules {wanted} is no part of {cfg.model}; give all-linear, or some of {linear_names(model)}",
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it rightly for GPT-2, and says so
        return peft.get_peft_model(model, config)


def rows_to_train(model: Any, tokens: Sequence[int]) -> dict[str, list[int]] | None:
    """By the name of the layer. peft makes a tied head follow the embedding."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = untrained(head.weight.detach(), sorted(set(tokens))) if tokens else []
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: rows for name, module in model.named_modules() if module in layers} if rows else None


def untrained(head: Tensor, tokens: list[int]) -> list[int]:
    """Tokens that were never targets have nearly one row, or the mean of all, so no adapter can single one out."""
    rows = head[tokens]
    squares = head.norm(dim=1).square() + rows.norm(dim=1, keepdim=True).square() - 2 * rows @ head.T
    distances = squares.clamp(min=0).sqrt()
    usual = distances.median(dim=1).values
    distances[range(len(tokens)), tokens] = torch.inf
    has_twin = distances.amin(dim=1) < NEAR_A_TWIN * usual
    is_middling = (rows - head.mean(dim=0)).norm(dim=1) < NEAR_THE_MEAN * usual
    return [token for token, lost in zip(tokens, (has_twin | is_middling).tolist(), strict=True) if lost]


def linear_names(model: Any) -> str:
    names = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    return ", ".join(sorted({name.rpartition(".")[2] for name in names}))


def export(model: Any, folder: Path) -> None:
    """What `PeftModel.from_pretrained(base, folder)` needs."""
    model.save_pretrained(folder, save_embedding_layers=False)
    # safetensors writes for the owner alone, whatever the umask.
    (folder / "adapter_model.safetensors").chmod((folder / "adapter_config.json").stat().st_mode)
