"""What the images task makes of copies, of deep pixels, of an earlier run and of values from a program."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import run, weights
from PIL import Image
from task_checks import predictions, settings
from test_images import SMALL, draw, encoded, loaded, saved_meta, write_folders

from tasks import images
from trueloop.images import pixels

TRAINED = 24  # of the first run's 30 images
FIFTHS = {"val_fraction": 0.2, "test_fraction": 0.2}
COPIES = {
    "png": lambda image: encoded(image),
    "bmp": lambda image: encoded(image, "BMP"),
    "jpg": lambda image: encoded(image, "JPEG"),
    "webp": lambda image: encoded(image, "WEBP"),
    "large.png": lambda image: encoded(image.resize((50, 50))),
}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photo(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)).resize((24, 24))


def write_photos(root, seeds, *forms):
    """Each file is named by its seed, whose last bit is its class."""
    for seed in seeds:
        Path(root, str(seed % 2)).mkdir(parents=True, exist_ok=True)
        for form in forms or ["png"]:
            Path(root, str(seed % 2), f"{seed}.{form}").write_bytes(COPIES[form](photo(seed)))
    return root


def seeds_of(splits):
    return {name: sorted(int(Path(each.name).name.split(".")[0]) for each in splits[name].pictures) for name in splits}


# ---- Held-out images are new ----


def test_an_image_and_its_copies_stay_on_one_side():
    found = seeds_of(loaded(write_photos("data", range(40), *COPIES), **FIFTHS)[0])
    assert [len(found[name]) for name in ("train", "val", "test")] == [120, 40, 40]
    assert sum(len(set(seeds)) for seeds in found.values()) == 40


def test_images_that_all_look_alike_are_no_copies():
    base = np.asarray(photo(0)) // 2
    for seed in range(40):
        Path("data", str(seed % 2)).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(seed).integers(0, 12, base.shape, np.uint8)
        Image.fromarray(base + noise).save(f"data/{seed % 2}/{seed}.jpg")
    assert len({picture.key for picture in loaded("data")[0]["train"].pictures}) == 40


def test_the_split_follows_the_content_and_the_split_seed():
    first = seeds_of(loaded(write_photos("data", range(30)), **FIFTHS)[0])
    assert seeds_of(loaded(write_photos("other", range(30), "bmp"), **FIFTHS, seed=1)[0]) == first
    assert seeds_of(loaded("data", **FIFTHS, split_seed=1)[0]) != first


def test_folds_validate_each_image_once():
    write_photos("data", range(20), "png", "jpg")
    folds = [seeds_of(loaded("data", **FIFTHS, folds=3, fold=fold)[0]) for fold in range(3)]
    assert folds[0]["test"] == folds[1]["test"] == folds[2]["test"]
    held_out = [folds[0]["test"], *(fold["val"] for fold in folds)]
    assert sorted(seed for seeds in held_out for seed in set(seeds)) == list(range(20))


def test_copies_leave_the_datas_own_splits_and_each_further_one(capsys):
    write_photos("data/train", range(20))
    write_photos("data/test", range(16, 24), "jpg")
    write_photos("near", range(30, 34))
    write_photos("far", [0, 40, 41], "bmp")
    result = run(SMALL, "--data data --val-data near far --steps 1 --out run")
    assert [result[f"{name}/count"] for name in ("val", "val_far", "test")] == [4, 2, 4]
    assert "left out 4 of 8 test rows and 1 of 3 val_far rows that were trained on" in capsys.readouterr().out
    with pytest.raises(ValueError, match="--test-fraction has no effect"):
        run(SMALL, "--data data --test-fraction 0.2 --out other")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = write_photos(folder / "data", range(30))
    run(SMALL, "--data", data, "--steps 4 --eval-every 0 --out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("form", ["bmp", "jpg"])
def test_trained_images_are_not_scored_in_another_folder(first, form):
    scores = run("--evaluate --out", first, "--data", write_photos("again", range(35), form))
    assert scores["test/count"] == 35 - TRAINED


def test_a_warm_start_begins_as_the_earlier_model_and_remembers_its_images(first):
    write_photos("later", range(50, 60), "large.png")
    write_photos("checked", range(70, 76))
    flags = [SMALL, "--data later --val-data checked --test-fraction 0 --steps 1 --init-from", first]
    result = run(*flags, "--out second")
    at_the_start = pd.read_csv("second/history.csv").query("step == 0 and name == 'val/loss'").value.item()
    assert at_the_start == pytest.approx(run("--evaluate --data checked --out", first)["test/loss"])
    assert saved_meta(Path("second"))["size"] == 24
    assert run("--evaluate --out second").items() <= result.items()
    write_photos("all", range(60), "jpg")
    assert run("--evaluate --out second --data all")["test/count"] == 60 - 10 - TRAINED
    with pytest.raises(ValueError, match=r"--init-from .* another --image-size"):
        run(*flags, "--image-size 32 --out third")
    Path("later/1").rename("later/2")
    with pytest.raises(ValueError, match=r"the label '2' .*--init-from"):
        run(*flags, "--out third")


def test_a_warm_start_from_an_older_release_scores_none_of_its_training_images():
    before, meta = loaded(write_photos("data", range(60)), **FIFTHS, run_format=2, seed=3)
    start = {"meta": meta, "warm_start": True, "init_from": "old", "first_settings": FIFTHS | {"seed": 3}}
    after = seeds_of(loaded("data", **FIFTHS, **start)[0])
    assert after["val"] and after["test"] and not {*after["val"], *after["test"]} & set(seeds_of(before)["train"])


def test_images_that_do_not_fit_in_memory_are_not_decoded_at_each_start(monkeypatch):
    meta = loaded(write_photos("data", range(6)), cache_mb=0)[1]
    assert loaded("data")[1] == meta
    with monkeypatch.context() as patched:
        patched.delattr(pixels, "decode_with_form")
        assert loaded("data", cache_mb=0)[1] == meta
    photo(99).save("data/0/0.png")
    assert loaded("data", cache_mb=0)[1]["digest"] != meta["digest"]


def test_probabilities_are_calibrated_where_the_pixels_say_nothing():
    labels = torch.tensor([0] * 97 + [1] * 3)
    model = torch.nn.Module().train()
    logits = torch.tensor([0.97, 0.03]).log().requires_grad_()
    model.forward, model.pixel_mean, model.pixel_std = lambda x: logits.expand(100, 2), 0, 1
    images.run_batch(model, (torch.zeros(100, 1, 1, 3), labels), settings(images))["loss"][0].backward()
    assert logits.grad.abs().max() < 1e-4  # so the true rates are where training ends


# ---- Ranges ----


def png_of_16_bit_colours(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff(values, dtype):
    return encoded(Image.fromarray(values.astype(dtype)), "TIFF")


DEEP = {
    "12 bits of 16": lambda grey: tiff(grey * 16, np.uint16),
    "a narrow band of 16 bits": lambda grey: tiff(30_000 + grey, np.uint16),
    "12 bits in colour": lambda grey: png_of_16_bit_colours(grey * 16),
    "signed": lambda grey: tiff(grey * 8 - 1000, np.int32),
    "-1 to 1": lambda grey: tiff(grey / 127.5 - 1, np.float32),
    "0 to 255": lambda grey: tiff(grey, np.float32),
    "tiny": lambda grey: tiff(grey * 1e-6, np.float32),
    "with gaps": lambda grey: tiff(np.where(grey == 1, np.nan, np.where(grey == 0, -3e38, grey * 20.0)), np.float32),
}


@pytest.mark.parametrize("form", DEEP)
def test_deep_pixels_keep_their_range_and_dark_images_stay_dark(form):
    bright = np.arange(256).reshape(16, 16)
    for name, grey in (("bright", bright), ("dark", bright // 200)):
        Path("data", name).mkdir(parents=True)
        Path("data", name, "a.img").write_bytes(DEEP[form](grey + (name == "dark")))
    splits, meta = loaded("data")
    found = np.stack([picture.pixels(16)[..., 0] for picture in splits["train"].pictures])
    assert np.abs(found - np.stack([bright, bright // 200 + 1])).max() <= 2
    shutil.rmtree("data/bright")
    later = loaded("data", meta=json.loads(json.dumps(meta)), new_data=True, evaluate=True, split_copies=True)[0]
    assert (later["train"].pictures[0].pixels(16)[..., 0] == found[1]).all()


def test_a_hot_pixel_does_not_flatten_the_rest():
    for seed in range(8):
        Path("data", str(seed % 2)).mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(seed).integers(100, 400, (64, 64))
        values[5, 5] = 65535
        Path(f"data/{seed % 2}/{seed}.tif").write_bytes(tiff(values, np.uint16))
    assert loaded("data")[1]["ranges"] == {"integer": (100, 399)}
    assert "ranges" not in loaded("data", run_format=2)[1]


# ---- Values from a program ----


@pytest.fixture(scope="module")
def infer(first):
    meta = saved_meta(first)
    cfg = settings(images, width=8, meta=meta, run_format=3)
    model = images.build_model(cfg, meta).eval()
    model.load_state_dict(weights(first, "best"))
    return lambda inputs, **changes: images.infer(model, inputs, cfg, meta | changes)


def test_infer_answers_as_predict_does_and_writes_nothing(first, infer):
    write_folders(Path("new"), each=1)
    photo(0).resize((400, 300)).save("new/large.jpg")
    Path("new/broken.png").write_bytes(encoded(draw("NA", 1))[:200])
    before = set(first.iterdir())
    frame = infer("new")
    assert set(first.iterdir()) == before
    predictions(first, "new")
    pd.testing.assert_frame_equal(frame, pd.read_csv(first / "predictions.csv").fillna({"problem": ""}))
    with Image.open("new/large.jpg") as image:
        assert infer(image).p_0[0] == pytest.approx(frame.set_index("image").p_0["new/large.jpg"], abs=2e-6)
        assert image.size == (400, 300)


VALUES = {
    "PIL": lambda batch: list(map(Image.fromarray, batch)),
    "bytes": lambda batch: [encoded(Image.fromarray(each)) for each in batch],
    "a list of arrays": list,
    "int64": lambda batch: batch.astype(np.int64),
    "16 bits": lambda batch: batch.astype(np.uint16) * 257,
    "0 to 1": lambda batch: batch / 255,
    "-1 to 1": lambda batch: batch / 127.5 - 1,
    "0 to 255": lambda batch: batch.astype(np.float32),
    "opaque": lambda batch: np.pad(batch / 255, [(0, 0)] * 3 + [(0, 1)], constant_values=1),
    "tensor": lambda batch: torch.tensor(batch).permute(0, 3, 1, 2).div(255).requires_grad_(),
    "tensors": lambda batch: list(torch.tensor(batch).permute(0, 3, 1, 2)),
}


@pytest.mark.parametrize("form", VALUES)
def test_every_form_of_an_image_gets_the_same_answer(infer, form):
    batch = np.stack([photo(1), np.asarray(photo(2)) // 8])
    expected = infer(batch)
    assert list(expected.image) == ["0", "1"] and expected.p_0.nunique() == 2
    pd.testing.assert_frame_equal(infer(VALUES[form](batch)), expected)


def test_grey_arrays(infer):
    grey = np.stack([photo(seed).convert("L") for seed in range(5)])
    expected = infer(np.repeat(grey[..., None], 3, -1))
    pd.testing.assert_frame_equal(infer(grey), expected)
    assert infer(grey[0]).p_0.item() == pytest.approx(expected.p_0[0], abs=2e-6)


@pytest.mark.parametrize(
    ("value", "ranges", "message"),
    [
        (np.linspace(-2.1, 2.6, 64).reshape(8, 8), {}, "no usual range; scale them"),
        (np.linspace(0, 1, 64).reshape(8, 8), {"float": [0, 4095]}, "the training images had them from 0 to 4095"),
        (np.zeros((3, 8, 8)), {}, r"shape \(3, 8, 8\)"),
        (np.zeros(64), {}, r"shape \(64,\)"),
        (np.broadcast_to(np.float32(0), (30_000, 30_000)), {}, "the limits are 40,000,000"),
        ([1, 2], {}, "int is no image"),
        ([], {}, "holds no image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_are_no_plain_image_are_refused(infer, value, ranges, message):
    with pytest.raises(ValueError, match=message):
        infer(value, ranges=ranges)
