"""Find labelled images in a folder a class or in a `datasets` image set, and check each one."""

import hashlib
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trueloop.base.files import checksums
from trueloop.base.files import digest as digest_of
from trueloop.images import pixels
from trueloop.images.pixels import Crop, Reading
from trueloop.images.ranges import Ranges, fit
from trueloop.messages import require
from trueloop.rules.images import ImageRules
from trueloop.tables.reader import is_dataset_name
from trueloop.tables.table import clean_label, count, listing, log, suggest
from trueloop.tasklib.remembered import remembered
from trueloop.tasklib.split_names import FORMAT_1_SPLITS, SPLIT_NAMES, choose_splits, split_of, titles
from trueloop.tasklib.splits import held_out_files

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}  # and every name led by a dot
IMAGES_AT_ONCE = 256
MAX_FILE_BYTES = 2**30
HIDDEN_LABEL = "-1"
NO_CLASSES = ("test", "testing", "val", "validation")  # but `train` may be a class like `bus`, and `valid` too


@dataclass(slots=True)
class Picture:
    name: str
    label: str
    read: Callable[[], Any]  # gives what `pixels.opened` takes
    digest: bytes = b""  # of its pixels
    problem: str = ""  # why it cannot be read
    cached: np.ndarray | None = None
    reading: Reading | None = None
    form: str = ""  # with the sketch, it tells a copy whose pixels differ
    sketch: bytes = b""
    grain: bytes = b""  # tells photos apart that are equal once they are small
    key: int = 0  # shared with its copies

    def pixels(self, size: int) -> np.ndarray:
        if self.cached is not None:
            return self.cached
        try:
            return pixels.decode(self.read(), self.name, *(self.reading or Reading(size)))
        except (pixels.Unreadable, OSError) as error:
            raise ValueError(f"{self.name} changed during the run ({error}); restore it") from None


@dataclass
class ImageSet:
    """The rows of a split, as `tasklib.splits` takes them."""

    source: str
    pictures: list[Picture]

    def __len__(self) -> int:
        return len(self.pictures)

    def labels(self) -> list[str]:
        return [picture.label for picture in self.pictures]

    def take(self, rows: Iterable[int]) -> "ImageSet":
        return replace(self, pictures=[self.pictures[row] for row in rows])


def read_sources(cfg: Any) -> dict[str, ImageSet]:
    """What --data, --val-data and --test-data hold, by split. No image is opened yet."""
    require(cfg.data, "this task needs images; set --data to a folder with a folder for each class")
    if cfg.new_data:
        return {"train": read_one(cfg.data, cfg, "test")}
    sets = read_own_splits(cfg.data, cfg)
    if len(sets) == 1:
        sets = {"train": next(iter(sets.values()))}
    require("train" in sets, f"{cfg.data} has no train split, only {', '.join(sets)}")
    sets |= {split: read_one(source, cfg, split.partition("_")[0]) for split, source in held_out_files(cfg).items()}
    return without_hidden_labels(sets) if ImageRules.of(cfg).skips_hidden_labels else sets


def without_hidden_labels(sets: dict[str, ImageSet]) -> dict[str, ImageSet]:
    """Benchmarks publish their test images with the label -1."""
    if HIDDEN_LABEL in sets["train"].labels():
        return sets  # a class like any other
    hidden = [split for split, images in sets.items() if set(images.labels()) == {HIDDEN_LABEL}]
    for split in hidden:
        log.info(f"{sets[split].source}: left out this {split} split, whose labels are hidden ({HIDDEN_LABEL})")
    return {split: images for split, images in sets.items() if split not in hidden}


def read_one(source: str, cfg: Any, split: str) -> ImageSet:
    sets = read_own_splits(source, cfg)
    require(len(sets) == 1 or split in sets, f"{source} has no {split} split, only {', '.join(sets)}")
    return sets[split] if len(sets) > 1 else next(iter(sets.values()))


def read_own_splits(source: str, cfg: Any) -> dict[str, ImageSet]:
    root = Path(source).expanduser()
    if is_dataset(source):
        sets = {split: with_labels(images) for split, images in read_dataset(source, cfg, labelled=True).items()}
    elif not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise ValueError(f"{source} {problem}; give a folder with a folder of images for each class")
    elif cfg.image_column or cfg.target or cfg.subset:
        raise ValueError(f"--image-column, --target and --subset are for `datasets` sets, and {source} is not one")
    else:
        folders = split_folders(root, cfg)
        for folder in folders.values() if ImageRules.of(cfg).refuses_splits_as_classes else ():
            refuse_splits_as_classes(folder)
        sets = {split: read_classes(folder) for split, folder in folders.items()}
    if not any(sets.values()):
        raise ValueError(f"{source} has no labelled images; give a folder with a folder of images for each class")
    for split in [split for split, images in sets.items() if not images]:
        log.info(f"{sets.pop(split).source}: left out this {split} split, whose labels are hidden or missing")
    return sets


