"""The one place where bytes become text, for tables, plain text and YAML alike.

Text comes back with no byte-order mark and with "\\n" for every kind of line end.
"""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import chardet

from trueloop.messages import log, require, warn

PIECE_BYTES = 1 << 22
SAMPLE_BYTES = 1 << 20
PADDING = "\0\x1a"  # may follow the text: NULs, and the end-of-file mark of DOS
BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
WESTERN = "cp1252"
# The encodings that chardet may name, each with the confidence it needs. Below that, the file is taken for Western:
# a few accents or pound signs are too little evidence, and they fit every single-byte code page.
LEAST_CONFIDENCE = {
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"], 0),
    **dict.fromkeys(["cp932", "euc_jis_2004", "gb18030", "cp949"], 0.025),
    **dict.fromkeys([WESTERN, "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874"], 0.15),
    "big5hkscs": 0.1,
}
PLAINLY_DIFFERENT = 0.3  # the confidence that overrules the code page of a run's training data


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
    """`usual` is the code page of the training data, which holds unless these bytes plainly differ."""
    return guess(io.BytesIO(data), source, usual)


def is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf")


def guess(file: BinaryIO, source: str, usual: str = "") -> str:
    """What chardet says. A code page is a guess, so it is reported."""
    sample = evidence(file)
    found = chardet.detect(sample, include_encodings=LEAST_CONFIDENCE, max_bytes=SAMPLE_BYTES, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # binary, which decoding refuses with the line
    if is_unicode(encoding):
        return encoding
    if b"\0" in sample or is_mostly_utf8(sample):
        return "utf-8"  # damaged: decoding names the line, where a code page would garble every letter
    if found["confidence"] < (PLAINLY_DIFFERENT if usual else LEAST_CONFIDENCE[encoding]):
        encoding = usual or WESTERN
    log.info(f"{source}: not UTF-8, so read as {encoding}; if letters look wrong, set --encoding")
    return encoding


def evidence(file: BinaryIO) -> bytes:
    """The words that are not ASCII, however deep in the file. chardet weighs only the start of its input."""
    words = b""
    while len(words) < SAMPLE_BYTES and (lines := file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES)):
        if not words and b"\0" in lines.rstrip(PADDING.encode()):
            return lines  # UTF-16 has no such words
        if not lines.isascii():
            words += b"".join(word + b" " for word in re.findall(rb"[0-9@-\xff]+", lines) if not word.isascii())
    return words


def is_mostly_utf8(data: bytes) -> bool:
    """Whether the letters that are whole UTF-8 far outnumber the broken ones."""
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * broken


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
    head = file.read(SAMPLE_BYTES)
    decoder = new_decoder(encoding, head)
    if not is_unicode(encoding) and not head.isascii() and is_mostly_utf8(head):
        warn(f"{source} looks like UTF-8, but was read as {encoding}; drop --encoding if letters look wrong")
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
