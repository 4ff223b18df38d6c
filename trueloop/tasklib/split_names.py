"""Which split a file, a folder or a part of a data set belongs to, by the names that `datasets` knows."""

import re
from collections.abc import Collection

from trueloop.messages import log, warn

SPLIT_NAMES = dict.fromkeys(["train", "training"], "train")
SPLIT_NAMES |= dict.fromkeys(["validation", "valid", "val", "dev"], "val")
SPLIT_NAMES |= dict.fromkeys(["test", "testing", "eval", "evaluation"], "test")
FORMAT_1_SPLITS = {"train": "train", "validation": "val", "valid": "val", "val": "val", "dev": "val", "test": "test"}
PLAINEST = ("train", "validation", "val", "test")
GAP = re.compile(r"(?:\d-of-|[-._ 0-9])+")  # between words; the number of a shard says nothing


def split_of(name: str) -> str:
    """The split that a word of the name stands for, as in `test_sft` or `validation/a.txt`, and else ""."""
    splits = {SPLIT_NAMES[word] for word in GAP.split(telling_part(name)) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""  # train_test.csv could be either


def telling_part(path: str) -> str:
    return next((part for part in path.lower().split("/") if SPLIT_NAMES.keys() & GAP.split(part)), path.lower())


def titles(names: Collection[str]) -> set[str]:
    """Those that only happen to hold a split's word: they say more, and the names beside them show no layout."""
    says = {name: frozenset(GAP.split(telling_part(name).rsplit(".", 1)[0])) - {"", *SPLIT_NAMES} for name in names}
    splits = {name: split_of(name) for name in names}
    has_plain_train = any(splits[name] == "train" and not says[name] for name in names)
    if has_plain_train or (all(splits.values()) and len(set(splits.values())) > 1):
        return set()
    paired = {says[name] for name in names if splits[name] in ("val", "test")}  # as wiki.valid is with wiki.train
    paired &= {says[name] for name in names if splits[name] in ("train", "")}
    return {name for name in names if splits[name] and says[name] and says[name] not in paired}


def choose_splits(names: Collection[str], source: str, noun: str = "split") -> dict[str, str]:
    """The plainest name of each split, such as {"train": "train_sft"}. A lone unknown one is the train split."""
    chosen: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (stem(name) not in PLAINEST, stem(name) not in SPLIT_NAMES)):
        split = split_of(name) or ("train" if len(names) == 1 else "")
        if not split or chosen.setdefault(split, name) != name:
            report = warn if split == "train" else log.info  # training data that goes unused is a surprise
            report(f"{source}: left out the {noun} {name!r}")
        elif stem(name) not in PLAINEST and len(names) > 1:
            log.info(f"{source}: took {name!r} as the {split} split")
    return chosen


def stem(name: str) -> str:
    return name.partition(".")[0].lower()
