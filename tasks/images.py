"""Classify images with a ResNet, a Vision Transformer or a model from timm.

python train.py --task images --data pets --flip --out runs/pets      # pets/cat/*.jpg, pets/dog/*.jpg
python train.py --out runs/pets --predict new_photos
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trueloop import classification
from trueloop.batching import rows_a_pass, static_shapes
from trueloop.images import copies, image_sets
from trueloop.images.augmentation import augment, mixup
from trueloop.images.image_sets import Picture
from trueloop.images.pixels import Crop
from trueloop.images.values import pictures_of
from trueloop.images.vision_models import ResNet, ViT
from trueloop.optional import require
from trueloop.rules.images import ImageRules
from trueloop.tables.predictions import write_predictions
from trueloop.tables.table import count, listing, log
from trueloop.tasklib.splits import SplitOptions, is_training
from trueloop.tasklib.warm_start import check_start, fitting_the_start

MAX_IMAGE_SIZE = 2048
OWN_MODELS = ("resnet", "vit")


@dataclass
class Options(SplitOptions):
    subset: str = ""  # the configuration of a `datasets` name
    image_column: str = ""  # of a `datasets` set (default: its one column of images)
    target: str = ""  # of a `datasets` set (default: its one column of class labels)
    predictions: str = ""  # where --predict writes (default: predictions.csv in the run folder)
    cache_mb: int = 2048  # decoded images stay in memory if all fit in this; else each is read when used

    model: str = "resnet"  # resnet, vit, or a timm name such as resnet18.a1_in1k
    from_scratch: bool = False  # timm: leave out the pretrained weights
    image_size: int | None = None  # side in pixels (default: the data's, from 16 to 64; timm: the model's)
    width: int | None = None  # resnet: channels of the first stage (default: 24); vit: features (96)
    depth: int | None = None  # resnet: blocks a stage (default: 1); vit: blocks (4)
    heads: int | None = None  # vit: attention heads (default: 4)
    patch: int | None = None  # vit: side of a patch (default: about an eighth of the image, from 4 to 16)

    label_smoothing: float = 0.0  # in training only; it pulls the probabilities toward equal shares
    min_crop: float = 0.7  # least share of the area that a random crop keeps; 1 = off
    flip: bool = False  # mirror half of the images; good for photos, wrong for writing
    randaugment: int = 2  # RandAugment's operations an image; 0 = off
    magnitude: int = 5  # their strength, from 0 to 30
    mixup: float = 0.0  # mixup's alpha, such as 0.2; 0 = off


DEFAULTS = {"epochs": 20, "batch_size": 64, "lr": 3e-3, "weight_decay": 0.05, "warmup_steps": 0.1}
MAY_CHANGE = {"predictions", "cache_mb"}


@dataclass
class Images:
    pictures: list[Picture]
    labels: Tensor
    size: int
    augmentation: Any = None  # the settings, for the training split

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        images = [self.pictures[row].pixels(self.size) for row in rows]
        if self.augmentation:
            images = [augment(image, self.augmentation) for image in images]
        return torch.from_numpy(np.stack(images)), self.labels[rows]


def check_options(cfg: Any) -> None:
    limits = {"label_smoothing": (0, 0.99), "min_crop": (0.01, 1), "randaugment": (0, 10), "magnitude": (0, 30)}
    limits |= {"mixup": (0, 100), "image_size": (4, MAX_IMAGE_SIZE)}
    limits |= dict.fromkeys(("width", "depth", "heads", "patch"), (1, 16_384))
    for name, (least, most) in limits.items():
        if (value := getattr(cfg, name)) is not None and not least <= value <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be from {least} to {most}, not {value}")
    for name, models in {"width": OWN_MODELS, "depth": OWN_MODELS, "heads": ["vit"], "patch": ["vit"]}.items():
        if getattr(cfg, name) and cfg.model not in models:
            raise ValueError(f"--{name} needs --model {' or '.join(models)}")
    if cfg.from_scratch and cfg.model in OWN_MODELS:
        raise ValueError(f"--model {cfg.model} always starts from scratch; drop --from-scratch")


def plan_input(images: image_sets.ImageSet, cfg: Any) -> dict[str, Any]:
    """The size and scale of the pixels that the model takes."""
    if cfg.model in OWN_MODELS:
        size = cfg.image_size or min(max(image_sets.usual_side(images) // 8 * 8, 16), 64)
        return {"size": size, "mean": [0.5] * 3, "std": [0.25] * 3}
    timm = require("timm")
    try:
        recipe = timm.get_pretrained_cfg(cfg.model)
    except RuntimeError:  # a known model with an unknown tag
        recipe = None
    if recipe is None:
        raise ValueError(f"--model {cfg.model} is not resnet, vit or a name in timm.list_models()")
    size = cfg.image_size or recipe.input_size[-1]
    plan = {"size": size, "mean": recipe.mean, "std": recipe.std, "fixed_size": recipe.fixed_input_size}
    if not cfg.from_scratch and ImageRules.of(cfg).crops_as_pretrained:
        resolved = timm.data.resolve_data_config(pretrained_cfg=vars(recipe))
        plan["crop"] = {name: resolved[name] for name in ("crop_pct", "crop_mode", "interpolation")}
        log.info(
            "as {model} was scored: {crop_mode} crop of {crop_pct}, {interpolation}".format(**resolved, model=cfg.model)
        )
    return plan


def crop_of(meta: dict) -> Crop | None:
    if "crop" not in meta:
        return None
    return Crop(**meta["crop"], fill=tuple(round(255 * mean) for mean in meta["mean"]))


def load_data(cfg: Any) -> tuple[dict[str, Images], dict]:
    check_options(cfg)
    check_start(cfg, needs="labels size mean", kept="image_size from_scratch", same="model heads")
    sources = image_sets.read_sources(cfg)
    meta = dict(cfg.meta or plan_input(sources["train"], cfg))
    if not cfg.meta and ImageRules.of(cfg).fits_pixel_ranges:
        meta["ranges"] = image_sets.usual_ranges(sources["train"])
    size = meta["size"]
    keep = sum(map(len, sources.values())) * size * size * 3 <= cfg.cache_mb * 2**20
    for split, images in sources.items():
        sources[split] = image_sets.readable(images, size, keep, crop_of(meta), meta.get("ranges"))
    sets = copies.split(sources, cfg)
    if not cfg.meta:
        meta["labels"] = classification.label_map(label for images in sets.values() for label in images.labels())
        log.info(f"{len(meta['labels']):,} classes: {listing(meta['labels'])}")
        classification.warn_of_unseen_labels({split: images.labels() for split, images in sets.items()})
    if is_training(cfg):
        meta |= {"digest": image_sets.digest(sets.values())} | sets.facts
    splits = {}
    for split, images in sets.items():
        with fitting_the_start(cfg):
            labels = encode_labels(images.pictures, meta)
        splits[split] = Images(images.pictures, labels, size, cfg if split == "train" and not cfg.evaluate else None)
    return splits, meta


def encode_labels(pictures: list[Picture], meta: dict) -> Tensor:
    labels = [picture.label for picture in pictures]
    return classification.encode_labels(labels, meta["labels"], where=lambda row: pictures[row].name)


def build_model(cfg: Any, meta: dict) -> nn.Module:
    classes, size = len(meta["labels"]), meta["size"]
    if cfg.model == "resnet":
        model: nn.Module = ResNet(classes, size, cfg.width or 24, cfg.depth or 1)
    elif cfg.model == "vit":
        width, heads = cfg.width or 96, cfg.heads or 4
        patch = cfg.patch or (4 if size <= 32 else 8 if size <= 64 else 16)
        if width % heads or size % patch:
            raise ValueError(f"--heads {heads} must divide --width {width}, and --patch {patch} --image-size {size}")
        model = ViT(classes, size, width, cfg.depth or 4, heads, patch)
    else:
        sizes = {"img_size": size} if meta["fixed_size"] else {}
        pretrained = not (cfg.from_scratch or cfg.meta)
        try:
            model = require("timm").create_model(cfg.model, pretrained=pretrained, num_classes=classes, **sizes)
        except RuntimeError as error:
            raise ValueError(f"timm cannot make --model {cfg.model} (try --from-scratch): {error}") from error
    if cfg.model in OWN_MODELS and cfg.parallel != "fsdp":  # which shards only contiguous weights
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = not cfg.deterministic  # all images have one size, so tuning for it pays
    for name in ("mean", "std"):  # on the model, so that they move to its device with it
        model.register_buffer(f"pixel_{name}", 255 * torch.tensor(meta[name])[:, None, None], persistent=False)
    return model


def normalize(model: Any, images: Tensor) -> Tensor:
    """Batches travel as bytes, a quarter of the size. The result is channels-last, which is the faster."""
    return (images.permute(0, 3, 1, 2) - model.pixel_mean) / model.pixel_std


def run_batch(model: nn.Module, batch: tuple[Tensor, Tensor], cfg: Any) -> dict[str, tuple[Tensor, int]]:
    images, labels = normalize(model, batch[0]), batch[1]
    if model.training and cfg.mixup:
        images, shares = mixup(images, cfg.mixup, on_device=static_shapes(cfg))
        logits = model(images).float()
        own, other = (
            F.cross_entropy(logits, each, reduction="none", label_smoothing=cfg.label_smoothing)
            for each in (labels, labels.roll(1))
        )
        return {"loss": (own.lerp(other, shares).sum(), len(labels))}
    logits = model(images)
    pairs = classification.classification_pairs(logits, labels, model.training, cfg.label_smoothing)
    likeliest = logits.topk(min(5, logits.shape[1])).indices
    return pairs | {"top5": ((likeliest == labels[:, None]).sum(), len(labels))}


def preview(model: nn.Module, batch: Any, totals: dict, cfg: Any, meta: dict) -> dict[str, str | Tensor]:
    """The confusion matrix, and some images in a green frame if they are labelled right, else a red one."""
    images, labels = batch
    right = (model(normalize(model, images)).argmax(dim=1) == labels).cpu()
    samples = F.interpolate(images.cpu().permute(0, 3, 1, 2) / 255, size=64)
    framed = torch.where(right[:, None], torch.tensor([0, 0.7, 0]), torch.tensor([0.9, 0, 0]))
    framed = framed[:, :, None, None].repeat(1, 1, 72, 72)
    framed[:, :, 4:-4, 4:-4] = samples
    return {"samples": torch.cat(list(framed), dim=2), **classification.confusion_preview(totals, meta["labels"])}


def infer(model: Any, inputs: Any, cfg: Any, meta: dict) -> pd.DataFrame:
    """A row for each image: a PIL image, an array, a tensor or a path, or a list or a batch of them."""
    frame = pd.DataFrame(answers(model, pictures_of(inputs, cfg, meta.get("ranges", {})), cfg, meta))
    labels = dict(zip(meta["labels"], classification.as_values(meta["labels"], meta["labels"]), strict=True))
    return frame.assign(prediction=frame["prediction"].map(labels))


def predict(model: Any, cfg: Any, meta: dict) -> None:
    columns = answers(model, image_sets.read_unlabelled(cfg.predict, cfg), cfg, meta)
    if "problem" in columns:
        log.info(f"could not read {count(sum(map(bool, columns['problem'])), 'file')}; see the column 'problem'")
    write_predictions(cfg, columns)


def answers(model: Any, pictures: list[Picture], cfg: Any, meta: dict) -> dict[str, list]:
    """An image that cannot be read keeps its row, with the reason and no prediction."""
    problems: list[str] = []

    def batches_of_logits() -> Iterator[Tensor]:
        for start in range(0, len(pictures), rows_a_pass(cfg)):
            batch = pictures[start : start + rows_a_pass(cfg)]
            batch = list(image_sets.inspect_all(batch, meta["size"], True, crop_of(meta), meta.get("ranges")))
            problems.extend(picture.problem for picture in batch)
            if good := [picture.pixels(meta["size"]) for picture in batch if not picture.problem]:
                images = torch.from_numpy(np.stack(good)).to(model.pixel_mean.device)
                yield model(normalize(model, images)).detach()

    logits = batches_of_logits()
    if (first := next(logits, None)) is None:
        asked = cfg.predict or "the input"
        raise ValueError(f"{asked} holds no image that can be read; give an image or a folder of images")
    columns: dict[str, list] = {"image": [picture.name for picture in pictures]}
    for name, values in classification.probability_columns(itertools.chain([first], logits), meta["labels"]).items():
        cells = iter(values)
        columns[name] = [np.nan if problem else next(cells) for problem in problems]
    return columns | ({"problem": problems} if any(problems) else {})
