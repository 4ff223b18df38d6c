"""What the GPT's tokens stand for: bytes, characters, or the subwords of a Hugging Face tokenizer."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trueloop.messages import require

PIECE = re.compile(r".{1,20000}(?:.{0,2000}?\S(?=\s))?", re.DOTALL)  # ends with a word where it can
PIECES_AT_ONCE = 16  # a tokenizer's output takes far more memory than its ids


@dataclass
class Vocabulary:
    """The bytes of UTF-8."""

    size: int = 256
    characters_a_token = 1

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.size - 1)

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of one text, which may be cut anywhere."""
        for piece in pieces:
            yield np.frombuffer(piece.encode(errors="surrogateescape"), np.uint8)

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def line_ends(self) -> np.ndarray:
        """For each id, whether its text holds a line break."""
        return np.array(["\n" in self.decode([token]) for token in range(self.size)])


class Characters(Vocabulary):
    def __init__(self, characters: list[str]) -> None:
        super().__init__(len(characters))
        self.characters = characters

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        ids = {character: index for index, character in enumerate(self.characters)}
        for piece in pieces:
            unknown = "".join(sorted(set(piece) - ids.keys()))
            require(not unknown, f"this model's characters do not include {unknown[:20]!r}; leave them out")
            yield np.array([ids[character] for character in piece], self.dtype)

    def decode(self, ids: list[int]) -> str:
        return "".join(self.characters[index] for index in ids)


class Subwords(Vocabulary):
    characters_a_token = 4  # about

    def __init__(self, tokenizer_json: str) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        super().__init__(max(self.tokenizer.get_vocab().values()) + 1)

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        pieces = cut_between_words(pieces)
        while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
            for encoding in self.tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                yield np.array(encoding.ids, self.dtype)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)


class Numbers(Vocabulary):
    """Tokens whose text is unknown, written as their ids."""

    characters_a_token = Subwords.characters_a_token

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for words in map(str.split, cut_between_words(pieces)):
            valid = all(word.isdecimal() and int(word) < self.size for word in words)
            require(valid, "this model has no tokenizer, so give it token ids with spaces between them")
            yield np.array([int(word) for word in words], self.dtype)

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


def cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """So that a tokenizer gives the ids that it would give for the whole text."""
    unfinished = ""
    for piece in filter(None, pieces):
        *finished, unfinished = PIECE.findall(unfinished + piece)
        yield from finished
    yield unfinished


subwords = functools.lru_cache(maxsize=1)(Subwords)  # each sample needs it again


def vocabulary_of(meta: dict) -> Vocabulary:
    if "tokenizer" in meta:
        return subwords(meta["tokenizer"])
    if "characters" in meta:
        return Characters(meta["characters"])
    return Numbers(meta["token_ids"]) if "token_ids" in meta else Vocabulary()


def read_tokenizer(name: str) -> str:
    """As JSON, for meta: from a name on the Hugging Face Hub, a folder or a tokenizer.json."""
    from trueloop.language.pretrained import library, load_auto_tokenizer

    path = Path(name).expanduser()
    if not path.is_file():
        return load_auto_tokenizer(name, "--tokenizer").backend_tokenizer.to_str()
    with library(name, "--tokenizer") as transformers:
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path)).backend_tokenizer.to_str()
