"""Pairs with a count of 0, and the check that a loss is a sum."""

import pytest
from devices import variant
from helpers import assert_close, launch_many, run, summary, weights

HEAD = """
import torch.nn.functional as F

def run_batch(model, batch, cfg):
    _, x, y, mask = batch
    out, rows, n = model(x), len(x), mask.sum()
    errors = (out - y).square() * mask
    penalty = 0.1 * sum(weight.abs().sum() for weight in model.parameters())
"""
EMPTY = "--empty-rows 0 1 2 3 4 5 6 7 8 9 10 11"
WITH_NAN = {
    "a mean of nothing": "errors[mask].mean() * n",
    "a division by the count": "errors.sum() / n * n",
    "a division of each term": "(errors / n).sum() * n",
    "a NaN that only the gradient has": "(errors.sum() / n).nan_to_num() * n",
}


def task(folder, loss, count="n", more=""):
    folder.mkdir(exist_ok=True)
    return variant(
        folder,
        f"{HEAD}    {more or 'pass'}\n    return {{'loss': ({loss}, {count}), 'again': (errors.sum() / n * n, n)}}",
    )


@pytest.mark.parametrize("name", WITH_NAN)
def test_a_count_of_0_contributes_nothing(tmp_path, name):
    run(*task(tmp_path / "plain", "errors.sum()"), EMPTY)
    result = run(*task(tmp_path / "cut", WITH_NAN[name]), EMPTY, "--micro-batch-size 1")
    assert result["train/skipped"] == 0 and result["warnings"] == []
    assert_close(weights(tmp_path / "cut/run"), weights(tmp_path / "plain/run"), 1e-6)


def test_nor_does_it_on_other_layouts(tmp_path):
    run(*task(tmp_path / "plain", "errors.sum()"), EMPTY)
    layouts = {"ddp": "--micro-batch-size 1", "fsdp": "--micro-batch-size 1 --parallel fsdp"}
    layouts |= {"ordered": "--micro-batch-size 1 --deterministic", "auto": "--micro-batch-size auto"}
    loss = WITH_NAN["a division of each term"]
    launch_many(2, [[*task(tmp_path / name, loss), EMPTY, flags] for name, flags in layouts.items()])
    for name in layouts:
        assert_close(weights(tmp_path / name / "run"), weights(tmp_path / "plain/run"), 1e-6)


def test_a_finite_sum_beside_a_count_of_0_stays(tmp_path):
    """As a detector's loss on the background of a picture without boxes."""
    for name, flags in {"whole": "", "cut": "--micro-batch-size 1"}.items():
        run(*task(tmp_path / name, "errors.sum() + out.square().sum()"), EMPTY, flags)
    assert_close(weights(tmp_path / "cut/run"), weights(tmp_path / "whole/run"), 1e-6)


BALANCE = "rows * 50 * out.mean().square()"
FAULTS = {
    "a penalty": ("errors.sum() + penalty", "n", "", "multiply that term by the count"),
    "a large penalty": ("errors.sum() + 1e4 * penalty", "n", "", "multiply that term by the count"),
    "a penalty in training": ("errors.sum() + model.training * penalty", "n", "", "multiply that term by the count"),
    "a penalty behind noise": (
        "errors.sum() + model.training * penalty",
        "n",
        "errors = F.dropout(errors, 0.3, model.last.training)",
        "multiply that term by the count",
    ),
    "rows for tokens": ("errors.sum() / n * rows", "rows", "", r"tokens and not rows.*\(mean \* terms, terms\)$"),
    "a balance in training": (f"errors.sum() + model.training * {BALANCE}", "n", "", "batch_loss"),
    "a balance in a layer's mode": (f"errors.sum() + model.last.training * {BALANCE}", "n", "", "batch_loss"),
    "a ratio that the model moves": ("rows * errors.sum() / out.exp().sum()", "rows", "", "batch_loss"),
    "a mean in training": ("errors.sum() / (n if model.training else 1)", "n", "", "is a mean"),
    "a mean that cannot be evaluated": ("errors.sum() / n", "n", "assert model.training", "is a mean"),
    "a mean that needs four rows": ("errors.sum() / n", "n", "assert rows % 4 == 0", "is a mean"),
    "a noisy mean": ("(out - torch.randn_like(out)).square().mean()", "rows", "", "is a mean"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_with_the_cure_that_fits(tmp_path, name):
    *code, cure = FAULTS[name]
    with pytest.raises(ValueError, match=cure):
        run(*task(tmp_path, *code), "--micro-batch-size 4")


SOUND = {
    "a penalty times the count": ("errors.sum() + n * penalty", "n", ""),
    "mixup": ("errors.sum()", "n", "errors = (model(x.lerp(x.flip(0), 0.3 * model.training)) - y).square() * mask"),
    "a norm of its own": ("errors.sum()", "n", "errors = (model(x - model.training * x.mean(0)) - y).square() * mask"),
    "terms that cancel": (
        "(y[:, :7] - y[:, :7].mean(1, True)).mul((out - out.detach())[:, :7].exp()).sum()",
        "7 * rows",
        "",
    ),
    "gradients in the loss": (
        "errors.sum() + slope",
        "n",
        "slope = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().sum() "
        "if model.training else 0",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_one_is_taken(tmp_path, name):
    assert run(*task(tmp_path, *SOUND[name]), "--micro-batch-size 4 --steps 1")["status"] == "finished"


def test_a_penalty_on_a_batch_that_is_not_cut_is_taken(tmp_path):
    assert run(*task(tmp_path, "errors.sum() + 1e4 * penalty"), "--steps 1")["status"] == "finished"


def test_a_noisy_sum_around_0_is_never_taken_for_a_mean(tmp_path):
    for seed in range(12):
        loss = "(out[:, 0] * torch.randn(rows) ** 3).sum()"
        flags = f"--seed {seed} --micro-batch-size 4 --stop-at 0 --eval-every 0"
        assert run(*task(tmp_path / str(seed), loss, "rows"), flags)["status"] == "stopped"


def test_a_resume_of_unchanged_code_is_not_checked(tmp_path):
    flags = task(tmp_path, f"errors.sum() + (cfg.step > 1) * {BALANCE}")
    run(*flags, "--micro-batch-size 4 --stop-at 3")
    run(*flags, "--micro-batch-size 4")
    assert summary(tmp_path / "run")["status"] == "finished"


def test_the_check_leaves_the_tasks_globals_as_they_were(tmp_path):
    more = "CALLS.append(1); assert not (model.training and torch.is_grad_enabled()) or len(CALLS) == cfg.step + 1"
    flags = task(tmp_path, "errors.sum()", more=more)
    with (tmp_path / "task.py").open("a") as file:
        file.write("CALLS = []\n")
    assert run(*flags, "--eval-every 0")["status"] == "finished"
