"""Whatever state a model keeps: a probe leaves it alone, a checkpoint holds it, and the processes agree on it."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import stateful_task
import torch
from devices import variant
from helpers import (
    TRAIN,
    assert_close,
    assert_identical,
    checkpoints,
    curve,
    edited,
    error_lines,
    launch_many,
    on_ranks,
    run,
    summary,
    toy,
    weights,
    with_trueloop,
    words,
)
from torch import nn

from trueloop.forward.snapshot import kept

TASK = Path(stateful_task.__file__)
NAMES = list(stateful_task.PARTS)


def plain_loop(parts):
    """It never evaluates, and shares no code with trueloop."""
    cfg = SimpleNamespace(parts=parts, lr=0.02)
    model = stateful_task.build_model(cfg, {}).train()
    optimizer = stateful_task.build_optimizer(model, cfg)
    scheduler = stateful_task.build_scheduler(optimizer, 6, cfg)
    for batch in 2 * list(stateful_task.load_data(cfg)[0]["train"]):
        optimizer.zero_grad()
        (stateful_task.run_batch(model, batch, cfg)["loss"][0] / 8).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def flags_for(out, parts):
    return ["--task", TASK, "--out", out, "--parts", *parts]


@pytest.mark.parametrize("seed", range(len(NAMES)))
def test_probes_and_a_resume_leave_a_plain_loops_weights(tmp_path, seed):
    parts = [NAMES[seed], *random.Random(seed).sample(NAMES, 2)]
    run(*flags_for(tmp_path / "whole", parts))
    assert_close(weights(tmp_path / "whole"), plain_loop(parts), 1e-6)

    run(*flags_for(tmp_path / "broken", parts), "--stop-at 3")
    run(*flags_for(tmp_path / "broken", parts))
    assert_identical(tmp_path / "broken", tmp_path / "whole")

    assert (
        run("--evaluate --use final --out", tmp_path / "whole")["val/loss"] == curve(tmp_path / "whole", "val/loss")[6]
    )
    assert run("--evaluate --out", tmp_path / "whole")["val/loss"] == summary(tmp_path / "whole")["val/loss"]


def test_on_two_processes_probes_and_a_resume_change_nothing(tmp_path):
    parts = ["observer", "unlisted", "attribute", "queue", "merging", "thawing", "masked", "picture"]
    whole, broken = (flags_for(tmp_path / name, parts) for name in ("whole", "broken"))
    unprobed = [*flags_for(tmp_path / "unprobed", parts), "--eval-every 0"]
    launch_many(2, [whole, [*broken, "--stop-at 3"], broken, unprobed])
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert_close(weights(tmp_path / "unprobed"), weights(tmp_path / "whole"), 0)


CODEBOOK = """
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.codes, model.offset = nn.Buffer(torch.zeros(6)), 0.0
    return model

def run_batch(model, batch, cfg):
    inputs = batch[1] + model.codes + model.offset
    if model.training:
        model.codes.lerp_(batch[1].mean(0), 0.5)
        model.offset += float(batch[1][0, 0])
    return toy_task.run_batch(model, [batch[0], inputs, *batch[2:]], cfg)
"""


def test_state_that_differs_by_process_is_scored_as_it_is_saved(tmp_path):
    flags = variant(tmp_path, CODEBOOK)
    launch_many(2, [[*flags, "--ema-decay 0.5"]])
    for use, name in {"final": "val/loss", "ema": "val_ema/loss"}.items():
        scored = run("--evaluate", *flags, "--use", use)["val/loss"]
        assert scored == pytest.approx(curve(tmp_path / "run", name)[7], rel=1e-6)


def test_processes_that_part_end_the_run_and_the_last_good_checkpoint_stays(tmp_path):
    edit = "model.last.bias.data += 1e-6 * accelerator.process_index * (progress.step == 3)\n        optimizer.step()"
    flags = words(*toy(tmp_path / "run", "--checkpoint-every 2 --eval-every 0"))
    result = on_ranks(2, edited(tmp_path, {"optimizer.step()": edit}), *flags, env=with_trueloop())
    assert "processes 0 and 1 hold different values of last.bias" in error_lines(result)[0]
    assert checkpoints(tmp_path / "run") == [2] and not (tmp_path / "run/final").exists()


def test_a_weight_that_each_process_sets_from_its_rows_is_named(tmp_path):
    result = on_ranks(2, TRAIN, *words(*flags_for(tmp_path, ["actnorm"])))
    assert "different values of 1.shift" in error_lines(result)[0]


def test_frozen_weights_are_copied_only_when_something_writes_them():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[:2].requires_grad_(False)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with kept(model) as snapshot, torch.no_grad():
        model.load_state_dict(before)
        model(torch.ones(3))
        model[1].weight.data[0] *= 2
        copied = {snapshot.names[held.tensor] for held in snapshot.held if held.values is not None}
    assert copied == {"1.weight", "2.weight", "2.bias"}
    assert_close(model.state_dict(), before, 0)


def test_a_write_that_torch_does_not_see_is_refused_by_name():
    model = nn.Linear(3, 3).requires_grad_(False)
    with pytest.raises(ValueError, match="a probe changed bias"), kept(model):
        model.bias.numpy()[0] += 1


def test_an_infinite_buffer_stays_so_in_the_ema(tmp_path):
    run(*flags_for(tmp_path, ["masked", "observer"]), "--ema-decay 0.5")
    average = weights(tmp_path, name="ema")
    assert average["1.mask"].tolist() == [0, 0, 0, -torch.inf]
    assert not any(value.isnan().any() for value in average.values())


def test_a_skipped_update_leaves_an_unlisted_buffer_as_it_was(tmp_path):
    code = """
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.centre = nn.Buffer(torch.zeros(6), persistent=False)
    return model

def run_batch(model, batch, cfg):
    model.centre.lerp_(batch[1].mean(0), 0.1)
    return toy_task.run_batch(model, [batch[0], batch[1] - model.centre, *batch[2:]], cfg)
"""
    assert run(*variant(tmp_path, code), "--nan-rows 3 --steps 6")["train/skipped"] == 2


@pytest.mark.parametrize("cut", ["", "--batch-size 2 --micro-batch-size 1"])
def test_batchnorm_takes_its_statistics_from_one_picture(tmp_path, cut):
    code = """
def build_model(cfg, meta):
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)), nn.BatchNorm2d(1), nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 50)
    )
"""
    run(*variant(tmp_path, code), cut or "--batch-size 1")
    assert [int(weights(tmp_path / "run")[f"{layer}.num_batches_tracked"]) for layer in (1, 3)] == [7, 0]


@pytest.mark.parametrize(("rested", "share"), [("", 1), ("model.blocks.eval()", 0.5)])
def test_frozen_blocks_of_a_model_that_came_in_eval_have_their_dropout(tmp_path, rested, share):
    code = f"""
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.blocks[0] = nn.Sequential(model.blocks[0], nn.Dropout(0.1))
    model.eval().blocks.requires_grad_(False)
    {rested}
    return model

def run_batch(model, batch, cfg):
    n, modes = len(batch[0]), [each.training for each in model.modules() if isinstance(each, nn.Dropout)]
    return toy_task.run_batch(model, batch, cfg) | dict(on=(sum(modes) * n, len(modes) * n))
"""
    run(*variant(tmp_path, code), "--steps 1")
    assert curve(tmp_path / "run", "train/on") == {1: share}
