"""The GPT's data: --data as an array of tokens for each split."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trueloop.files import digest, replacing
from trueloop.messages import require


@dataclass
class TextOptions:
    text_column: str = "text"  # where JSON Lines, Parquet and Hub data keep their text


def load_tokens(cfg: Any) -> tuple[dict[str, np.ndarray], dict]:
    """The tokens of each split, and the facts to save beside the weights."""
    require(cfg.context > 0, "--context must be above 0")
    files = [Path(cfg.data)] if cfg.data else sorted(Path(os.__file__).parent.glob("*.py"))
    if files[0].is_file() and files[0].suffix.lower() not in (".json", ".jsonl", ".parquet"):
        sources = {"train": (digest(*files), (piece for path in files for piece in read_text(path)))}
    else:
        from trueloop.text.sources import find

        sources = find(cfg)  # type: ignore[assignment]
    texts = {name: map_bytes(key, pieces) for name, (key, pieces) in sources.items()}
    size = len(texts["train"])
    for name, fraction in (("test", cfg.test_fraction), ("val", cfg.val_fraction)):
        if fraction and name not in texts:
            texts["train"], texts[name] = np.split(texts["train"], [-math.ceil(size * fraction)])
    for name, text in texts.items():
        least = cfg.context + 1 if name == "train" and not cfg.evaluate else 2
        require(len(text) >= least, f"{cfg.data} is empty or too short: {name} has {len(text)} of {least} bytes needed")
    return texts, {name: key for name, (key, _) in sources.items()}  # so that a resume notices other text


def vocabulary_size(meta: dict) -> int:
    return 256


def map_bytes(key: str, pieces: Iterable[str]) -> np.ndarray:
    """Text as UTF-8, written to a cache once and memory-mapped."""
    path = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"), "trueloop", f"{key}.bin")
    if not path.exists():
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(piece.encode() for piece in pieces)
    return np.memmap(path, mode="r") if path.stat().st_size else np.zeros(0, np.uint8)


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    with path.open(encoding=encoding or encoding_of(path)) as file:
        yield from iter(lambda: file.read(1 << 24), "")


def encoding_of(path: Path) -> str:
    """The first encoding in which all of the file is text."""
    with path.open("rb") as file:
        marked = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    for encoding in ["utf-16"] if marked else ["utf-8-sig", "cp1252"]:
        with suppress(UnicodeError):
            if not any("\0" in piece for piece in read_text(path, encoding)):
                return encoding
    raise ValueError(f"{path} is binary; give text in UTF-8, cp1252, or UTF-16 with a byte-order mark")
