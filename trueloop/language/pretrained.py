"""Hugging Face models for tasks. No code from a model's files is run, and no kernel is fetched unless asked for.

`describe` puts the model's configuration and tokenizer into meta, which is saved with every set of
weights. So --evaluate and --predict need neither the Hub nor the folder that --model named.
"""

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from trueloop import messages
from trueloop.base.files import read_json
from trueloop.optional import require
from trueloop.rules.tables import TableRules
from trueloop.rules.texts import LanguageRules
from trueloop.tables.table import listing, log
from trueloop.tasklib.warm_start import cannot_tell

TEXTS_AT_ONCE = 1000  # a tokenizer's output takes far more memory than the ids that are kept
CHARACTERS_A_TOKEN = 100  # at most; text beyond that is cut before it is tokenized
KERNEL_FETCHERS = {"mra", "rwkv", "yoso"}  # on a GPU these fetch a kernel, whatever they are told
say_once = functools.cache(log.info)  # the loop builds the model again for each export


@contextmanager
def library(name: str, flag: str = "--model") -> Iterator[Any]:
    """transformers without its progress bars and reports, and its many kinds of failure as one refusal."""
    transformers = require("transformers")
    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{flag} {name} cannot be loaded for this task; give a name on the Hugging Face Hub or a "
            f"folder from save_pretrained ({reason})"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def load_auto_tokenizer(name: str, flag: str = "--model") -> Any:
    with library(name, flag) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up from no files
            raise ValueError("it has no tokenizer")
    return tokenizer


