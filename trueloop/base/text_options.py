"""The GPT's options for its text. They stand apart from the reader, which a task of one's own never imports."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass
class TextOptions:
    text_column: str = "text"  # where JSON Lines, Parquet and Hub data keep their text
    encoding: str | None = None  # of the text files, such as cp1250 (default: detected)
    tokenizer: str | None = None  # a name on the Hugging Face Hub, a folder or a tokenizer.json (default: bytes)
    folds: int | None = None  # cut the text before the test split into this many parts, in place of --val-fraction
    fold: int | None = None  # the part to validate on, from 0
    split_copies: bool | None = None  # score held-out passages even if they are trained on too
    new_tokens: int | None = None  # the length of a sample, after its prompt (default: 160)
    temperature: float | None = None  # of a sample; 0 takes the likeliest token (default: 0.8)

    MAY_CHANGE: ClassVar[set[str]] = {"new_tokens", "temperature"}
