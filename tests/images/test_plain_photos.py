"""Photos that agree by chance are no copies."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from test_image_inputs import COPIES, FIFTHS, own_folder, photo, seeds_of, write_photos  # noqa: F401
from test_images import loaded

from trueloop.images import copies

NEW = {"run_format": 4, "image_size": 16}
PART = Image.new("L", (160, 160))
ImageDraw.Draw(PART).rectangle((40, 40, 119, 119), fill=1)
SCENES = {
    "plain": lambda rng: rng.normal(150, 2, (160, 160)),
    "plain, in any light": lambda rng: rng.normal(rng.integers(100, 140), 2, (160, 160)),
    "a part": lambda rng: rng.normal(60 + 100 * np.asarray(PART), 2),
    "a part, in any light": lambda rng: rng.normal(rng.uniform(0.8, 1.2) * (60 + 100 * np.asarray(PART)), 2),
    "a speck": lambda rng: np.where(np.arange(160**2).reshape(160, 160) == rng.integers(160**2), 235, 255),
}


def write_scenes(root, scene, count, suffix):
    Path(root, "good").mkdir(parents=True)
    for seed in range(count):
        pixels = SCENES[scene](np.random.default_rng(seed)).round().astype(np.uint8)
        Image.fromarray(pixels).save(f"{root}/good/{100 + seed}.{suffix}", quality=95)
    return write_photos(root, [0])


def different(data, **changes):
    return len({picture.key for picture in loaded(data, **NEW | changes)[0]["train"].pictures})


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("scene", SCENES)
def test_photos_of_one_scene_differ_and_a_file_that_is_there_twice_does_not(scene, suffix):
    write_scenes("data", scene, 30, suffix)
    Path(f"data/good/again.{suffix}").write_bytes(Path(f"data/good/100.{suffix}").read_bytes())
    assert different("data") == different("data", cache_mb=0) == 31


def test_even_a_few_plain_photos_differ():
    assert different(write_scenes("data", "plain", 4, "jpg")) == 5


def test_compressed_and_resized_copies_stay_on_one_side_and_are_known_later():
    splits, meta = loaded(write_photos("data", range(40), *COPIES), **NEW, **FIFTHS)
    found = seeds_of(splits)
    assert sum(len(set(seeds)) for seeds in found.values()) == 40
    later = loaded("data", **NEW, meta=meta, new_data=True, evaluate=True)[0]
    assert seeds_of(later)["train"] == sorted(found["val"] + found["test"])


@pytest.mark.parametrize("first_format", [2, 3, 4])
def test_a_warm_start_scores_no_plain_photo_that_was_trained_on(first_format):
    write_photos(write_scenes("data", "plain", 30, "jpg"), range(60))
    before, meta = loaded("data", image_size=16, run_format=first_format, **FIFTHS)
    start = {"meta": meta, "warm_start": True, "init_from": "old", "first_settings": FIFTHS | {"seed": 0}}
    after = seeds_of(loaded("data", **NEW, **FIFTHS, **start, split_seed=1)[0])
    assert after["val"] and after["test"] and not {*after["val"], *after["test"]} & set(seeds_of(before)["train"])


def test_many_near_blank_photos_take_little_memory():
    marks = np.zeros(3000, copies.MARK)
    marks["key"], marks["sketch"] = np.arange(3000), 250 + (np.random.default_rng(0).random((3000, 39)) < 0.01)
    tracemalloc.start()
    keys = copies.shared_keys(marks, [], strict=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (keys == marks["key"]).all() and peak < 1000 * len(marks)


def test_a_class_with_training_in_its_name_is_no_split():
    for seed, folder in enumerate(["dog-training/day1", "cats", "birds"]):
        Path("data", folder).mkdir(parents=True)
        photo(seed).save(f"data/{folder}/a.png")
    assert loaded("data", **NEW)[1]["labels"] == ["birds", "cats", "dog-training"]


def test_other_photos_than_those_of_a_run_that_kept_no_record_are_asked_about():
    meta = loaded(write_photos("data", range(10)), run_format=2)[1]
    start = {"meta": meta, "warm_start": True, "init_from": "old", "first_settings": FIFTHS | {"seed": 0}}
    with pytest.raises(ValueError, match="--init-from old has no record"):
        loaded(write_photos("data", range(10, 20)), run_format=4, **FIFTHS, **start)
    assert len(loaded("data", run_format=4, **FIFTHS, **start, split_copies=True)[0]["val"]) == 4
