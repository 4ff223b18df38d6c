"""`trueloop.load`: a run's model in a program or a notebook."""

import copy
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from trueloop.base import run_files, small_files
from trueloop.cli.isolation import Isolated
from trueloop.cli.saved_runs import answer, check_edits, plain_model
from trueloop.config import flags, plugins, trust
from trueloop.config.invocation import tell
from trueloop.config.resolve import OURS, resolve
from trueloop.messages import require
from trueloop.processes import CPU
from trueloop.storage import saved_model


@dataclass(eq=False)
class SavedRun:
    model: nn.Module = field(repr=False)  # the plain module, in evaluation mode
    cfg: Any = field(repr=False)
    meta: dict = field(repr=False)
    history: dict[str, dict[int, float]] = field(repr=False)  # by name and step
    folder: Path
    task: Any = field(repr=False)
    autocast_type: torch.dtype | None = field(repr=False)
    isolated: Isolated = field(repr=False)

    def predict(self, inputs: Any, **settings: Any) -> Any:
        """What the task's `infer`, or else its `predict`, returns. `settings` are its own, such as temperature=0."""
        task, cfg = self.task, copy.copy(self.cfg)
        require(hasattr(task, "infer") or hasattr(task, "predict"), "this task has no function infer or predict")
        free = sorted(cfg.invocation.own - cfg.invocation.shaping.keys())
        for name in settings:
            require(name in free, f"{name} is no setting of a prediction; this task has {', '.join(free) or 'none'}")
        vars(cfg).update(settings)
        self.isolated.device = next((weight.device for weight in self.model.parameters()), CPU)  # it may have moved
        tell(cfg, device=self.isolated.device, given=cfg.invocation.given | settings.keys())

        def ask() -> Any:
            if hasattr(task, "infer"):
                return task.infer(self.model, inputs, cfg, self.meta)
            cfg.predict = os.fspath(inputs) if isinstance(inputs, os.PathLike) else inputs  # as the flag gives it
            return task.predict(self.model, cfg, self.meta)

        with self.isolated.entered():
            return answer(ask, cfg, self.isolated.device, self.autocast_type)


def load(
    folder: str | os.PathLike,
    use: Literal["best", "final", "ema"] = "best",
    *,
    step: int | None = None,
    device: str | torch.device = "cpu",
    script: str | os.PathLike | None = None,
    **settings: Any,
) -> SavedRun:
    """A finished or stopped run. `settings` are flags of --predict, such as task="mine.py" or allow_edits=True.

    `step` takes the weights from that step's checkpoint.
    `script` is the train.py that trained it, if that was edited and is not in the current folder.
    """
    folder, device = Path(folder).expanduser(), torch.device(device)
    is_a_run = small_files.read(folder, "config.json")
    require(is_a_run, f"{folder} is not a run folder; give the one that holds config.json")
    config = run_files.read_config(folder)
    path = Path(script).expanduser().resolve() if script else script_of(folder, config)
    task_name = str(settings.get("task") or task_of(folder, config, path.parent))
    isolated = Isolated(path, Path(task_name).expanduser().resolve() if task_name.endswith(".py") else None, device)
    with isolated.entered():
        module = plugins.load_script(path)
        words = ["--evaluate", f"--out={folder}", *flags.as_words(settings)]
        task, cfg = resolve(words, module.Config, launched=False)
        cfg.invocation.common.use = flags.convert("use", [[use]], OURS["use"])  # the task may own the flag --use
        cfg.evaluate, cfg.predict = False, ""
        tell(cfg, device=device, use=use)
        check_edits(saved_model.open_run(cfg), cfg, module.probe, "model")
        if step is not None:
            tell(cfg, step=step)
        model, autocast_type = plain_model(task, cfg, device, step)
    return SavedRun(model, cfg, cfg.meta, run_files.read_history(folder), folder, task, autocast_type, isolated)


def script_of(folder: Path, config: dict[str, Any]) -> Path:
    """The current folder's, where the user's code took part, or else trueloop's own. A run folder never supplies it."""
    code = config.get("code") or {}
    name = Path(code["script"]["file"]).name if "script" in code else "train.py"
    is_all_shipped = bool(code) and all(entry["shipped"] for entry in code.values())
    path = Path(name).resolve()
    if not is_all_shipped and folder.resolve() not in path.parents and is_a_script(path):
        return path
    is_edited = "script" in code and not code["script"]["shipped"]
    require(not is_edited, f"{folder} was trained by an edited {name}; give that file, if you trust it, as script=")
    return plugins.TEMPLATE / "train.py"


def is_a_script(path: Path) -> bool:
    """Another program's train.py might start to train when it is imported."""
    source = path.read_bytes() if path.suffix == ".py" and path.is_file() else b""
    return bool(re.search(rb"(?m)^from trueloop\b", source) and re.search(rb"\bConfig\b", source))


def task_of(folder: Path, config: dict[str, Any], home: Path) -> str:
    """Empty for one that lies in the script."""
    if task := config["shaping"].get("task") or "":
        trust.require_trusted(task, folder, home)
    return task
