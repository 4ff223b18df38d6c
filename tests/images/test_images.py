import io
import json
import random
import shutil
import struct
import sys
import zlib
from types import SimpleNamespace
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_identical, run, weights
from PIL import Image
from task_checks import check_advice, check_resume, check_two_processes, moved, predictions, settings, shown

from tasks import images
from trueloop.images import augmentation, pixels

TASK = "--task images --batch-size 16 --trackers none"
SMALL = f"{TASK} --width 8 --eval-every 4"
UNAUGMENTED = "--min-crop 1 --randaugment 0"
CLASSES = ["bars", "NA", "train"]


def draw(label, seed):
    """Grey noise, with bright columns, bright rows or neither."""
    grey = np.random.default_rng(seed).integers(0, 60, (16, 16), dtype=np.uint8)
    if label != "train":
        (grey.T if label == "bars" else grey)[seed % 4 :: 4] += 190
    return Image.fromarray(grey).convert("RGB")


def write_folders(root, each=20, first_seed=0):
    for label in CLASSES:
        (root / label).mkdir(parents=True)
        for seed in range(first_seed, first_seed + each):
            draw(label, seed).save(root / label / f"{seed:03}.png")
    return root


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def loaded(data, **changes):
    """The splits and the meta, without a run."""
    return images.load_data(settings(images, data=str(data), **{"run_format": 3, "given": set()} | changes))


