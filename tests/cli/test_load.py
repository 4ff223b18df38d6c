"""`trueloop.load`, for the GPT and for users' own code. test_load_tasks.py has the ready tasks."""

import copy
import json
import logging
import os
import random
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from helpers import (
    ROOT,
    TRAIN,
    assert_close,
    assert_identical,
    curve,
    launch_many,
    run,
    scripted,
    toy,
    weights,
    words,
)

import trueloop
from trueloop.messages import log

TINY_GPT = "--width 8 --heads 2 --layers 1 --context 8 --steps 3 --eval-every 3 --trackers none --checkpoint-every 0"
TASK = """
import torch
from layers import Net

DEFAULTS = {"steps": 3, "batch_size": 4, "trackers": ["none"], "checkpoint_every": 0, "eval_every": 3}

def load_data(cfg):
    rows = [(torch.tensor([n / 8]), torch.tensor([n / 4])) for n in range(8)]
    return {"train": rows[:6], "val": rows[6:]}, {}

def build_model(cfg, meta):
    return Net()

def run_batch(model, batch, cfg):
    return {"loss": ((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))}

def predict(model, cfg, meta):
    from layers import SHIFT
    return f"{model(torch.tensor([float(cfg.predict)])).item():.4f} shifted by {SHIFT}, noise {torch.rand(()):.4f}"
"""
LAYERS = """
import torch

SHIFT = {shift}

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return super().forward(x) + SHIFT
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def apart(main, *flags):
    """A run that leaves none of its imports behind, like one in another process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            return main(*flags)
        finally:
            sys.modules.pop("layers", None)


def project(folder, shift, addition=""):
    """A trained task that imports its model from the layers.py beside it. Returns the run's folder."""
    Path(folder).mkdir()
    Path(folder, "task.py").write_text(TASK + addition)
    Path(folder, "layers.py").write_text(LAYERS.format(shift=shift))
    apart(run, f"--task {folder}/task.py --out {folder}/run")
    return Path(folder, "run")


