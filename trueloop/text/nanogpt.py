"""The files of nanoGPT's prepare.py: train.bin and val.bin, of 16-bit ids, and for characters meta.pkl."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from trueloop.base.files import digest
from trueloop.messages import log, require
from trueloop.tasklib.remembered import remembered
from trueloop.tasklib.split_names import choose_splits
from trueloop.text.cache import blocks, map_tokens
from trueloop.text.vocabularies import read_tokenizer

DTYPE = np.dtype("<u2")
GPT2 = "openai-community/gpt2"
GPT2_TOKENS = 50_257
MOST_META_BYTES = 1 << 23


def find_files(data: str) -> dict[str, Path]:
    """The token files by split, if --data is train.bin or its folder, or another split's file beside it."""
    path = Path(data).expanduser()
    folder = path.parent if path.is_file() and path.suffix == ".bin" else path
    if not (folder / "train.bin").is_file():
        return {}
    if path.is_file() and path.name != "train.bin":
        return {"train": path}
    names = sorted(file.name for file in folder.glob("*.bin") if not file.name.startswith("."))
    chosen = choose_splits([name.removesuffix(".bin") for name in names], str(folder))
    return {split: folder / f"{name}.bin" for split, name in chosen.items()}


def read_tokens(path: Path, key: str, vocabulary_size: int) -> np.ndarray:
    """`key` stands for the file's content."""
    require(path.stat().st_size % DTYPE.itemsize == 0, f"{path} does not hold whole 16-bit tokens; prepare it again")
    tokens = map_tokens(path, DTYPE)
    largest = remembered(digest("largest", key), lambda: max((int(ids.max()) for ids in blocks(tokens)), default=0))
    require(
        largest < vocabulary_size,
        f"{path} holds the token {largest:,}, and the vocabulary has {vocabulary_size:,}; "
        "set --tokenizer to the one that wrote it",
    )
    return tokens


def describe_vocabulary(folder: Path) -> dict[str, Any]:
    """For meta. Like nanoGPT, it takes the tokens for GPT-2's unless meta.pkl says otherwise."""
    if (folder / "meta.pkl").is_file():
        return read_meta(folder / "meta.pkl")
    log.info(f"{folder} has no meta.pkl, so its tokens are taken for GPT-2's; if they are not, set --tokenizer")
    try:
        return {"tokenizer": read_tokenizer(GPT2)}
    except (ValueError, ImportError) as error:  # only samples and prompts need it
        log.info(f"samples will show token ids, for want of GPT-2's tokenizer: {error}")
        return {"token_ids": GPT2_TOKENS}


def require_same_characters(folder: Path, described: dict[str, Any]) -> None:
    """prepare.py numbers the characters of each text anew, so the same id may stand for another."""
    own = read_meta(folder / "meta.pkl") if (folder / "meta.pkl").is_file() else {}
    require(
        "characters" not in own or own == described,
        f"{folder} numbers its characters otherwise than the run of --init-from or --evaluate; give --data as text",
    )


class PlainData(pickle.Unpickler):
    """A pickle can run only what it imports, and this lets it import nothing."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_meta(path: Path) -> dict[str, Any]:
    try:
        require(path.stat().st_size <= MOST_META_BYTES, f"the limit is {MOST_META_BYTES:,} bytes")
        with path.open("rb") as file:
            meta = PlainData(file).load()
        size = int(meta["vocab_size"])
        require(0 < size <= 2**16, f"its vocab_size is {size}")
        characters = [meta["itos"][index] for index in range(size)] if "itos" in meta else [None]
    except Exception as error:  # a damaged pickle fails in many ways
        raise ValueError(f"{path} is not nanoGPT's plain meta.pkl ({error!r}); set --tokenizer, or remove it") from None
    if all(isinstance(each, str) and len(each) == 1 for each in characters):
        return {"characters": characters}
    return {"token_ids": size}
