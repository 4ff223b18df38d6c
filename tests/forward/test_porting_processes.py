"""What a ported script brings, on two real processes, against plain torch and against one process."""

import porting_task as task
import pytest
from helpers import (
    TRAIN,
    assert_close,
    assert_identical,
    curve,
    error_lines,
    launch_many,
    on_ranks,
    run,
    summary,
    weights,
)
from porting_task import BY_ROW, COUPLED, LOADED, SCHEDULED, TURNS, variant

FROZEN = """
SAVE_FROZEN = False

def build_model(cfg, meta):
    model = new_model()
    model["body"].requires_grad_(False)
    return model
"""
UNDECLARED = "def run_batch(model, batch, cfg):\n    return {'loss': contrastive(embed(model, batch))}\n"
PAIRED = """
def load_data(cfg):
    return {"train": make_rows(), "val": make_rows(10, 2)}, {}

def run_batch(model, batch, cfg):
    pairs = {"loss": (squared_error(model, batch), len(batch["x"]))}
    return pairs if model.training else pairs | {"_all": (batch["y"], len(batch["x"]))}
"""
NOISY = "--noise --batch-norm --micro-batch-size 3"
RUNS = {
    "by_row": (BY_ROW, "--micro-batch-size 2"),
    "coupled_ddp": (COUPLED, ""),
    "coupled_fsdp": (COUPLED, "--parallel fsdp --micro-batch-size 3"),
    "noisy_ddp": (COUPLED, NOISY),
    "noisy_fsdp": (COUPLED, f"{NOISY} --parallel fsdp"),
    "noisy_resumed": (COUPLED, NOISY),
    "turns_ddp": (TURNS, "--micro-batch-size 3"),
    "turns_zero_resumed": (TURNS, "--parallel zero"),
    "turns_fsdp_resumed": (TURNS, "--parallel fsdp"),
    "scheduled_resumed": (SCHEDULED, "--parallel fsdp --momentum 0.9"),
    "loaded_resumed": (LOADED, "--kind weighted"),
    "frozen_resumed": (FROZEN, "--parallel fsdp"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    runs = []
    for name, (code, flags) in RUNS.items():
        flags = [*variant(folder, name, code), flags, "--out", folder / name]
        runs += [[*flags, "--stop-at 3"], flags] if name.endswith("resumed") else [flags]
    launch_many(2, runs, seconds=500)
    return folder


def on_one_process(folder, name, *flags):
    run("--task", folder / f"{name}.py", "--out", folder / f"{name}_alone", *flags)
    return folder / f"{name}_alone"


def test_metrics_sees_each_row_once_and_in_order(folder):
    assert summary(folder / "by_row")["val/seen"] == 11


@pytest.mark.parametrize(("code", "words"), [(PAIRED, "'_all' has a value for each row"), (UNDECLARED, "batch is cut")])
def test_predictions_in_a_pair_and_an_undeclared_coupling_are_refused(tmp_path, code, words):
    result = on_ranks(2, TRAIN, *variant(tmp_path, "task", code), "--parallel fsdp --out", tmp_path / "run")
    assert result.returncode == 1 and words in error_lines(result)[0]


@pytest.mark.parametrize("name", ["coupled_ddp", "coupled_fsdp"])
def test_batch_loss_has_the_gradient_and_the_scores_of_the_whole_batch(folder, name):
    assert_close(weights(folder / name), task.plain_coupled())
    alone = on_one_process(folder, name)
    for logged in ("train/loss", "train/count", "train/grad_norm", "val/loss"):
        assert curve(folder / name, logged) == pytest.approx(curve(alone, logged), abs=1e-5)


@pytest.mark.parametrize("name", ["noisy_ddp", "noisy_fsdp"])
def test_batch_loss_with_dropout_batch_norm_and_an_empty_pass(folder, name):
    expected = task.plain_coupled_in_pieces(lambda rows: [2, 3, 2, 3] if rows == 10 else [1])
    assert_close(weights(folder / name), expected)


def test_batch_loss_resumes_exactly(folder):
    assert_identical(folder / "noisy_resumed", folder / "noisy_ddp")


@pytest.mark.parametrize("name", ["turns_ddp", "turns_zero_resumed", "turns_fsdp_resumed"])
def test_optimizers_take_turns_as_in_plain_torch(folder, name):
    assert_close(weights(folder / name), task.plain_turns())


def test_a_scheduler_acts_as_in_plain_torch(folder):
    assert_close(weights(folder / "scheduled_resumed"), task.plain_scheduled("onecycle"))


@pytest.mark.parametrize(("name", "flags"), [("loaded_resumed", "--kind weighted"), ("frozen_resumed", "")])
def test_samplers_and_frozen_weights_give_the_result_of_one_process(folder, name, flags):
    assert_close(weights(folder / name), weights(on_one_process(folder, name, flags)))