def by_script(*flags):
    """`python train.py`, in the current folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *words("--threads 1", *flags)])
        patch.setattr("trueloop.base.errors.command_line", lambda main, _: main(sys.argv[1:]))  # it would end pytest
        apart(lambda: runpy.run_path("train.py", run_name="__main__"))


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def shift_of(saved):
    return round((saved.model(torch.zeros(1)) - saved.model.bias).item())


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    (folder / "book.txt").write_text("".join(f"line {number} of the book\n" for number in range(300)))
    run(TINY_GPT, "--data", folder / "book.txt", "--ema-decay 0.5 --out", folder / "run")
    return folder / "run"


def test_a_finished_run_gives_its_model_settings_and_history_and_stays_as_it_is(gpt):
    files = {path: path.stat().st_mtime_ns for path in gpt.rglob("*")}
    saved = trueloop.load(str(gpt))
    assert type(saved.model).__name__ == "GPT" and not any(module.training for module in saved.model.modules())
    assert_close(saved.model.state_dict(), weights(gpt, "best"), 0)
    assert (saved.cfg.width, saved.meta) == (8, json.loads((gpt / "best/meta.json").read_text()))
    assert saved.history["val/loss"] == curve(gpt, "val/loss")
    assert_close(copy.deepcopy(saved.model).state_dict(), weights(gpt, "best"), 0)
    assert files == {path: path.stat().st_mtime_ns for path in gpt.rglob("*")}


def test_the_gpt_writes_what_predict_prints(gpt, capsys):
    run("--out", gpt, "--predict line")
    printed = capsys.readouterr().out
    saved = trueloop.load(gpt)
    assert saved.predict("line") + "\n" == printed == saved.predict("line") + "\n"
    assert not capsys.readouterr().out
    run("--out", gpt, "--predict line --new-tokens 5 --temperature 0")
    assert saved.predict("line", new_tokens=5, temperature=0) + "\n" == capsys.readouterr().out != printed
    assert saved.predict("line") + "\n" == printed  # the keywords held for that call only
    with pytest.raises(ValueError, match="width is no setting of a prediction"):
        saved.predict("line", width=4)


def test_the_page_runs(gpt, capsys):
    shutil.copytree(gpt, "runs/book")
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/after-training.md").read_text(), re.DOTALL)[1], names)
    assert capsys.readouterr().out.startswith("Once upon a") and names["run"].folder == Path("runs/book")


def test_use_names_the_weights(tmp_path):
    run(*scripted(tmp_path, [5, 1, 3, 4]), "--steps 3 --monitor error --ema-decay 0.5 --out run")
    assert [trueloop.load("run", use).model.updates for use in ("best", "final")] == [1, 3]
    assert_close(trueloop.load("run", use="ema").model.state_dict(), weights("run", "final", "ema"), 0)
    with pytest.raises(ValueError, match="takes best, final, ema, not last"):
        trueloop.load("run", use="last")


def test_use_names_the_weights_although_the_task_has_a_setting_of_that_name(tmp_path):
    flags = scripted(tmp_path, [5, 1, 3])
    with flags[1].open("a") as task:
        task.write("@dataclass\nclass Options(Options):\n    use: str = 'mine'\n")
    run(*flags, "--steps 2 --monitor error --out run")
    saved = trueloop.load("run", use="final")
    assert (saved.model.updates, saved.cfg.use) == (2, "mine")


def test_a_stopped_run_gives_its_best_weights_or_else_those_of_its_checkpoint():
    run(*toy("short", "--steps 4 --ema-decay 0.5"))
    run(*toy("probed", "--stop-at 4 --ema-decay 0.5"))
    run(*toy("unprobed", "--stop-at 4 --eval-every 0"))
    assert not Path("unprobed/best").exists()
    assert_close(trueloop.load("probed").model.state_dict(), weights("probed", "best"), 0)
    assert_close(trueloop.load("probed", "ema").model.state_dict(), weights("short", "final", "ema"), 0)
    for saved in (trueloop.load("probed", "final"), trueloop.load("unprobed")):
        assert_close(saved.model.state_dict(), weights("short"), 0)
        assert saved.meta == {"targets": 50} and max(saved.history["train/loss"]) == 4


def test_runs_of_earlier_formats(monkeypatch):
    for folder in ("format-1/stopped", "format-2-kinds/finished"):
        out = ROOT / "tests" / folder
        monkeypatch.chdir(out.parent)
        loaded = trueloop.load(out).model.state_dict()
        assert_close({name: loaded[name] for name in weights(out, "best")}, weights(out, "best"), 0)


def test_refusals():
    run(*toy("run", "--steps 1"))
    for folder, settings, message in [
        (".", {}, "is not a run folder"),
        ("run", {"use": "ema"}, "trained without --ema-decay"),
        ("run", {"lr": 3}, "--lr cannot change a trained run"),
        ("run", {"alow_edits": True}, "is it --allow-edits"),
        ("run", {"script": "none.py"}, "check script="),
    ]:
        with pytest.raises(ValueError, match=message):
            trueloop.load(folder, **settings)
    with pytest.raises(ValueError, match="no function infer or predict"):
        trueloop.load("run").predict(1)


def test_settings_take_pythons_values():
    run(*toy("run", "--steps 1 --empty-rows 1 2"))
    cfg = trueloop.load("run", empty_rows=[1, 2], data=None, pause=0.5).cfg
    assert (cfg.empty_rows, cfg.data, cfg.pause) == ([1, 2], None, 0.5)


def test_a_task_with_only_predict_answers_as_on_the_command_line(capsys):
    out = project("a", 1)
    capsys.readouterr()
    apart(run, "--out", out, "--predict 2")
    assert trueloop.load(out).predict("2") + "\n" == capsys.readouterr().out


def test_a_task_that_has_moved_is_named():
    project("a", 1)
    Path("a").rename("b")
    with pytest.raises(ValueError, match="there is no"):
        trueloop.load("b/run")
    assert shift_of(trueloop.load("b/run", task="b/task.py")) == 1


def test_an_edited_train_py_comes_from_the_current_folder_or_from_script(gpt, tmp_path, monkeypatch):
    shutil.copy(TRAIN, "train.py")
    edit("train.py", "return self.head(norm(x))", "return self.head(norm(x)).clamp(min=0)")
    by_script(TINY_GPT, "--data", gpt.with_name("book.txt"), "--out runs/a")
    tokens = torch.arange(8)[None]
    assert trueloop.load("runs/a").model(tokens).min() == 0 > trueloop.load(gpt).model(tokens).min()
    monkeypatch.chdir("runs")
    with pytest.raises(ValueError, match=r"edited train\.py.*script="):
        trueloop.load("a")
    assert trueloop.load("a", script="../train.py").model(tokens).min() == 0
    monkeypatch.chdir(tmp_path)
    edit("train.py", "clamp(min=0)", "clamp(max=0)")
    with pytest.raises(ValueError, match=r"train\.py changed since"):
        trueloop.load("runs/a")


def test_a_task_is_found_by_its_name_beside_an_unedited_train_py():
    shutil.copy(TRAIN, "train.py")
    Path("tasks").mkdir()
    Path("tasks/mine.py").write_text(TASK)
    Path("layers.py").write_text(LAYERS.format(shift=3))
    by_script("--task mine --out run")
    assert shift_of(trueloop.load("run")) == 3


def test_edited_code_is_noticed_and_an_edit_to_predict_alone_is_not_refused():
    out = project("a", 1)
    edit("a/task.py", "shifted by", "moved by")
    edit("a/layers.py", "SHIFT = 1", "SHIFT = 100")
    with pytest.raises(ValueError, match=r"layers\.py, task\.py changed since"):
        trueloop.load(out)
    assert shift_of(trueloop.load(out, allow_edits=True)) == 100
    edit("a/layers.py", "SHIFT = 100", "SHIFT = 1")
    assert "moved by 1," in trueloop.load(out).predict("2")
    edit("a/layers.py", "SHIFT = 1", "SHIFT = 3 - 2")  # the run's scores come out as they did
    assert shift_of(trueloop.load(out)) == 1


def global_state():
    return {
        "noise": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "kernels": (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32),
        "environment": dict(os.environ),
        "imports": (list(sys.path), [sys.modules.get(name) for name in ("train", "tasks", "layers")]),
        "logging": [(each.level, each.propagate, [*each.handlers], [*each.filters]) for each in (log, logging.root)],
        "accelerate": [dict(each._shared_state) for each in (PartialState, AcceleratorState, GradientState)],
    }


MEDDLING = """
import os, sys