def read_unlabelled(source: str, cfg: Any) -> list[Picture]:
    """For --predict: one image, all those below a folder, or a `datasets` set (its test split)."""
    path = Path(source).expanduser()
    if is_dataset(source):
        sets = read_dataset(source, cfg, labelled=False)
        return sets.get("test", next(iter(sets.values()))).pictures
    if not path.exists():
        raise FileNotFoundError(f"{source} does not exist; give an image or a folder of images")
    files = files_below(path) if path.is_dir() else [path]
    return [Picture(str(file), "", partial(read_file, file)) for file in files]


# ---- Folders ----


def entries(folder: Path) -> list[Path]:
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in CLUTTER)
    return [folder / name for name in sorted(names)]


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in entries(folder):
        if path.is_dir():
            yield from files_below(path, above | {real})
        elif path.is_file() or not path.exists():  # a broken link is reported when it is read
            yield path


def read_file(path: Path) -> Path:
    if path.stat().st_size > MAX_FILE_BYTES:  # a video or an archive, which is not worth the memory
        raise pixels.Unreadable(f"over {MAX_FILE_BYTES:,} bytes")
    return path


def split_folders(root: Path, cfg: Any) -> dict[str, Path]:
    """train/, val/ and test/ if train/ holds class folders. Else `train` is a class, like `bus`."""
    names = known_names([path.name for path in entries(root) if path.is_dir()], cfg)
    classes = titles(names) if ImageRules.of(cfg).titles_name_no_split else set()
    trains = [name for name in names if split_of(name) == "train" and name not in classes]
    if not any(entry.is_dir() for name in trains for entry in entries(root / name)):
        return {"train": root}
    return {split: root / name for split, name in choose_splits(names, str(root)).items()}


def refuse_splits_as_classes(root: Path) -> None:
    """Images that are meant to be held out would be trained on."""
    names = [path.name for path in entries(root) if path.is_dir()]
    found = [name for name in names if name.lower() in NO_CLASSES]
    found += [f"{name}/{inner}" for name in names for inner in NO_CLASSES if (root / name / inner).is_dir()]
    is_all_splits = all(map(split_of, names)) and len(set(map(split_of, names))) > 1
    if is_all_splits or {"train"} < {SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}:
        found = [name for name in names if split_of(name)]
    require(
        not found,
        f"{root}: {listing(found, 3)} would be trained on as images of a class; "
        "arrange splits as train/CLASS/, val/CLASS/ and test/CLASS/, or rename the folder if it is no split",
    )


def known_names(names: list[str], cfg: Any) -> list[str]:
    """An older run goes on with the splits that it began with."""
    return [name for name in names if ImageRules.of(cfg).knows_all_split_names or name.lower() in FORMAT_1_SPLITS]


def read_classes(root: Path) -> ImageSet:
    pictures, loose, empty = [], [], []
    for path in entries(root):
        if not path.is_dir():
            loose.append(path.name)
        elif files := list(files_below(path)):
            pictures += [Picture(str(file), clean_label(path.name), partial(read_file, file)) for file in files]
        else:
            empty.append(path.name)
    if loose:
        log.info(f"{root}: left out {count(len(loose), 'file')} outside any class folder: {listing(loose, 3)}")
    if empty:
        log.info(f"{root}: left out {count(len(empty), 'empty folder')}: {listing(empty)}")
    return ImageSet(str(root), pictures)


# ---- `datasets` ----


def is_dataset(source: str) -> bool:
    path = Path(source).expanduser()
    if path.exists():
        return any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    return is_dataset_name(source) and path.suffix.lower() not in pixels.SUFFIXES


def read_dataset(source: str, cfg: Any, labelled: bool) -> dict[str, ImageSet]:
    import datasets  # slow to import, and folders do not need it

    path = Path(source).expanduser()
    try:
        loaded = datasets.load_from_disk(path) if path.is_dir() else datasets.load_dataset(source, cfg.subset or None)
    except Exception as error:  # the Hub's client has many kinds
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is no folder of images, and `datasets` could not load it: {reason}") from None
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    sets = {}
    for split, name in choose_splits(known_names(list(parts), cfg) or parts, source).items():
        part = parts[name]
        column = find_column(part, cfg.image_column, datasets.Image, "--image-column")
        files = part.select_columns([column]).cast_column(column, datasets.Image(decode=False))
        labels = [""] * len(part)
        if labelled:
            labels = read_labels(part, find_column(part, cfg.target, datasets.ClassLabel, "--target"))
        pictures = [
            Picture(f"{source} ({name}), row {row + 1}", label, partial(read_cell, files, column, row))
            for row, label in enumerate(labels)
        ]
        sets[split] = ImageSet(f"{source} ({name})", pictures)
    require(sets, f"{source} has no train, validation or test split, only {listing(list(parts))}")
    return sets


def find_column(part: Any, name: str, kind: type, flag: str) -> str:
    typed = [column for column, feature in part.features.items() if isinstance(feature, kind)]
    choices = typed if flag == "--image-column" else part.column_names
    if not name and len(typed) == 1:
        return typed[0]
    if not name and flag == "--target" and "label" in choices:
        return "label"
    if name not in choices:
        problem = f"{name!r} ({flag}) is no such column" if name else f"set {flag} to a column"
        raise ValueError(f"{problem} of the data set; {suggest(name, choices or part.column_names)}")
    return name


