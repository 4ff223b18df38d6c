"""--bn-batches: the statistics of averaged weights are the plain mean over batches and processes."""

import pytest
import strategy_reference as reference
import torch
import toy_task
from helpers import TOY, assert_close, curve, launch_many, run, weights

FLAGS = ["--task", TOY, "--batch-norm --out"]
EMA = "--ema-decay 0.9 --bn-batches 4"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batchnorm")
    cases = {"ddp": EMA, "fsdp": f"{EMA} --parallel fsdp", "default": "--strategy diloco --sync-every 3"}
    cases["strategy"] = f"{EMA} --strategy sparta --sparta-fraction 0.1"
    launch_many(2, [[*FLAGS, folder / name, flags] for name, flags in cases.items()])
    return folder


def assert_reestimated(state, batches, processes, rows=21, nan_row=None):
    data = toy_task.make_rows(rows, 1)
    passes = [reference.rows_of(step, rank, processes, rows) for step in range(batches) for rank in range(processes)]
    inputs = [torch.stack([data[row][1] for row in each]) for each in passes if len(each) > 1 and nan_row not in each]
    features = [each @ state["first.weight"].T + state["first.bias"] for each in inputs]
    torch.testing.assert_close(state["norm.running_mean"], torch.stack([each.mean(0) for each in features]).mean(0))
    torch.testing.assert_close(state["norm.running_var"], torch.stack([each.var(0) for each in features]).mean(0))


@pytest.mark.parametrize(
    ("name", "stem", "batches"),
    [("ddp", "ema", 4), ("fsdp", "ema", 4), ("strategy", "ema", 4), ("strategy", "model", 4), ("default", "model", 20)],
)
def test_exported_statistics(out, name, stem, batches):
    assert_reestimated(weights(out / name, name=stem), batches, 2)


def test_a_probe_scores_the_new_statistics(out):
    model = reference.first_model(batch_norm=True).eval()
    model.load_state_dict(weights(out / "default"))
    total, count = reference.loss_of(model, toy_task.make_rows(9, 2))
    for name in ("val/loss", "val_local/loss"):
        assert curve(out / "default", name)[7] == pytest.approx((total / count).item(), rel=1e-5)


def test_passes_of_one_row_or_with_a_nan_are_left_out(tmp_path):
    nan_row = reference.rows_of(0, 0, 1, rows=17)[0]
    run(*FLAGS, tmp_path, EMA, "--rows 17 --nan-rows", nan_row)
    assert_reestimated(weights(tmp_path, name="ema"), 4, 1, rows=17, nan_row=nan_row)


def test_a_stream_is_measured_on_its_first_batches(tmp_path):
    run(*FLAGS, tmp_path, "--ema-decay 0.9 --bn-batches 2 --stream generator")
    state, inputs = weights(tmp_path, name="ema"), torch.stack([row[1] for row in toy_task.make_rows(21, 1)[:16]])
    torch.testing.assert_close(state["norm.running_mean"], state["first.weight"] @ inputs.mean(0) + state["first.bias"])


def test_training_is_untouched(tmp_path):
    run(*FLAGS, tmp_path / "with", EMA, "--noise --workers 1")
    run(*FLAGS, tmp_path / "without", "--noise")
    assert_close(weights(tmp_path / "with"), weights(tmp_path / "without"), 0)
