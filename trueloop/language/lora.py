"""Low-rank adapters (Hu et al., 2021) on a frozen Hugging Face model, by peft."""

import warnings
from pathlib import Path
from typing import Any

from trueloop import messages
from trueloop.optional import require


def check_options(cfg: Any) -> None:
    for name in ("lora", "lora_alpha"):
        value = getattr(cfg, name)
        messages.require(value is None or value > 0, f"{messages.flag(name)} must be above 0")
    for name in ("lora_alpha", "lora_modules"):
        messages.require(cfg.lora or not getattr(cfg, name), f"{messages.flag(name)} needs --lora RANK")


def add_adapters(model: Any, cfg: Any) -> Any:
    peft = require("peft")
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type)
    modules = cfg.lora_modules or usual or ["all-linear"]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=cfg.lora,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora,
        target_modules="all-linear" if modules == ["all-linear"] else modules,
    )
    for wanted in set(cfg.lora_modules or []) - {"all-linear"}:  # peft minds only if none of them matches
        messages.require(
            any(f".{name}".endswith(f".{wanted}") for name, _ in model.named_modules()),
            f"--lora-modules {wanted} is no part of {cfg.model}; give all-linear, or some of {linear_names(model)}",
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it rightly for GPT-2, and says so
        return peft.get_peft_model(model, config)


def linear_names(model: Any) -> str:
    names = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    return ", ".join(sorted({name.rpartition(".")[2] for name in names}))


def export(model: Any, folder: Path) -> None:
    """What `PeftModel.from_pretrained(base, folder)` needs."""
    model.save_pretrained(folder, save_embedding_layers=False)
    # safetensors writes for the owner alone, whatever the umask.
    (folder / "adapter_model.safetensors").chmod((folder / "adapter_config.json").stat().st_mode)
