"""--trackers wandb: the history in Weights & Biases. Set WANDB_MODE=offline where there is no network."""

import json
import uuid
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from train import Run, replacing

try:
    import wandb
except ImportError as error:
    raise ImportError("--trackers wandb needs a package that is missing: pip install wandb") from error


@dataclass
class Options:
    wandb_project: str | None = None  # default: WANDB_PROJECT, or W&B's own choice
    wandb_name: str | None = None  # default: the run folder's name
    wandb_tags: list[str] | None = None  # tags of the W&B run
    wandb_upload: bool = False  # upload best/ as an artifact when the run is over


MAY_CHANGE = {option.name for option in fields(Options)}


def lasting_id(run: Run) -> str:
    """Kept in the run folder, so that a resumed run goes on in the same W&B run."""
    path = run.out / "wandb-id"
    if not path.exists():
        with replacing(path) as draft:
            draft.write_text(uuid.uuid4().hex[:12])
    return path.read_text()


class Tracker:
    """The methods that train.py calls on TensorBoard's writer, for W&B."""

    def __init__(self, run: Run) -> None:
        self.run, self.step = run, run.progress.step
        self.row: dict[str, Any] = {}
        try:
            self.remote = wandb.init(
                id=lasting_id(run),
                resume="allow",
                dir=run.out,
                project=run.cfg.wandb_project,
                name=run.cfg.wandb_name or run.out.name,
                tags=run.cfg.wandb_tags,
                config=run.settings,
            )
        except wandb.errors.Error as error:
            raise ValueError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline") from error
        # W&B's own step cannot go back, as ours does after a kill.
        self.remote.define_metric("*", step_metric="step")

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        if step != self.step:
            self.flush()
        self.step, self.row[name] = step, value

    def add_text(self, name: str, text: str, step: int) -> None:
        self.add_scalar(name, wandb.Table(columns=[name], data=[[text]]), step)

    def add_image(self, name: str, image: Tensor, step: int) -> None:
        pixels = (image.detach().clamp(0, 1) * 255).byte().permute(1, 2, 0).cpu().numpy()
        self.add_scalar(name, wandb.Image(pixels), step)

    def flush(self) -> None:
        if self.row:
            self.remote.log(self.row | {"step": self.step})
            self.row = {}

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self.flush()
        if not failure:
            self.report(json.loads((self.run.out / "summary.json").read_text()))
        self.remote.finish(exit_code=int(bool(failure)))

    def report(self, summary: dict[str, Any]) -> None:
        """The summary shows the scores of the best weights, where W&B would show the last probe's."""
        self.remote.summary.update(summary)
        if self.run.cfg.wandb_upload and summary["status"] != "stopped":
            self.remote.log_artifact(str(self.run.out / "best"), name=f"best-{self.remote.id}", type="model")
