"""The GPT's data: --data as an array of tokens for each split."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trueloop.base.files import digest
from trueloop.messages import require
from trueloop.rules.texts import TextRules
from trueloop.tasklib.warm_start import cannot_tell, check_start, lacks_record
from trueloop.text import held_out, nanogpt, sources
from trueloop.text.cache import cached_tokens
from trueloop.text.code_pages import CodePages
from trueloop.text.held_out import Part
from trueloop.text.sampling import length_and_temperature
from trueloop.text.vocabularies import read_tokenizer, vocabulary_of

Tokens = dict[str, np.ndarray]  # by split


def load_tokens(cfg: Any) -> tuple[Tokens, dict]:
    """The tokens of each split, and the facts to save beside the weights."""
    require(cfg.context > 0, "--context must be above 0")
    length_and_temperature(cfg)  # refused now, and not at the first preview
    check_start(cfg, needs="", same=" ".join(name for name in ("heads", "token_shift") if hasattr(cfg, name)))
    parts, meta = load_parts(cfg)
    if cfg.text_column != "text" and TextRules.of(cfg).refuses_faults and not cfg.evaluate:
        has_records = any(part.cells for part in parts.values())
        require(has_records, f"--text-column is for JSON and Parquet, and {cfg.data} is read as plain text; drop it")
    is_unrecorded = cfg.meta and "trained_text" not in cfg.meta and lacks_record(cfg)
    parts, facts = held_out.split(parts, vocabulary_of(meta), cfg, trained_before(cfg) if is_unrecorded else None)
    tokens = {name: part.tokens for name, part in parts.items()}
    for name, ids in tokens.items():
        least = cfg.context + 1 if name == "train" and not cfg.evaluate else 2
        require(len(ids) >= least, f"{cfg.data} is empty or too short: {name} has {len(ids)} of {least} tokens needed")
    return tokens, meta | facts


def load_parts(cfg: Any) -> tuple[dict[str, Part], dict]:
    files = nanogpt.find_files(cfg.data) if cfg.data and TextRules.of(cfg).reads_token_files else {}
    return load_token_files(files, cfg) if files else load_text(cfg)


def trained_before(cfg: Any) -> Part:
    """The training text of --init-from, from this run's --data or else its own, whichever is as it was."""
    first = SimpleNamespace(**vars(cfg) | cfg.first_settings | {"folds": None, "tokenizer": None})
    for data in [cfg.data] + ([first.data] if Path(first.data or "").expanduser().exists() else []):
        parts, keys = load_parts(cfg if data == cfg.data else first)
        if keys["train"] == cfg.meta.get("train"):
            return held_out.cut(parts, first)["train"]
    raise cannot_tell(f"--init-from {cfg.init_from}")


def vocabulary_size(meta: dict) -> int:
    """The width of the model's head. A large one is a multiple of 64, which a GPU multiplies far faster."""
    size = vocabulary_of(meta).size
    return size if size < 1024 else 64 * math.ceil(size / 64)


def chosen_vocabulary(cfg: Any) -> dict[str, Any]:
    """What a trained run or --tokenizer says about the tokens, as entries of meta."""
    if not cfg.meta:
        return {"tokenizer": read_tokenizer(cfg.tokenizer)} if cfg.tokenizer else {}
    if cfg.tokenizer and getattr(cfg, "warm_start", False):
        same = read_tokenizer(cfg.tokenizer) == cfg.meta.get("tokenizer")
        require(same, f"--init-from {cfg.init_from} was trained with other tokens; drop --tokenizer, or --init-from")
    return {name: cfg.meta[name] for name in ("tokenizer", "characters", "token_ids") if name in cfg.meta}


def load_text(cfg: Any) -> tuple[dict[str, Part], dict]:
    code_pages = CodePages(cfg, () if TextRules.of(cfg).guesses_code_pages or cfg.new_data else ("utf-8", "cp1252"))
    texts = sources.find(cfg, code_pages)
    described = chosen_vocabulary(cfg)
    vocabulary = vocabulary_of(described)
    reading = digest(cfg.encoding, code_pages.guessed, described)
    parts = {}
    for name, text in texts.items():
        key = digest(text.key, reading, bool(text.cells))
        tokens = cached_tokens(key, vocabulary.encode(text.pieces), vocabulary.dtype)
        parts[name] = Part(tokens, key, cfg.data or "Python's source", text.cells)
    keys = {name: text.key for name, text in texts.items()}  # so that a resume notices other text
    return parts, keys | code_pages.as_meta() | described


def load_token_files(files: dict[str, Any], cfg: Any) -> tuple[dict[str, Part], dict]:
    folder = files["train"].parent
    described = chosen_vocabulary(cfg)
    reads_bytes = f"{cfg.data} holds tokens, and the model of --init-from or --evaluate reads bytes; give it text"
    require(described or not cfg.meta, reads_bytes)
    if cfg.meta and not cfg.tokenizer:
        nanogpt.require_same_characters(folder, described)
    described = described or nanogpt.describe_vocabulary(folder)
    size = vocabulary_of(described).size
    keys = {name: digest(path) for name, path in files.items()}
    parts = {}
    for name, path in files.items():
        parts[name] = Part(nanogpt.read_tokens(path, keys[name], size), digest(keys[name], described), str(path))
    return parts, keys | described
