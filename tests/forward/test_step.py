"""One update, on one process. test_layouts.py has the same on several."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import reference
import torch
from helpers import assert_close, assert_identical, batches_of, configured, curve, run, toy, weights
from hypothesis import given
from hypothesis import strategies as st
from toy_task import make_rows

from trueloop import Batches
from trueloop.processes import here


@pytest.mark.parametrize("micro", [1, 3, 8])
@pytest.mark.parametrize("rows", [21, 17])  # the last batch is short, or one row
def test_any_cut_gives_the_gradient_of_the_whole_batch(tmp_path, micro, rows):
    expected, losses = reference.sgd(batches_of(tmp_path / "rows", f"--rows {rows}"), rows)
    run(*toy(tmp_path, f"--rows {rows} --micro-batch-size {micro}"))
    assert_close(weights(tmp_path), expected, 1e-6)
    assert curve(tmp_path, "train/loss") == pytest.approx(losses, rel=1e-5)


def test_clipping_applies_once_to_the_whole_gradient(tmp_path):
    batches = batches_of(tmp_path / "rows")
    run(*toy(tmp_path, "--clip-norm 0.1 --micro-batch-size 3"))
    assert min(curve(tmp_path, "train/grad_norm").values()) > 0.1
    assert_close(weights(tmp_path), reference.sgd(batches, clip=0.1)[0], 1e-6)


def test_rows_and_whole_updates_without_targets_weigh_nothing(tmp_path):
    batches = batches_of(tmp_path / "rows")
    empty = batches[0][:2] + batches[1]
    result = run(*toy(tmp_path, "--micro-batch-size 2 --empty-rows", *empty))
    expected, losses = reference.sgd(batches, empty=empty)
    assert_close(weights(tmp_path), expected, 1e-6)
    assert 2 not in losses and curve(tmp_path, "train/loss") == pytest.approx(losses, rel=1e-5)
    assert result["train/skipped"] == 0


def test_a_train_split_without_targets_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="train split holds no targets"):
        run(*toy(tmp_path, "--empty-rows", *range(21)))


def test_a_one_row_pass_uses_and_keeps_the_running_statistics(tmp_path):
    run(*toy(tmp_path, "--rows 17 --steps 4 --batch-norm"))
    assert weights(tmp_path)["norm.num_batches_tracked"] == 3


def test_an_update_that_is_not_finite_is_skipped_and_counted(tmp_path):
    batches = batches_of(tmp_path / "rows")
    result = run(*toy(tmp_path, "--nan-rows 4"))
    clean = [batch for batch in batches if 4 not in batch]
    assert result["train/skipped"] == len(batches) - len(clean) > 0
    assert_close(weights(tmp_path), reference.sgd(clean)[0], 1e-6)


def test_many_skips_in_a_row_end_the_run(tmp_path):
    with pytest.raises(ValueError, match="in a row were not finite"):
        run(*toy(tmp_path, "--steps 50 --nan-rows", *range(21)))


def test_frozen_unused_and_tied_parameters(tmp_path):
    flags = "--odd-parameters --optimizer adamw --weight-decay 0.1"
    run(*toy(tmp_path / "whole", flags))
    run(*toy(tmp_path / "broken", flags, "--stop-at 4"))
    run(*toy(tmp_path / "broken", flags))
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    first, last = reference.first_model(odd_parameters=True).state_dict(), weights(tmp_path / "broken")
    assert torch.equal(last["blocks.0.weight"], last["blocks.1.weight"])
    assert {name for name in first if torch.equal(first[name], last[name])} == {"unused", "first.bias"}


def test_adamw_and_its_scaling_by_batch_size_match_torch(tmp_path):
    batches, data = batches_of(tmp_path / "rows"), make_rows(21, 1)
    flags = "--optimizer adamw --lr 0.005 --momentum 0.9 --weight-decay 0.1 --base-batch-size 4 --scale-betas"
    run(*toy(tmp_path, flags))
    model = reference.first_model()
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.81, 0.998001))
    for batch in batches:
        optimizer.zero_grad()
        reference.mean_loss(model, [data[number] for number in batch]).backward()
        optimizer.step()
    assert_close(weights(tmp_path), model.state_dict())


def orthogonalized(matrix):
    """Muon's iteration is a polynomial in the singular values."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float() * max(1, len(matrix) / len(matrix.T)) ** 0.5


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(tmp_path):
    batches, data = batches_of(tmp_path / "rows", "--steps 3"), make_rows(21, 1)
    run(*toy(tmp_path, "--steps 3 --optimizer muon --lr 0.001 --muon-lr 0.05 --momentum 0.9 --weight-decay 0.1"))
    model = reference.first_model()
    momenta = {layer.weight: 0 for layer in (model.first, *model.blocks)}
    rest = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters() if p not in momenta]
    adamw = torch.optim.AdamW(rest, 0.001)
    for batch in batches:
        model.zero_grad()
        reference.mean_loss(model, [data[number] for number in batch]).backward()
        adamw.step()
        for weight in momenta:
            momenta[weight] = 0.9 * momenta[weight] + weight.grad
            weight.data = 0.995 * weight.data - 0.05 * orthogonalized(weight.grad + 0.9 * momenta[weight])
    assert_close(weights(tmp_path), model.state_dict())


