"""The encodings of a run's text files. A code page is a guess, so it is kept in meta for later commands."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from trueloop.base.files import digest, read_json
from trueloop.encoding import earlier_guess, encoding_of, guess, is_unicode
from trueloop.rules.texts import TextRules
from trueloop.tasklib.remembered import remembered

MOST_REREAD_BYTES = 1 << 19


@dataclass
class CodePages:
    cfg: Any
    tried_first: tuple[str, ...] = ()  # by a run of the GPT from before code pages were guessed
    guessed: dict[str, str] = field(default_factory=dict)  # by the digest of the file

    def encoding(self, path: Path, key: str) -> str:
        encoding = self.cfg.encoding or self.recall_or_guess(path, key)
        if not self.cfg.encoding and not is_unicode(encoding):
            self.guessed[key] = encoding
        return encoding

    def recall_or_guess(self, path: Path, key: str) -> str:
        """A file of the run is read as it was."""
        for encoding in self.tried_first:
            with suppress(ValueError), path.open("rb") as file:
                if file.read(2) not in (b"\xff\xfe", b"\xfe\xff"):
                    return encoding_of(path, encoding)
        if stored := self.stored.get(key) or earlier_guess(self.cfg, str(path)):
            return stored
        if not TextRules.of(self.cfg).trusts_chardet:  # all is UTF-8 that can be read so
            with suppress(ValueError):
                return once(path, digest("utf-8", key), lambda: encoding_of(path, "utf-8"))
        return guess_once(path, key)

    @cached_property
    def stored(self) -> dict[str, str]:
        """A resume is given no meta, so it looks beside the best weights."""
        meta = self.cfg.meta or {}
        if not meta and getattr(self.cfg, "out", None):
            with suppress(OSError, ValueError):  # a new run has none
                meta = read_json(Path(self.cfg.out, "best", "meta.json"))
        return meta.get("code_pages", {})

    def as_meta(self) -> dict[str, dict[str, str]]:
        return {"code_pages": self.guessed} if self.guessed and TextRules.of(self.cfg).guesses_code_pages else {}


def guess_once(path: Path, key: str) -> str:
    """A large file that was found to be Unicode is not searched again. A code page is reported at each start."""

    @cache
    def detect() -> str:
        with path.open("rb") as file:
            return guess(file, str(path))

    encoding = once(path, digest("encoding", key), detect)
    return encoding if is_unicode(encoding) else detect()


def once(path: Path, key: str, find: Callable[[], str]) -> str:
    return remembered(key, find) if path.stat().st_size > MOST_REREAD_BYTES else find()
