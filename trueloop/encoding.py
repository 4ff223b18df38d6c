"""The one place where bytes become text, for tables, plain text and YAML alike.

Text comes back with no byte-order mark and with "\\n" for every kind of line end.
"""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from trueloop.messages import log, require
from trueloop.rules.texts import TextRules

PIECE_BYTES = 1 << 22
PADDING = "\0\x1a"  # may follow the text: NULs, and the end-of-file mark of DOS
BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
LIKE_ASCII = ("utf-7", "hz")  # old encodings for mail, which a token such as +ZeVnLIqe- would pass for


def read_text(path: str | Path, encoding: str = "") -> str:
    """The whole text of a file. `encoding` overrules the detection."""
    return decode(Path(path).expanduser().read_bytes(), str(path), encoding)


def decode(data: bytes, source: str, encoding: str = "") -> str:
    """`read_text` for bytes in hand; `source` names them in messages."""
    return "".join(text_pieces(io.BytesIO(data), source, encoding or detect_encoding(data, source)))


def read_pieces(path: str | Path, encoding: str = "") -> Iterator[str]:
    """The text of a file of any size, a few megabytes at a time."""
    with Path(path).expanduser().open("rb") as file:
        yield from text_pieces(file, str(path), encoding or guess(file, str(path)))


def encoding_of(path: str | Path, encoding: str = "") -> str:
    """The encoding in which all of the file is text, for a library that opens the file itself."""
    with Path(path).expanduser().open("rb") as file:
        encoding = encoding or guess(file, str(path))
        for _ in text_pieces(file, str(path), encoding):
            pass
        file.seek(0)
        marked = file.read(3) == codecs.BOM_UTF8
    return "utf-8-sig" if marked and codecs.lookup(encoding).name == "utf-8" else encoding


def detect_encoding(data: bytes, source: str, usual: str = "") -> str:
    """What chardet says. `usual`, the code page of the run's training data, holds for all that is not Unicode."""
    import chardet  # here, as many commands read no text

    encoding = chardet.detect(data, max_bytes=len(data) or 1, exclude_encodings=LIKE_ASCII)["encoding"]
    if encoding is None or encoding == "ascii":  # what is binary is then refused with its line
        return "utf-8"
    if not is_unicode(encoding):
        encoding = usual or codecs.lookup(encoding).name
        log.info(f"{source}: not UTF-8, so read as {encoding}; if letters look wrong, set --encoding")
    return encoding


def is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf")


def guess(file: BinaryIO, source: str, usual: str = "") -> str:
    """`detect_encoding` for a file of any size, of which it sees the first piece that is not ASCII."""
    pieces = iter(lambda: file.read(PIECE_BYTES) + file.readline(PIECE_BYTES), b"")
    first = next(pieces, b"")
    telling = (piece for piece in chain([first], pieces) if not piece.isascii() or b"\0" in piece)
    return detect_encoding(next(telling, first), source, usual)


def earlier_guess(cfg: Any, source: str) -> str:
    """The code page that a run of format 1 or 2 took this file for, by other rules than today's. Its log has it."""
    path = Path(getattr(cfg, "out", None) or "", "train.log")
    if TextRules.of(cfg).trusts_chardet or not path.is_file():
        return ""
    lines = path.read_text("utf-8", "replace")
    found = re.search(rf"^(?:.*/)?{re.escape(Path(source).name)}: not UTF-8, so read as ([\w-]+)", lines, re.M)
    return found[1] if found else ""


def text_pieces(file: BinaryIO, source: str, encoding: str) -> Iterator[str]:
    """The decoded text, without its byte-order mark and padding. Whatever is not text is refused with its line."""
    line = 1
    held_back = ""
    started = False
    try:
        for piece in decoded_pieces(file, source, encoding):
            if not started:
                piece = piece.lstrip("\ufeff")
                started = bool(piece)
            piece = held_back + piece
            text = piece.rstrip(PADDING)
            held_back = piece[len(text) :][:PIECE_BYTES]
            before, nul, _ = text.partition("\0")
            line += before.count("\n")
            require(not nul, f"{source}, line {line}: a NUL byte, so it is binary; remove it, or set --encoding")
            yield text
    except UnicodeDecodeError as error:
        wrong = error.object[error.start : error.end].hex(" ")
        raise ValueError(
            f"{source}, line {line}: not valid {encoding} (bytes {wrong}); "
            "unless the file is binary, fix that line or set --encoding"
        ) from None


def decoded_pieces(file: BinaryIO, source: str, encoding: str) -> Iterator[str]:
    """All the text up to the first bytes that do not decode, and then their error."""
    file.seek(0)
    decoder = new_decoder(encoding, file.read(4))
    file.seek(0)
    while piece := file.read(PIECE_BYTES):
        state = decoder.getstate()
        try:
            text = decoder.decode(piece)
        except UnicodeDecodeError as error:
            decoder.setstate(state)
            yield decoder.decode(piece[: max(len(piece) - len(error.object) + error.start, 0)])
            raise
        yield text
    yield decoder.decode(b"", final=True)


def new_decoder(encoding: str, head: bytes) -> io.IncrementalNewlineDecoder:
    try:
        b"    ".decode(encoding, "replace")  # also refuses codecs that give no text, such as base64
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown; try utf-8, utf-16 or cp1252") from None
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32") and not head.startswith(BYTE_ORDER_MARKS):
        encoding = f"{name}-le"  # Python's piecewise decoder insists on a byte-order mark
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