def saved_meta(out):
    return json.loads((out / "best" / "meta.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    flags = SMALL.replace("none", "tensorboard") + " --randaugment 0"
    return out, run(flags, "--data", data, "--lr 0.02 --eval-every 30 --checkpoint-every 0 --out", out)


def test_it_learns_and_evaluate_repeats_the_scores(trained):
    out, result = trained
    assert result["test/accuracy"] == result["test/top5"] == 1
    assert run("--evaluate --out", out).items() <= result.items()
    assert {"samples", "confusion"} <= shown(out)


def test_new_data_is_scored_whole_and_unaugmented_with_the_saved_labels(trained, tmp_path):
    new = write_folders(tmp_path / "new", each=5, first_seed=100)
    shutil.rmtree(new / "bars")
    scores = run("--evaluate --out", trained[0], "--data", new)
    likelihoods = [float(row[f"p_{row['image'].split('/')[-2]}"]) for row in predictions(trained[0], new)]
    assert (scores["test/count"], scores["test/accuracy"]) == (10, 1)
    assert scores["test/loss"] == pytest.approx(-np.log(likelihoods).mean(), abs=1e-4)
    (new / "NA").rename(new / "zebra")
    with pytest.raises(ValueError, match=r"100\.png: the label 'zebra'"):
        run("--evaluate --out", trained[0], "--data", new)


def test_predictions_have_a_row_a_file(trained, tmp_path):
    out, new = moved(trained[0], tmp_path), tmp_path / "new"
    new.mkdir()
    draw("NA", 100).resize((64, 48), Image.Resampling.NEAREST).save(new / "a.JPG")
    (new / "b.png").write_bytes(encoded(draw("NA", 101))[:200])
    draw("bars", 102).save(new / "c.png")
    (new / ".DS_Store").touch()
    rows = predictions(out, new, "--batch-size 2")
    assert [(row["image"][-5:], row["prediction"]) for row in rows] == [
        ("a.JPG", "NA"),
        ("b.png", ""),
        ("c.png", "bars"),
    ]
    assert [bool(row["problem"]) for row in rows] == [False, True, False]
    assert [row["prediction"] for row in predictions(out, new / "c.png")] == ["bars"]
    with pytest.raises(ValueError, match="no image that can be read"):
        run("--out", out, "--predict", new / "b.png")


def rotated_by_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6  # the viewer is to turn it clockwise
    return encoded(image.rotate(90, expand=True), exif=exif)


FORMS = {
    "grey": lambda image: encoded(image.convert("L")),
    "grey and alpha": lambda image: encoded(image.convert("LA")),
    "RGBA": lambda image: encoded(image.convert("RGBA")),
    "palette": lambda image: encoded(image.convert("L").convert("P")),
    "16-bit": lambda image: encoded(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)),
    "float": lambda image: encoded(Image.fromarray(np.asarray(image.convert("L"), np.float32) / 255), "TIFF"),
    "CMYK": lambda image: encoded(image.convert("CMYK"), "TIFF"),
    "BMP": lambda image: encoded(image, "BMP"),
    "GIF": lambda image: encoded(image.convert("L"), "GIF"),
    "EXIF-rotated": rotated_by_exif,
}


def test_a_messy_folder_gives_the_weights_of_its_clean_twin(data, tmp_path, capsys):
    messy = shutil.copytree(data, tmp_path / "messy")
    for seed, form in enumerate(FORMS.values()):
        (messy / "bars" / f"{seed:03}.png").unlink()
        (messy / "bars" / f"{seed:03}.JPG").write_bytes(form(draw("bars", seed)))
    for junk in ("__MACOSX/bars/000.png", ".ipynb_checkpoints/000.png", "NA/._000.png", "NA/.DS_Store", "cover.png"):
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_bytes(encoded(draw("NA", 0)))
    for name in ("empty", "docs"):
        (messy / name).mkdir()
    (messy / "docs/notes.txt").write_text("no image")
    (messy / "NA/cut.jpg").write_bytes(encoded(draw("NA", 0).resize((99, 99)), "JPEG")[:-300])
    (messy / "NA/dangling.png").symlink_to(tmp_path / "nowhere")
    with (messy / "NA/video.mov").open("wb") as file:
        file.truncate(2**30 + 1)  # sparse
    (messy / "NA/loop").symlink_to(messy / "NA")
    run(SMALL, "--data", messy, "--epochs 1 --out", tmp_path / "from-messy")
    printed = capsys.readouterr().out
    run(SMALL, "--data", data, "--epochs 1 --cache-mb 0 --out", tmp_path / "from-clean")
    assert_identical(tmp_path / "from-messy", tmp_path / "from-clean")
    usual = {"ranges": {"float": [0, 1], "integer": [0, 65535]}, "sketches": ANY}  # which know a GIF for lossy
    assert saved_meta(tmp_path / "from-messy") == saved_meta(tmp_path / "from-clean") | usual
    assert saved_meta(tmp_path / "from-messy")["labels"] == CLASSES
    for named in ("cut.jpg (damaged", "notes.txt (not an image", "dangling.png", "cover.png", "'empty'", "60 images"):
        assert named in printed
    assert "video.mov (over 1,073,741,824 bytes)" in printed


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_clear_pixels_are_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert (pixels.decode(encoded(Image.new(mode, (8, 8)), **options), "clear", 4) == 255).all()


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    png = bytearray(encoded(Image.new("L", (1, 1))))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(ValueError, match=r"huge\.png has more than 150,000,000 pixels"):
        pixels.decode(bytes(png), "huge.png", 16)


def test_split_folders_and_a_datasets_set_give_the_same_weights(tmp_path, capsys):
    import datasets

    features = datasets.Features({"photo": datasets.Image(), "kind": datasets.ClassLabel(names=sorted(CLASSES))})
    parts = {}
    for split, each in (("train", 6), ("validation", 2), ("test", 1)):
        files = sorted(write_folders(tmp_path / "folders" / split, each, first_seed=10 * each).glob("*/*"))
        rows = [{"photo": file.read_bytes(), "kind": sorted(CLASSES).index(file.parent.name)} for file in files]
        parts[split] = datasets.Dataset.from_list([*rows, rows[0] | {"kind": -1}], features)
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    for name in ("folders", "set"):
        result = run(SMALL, "--data", tmp_path / name, "--epochs 1 --out", tmp_path / f"from-{name}")
        assert (result["train/count"], result["val/count"], result["test/count"]) == (18, 6, 3)
    assert_identical(tmp_path / "from-folders", tmp_path / "from-set")
    assert "left out 1 image with no label" in capsys.readouterr().out
    assert len(predictions(tmp_path / "from-set", tmp_path / "set")) == 4


def test_the_split_names_of_datasets_and_a_label_that_training_never_saw(tmp_path, capsys):
    for split, each in (("training", 4), ("dev", 2), ("testing", 1), ("extra", 3)):
        write_folders(tmp_path / "data" / split, each, first_seed=10 * each)
    (tmp_path / "data/testing/NA").rename(tmp_path / "data/testing/\x1b[31mNA")
    result = run(SMALL, "--data", tmp_path / "data", "--epochs 1 --out", tmp_path / "run")
    assert (result["train/count"], result["val/count"], result["test/count"]) == (12, 6, 3)
    printed = capsys.readouterr().out
    assert "left out the split 'extra'" in printed and "\x1b" not in printed
    assert "warning: the test split has 1 row with a label that training never saw" in printed


@pytest.mark.parametrize(
    "folders",
    ["train test", "train_images test_images", "cat dog test/cat", "cat/train cat/test dog/train", "bus train dev"],
)
def test_split_folders_are_not_taken_for_classes(tmp_path, folders):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True)
        draw("NA", 0).save(tmp_path / folder / "a.png")
    with pytest.raises(ValueError, match="would be trained on as images of a class; arrange splits as train/CLASS/"):
        loaded(tmp_path)
    assert loaded(tmp_path, run_format=2)[1]["labels"] == sorted({folder.split("/")[0] for folder in folders.split()})


