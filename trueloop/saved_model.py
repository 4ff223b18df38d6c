"""Building the task's model, with its first weights or with those of a finished run."""

from pathlib import Path

from torch import nn

from trueloop import run_folder, weights
from trueloop.extras import init_from
from trueloop.model import shape_lazy_modules
from trueloop.model_state import unsaved_names
from trueloop.seeding import reseed
from trueloop.state import Run


def set_first_weights(run: Run, load_weights: weights.Load) -> None:
    """A resume needs --init-from's file no longer, unless its checkpoints leave the frozen weights out."""
    shape_lazy_modules(run)
    stands_alone = run_folder.checkpoints(run.out) or (run.out / "summary.json").exists()
    if run.cfg.init_from and (not stands_alone or unsaved_names(run, run.model)):
        init_from.start_from(run.model, Path(run.cfg.init_from), load_weights)


def plain_model(run: Run, path: Path, load_weights: weights.Load) -> nn.Module:
    """A model of its own, outside DDP and FSDP, with the weights of this file."""
    saved = weights.read(path)
    reseed(run.device, run.cfg.seed, "model")
    model = run.task.build_model(run.cfg, run.meta)
    if run.cfg.init_from and (path.parent / "frozen.json").exists():
        init_from.start_from(model, Path(run.cfg.init_from), load_weights)
    unsaved = weights.left_out_of(path.parent, model)
    try:
        load_weights(model, saved, unsaved)
    except ValueError as error:
        raise ValueError(f"{path.parent} does not fit the model; use the task that trained it. {error}") from error
    return model.eval()