def test_the_ema_moves_once_an_update(tmp_path):
    batches = batches_of(tmp_path / "rows")
    run(*toy(tmp_path, "--ema-decay 0.35 --micro-batch-size 3 --monitor val_ema/loss"))
    average = reference.first_model().state_dict()
    for step in range(1, 8):
        decay, current = min(0.35, (1 + step) / (10 + step)), reference.sgd(batches[:step])[0]
        average = {name: decay * average[name] + (1 - decay) * current[name] for name in average}
    assert_close(weights(tmp_path, name="ema"), average, 1e-6)
    assert curve(tmp_path, "val_ema/loss")[7] == pytest.approx(reference.held_out_loss(average, 9, 2), rel=1e-5)
    assert_close(weights(tmp_path, "best"), weights(tmp_path, "best", "ema"), 0)


def test_bf16_rounds_and_no_more(tmp_path):
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))
    run(*toy(tmp_path, "--mixed-precision bf16"))
    assert 1e-5 < max((weights(tmp_path)[name] - expected[name]).abs().max() for name in expected) < 5e-3


def test_fp16_lowers_its_scale_until_gradients_fit_and_resumes_with_it(tmp_path):
    flags = "--steps 30 --mixed-precision fp16"
    batches = batches_of(tmp_path / "rows", flags)
    result = run(*toy(tmp_path / "whole", flags))
    applied = [batches[step - 1] for step in curve(tmp_path / "whole", "train/loss")]
    assert 0 < result["train/skipped"] == 30 - len(applied) < 10
    assert_close(weights(tmp_path / "whole"), reference.sgd(applied)[0], 5e-3)
    run(*toy(tmp_path / "broken", flags, "--stop-at 12"))
    run(*toy(tmp_path / "broken", flags))
    assert_identical(tmp_path / "whole", tmp_path / "broken")


def rows_of(epoch, rank, processes, size, batch_size, micro, seed):
    """For each update of the epoch, this process's micro-batches."""
    cfg = configured(f"--seed {seed} --batch-size {batch_size} --micro-batch-size {micro} --epochs 9")
    steps = -(-size // batch_size)
    with patch.multiple(here, rank=rank, processes=processes):
        batches = Batches(SimpleNamespace(load_data=lambda cfg: ({"train": range(size)}, {})), cfg)
        taken = [batches.take(batch_size) for _ in range((epoch + 1) * steps)]
    return [[each.data.tolist()[: each.rows] for each in batch] for batch in taken[epoch * steps :]]


@given(
    st.integers(1, 40), st.integers(1, 12), st.integers(1, 5), st.integers(1, 6), st.integers(0, 9), st.integers(0, 3)
)
def test_an_epoch_uses_each_row_once_in_pieces_that_no_layout_changes(size, batch, processes, micro, seed, epoch):
    whole, cut = (rows_of(epoch, 0, 1, size, batch, most, seed) for most in (batch, micro))
    by_rank, seen = [rows_of(epoch, rank, processes, size, batch, micro, seed) for rank in range(processes)], []
    for [alone], pieces, *shares in zip(whole, cut, *by_rank, strict=True):
        assert len({len(own) for own in shares}) == 1
        assert [rows for own in shares for rows in own if rows] == pieces
        assert max(map(len, pieces)) <= micro
        assert [row for rows in pieces for row in rows] == alone
        assert len(alone) == min(batch, size - len(seen))
        seen += alone
    assert sorted(seen) == list(range(size))


def test_epochs_and_seeds_differ_in_their_order():
    orders = [rows_of(epoch, 0, 1, 30, 30, 30, seed)[0][0] for epoch in (0, 1) for seed in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4
