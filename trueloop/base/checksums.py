"""A folder's checksums.json, by which damaged checkpoints and weights are noticed. Folders without one are trusted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trueloop.base.files import checksum, read_json, replacing, write_json
from trueloop.messages import require

NAME = "checksums.json"
INDEX, INDEX_COPY = ".metadata", ".metadata-copy"


def listed(folder: Path) -> dict[str, list[str]]:
    """For each file, the SHA-256 sums that it may have. A list that is damaged itself accuses no file."""
    with suppress(OSError, ValueError):
        found = read_json(folder / NAME)
        if isinstance(found, dict) and all(isinstance(sums, list) for sums in found.values()):
            return found
    return {}


def matches(path: Path) -> bool:
    sums = listed(path.parent).get(path.name)
    return sums is None or checksum(path) in sums


def whole_index(folder: Path) -> Path:
    """Of a checkpoint's two copies."""
    for path in (folder / INDEX, folder / INDEX_COPY):
        if path.is_file() and matches(path):
            return path
    raise OSError(f"{folder / INDEX} is lost, or does not match its checksum")


def damage(folder: Path, share: slice = slice(None)) -> str | None:
    """What is wrong with the folder's weights, or with this share of them. See small_files for the JSON beside them."""
    try:
        for name, sums in sorted(listed(folder).items())[share]:
            if name == INDEX:
                whole_index(folder)
            elif name != INDEX_COPY and not name.endswith(".json") and checksum(folder / name) not in sums:
                return f"{folder / name} does not match its checksum"
    except OSError as error:
        return str(error)
    return None


def blemish(folder: Path) -> str | None:
    """What is wrong with a checkpoint that can be read all the same."""
    sums = listed(folder)
    if not sums and (folder / NAME).exists():
        return f"{NAME} cannot be read"
    twins = [folder / name for name in sums if name.startswith(".")]
    if not all(path.is_file() and matches(path) for path in twins):
        return "one of its two indexes is lost, or does not match its checksum"
    return None


def require_whole(folder: Path) -> None:
    fault = damage(folder)
    require(not fault, f"{fault}; --use other weights, or delete {folder / NAME} if you changed the file")


def seal(folder: Path, names: list[str]) -> None:
    write_json(folder / NAME, {name: [checksum(folder / name)] for name in sorted(names)})


@contextmanager
def replacing_sealed(path: Path) -> Iterator[Path]:
    """As `replacing`. The new sum is listed beside the old one first, so that a kill leaves the two in agreement."""
    sums = {name: found for name, found in listed(path.parent).items() if (path.parent / name).is_file()}
    with replacing(path) as draft:
        yield draft
        new = checksum(draft)
        if path.name in sums:
            write_json(path.parent / NAME, sums | {path.name: [*sums[path.name], new]})
    write_json(path.parent / NAME, sums | {path.name: [new]})


def remove_sealed(path: Path) -> None:
    if path.exists():
        write_json(path.parent / NAME, {name: sums for name, sums in listed(path.parent).items() if name != path.name})
        path.unlink()
