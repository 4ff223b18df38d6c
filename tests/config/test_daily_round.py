"""Editing and running again: changed code, one's own bugs, and the flags for a quick look."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import reference
from helpers import TOY, TRAIN, curve, execute, read_journal, run, toy, weights, words
from PIL import Image

from trueloop.base.errors import is_refusal
from trueloop.config import code_record

TASK = """
from toy_task import *
import toy_task

def run_batch(model, batch, cfg):
    from layers import SCALE
    loss, count = toy_task.run_batch(model, batch, cfg)["loss"]
    return {"loss": (SCALE * loss, count)}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text(TASK)
    Path("layers.py").write_text("SCALE = 1")
    yield tmp_path
    sys.modules.pop("layers", None)


def folders():
    return sorted(Path("runs").iterdir())


def test_changed_code_starts_a_new_run_and_says_how_to_continue_the_old(project, capsys):
    run("--task mine.py --stop-at 2")
    [first] = folders()
    Path("layers.py").write_text('"""A docstring."""\n\nSCALE  =  (1)  # and a comment\n')
    run("--task mine.py --stop-at 3")
    assert folders() == [first] and "changed" not in capsys.readouterr().out

    Path("layers.py").write_text("SCALE = 2")
    run("--task mine.py --stop-at 1")
    assert f"layers.py changed since {first}, so this is a new run; --allow-edits continues" in capsys.readouterr().out
    assert run("--task mine.py")["warnings"] == [] and "resuming from" in capsys.readouterr().out
    assert len(folders()) == 2

    with pytest.raises(ValueError, match=r"layers\.py changed.*--allow-edits"):
        run("--task mine.py --out", first)
    [warning] = run("--task mine.py --allow-edits --out", first)["warnings"]
    assert "layers.py changed" in warning and "step-00000003" in capsys.readouterr().out


def test_a_finished_run_refuses_an_edit_and_restart_trains_it_anew(project, capsys):
    run("--task mine.py --out run")
    Path("mine.py").write_text(TASK.replace("SCALE * loss", "2 * loss"))
    with pytest.raises(ValueError, match=r"mine\.py changed"):
        run("--task mine.py --out run")
    first = run("--task mine.py --out run --allow-edits")
    assert capsys.readouterr().out.splitlines()[-1].startswith("warning: mine.py changed")
    assert run("--task mine.py --out run --restart")["val/loss"] > 1.5 * first["val/loss"]


def test_an_upgrade_is_no_edit_and_nor_is_a_missing_record(project):
    run("--task mine.py --stop-at 2")
    [out] = folders()
    config = json.loads((out / "config.json").read_text())
    assert config["code"]["script"]["shipped"] and not config["code"]["task"]["shipped"]
    config["code"]["script"]["hash"] = "of an older train.py"
    (out / "config.json").write_text(json.dumps(config))
    assert run("--task mine.py --stop-at 3")["warnings"] == []
    del config["code"]
    (out / "config.json").write_text(json.dumps(config))
    Path("layers.py").write_text("SCALE = 2")
    assert run("--task mine.py")["warnings"] == [] and folders() == [out]


def test_an_edit_of_a_shipped_file_is_one():
    shipped, edited = ({"script": {"file": "train.py", "hash": hashed, "shipped": hashed == "a"}} for hashed in "ab")
    assert code_record.edited(shipped, edited) == code_record.edited(edited, shipped) == "train.py"
    assert code_record.edited(shipped, {"script": shipped["script"] | {"shipped": False}}) == ""  # an older lone copy


@pytest.mark.parametrize(
    ("line", "one_line"),
    [
        ("x, y = batch", False),
        ("int('many')", False),
        ("torch.nn.functional.cross_entropy(batch[1], batch[0][:1])", False),
        ("raise RuntimeError('mine')", False),
        ("raise ValueError('mine')", True),
        ("open('missing.txt')", True),
        ("import missing_package", True),
    ],
)
def test_only_a_deliberate_refusal_stays_one_line(tmp_path, line, one_line):
    (tmp_path / "task.py").write_text(f"from toy_task import *\ndef run_batch(model, batch, cfg):\n    {line}")
    with pytest.raises(Exception) as caught:
        run("--task", tmp_path / "task.py", "--out", tmp_path)
    assert is_refusal(caught.value) == one_line


