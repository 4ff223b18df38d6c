"""Programs that were written against release 0.1 keep working."""

import importlib
import sys

import pytest
import reference
import torch
from helpers import ROOT, assert_close, batches_of, curve, execute, run, toy
from safetensors.torch import save_file
from toy_task import Model

import train
from trueloop import compat

FROM_TRAIN = """
CPU Caller GPT Options Passes Run Totals Windows add_up apply_update cut_into_passes default_optimizer digest
encoding_of enter_phase fetch_rows finish_saving flops_per_row forward_backward gather inference is_stream
load_checkpoint load_data local log main means printed probe_is_due read_settings read_text record replacing require
reseed run_batch save_checkpoint scheduled_rate sum_over_rows to_device train training_state update_ema
write_checkpoint
"""

OF_A_RUN = """
accelerator accumulate batch_at batch_norms buffers caller cfg cleanup compute device ema enter_phase files group
history mesh meta micro_rows model now optimizer order out parameters phase prepared progress saved_at saving seconds
settings shaping sharded signalled snapshot splits started steps_per_epoch strategy sum_over_rows task timed_from
total_steps trackers writer writer_group
"""

STRATEGY = f"""
import numpy as np
from strategies import int8, local_sgd
from strategies.replica import Replica, flatten
from train import add_up, cut_into_passes, enter_phase, fetch_rows, gather, inference, means, printed, probe_is_due
from train import record, scheduled_rate, sum_over_rows, to_device, training_state

def sync(replica: Replica):
    run = replica.run
    [getattr(run, name) for name in {OF_A_RUN.split()}]
    assert run.buffers == ["norm.num_batches_tracked", "norm.running_mean", "norm.running_var"]
    assert flatten(run.parameters).equal(int8.mean(replica, replica.weights()))
    enter_phase(run, "eval")
    with inference(run, None):
        totals = add_up(*gather(run, sum_over_rows(run, run.splits["val"], np.arange(9))))
        batch = to_device(run, fetch_rows(run, run.splits["val"], [0, 1]))
        assert run.prepared(run.compute, batch)["number"] == (1, 2)
    assert [rows for _, rows in cut_into_passes(run, run.splits["train"], [0, 1, 2])] == [3]
    assert "model/last.weight" in training_state(run) and printed(run, run.splits["val"])
    record(run, {{"mine/loss": means(totals)["loss"]}})
    record(run, {{"mine/rate": scheduled_rate(run, 0), "mine/due": +probe_is_due(run)}})
"""


def test_every_name_is_there():
    assert [name for name in FROM_TRAIN.split() if not hasattr(train, name)] == []
    assert not hasattr(train, "never_was")


@pytest.mark.parametrize("name", compat.MODULES)
def test_every_module_is_there(name):
    old, new = importlib.import_module(name), importlib.import_module(compat.MODULES[name])
    assert old is new or {name for name in dir(new) if not name.startswith("__")} <= set(dir(old))


def test_they_need_no_import_of_train_first():
    program = "import extras.slurm; from tasks.tables import read_table; from strategies import tiles"
    assert execute([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_a_strategy_file(tmp_path):
    (tmp_path / "mine.py").write_text(STRATEGY)
    run(*toy(tmp_path / "run", "--batch-norm --bn-batches 0 --strategy", tmp_path / "mine.py"))
    assert curve(tmp_path / "run", "mine/loss")[6] == pytest.approx(curve(tmp_path / "run", "val/loss")[6])
    assert curve(tmp_path / "run", "mine/rate")[1] == 0.05
    assert [step for step, due in curve(tmp_path / "run", "mine/due").items() if due] == [3, 6, 7]


def test_a_loop_of_ones_own_from_the_released_parts(tmp_path, monkeypatch):
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))

    def loop(state, bar):
        for step in range(state.total_steps):
            state.progress.step = step
            totals = train.add_up(*state.accumulate(state, state.batch_at(state, step)))
            torch._foreach_div_([weight.grad for weight in state.parameters], totals["loss"][1])
            train.apply_update(state)
            state.model.zero_grad()
        assert_close(state.model.state_dict(), expected, 1e-6)
        train.save_checkpoint(state)
        train.finish_saving(state)
        train.write_checkpoint(state, tmp_path / "run/blocking/step-00000000")
        train.load_checkpoint(state, tmp_path / "run/blocking/step-00000000")
        return "stopped"

    monkeypatch.setattr(train, "train", loop)
    assert run(*toy(tmp_path / "run", "--micro-batch-size 3"))["status"] == "stopped"


def test_the_gpt_and_its_optimizer_outside_the_loop():
    cfg = train.read_settings(["--width", "8", "--layers", "1"]).cfg
    model, rows = train.GPT(cfg), train.load_data(cfg)[0]["train"]
    optimizer, losses = train.default_optimizer(model, cfg), []
    for _ in range(3):
        losses.append(train.run_batch(model, rows.__getitems__([0, 1]), cfg)["loss"][0])
        losses[-1].backward()
        optimizer.step()
        model.zero_grad()
    assert losses[2] < losses[1] < losses[0]


def test_an_extra_that_needs_train(tmp_path):
    theirs, ours = Model().state_dict(), Model()
    save_file({f"module.{name}": tensor for name, tensor in theirs.items()}, tmp_path / "a.safetensors")
    train.load_file("extras", "init_from").load(ours, tmp_path / "a.safetensors")
    assert_close(ours.state_dict(), theirs, 0)


def test_a_task_that_borrows_the_gpts_options_keeps_its_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from train import DEFAULTS, Options, build_model, load_data, run_batch")
    stored = tmp_path / "runs/mine-0ba9761c"  # as the release named it
    (stored / "best").mkdir(parents=True)
    (stored / "config.json").write_text('{"format_version": 1, "shaping": {}}')
    found = train.read_settings(["--task", "mine.py"])
    assert (found.out.resolve(), found.cfg.shift_windows) == (stored, False)