def describe(name: str, **changes: Any) -> dict[str, Any]:
    """All but the weights of a model, as JSON. `changes` go into its configuration."""
    folder = Path(name).expanduser()
    messages.require(
        not (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file(),
        f"--model {name} holds only adapters; give the folder that `trueloop merge RUN FOLDER` makes of them",
    )
    with library(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    tokenizer = load_auto_tokenizer(name)
    with library(name):
        tokenizer_json = tokenizer.backend_tokenizer.to_str()
    paddings = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    settings = json.loads(config.to_json_string(use_diff=False)) | changes
    settings |= {"pad_token_id": next(each for each in paddings if each is not None), "dtype": "float32"}
    for key in ("_name_or_path", "transformers_version", "auto_map"):
        settings.pop(key, None)
    positions = getattr(config, "max_position_embeddings", 0) or 0
    return {
        "most_tokens": int(min(tokenizer.model_max_length, positions if positions > 0 else 2**31)),
        "end_token": tokenizer.eos_token_id,
        "config": settings,
        "tokenizer": tokenizer_json,
    }


def for_splitting(cfg: Any) -> Any:
    """A --model that one of our runs wrote has seen that run's rows, so the split is made as for a warm start."""
    path = Path(cfg.model, "meta.json").expanduser()
    if cfg.meta or not LanguageRules.of(cfg).knows_rows_of_model or not path.is_file():
        return cfg
    meta = read_json(path)
    if "digest" in meta and "trained" not in meta and TableRules.of(cfg).finds_unrecorded_rows and not cfg.split_copies:
        raise cannot_tell(f"--model {cfg.model}")
    return SimpleNamespace(**vars(cfg) | {"meta": {"trained": meta.get("trained", [])}, "warm_start": True})


def build(auto_class: str, cfg: Any, described: dict[str, Any], frozen: bool = False) -> Any:
    """The model with its pretrained weights; or, where a run's weights are about to be loaded, without.

    A `frozen` model's weights are not in the run folder, so it always gets them.
    """
    refuse_fetched_code(described["config"], cfg)  # in any run, since a folder may claim to be an old one
    with library(cfg.model) as transformers:
        config = transformers.AutoConfig.for_model(**without_kernels(described["config"]))
        kind = getattr(transformers, auto_class)
        if cfg.meta and not frozen:
            return kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model, report = kind.from_pretrained(
            os.path.expanduser(cfg.model),
            config=config,
            dtype=torch.float32,  # 16-bit weights lose small updates; --mixed-precision is the way to speed
            ignore_mismatched_sizes=True,  # a head for other labels
            output_loading_info=True,
            trust_remote_code=False,
            use_kernels=wants_kernels(),
            weights_only=True,
        )
    fresh = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if LanguageRules.of(cfg).refuses_faults:
        require_whole(model, fresh, sorted(report["unexpected_keys"]), cfg.model)
    if fresh:
        say_once(f"{cfg.model} has no weights that fit {listing(fresh, 4)}; they start at random")
    return model


def wants_kernels() -> bool:
    """By the variable of transformers, which takes its absence for a yes."""
    return os.getenv("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """A configuration may name a repository of the Hub as its attention."""
    return {
        name: without_kernels(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not re.match(r"_?(attn|experts)_implementation", str(name))
    }


def refuse_fetched_code(settings: dict[str, Any], cfg: Any) -> None:
    fetches = settings["model_type"] in KERNEL_FETCHERS and torch.cuda.is_available()
    if (fetches or settings.get("quantization_config")) and not wants_kernels():
        kind = settings["model_type"] if fetches else "quantized"
        raise ValueError(
            f"--model {cfg.model} is a {kind} model, which may fetch and run code from the Hub; "
            "give another, or set USE_HUB_KERNELS=YES to allow that"
        )


def require_whole(model: Any, fresh: list[str], unused: list[str], name: str) -> None:
    """Only a classifier's head may start at random, and only weights outside the layers may go unused."""
    body = f"{model.base_model_prefix}."
    lost = [key for key in fresh if model.can_generate() or (key.startswith(body) and ".pooler." not in key)]
    stacks = [f"{key}." for key, module in model.base_model.named_modules() if isinstance(module, nn.ModuleList)]
    spare = [key for key in unused if key.removeprefix(body).startswith(tuple(stacks)) and key.endswith(".weight")]
    found = f", but has {listing(unused, 1)}" if unused else ""
    fix = "give a model of the kind that this task needs, "
    fix += "saved by save_pretrained outside any wrapper and beside its own config.json"
    messages.require(not lost, f"--model {name} has no weights that fit {listing(lost, 2)}{found}; {fix}")
    messages.require(not spare, f"--model {name} has the weights {listing(spare, 2)} to spare; {fix}")


def is_among(model: Any, model_types: set[str]) -> bool:
    """Whether it is of one of these types, and takes a ready boolean mask of four dimensions as they do."""
    if model.config.model_type not in model_types or model.config._attn_implementation != "sdpa":
        return False
    return not sys.modules["transformers"].__version__.startswith("4.")


def freeze_lower_layers(model: nn.Module, share: float) -> None:
    """Freeze the embeddings and this share of the layers above them, which then need no backward pass."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    messages.require(stacks, f"{type(model).__name__} has no list of layers to freeze; set --frozen 0")
    layers = max(stacks, key=lambda stack: len(list(stack.parameters())))
    first_trained = next(layers[int(share * len(layers))].parameters())
    for parameter in itertools.takewhile(lambda each: each is not first_trained, model.parameters()):
        parameter.requires_grad_(False)


def load_tokenizer(described: dict[str, Any]) -> Any:
    tokenizer = require("tokenizers", "transformers").Tokenizer.from_str(described["tokenizer"])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenize(tokenizer: Any, texts: Sequence[str], special: bool = True) -> Iterator[Any]:
    """An encoding for each text. `special` adds what the model expects around one, such as [CLS]."""
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        yield from tokenizer.encode_batch_fast(texts[start : start + TEXTS_AT_ONCE], add_special_tokens=special)


def reach(tokens: int, whole: bool) -> int:
    """How many characters can matter to a row of so many tokens. A run that tokenizes texts `whole` reads all."""
    return sys.maxsize if whole else tokens * CHARACTERS_A_TOKEN


def export(model: Any, folder: Path, cfg: Any, meta: dict) -> None:
    """Put beside model.safetensors what `from_pretrained(folder)` needs."""
    export_tokenizer(folder, cfg, meta)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


def export_tokenizer(folder: Path, cfg: Any, meta: dict) -> None:
    start = Path(cfg.init_from, "best") if getattr(cfg, "warm_start", False) else None  # it needs no --model
    tokenizer = load_auto_tokenizer(str(start) if start and (start / "tokenizer.json").is_file() else cfg.model)
    if "chat" in meta and not tokenizer.chat_template:
        tokenizer.chat_template = meta["chat"]["template"]
    tokenizer.save_pretrained(folder)


def masked_model_types() -> set[str]:
    """The kinds of model that attend in both directions unless configured otherwise."""
    return set(require("transformers.models.auto.modeling_auto").MODEL_FOR_MASKED_LM_MAPPING_NAMES)