def test_a_breakpoint_and_then_a_bug_with_its_traceback(tmp_path):
    shutil.copy(TOY, tmp_path)
    body = "def run_batch(model, batch, cfg):\n    breakpoint()\n    x, y = batch"
    (tmp_path / "task.py").write_text(f"from toy_task import *\n{body}")
    (tmp_path / "typed").write_text("p len(batch) * 1111\nc\n")
    with (tmp_path / "typed").open() as typed:
        result = execute([sys.executable, TRAIN, *words("--task task.py")], cwd=tmp_path, stdin=typed)
    assert "(Pdb) 4444" in result.stdout and result.returncode == 1
    assert 'task.py", line 4, in run_batch' in result.stderr and "error: too many values" in result.stderr


def test_each_probes_line_has_the_training_loss(tmp_path):
    run(*toy(tmp_path))
    assert (
        f"step 6/7  train/loss {curve(tmp_path, 'train/loss')[6]:.5g}  val/loss" in (tmp_path / "train.log").read_text()
    )


def test_previews_are_files_too(tmp_path):
    body = "def preview(*_): return {'words': 'grüß', 'picture': torch.full((1, 2, 3), 0.5)}"
    (tmp_path / "task.py").write_text(f"from toy_task import *\n{body}", encoding="utf-8")
    run("--task", tmp_path / "task.py", "--out", tmp_path, "--trackers none")
    assert (tmp_path / "previews/step-00000003-words.txt").read_text(encoding="utf-8") == "grüß\n"
    picture = Image.open(tmp_path / "previews/step-00000007-best-picture.png")
    assert (picture.size, picture.getpixel((0, 0))) == ((3, 2), (127, 127, 127))


def test_a_run_that_holds_no_rows_out_previews_training_rows_as_a_grid(tmp_path):
    source = "from toy_task import *\nimport toy_task\n"
    source += "def load_data(cfg): return {'train': toy_task.load_data(cfg)[0]['train']}, {}\n"
    bodies = {
        "grid": "{'all': torch.arange(10).byte().view(10, 1, 1, 1).expand(-1, 3, 2, 3)}",
        "scored": "{'loss': str(totals['loss'])}",
        "wrong": "{'all': torch.ones(5)}",
    }

    def previews(name):
        (tmp_path / f"{name}.py").write_text(f"{source}def preview(model, batch, totals, *_): return {bodies[name]}")
        run("--task", tmp_path / f"{name}.py", "--out", tmp_path / name, "--eval-every 4")
        return sorted((tmp_path / name).glob("previews/*"))

    *_, best = paths = previews("grid")
    assert [path.stem[12:] for path in paths] == ["0-all", "4-all", "7-all", "7-best-all"]
    picture = Image.open(best)
    assert picture.size == (8 * 5, 2 * 4) and [picture.getpixel(at)[0] for at in [(12, 1), (13, 1), (5, 4)]] == [
        2,
        0,
        9,
    ]
    assert previews("scored") == []
    with pytest.raises(ValueError, match=r"shape \[5\]; give text, or images"):
        previews("wrong")


def test_use_picks_the_weights(tmp_path):
    run(*toy(tmp_path, "--ema-decay 0.9 --monitor number --monitor-mode min"))  # which never improves
    files = {"best": ("best", "model"), "final": ("final", "model"), "ema": ("final", "ema")}
    scores = {choice: run("--evaluate --out", tmp_path, "--use", choice)["val/loss"] for choice in files}
    assert len(set(scores.values())) == 3
    for choice, file in files.items():
        assert scores[choice] == pytest.approx(reference.held_out_loss(weights(tmp_path, *file), 9, 2))
    with pytest.raises(ValueError, match="--use needs --evaluate or --predict"):
        run(*toy(tmp_path, "--use final"))


def test_train_rows_trains_on_the_same_few_rows(tmp_path):
    run(
        *toy(
            tmp_path / "run", "--train-rows 3 --steps 60 --optimizer adamw --lr 0.02 --eval-every 0 --journal", tmp_path
        )
    )
    [rows] = {frozenset(rows) for _, rows in read_journal(tmp_path)}
    losses = curve(tmp_path / "run", "train/loss")
    assert len(rows) == 3 and losses[60] < 0.1 * losses[1]
