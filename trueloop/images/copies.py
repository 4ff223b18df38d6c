"""Keep an image and its copies on one side of a split, even if they were compressed or resized."""

import base64
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueloop.images.image_sets import ImageSet, Picture, digest
from trueloop.images.pixels import SKETCH_BYTES, SKETCH_SIDE
from trueloop.rules.images import ImageRules
from trueloop.tasklib import splits
from trueloop.tasklib.keys import keys_of, pack
from trueloop.tasklib.warm_start import require_record

MARK = np.dtype([("key", "<u8"), ("label", "<u2"), ("form", "<u2"), ("sketch", "u1", SKETCH_BYTES)])
LOSSY = 0  # the form of an image that no copy need match exactly
MOST_APART = 4  # of two sketches, in levels out of 255
NEIGHBOUR = 8  # a copy is far nearer than the nearest but this many, even where all images look alike
MOST_RATIO = 0.35
ROUNDING = SKETCH_BYTES / 6  # what it adds to the squared distance of two sketches
REACH = 384  # a copy is as bright as its original, so only this many are compared on each side
MOST_RECORDED = 50_000


def split(sources: dict[str, ImageSet], cfg: Any) -> splits.Splits:
    """Its facts hold the sketches of the training images too, by which a later command knows their copies."""
    if not ImageRules.of(cfg).keeps_copies_together:
        return splits.split_by_seed(sources, cfg)
    records = (cfg.meta or {}).get("sketches", [])
    if not splits.is_training(cfg) and not cfg.new_data:
        records = records[:-1]  # as when the run began
    # An earlier run's images are known only by the rule that recorded them.
    strict = cfg.meta.get("strict_copies", False) if records else ImageRules.of(cfg).plain_photos_differ
    pictures = [picture for images in sources.values() for picture in images.pictures]
    for picture, key in zip(pictures, shared_keys(marks_of(pictures, strict), records, strict).tolist(), strict=True):
        picture.key = key
    if getattr(cfg, "warm_start", False) and "trained" not in cfg.meta:
        cfg = with_older_record(sources, cfg)
    found = splits.split(sources, cfg, keys)
    if splits.is_training(cfg):
        found.facts["sketches"] = [*records, record(found["train"])]
        found.facts |= {"strict_copies": True} if strict else {}
    return found


def with_older_record(sources: dict[str, ImageSet], cfg: Any) -> Any:
    """--init-from names a run of format 1 or 2, which kept no record. If these are its images, its seed gives one."""
    before = splits.split_by_seed(sources, SimpleNamespace(**cfg.first_settings))
    if digest(before.values()) != cfg.meta.get("digest"):
        require_record(cfg)
        return cfg
    return SimpleNamespace(**vars(cfg) | {"meta": cfg.meta | {"trained": [pack(keys(before["train"]))]}})


def keys(images: ImageSet) -> np.ndarray:
    return np.array([picture.key for picture in images.pictures], np.uint64)


def marks_of(pictures: list[Picture], strict: bool = False) -> np.ndarray:
    marks = np.zeros(len(pictures), MARK)
    marks["key"] = keys_of(picture.digest + (picture.grain if strict else b"") for picture in pictures)
    marks["label"] = keys_of(picture.label for picture in pictures)
    forms = [picture.form for picture in pictures]
    marks["form"] = np.where(list(map(bool, forms)), keys_of(forms) | 1, LOSSY)
    marks["sketch"] = np.frombuffer(b"".join(picture.sketch for picture in pictures), np.uint8).reshape(len(marks), -1)
    return marks


def shared_keys(marks: np.ndarray, records: list[str], strict: bool) -> np.ndarray:
    """For each image, the key of the recorded one that it copies, or else the least key among its copies."""
    recorded = np.frombuffer(b"".join(map(base64.b64decode, records)), MARK)
    everything = np.concatenate([recorded, marks])
    _, first, places = np.unique(everything.view(f"V{MARK.itemsize}"), return_index=True, return_inverse=True)
    order = np.lexsort((everything["key"][first], first >= len(recorded)))
    distinct, selves = everything[first[order]], np.arange(len(first))
    twins = distinct["key"].argsort(kind="stable")
    is_twin = np.diff(distinct["key"][twins]) == 0
    crowd = 2 * NEIGHBOUR if strict and records else NEIGHBOUR  # an image may be there twice, once as recorded
    pairs = [(selves, selves), (twins[:-1][is_twin], twins[1:][is_twin]), *near_pairs(distinct, crowd, strict)]
    roots = splits.linked(*(np.concatenate(ends) for ends in zip(*pairs, strict=True)))[: len(distinct)]
    return distinct["key"][roots][order.argsort()[places[len(recorded) :]]]


def near_pairs(marks: np.ndarray, crowd: int, strict: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Images of one class that look the same. Two lossless ones of one size are copies only if they are equal."""
    order = np.lexsort((marks["sketch"].sum(axis=1), marks["label"]))
    for rows in np.split(order, np.flatnonzero(np.diff(marks["label"][order])) + 1):
        forms = marks["form"][rows]
        if forms[0] != LOSSY and (forms == forms[0]).all():
            continue
        sketches = torch.from_numpy(marks["sketch"][rows]).float()
        for start in range(0, len(rows), REACH):
            first = max(start - REACH, 0)
            around = sketches[first : start + 2 * REACH]
            ours, others = look_alikes(sketches[start : start + REACH], around, crowd, strict)
            ours, others = ours + start, others + first
            may_differ = (forms[ours] != forms[others]) | (forms[ours] == LOSSY)
            yield rows[ours[may_differ]], rows[others[may_differ]]


def look_alikes(sketches: Tensor, around: Tensor, crowd: int, strict: bool) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of positions. The sums are whole numbers that a float holds exactly, so all machines find the same."""
    squares = torch.addmm(around.square().sum(1), sketches, around.T, alpha=-2) + sketches.square().sum(1, True)
    is_near = squares <= SKETCH_BYTES * MOST_APART**2
    rows = (is_near.sum(1) > 1).nonzero()[:, 0]  # each is near itself
    is_near, squares = is_near[rows], squares[rows]
    if strict:
        is_near &= squares + ROUNDING <= MOST_RATIO**2 * distinction(sketches[rows], around, crowd)
    elif len(around) > crowd:
        is_near &= squares <= MOST_RATIO**2 * squares.kthvalue(crowd + 1, keepdim=True).values
    ours, others = is_near.nonzero().T
    return rows[ours].numpy(), others.numpy()


def distinction(sketches: Tensor, around: Tensor, crowd: int) -> Tensor:
    """The squared distance from the nearest image but `crowd`, in whatever light, or from a blank one."""
    area = SKETCH_SIDE**2
    greys = sketches[:, :area].double(), around[:, :area].double()
    ours, others = (area * each - each.sum(1, keepdim=True) for each in greys)  # whole numbers, with a mean of 0
    contrast = ours.square().sum(1, keepdim=True)
    if len(around) > crowd:
        shared = (ours @ others.T).square() / others.square().sum(1).clamp(min=1)
        contrast -= shared.topk(crowd + 1).values[:, -1:]
    return contrast / area**2


def record(images: ImageSet) -> str:
    """For meta. Of a larger set it holds a sample, and the rest is recognized only by its exact pixels."""
    marks = marks_of(images.pictures)
    marks["key"] = keys(images)
    sample = marks["key"].argsort(kind="stable")[:MOST_RECORDED]
    return base64.b64encode(marks[sample].tobytes()).decode()