def read_labels(part: Any, column: str) -> list[str]:
    values = part.with_format("arrow")[:][column].to_pylist()
    if names := dict(enumerate(getattr(part.features[column], "names", []))):
        values = [names.get(value) for value in values]  # -1 is a hidden label
    return ["" if value is None else clean_label(str(value)) for value in values]


def read_cell(files: Any, column: str, row: int) -> bytes | Path:
    cell = files[row][column] or {}
    return cell.get("bytes") or (read_file(Path(cell["path"])) if cell.get("path") else b"")


def with_labels(images: ImageSet) -> ImageSet:
    kept = [picture for picture in images.pictures if picture.label]
    if len(kept) < len(images):
        log.info(f"{images.source}: left out {count(len(images) - len(kept), 'image')} with no label")
    return replace(images, pictures=kept)


# ---- Checking ----


def some_of(images: ImageSet) -> list[Picture]:
    return images.pictures[:: 1 + len(images) // IMAGES_AT_ONCE]


def usual_side(images: ImageSet) -> int:
    """The median of the shorter side, in a sample."""
    sides = []
    for picture in some_of(images):
        with suppress(pixels.Unreadable, OSError), pixels.opened(picture.read(), picture.name) as image:
            sides.append(min(image.size))
    return statistics.median_low(sides or [0])


def usual_ranges(images: ImageSet) -> Ranges:
    """Of the 16-bit and float pixels in a sample."""
    samples = []
    for picture in some_of(images):
        with suppress(pixels.Unreadable, OSError):
            samples.append(pixels.deep_sample(picture.read(), picture.name))
    ranges = fit(sample for sample in samples if sample is not None)
    for kind, (black, white) in ranges.items():
        log.info(f"{images.source}: {kind} pixels go from black at {black:.6g} to white at {white:.6g}")
    return ranges


def inspect(picture: Picture, reading: Reading, keep: bool) -> Picture:
    try:
        decoded, form, grain = pixels.decode_with_form(picture.read(), picture.name, reading)
    except (pixels.Unreadable, OSError) as error:
        return replace(picture, problem=getattr(error, "strerror", None) or str(error))
    facts: dict[str, Any] = {"digest": hashlib.sha256(decoded.tobytes()).digest(), "sketch": pixels.sketch(decoded)}
    return replace(picture, **facts, form=form, grain=grain, cached=decoded if keep else None, reading=reading)


def inspect_all(
    pictures: list[Picture], size: int, keep: bool, crop: Crop | None = None, ranges: Ranges | None = None
) -> Iterator[Picture]:
    inspect_one = partial(inspect, reading=Reading(size, crop, ranges), keep=keep)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(pictures), IMAGES_AT_ONCE):
            yield from pool.map(inspect_one, pictures[start : start + IMAGES_AT_ONCE])


def inspect_once(pictures: list[Picture], size: int, crop: Crop | None, ranges: Ranges | None) -> list[Picture]:
    """Files that are too many to keep in memory are not decoded again at each start."""
    reading = Reading(size, crop, ranges)

    def find() -> list[tuple[str, ...]]:
        found = inspect_all(pictures, size, False, crop, ranges)
        return [(each.form, each.problem, each.digest.hex(), each.sketch.hex(), each.grain.hex()) for each in found]

    paths = [Path(picture.name) for picture in pictures]
    if all(os.access(path, os.R_OK) for path in paths):
        facts = remembered(digest_of("pictures", checksums(paths), reading, pixels.Image.__version__), find)
    else:  # the rows of a data set, or a broken link
        facts = find()
    for picture, (form, problem, *hashes) in zip(pictures, facts, strict=True):
        picture.form, picture.problem, picture.reading = form, problem, reading
        picture.digest, picture.sketch, picture.grain = map(bytes.fromhex, hashes)
    return pictures


def readable(
    images: ImageSet, size: int, keep: bool, crop: Crop | None = None, ranges: Ranges | None = None
) -> ImageSet:
    """Decode every image now, so that none fails hours into a run. `keep` holds the pixels in memory."""
    if keep:
        pictures = list(inspect_all(images.pictures, size, keep, crop, ranges))
    else:
        pictures = inspect_once(images.pictures, size, crop, ranges)
    for picture in (picture for picture in pictures if picture.problem):
        log.info(f"left out {picture.name} ({picture.problem})")
    good = [picture for picture in pictures if not picture.problem]
    require(good, f"{images.source} has no image that can be read; the formats are {', '.join(pixels.FORMATS)}")
    log.info(f"{images.source}: read {count(len(good), 'image')}, as RGB at {size} x {size}")
    return replace(images, pictures=good)


def digest(sets: Iterable[ImageSet]) -> str:
    """A fingerprint of the pixels and labels, for meta: with it a resume notices any edit."""
    hashed = hashlib.sha256()
    for picture in (picture for images in sets for picture in images.pictures):
        hashed.update(picture.digest + picture.label.encode(errors="backslashreplace"))
    return hashed.hexdigest()[:16]
