"""The one way to read a run's JSON files. Each is kept in several places, or the run can do without it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trueloop.base import checksums
from trueloop.base.files import read_json, replacing
from trueloop.messages import warn

FIRST_META = "source/first-meta.json"
TWINS = {"config.json": "source/config-copy.json", FIRST_META: "source/first-meta-copy.json"}
METAS = ["best/meta.json", "final/meta.json", "source/meta.json"]  # all alike


def places_of(name: str) -> list[str]:
    return list(dict.fromkeys([name, *(METAS if name in METAS else [TWINS.get(name, name)])]))


def read_one(path: Path) -> Any:
    """None if it is missing, cut, or not as its folder's checksums have it."""
    with suppress(OSError, ValueError):
        return read_json(path) if checksums.matches(path) else None
    return None


def read(out: Path, name: str) -> Any:
    """From the first place where it is whole."""
    for place in places_of(name):
        if (found := read_one(out / place)) is not None:
            if place != name and (out / name).exists():
                warn(f"{out / name} is damaged, so its copy in {place} is used")
            return found
    return None


def write(out: Path, name: str, text: str) -> None:
    """The twin comes last, since a folder without config.json may be the user's."""
    for place in dict.fromkeys([name, TWINS.get(name, name)]):
        with replacing(out / place) as draft:
            draft.write_text(text, encoding="utf-8")


def mend(out: Path) -> None:
    """Write each that is lost or damaged anew, from another place."""
    for name in [*TWINS, *METAS]:
        path = out / name
        is_expected = name in TWINS or (path.parent / "model.safetensors").exists() or path.exists()
        if is_expected and read_one(path) is None and (found := read(out, name)) is not None:
            with (checksums.replacing_sealed if (path.parent / checksums.NAME).exists() else replacing)(path) as draft:
                draft.write_text(json.dumps(found, indent=2) + "\n", encoding="utf-8")
