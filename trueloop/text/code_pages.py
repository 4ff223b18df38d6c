"""The encodings of a run's text files. A code page is a guess, so it is kept in meta for later commands."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trueloop.encoding import encoding_of, guess, is_unicode


@dataclass
class CodePages:
    cfg: Any
    guessed: dict[str, str] = field(default_factory=dict)  # by the digest of the file

    def encoding(self, path: Path, key: str) -> str:
        encoding = self.cfg.encoding or self.recall_or_guess(path, key)
        if not self.cfg.encoding and not is_unicode(encoding):
            self.guessed[key] = encoding
        return encoding

    def recall_or_guess(self, path: Path, key: str) -> str:
        """A file of the run is read as it was. Another takes the run's code page, unless it plainly differs."""
        stored = (self.cfg.meta or {}).get("code_pages", {})
        if key in stored:
            return stored[key]
        usual = Counter(stored.values()).most_common(1)[0][0] if stored else ""
        with path.open("rb") as file:
            return guess(file, str(path), usual)

    def as_meta(self) -> dict[str, dict[str, str]]:
        return {"code_pages": self.guessed} if self.guessed and self.cfg.run_format > 1 else {}


class Format1CodePages(CodePages):
    """The GPT's older runs took all that was not Unicode for cp1252, and go on with the text that they began with."""

    def recall_or_guess(self, path: Path, key: str) -> str:
        for encoding in ("utf-8", "cp1252"):
            with suppress(ValueError), path.open("rb") as file:
                if file.read(2) not in (b"\xff\xfe", b"\xfe\xff"):
                    return encoding_of(path, encoding)
        return super().recall_or_guess(path, key)