def build_model(cfg, meta):
    if cfg.predict is not None:
        os.environ["MEDDLED"] = "yes"
        sys.path.append("elsewhere")
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.benchmark
    return Net()

def infer(model, inputs, cfg, meta):
    return os.environ["MEDDLED"], model(torch.tensor([inputs])).dtype, torch.rand(1)
"""


def test_the_calling_program_is_left_as_it_was(gpt, request):
    meddling, edited = project("a", 1, MEDDLING), project("b", 2)
    edit("b/layers.py", "SHIFT = 2", "SHIFT = 1 + 1")  # so that it is scored again
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    before = global_state()
    assert trueloop.load(meddling).predict(1.0)[:2] == ("yes", torch.float32)
    assert global_state() == before
    assert trueloop.load(edited).predict("1") and trueloop.load(gpt).predict("line")
    with pytest.raises(ValueError, match="cannot change"):
        trueloop.load(meddling, lr=3)
    assert global_state() == before


def test_two_projects_with_modules_of_one_name_stay_apart(monkeypatch):
    folders = project("a", 1), project("b", 2)
    Path("layers.py").write_text(LAYERS.format(shift=9))  # the caller's own
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "layers", own := type(sys)("layers"))
    first, second = map(trueloop.load, folders)
    assert (shift_of(first), shift_of(second)) == (1, 2)
    assert "shifted by 1," in first.predict("0") and "shifted by 2," in second.predict("0")
    assert sys.modules["layers"] is own
    compiled = torch.compile(lambda x: first.model(x), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == first.model(torch.ones(1))


STUDENT = """
import trueloop

def build_model(cfg, meta):
    global teacher
    teacher = trueloop.load("teacher/run", "final", task="teacher/task.py")
    if cfg.rank == 0:  # no other process need take part
        assert "shifted by 1," in trueloop.load("teacher/stopped", "final", task="teacher/task.py").predict("0")
    return Net()

def run_batch(model, batch, cfg):
    assert "shifted by 1," in teacher.predict("0")
    return {"loss": ((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))}
"""


def test_a_teacher_is_loaded_inside_another_run_and_changes_nothing_of_it():
    project("teacher", 1)
    apart(run, "--task teacher/task.py --out teacher/stopped --stop-at 1")
    assert_identical(project("student", 2, STUDENT), project("alone", 2))
    launch_many(2, [["--task student/task.py --out two --checkpoint-every 1 --timeout-minutes 1"]], cwd=Path.cwd())
    assert_close(weights("two"), weights("alone/run"))


def test_no_code_is_run_from_the_runs_folder(gpt, monkeypatch):
    out = Path(shutil.copytree(gpt, "theirs")).resolve()
    for name in ("train.py", "task.py"):
        (out / name).write_text("from trueloop import launch\nraise SystemExit('it ran')")
    config = json.loads((out / "config.json").read_text())
    for task in ("theirs/task.py", str(out / "task"), os.path.relpath(out / "task", ROOT / "tasks")):
        (out / "config.json").write_text(json.dumps(config | {"shaping": config["shaping"] | {"task": task}}))
        with pytest.raises(ValueError, match="if you trust it"):
            trueloop.load("theirs")
    edited = {"script": {"file": str(out / "train.py"), "hash": "0" * 16, "shipped": False}}
    (out / "config.json").write_text(json.dumps(config | {"code": edited}))
    for place in (Path.cwd(), out):
        monkeypatch.chdir(place)
        with pytest.raises(ValueError, match="script="):
            trueloop.load(out)


def test_another_programs_train_py_is_not_run():
    out = project("a", 1)
    Path("train.py").write_text("raise SystemExit('it ran')")
    assert shift_of(trueloop.load(out)) == 1
