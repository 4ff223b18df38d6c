"""Turn a text file's bytes into text, whichever program saved it."""

import codecs
import logging
import re
from pathlib import Path

from trueloop.optional import require

log = logging.getLogger("trueloop")

SAMPLE_BYTES = 1 << 20
BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_text(path: str | Path, encoding: str = "") -> str:
    """The file's text, with no byte-order mark and with "\\n" for every kind of line end."""
    return decode(Path(path).read_bytes(), str(path), encoding)


def decode(data: bytes, source: str, encoding: str = "") -> str:
    """`read_text` for bytes in hand; `source` names them in messages."""
    encoding = encoding or detect_encoding(data, source)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown; try utf-8, utf-16 or cp1252") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{source}, line {line}: not valid {encoding}; mend it or set --encoding") from None
    text = text.lstrip("\ufeff").rstrip("\0\x1a")  # padding, and the end-of-file mark of DOS
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{source}, line {line}: a NUL byte; if this is text, remove it or set --encoding")
    if not data.isascii() and not codecs.lookup(encoding).name.startswith("utf") and is_mostly_utf8(data):
        log.info(f"{source}: looks like UTF-8, but was read as {encoding} (--encoding)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def detect_encoding(data: bytes, source: str) -> str:
    """Unicode is recognized. An older code page can only be guessed, so that guess is reported."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    sample = data[:SAMPLE_BYTES].rstrip(b"\0")
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 20 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    if b"\0" in sample or is_mostly_utf8(data):
        return "utf-8"  # `decode` names the damage, if there is any
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())[:SAMPLE_BYTES]
    encoding = "cp1252" if looks_western(sample) else guess_code_page(sample, source)
    log.info(f"{source}: not UTF-8, so read as {encoding}; if letters look wrong, set --encoding")
    return encoding


def is_mostly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * broken


def looks_western(sample: bytes) -> bool:
    """Lone accents among plain letters. Detectors often take so little evidence for another code page."""
    try:
        text = sample.decode("cp1252")
    except UnicodeDecodeError:
        return False
    foreign = re.findall(r"[^\x00-\x7f]{3,}|(?<=[a-z])[£¥¯³¹¼¾¿](?=[a-z])", text)
    return sum(map(len, foreign)) <= 0.1 * len(re.findall(r"[^\x00-\x7f]", text))


def guess_code_page(sample: bytes, source: str) -> str:
    match = require("charset_normalizer", "charset-normalizer").from_bytes(sample).best()
    if match is None:
        raise ValueError(f"{source} is in no encoding that could be recognized; set --encoding")
    return match.encoding
