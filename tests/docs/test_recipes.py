"""The tasks in examples/ that need no download."""

import ast

import pytest
import torch
from helpers import ROOT, assert_close, assert_identical, curve, run, weights
from task_checks import write_csv

import trueloop

EXAMPLES = ROOT / "examples"
LEARNED = {
    "auc": lambda result: result["val/auc"] > 0.85,
    "clip": lambda result: result["val/accuracy"] > 0.8,
    "dice": lambda result: result["val/loss"] < 0.3,
    "dice_fixed": lambda result: result["val/loss"] < 0.3,
    "gan": lambda result: result["val/distance"] < 0.8,
    "one_cycle": lambda result: result["val/loss"] < 0.01,
    "balanced": lambda result: result["val/loss"] < 0.4,
    "linear_probe": lambda result: result["val/loss"] < 0.2,
    "stream": lambda result: result["val/loss"] < 0.05,
}


def train(folder, name, out, *flags):
    return run("--task", EXAMPLES / f"{name}.py", "--out", folder / out, *flags)


@pytest.mark.parametrize("name", LEARNED)
def test_a_recipe_learns_and_resumes_exactly(tmp_path, name):
    result = train(tmp_path, name, "whole")
    assert LEARNED[name](result) and not result["warnings"], result
    train(tmp_path, name, "broken", "--stop-at 23")
    train(tmp_path, name, "broken")
    assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("name", sorted(LEARNED.keys() - {"dice", "gan"}))
def test_a_recipe_without_noise_does_not_depend_on_the_cut(tmp_path, name):
    train(tmp_path, name, "whole", "--steps 10")
    assert not train(tmp_path, name, "cut", "--steps 10 --micro-batch-size 8")["warnings"]
    assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), 1e-4)


def test_the_coupled_dice_loss_is_noticed(tmp_path):
    with pytest.raises(ValueError, match="batch_loss"):
        train(tmp_path, "dice", "cut", "--micro-batch-size 8")


def test_the_weighted_sampler_balances_the_classes(tmp_path):
    result = train(tmp_path, "balanced", "run")
    shares = curve(tmp_path / "run", "train/rare").values()
    assert sum(shares) / len(shares) == pytest.approx(0.5, abs=0.05) and result["val/rare"] < 0.15


def test_the_linear_probe_saves_only_its_head(tmp_path):
    train(tmp_path, "linear_probe", "run")
    assert weights(tmp_path / "run").keys() == {"1.weight", "1.bias"}


def test_the_student_learns_from_its_teacher_and_infers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tmp_path, "linear_probe", "runs/large")
    assert train(tmp_path, "distill", "runs/small")["val/accuracy"] > 0.9
    assert weights("runs/small").keys() == {"weight", "bias"}
    inputs = 3 * torch.stack([-torch.eye(8)[0], torch.eye(8)[0]])
    student = trueloop.load("runs/small", task=EXAMPLES / "distill.py")
    assert student.predict(inputs).argmax(1).tolist() == [0, 1]


def test_the_table_reader_serves_a_task_of_ones_own(tmp_path):
    rows = [(size, "house" if size > 100 else "flat") for size in [*range(80), *range(120, 200)]]
    write_csv(tmp_path / "houses.csv", [("size", "kind"), *rows, ("", "flat"), (90, "")])
    flags = ["--data", tmp_path / "houses.csv", "--feature size --target kind"]
    result = train(tmp_path, "own_table", "run", *flags)
    assert result["test/accuracy"] > 0.9 and not result["warnings"]
    assert train(tmp_path, "own_table", "run", *flags, "--evaluate")["test/loss"] == pytest.approx(result["test/loss"])


@pytest.mark.parametrize("name", [*LEARNED, "distill", "own_table"])
def test_a_docstring_gives_the_command(name):
    docstring = ast.get_docstring(ast.parse((EXAMPLES / f"{name}.py").read_text()))
    assert f"python train.py --task examples/{name}.py" in docstring