@pytest.mark.parametrize("classes", [["invalid", "valid"], ["bullet train", "bus", "test tube"]])
def test_a_class_may_have_a_splits_word_in_its_name(tmp_path, classes):
    for seed, name in enumerate(classes):
        (tmp_path / name).mkdir()
        draw("NA", seed).save(tmp_path / name / "a.png")
    assert loaded(tmp_path)[1]["labels"] == classes


@pytest.mark.parametrize("typed", [True, False])
def test_a_split_with_hidden_labels_is_left_out(tmp_path, typed, capsys):
    import datasets

    kind = datasets.ClassLabel(names=["0", "1"]) if typed else datasets.Value("int64")
    features = datasets.Features({"image": datasets.Image(), "label": kind})
    parts = {}
    for split, labels in (("train", [0, 1] * 5), ("test", [-1] * 4)):
        rows = [{"image": encoded(draw("NA", seed)), "label": label} for seed, label in enumerate(labels)]
        parts[split] = datasets.Dataset.from_list(rows, features)
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    assert run(SMALL, "--data", tmp_path / "set", "--steps 1 --out", tmp_path / "run")["test/count"] == 1
    assert saved_meta(tmp_path / "run")["labels"] == ["0", "1"]
    assert "left out this test split, whose labels are hidden" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mode", "resized", "corner"),
    [("center", (33, 20), (8, 2)), ("squash", (20, 20), (2, 2)), ("border", (20, 12), (2, -2))],
)
def test_timms_three_crops(mode, resized, corner):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 50, 3), dtype=np.uint8))
    expected = image.resize(resized, Image.Resampling.BILINEAR).crop((*corner, corner[0] + 16, corner[1] + 16))
    assert (pixels.decode(encoded(image), "a", 16, pixels.Crop(0.8, mode, "bilinear")) == np.asarray(expected)).all()


