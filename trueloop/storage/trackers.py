"""Setting up Accelerate's trackers, and showing the task's previews there and in previews/."""

import json
import re
import uuid
from pathlib import Path
from textwrap import indent
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator, tracking
from torch import Tensor

from trueloop.base.files import read_json, replacing
from trueloop.base.secrets import masked_text
from trueloop.config.invocation import out_of
from trueloop.messages import printable, require
from trueloop.processes import here
from trueloop.settings import Settings


def names(cfg: Settings) -> list[str]:
    return [name for name in dict.fromkeys(cfg.trackers or ["tensorboard"]) if name != "none"]


def check(cfg: Settings) -> None:
    known = tracking.LOGGER_TYPE_TO_CLASS
    for name in names(cfg):
        require(name in known, f"--trackers takes {', '.join(known)} or none, not {name}")
        if not tracking.filter_trackers([name], cfg.out):
            raise ImportError(f"--trackers {name} needs a package that is missing: pip install {name}")


def start(accelerator: Accelerator, cfg: Settings, first_step: int) -> None:
    """On the main process. `first_step` is the first that is not yet logged."""
    accelerator.log_with = [make_tracker(name, cfg, first_step) for name in names(cfg)]
    accelerator.init_trackers(out_of(cfg).resolve().name)
    trackers = accelerator.trackers
    if first_step == 0:
        settings = json.loads(json.dumps(cfg.invocation.settings, default=str))
        show_text(trackers, "settings", json.dumps(settings, indent=2), 0)
        for tracker in trackers:
            if tracker.name not in ("tensorboard", "wandb"):
                tracker.store_init_configuration(settings)

    def finish(failure: Any, *_: Any) -> None:
        while trackers:
            tracker = trackers.pop()
            if tracker.name == "wandb":
                tracker.failed = bool(failure)
            tracker.finish()

    here.cleanup.push(finish)


def make_tracker(name: str, cfg: Settings, first_step: int) -> tracking.GeneralTracker:
    out = out_of(cfg)
    if name == "tensorboard":  # purging drops the steps that a kill took back
        return tracking.TensorBoardTracker(name, out, purge_step=first_step)
    if name == "wandb":
        return ResumingWandb(cfg)
    if name == "mlflow":
        return ResumingMLflow(out, resumed=first_step > 0)
    kind: Any = tracking.LOGGER_TYPE_TO_CLASS[name]
    return kind(out.resolve().name, str(out)) if kind.requires_logging_directory else kind(out.resolve().name)


class ResumingMLflow(tracking.MLflowTracker):
    """A resumed run goes on in the same MLflow run."""

    def __init__(self, out: Path, resumed: bool) -> None:
        self.id_file = out / "mlflow-id"
        run_id = self.id_file.read_text() if self.id_file.exists() and resumed else ""
        super().__init__("trueloop", run_id=run_id if len(run_id) == 32 else None, run_name=out.resolve().name)

    def start(self) -> None:
        super().start()
        with replacing(self.id_file) as draft:
            draft.write_text(self.active_run.info.run_id)

    def log(self, values: dict, step: int | None = None, **options: Any) -> None:
        super().log({re.sub(r"[^\w ./-]", "_", name): value for name, value in values.items()}, step, **options)


def lasting_id(out: Path) -> str:
    """Kept in the run folder, so that a resumed run goes on in the same W&B run."""
    path = out / "wandb-id"
    if not (path.exists() and path.read_text(errors="replace").isalnum()):
        with replacing(path) as draft:
            draft.write_text(uuid.uuid4().hex[:12])
    return path.read_text()


class ResumingWandb(tracking.WandBTracker):
    """With the summary too, and flags of its own."""

    def __init__(self, cfg: Settings) -> None:
        self.out = out_of(cfg)
        self.upload = cfg.wandb_upload
        self.failed = False
        details = {"id": lasting_id(self.out), "resume": "allow", "dir": self.out, "config": cfg.invocation.settings}
        super().__init__(cfg.wandb_project, name=cfg.wandb_name or self.out.name, tags=cfg.wandb_tags, **details)

    def start(self) -> None:
        import wandb

        try:
            super().start()
        except wandb.errors.Error as error:
            raise ValueError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline") from error
        self.run.define_metric("*", step_metric="step")

    def log(self, values: dict, step: int | None = None, **options: Any) -> None:
        super().log(values | {"step": step}, **options)  # W&B's own step cannot go back, as ours does after a kill

    def log_text(self, name: str, text: str, step: int) -> None:
        import wandb

        self.log({name: wandb.Table(columns=[name], data=[[text]])}, step)

    def finish(self) -> None:
        """The summary shows the scores of the best weights, where W&B would show the last probe's."""
        if not self.failed:
            summary = read_json(self.out / "summary.json")
            self.run.summary.update(summary)
            if self.upload and summary["status"] != "stopped":
                self.run.log_artifact(str(self.out / "best"), name=f"best-{self.run.id}", type="model")
        self.run.finish(exit_code=int(self.failed))


def show_preview(trackers: list, out: Path, name: str, value: str | Tensor, step: int) -> None:
    """A text, or images in [0, 1]."""
    path = out / "previews" / (f"step-{step:08d}-" + re.sub(r"[^\w-]+", "-", name)[:60])
    if isinstance(value, str):
        with replacing(path.with_suffix(".txt")) as draft:
            draft.write_text(printable(masked_text(value)) + "\n", encoding="utf-8", errors="replace")
        show_text(trackers, name, masked_text(value), step)
    else:
        show_image(trackers, name, path.with_suffix(".png"), value.detach().cpu(), step)


def show_text(trackers: list, name: str, text: str, step: int) -> None:
    for tracker in trackers:
        if tracker.name == "tensorboard":
            tracker.log({name: indent(text, "    ")}, step=step)  # indented, text is safe from Markdown
        elif tracker.name == "wandb":
            tracker.log_text(name, text, step)


def show_image(trackers: list, name: str, path: Path, image: Tensor, step: int) -> None:
    from PIL import Image  # TensorBoard brings it

    require(
        image.ndim == 2 or (image.ndim in (3, 4) and image.size(-3) in (1, 3, 4)),
        f"the preview {name!r} has the shape {list(image.shape)}; give text, or images as HW, CHW or NCHW",
    )
    image = as_grid(image) if image.ndim == 4 else image.reshape(-1, *image.shape[-2:])
    if image.dtype != torch.uint8:
        image = (image.float().nan_to_num().clamp(0, 1) * 255).byte()
    pixels = image.expand(3, -1, -1) if len(image) == 1 else image
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    with replacing(path) as draft:
        picture.save(draft, format="PNG")
    for tracker in trackers:
        if tracker.name == "tensorboard":
            tracker.tracker.add_image(name, pixels, step)
        elif tracker.name == "wandb":
            tracker.log_images({name: [picture]}, step=step)


def as_grid(images: Tensor, most_columns: int = 8) -> Tensor:
    """A batch as one image, with a gap after each."""
    columns = min(len(images), most_columns)
    padded = F.pad(images, (0, 2, 0, 2, 0, 0, 0, -len(images) % columns))
    return padded.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