def test_an_edited_image_stops_a_resume(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data")
    run(SMALL, "--data", own, "--stop-at 1 --out", tmp_path / "run")
    draw("NA", 999).save(own / "NA/007.png")
    with pytest.raises(ValueError, match="data"):
        run(SMALL, "--data", own, "--out", tmp_path / "run")


def test_every_augmentation_changes_the_image_and_keeps_its_shape():
    image = Image.fromarray(np.random.default_rng(0).integers(30, 200, (32, 32, 3), dtype=np.uint8))
    for name, operation in augmentation.OPERATIONS.items():
        for strength in (-1, 1):
            result = operation(image, strength)
            assert (result.size, result.mode) == (image.size, "RGB")
            assert (result.tobytes() == image.tobytes()) == (name == "identity")
    random.seed(0)
    assert {augmentation.random_crop(image, 0.01).size for _ in range(300)} == {image.size}


def test_mixup_blends_labels_as_it_blends_images():
    """Each image is its label's colour, so a model that reads the colours off it predicts the blend."""
    labels = torch.tensor([0, 1, 2, 0, 2])
    batch = torch.eye(3, dtype=torch.uint8)[labels][:, None, None, :], labels
    seen = []
    model = type("Model", (), {"training": True, "pixel_mean": 0, "pixel_std": 1.0})
    model.__call__ = lambda self, x: seen.append(x.flatten(1)) or 3 * seen[0]
    np.random.seed(0)
    loss, rows = images.run_batch(model(), batch, SimpleNamespace(mixup=1.0, label_smoothing=0.1))["loss"]
    assert rows == 5
    assert (seen[0].amax(dim=1) < 1).all()
    expected = torch.nn.functional.cross_entropy(3 * seen[0], seen[0], reduction="sum", label_smoothing=0.1)
    assert_close({"loss": loss}, {"loss": expected})


def test_top5():
    model = torch.nn.Identity().eval()
    model.forward, model.pixel_mean, model.pixel_std = lambda x: torch.arange(7.0).expand(4, 7), 0, 1
    batch = torch.zeros(4, 1, 1, 3), torch.tensor([6, 2, 1, 0])
    pairs = images.run_batch(model, batch, SimpleNamespace(mixup=0, label_smoothing=0))
    assert (pairs["accuracy"], pairs["top5"]) == ((1, 4), (2, 4))


def test_the_resnet_can_be_resnet_18():
    assert sum(weight.numel() for weight in images.ResNet(1000, 224, 64, 2).parameters()) == 11_689_512


def test_a_narrow_resnet_trains(data, tmp_path):
    assert run(TASK, "--data", data, "--width 3 --steps 6 --eval-every 0 --out", tmp_path)["status"] == "finished"


def test_a_timm_name_downloads_weights_for_training_only(data, tmp_path, monkeypatch):
    """With a stand-in for timm, which needs torchvision."""
    asked = []

    def create_model(name, pretrained, num_classes):
        asked.append(pretrained)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, num_classes))

    recipe = SimpleNamespace(input_size=(3, 8, 8), mean=(0.4,) * 3, std=(0.2,) * 3, fixed_input_size=False)
    timm = SimpleNamespace(create_model=create_model, get_pretrained_cfg={"tiny": recipe}.get, __spec__=sys.__spec__)
    crop = {"crop_pct": 0.5, "crop_mode": "center", "interpolation": "nearest"}
    timm.data = SimpleNamespace(resolve_data_config=lambda pretrained_cfg: pretrained_cfg | crop)
    monkeypatch.setitem(sys.modules, "timm", timm)
    run(TASK, "--data", data, "--model tiny --steps 1 --out", tmp_path / "run")
    rows = predictions(tmp_path / "run", data)
    assert len(rows) == 60
    assert asked == [True, False]
    assert weights(tmp_path / "run")["1.weight"].shape == (3, 192)
    model = create_model("tiny", False, 3)
    model.load_state_dict(weights(tmp_path / "run", "best"))
    middle = torch.tensor(np.array(Image.open(rows[0]["image"]))[4:12, 4:12]).permute(2, 0, 1) / 255
    expected = model((middle[None] - 0.4) / 0.2).softmax(-1).max().item()
    assert float(rows[0]["probability"]) == pytest.approx(expected, abs=1e-5)
    new = write_folders(tmp_path / "new", each=3, first_seed=100)
    rows = predictions(tmp_path / "run", new)
    scores = run("--evaluate --cache-mb 0 --out", tmp_path / "run", "--data", new)
    likelihoods = [float(row[f"p_{row['image'].split('/')[-2]}"]) for row in rows]
    assert scores["test/loss"] == pytest.approx(-np.log(likelihoods).mean(), abs=1e-4)
    with pytest.raises(ValueError, match="not resnet, vit or a name in timm"):
        run(TASK, "--data", data, "--model tinny --out", tmp_path / "other")


def test_resume_is_exact(data, tmp_path):
    check_resume(
        [SMALL, "--data", data, "--epochs 2 --eval-every 3 --mixup 0.4 --flip --magnitude 20"], tmp_path, stop_at=4
    )


def test_two_processes(data, tmp_path):
    flags = [SMALL, "--data", data, "--model vit --depth 1 --steps 4 --eval-every 0", UNAUGMENTED]
    check_two_processes(flags, ["--model resnet --min-crop 0.5 --randaugment 2 --mixup 0.4"], tmp_path, data)


@pytest.mark.parametrize(
    ("flags", "message", "advised"),
    [
        ("--image-size 5000", "--image-size must be from 4 to 2048", "--image-size 4"),
        ("--magnitude 31", "--magnitude must be", "--magnitude 30"),
        ("--patch 4", "--patch needs --model vit", "--patch 4 --model vit"),
        ("--model vit --patch 5", "--patch 5 --image-size 16", "--model vit --patch 8"),
        ("--target kind", "for `datasets` sets", ""),
    ],
)
def test_refusals(data, tmp_path, flags, message, advised):
    check_advice([SMALL, "--data", data, "--out", tmp_path / "run"], flags, message, advised)


def test_a_folder_with_no_class_folders_is_refused(data, tmp_path):
    with pytest.raises(ValueError, match="a folder of images for each class"):
        run(SMALL, "--data", data / "bars", "--out", tmp_path / "run")
