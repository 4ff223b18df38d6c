"""The strategies' known values and refusals, which need only one process."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import strategy_reference as reference
import torch
from helpers import TOY, assert_identical, configured, curve, run, weights

import train
from strategies import demo, diloco, qsr, sparseloco, sparta
from trueloop import Scheduler
from trueloop.replicas import bits, int8
from trueloop.replicas.sparse import Sparse
from trueloop.replicas.tiles import Tiles


def qsr_rounds(flags):
    cfg = configured("--strategy qsr", flags)
    scheduler = Scheduler(None, train.scheduled_rate, None, cfg)
    scheduler.total_steps, scheduler.unit = cfg.steps, 1
    replica = SimpleNamespace(cfg=cfg, total_steps=cfg.steps, rate=scheduler.rate_at)
    rounds, start = [], 0
    while start < cfg.steps:
        rounds.append(qsr.round_length(replica, start))
        start += rounds[-1]
    return rounds


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("step --milestones 20,30 --gamma 0.5", [2] * 10 + [4, 4, 4, 8]),
        ("cosine", [2] * 10 + [3, 5, 12]),
        ("cosine-step", [2] * 7 + [3] * 4 + [12, 2]),
        ("linear", [2] * 9 + [3, 4, 6, 9]),
    ],
)
def test_qsr_gives_its_authors_rounds(schedule, expected):
    flags = "--lr 0.1 --final-lr 0.001 --steps 40 --warmup-steps 5 --qsr-alpha 0.11 --sync-every 2"
    assert qsr_rounds(f"{flags} --schedule {schedule}") == expected


@pytest.mark.parametrize(("least", "syncs"), [(4, 9711), (8, 6461)])
def test_qsr_on_the_vit_recipe(least, syncs):
    flags = "--schedule cosine --lr 0.008 --final-lr 1e-6 --steps 93600 --warmup-steps 10000 --qsr-alpha 0.0175"
    assert len(qsr_rounds(f"{flags} --sync-every {least}")) == syncs


@pytest.mark.parametrize("rate", [0.0, 1e-300])
def test_qsr_with_a_vanishing_rate_runs_to_the_end(rate):
    cfg = SimpleNamespace(**vars(qsr.Options()), lr=0.1, warmup_steps=0)
    assert qsr.round_length(SimpleNamespace(cfg=cfg, total_steps=99, rate=lambda _: rate), 9) == 90


def test_diloco_gives_the_known_outer_steps():
    anchors = [torch.ones(1)]
    cfg = diloco.Options(outer_lr=0.7, outer_momentum=0.9, outer_precision="fp32")
    replica = SimpleNamespace(cfg=cfg, state={}, mean=torch.clone, weights=anchors[0].clone)
    diloco.start(replica)
    replica.weights, replica.set_weights = lambda: anchors[-1] - 0.1, lambda vector: anchors.append(vector.clone())
    for _ in range(3):
        diloco.sync(replica)
    assert torch.cat(anchors[1:]).tolist() == pytest.approx([0.867, 0.6773, 0.43657])


def test_int8_is_within_half_a_step_at_any_scale():
    torch.manual_seed(0)
    blocks = torch.randn(4, 256) * torch.tensor([[0.0], [1e-9], [1.0], [1e9]])
    errors = (int8.decode(int8.encode(blocks)) - blocks).abs().amax(1)
    assert (errors <= 1.001 * blocks.abs().amax(1) / 254).all()


def test_diloco_takes_its_outer_step_on_one_process_and_sends_nothing(tmp_path):
    run("--task", TOY, "--out", tmp_path, "--strategy diloco --sync-every 3 --outer-lr 0.7 --outer-momentum 0.9")
    expected = reference.simulate(1, reference.diloco((3, 6, 7)))[7].mean
    torch.testing.assert_close(reference.flat(weights(tmp_path)), expected)
    assert curve(tmp_path, "comm/bytes")[7] == 0


@pytest.mark.parametrize(("selector", "repeats"), [("sequential", True), ("partitioned", False)])
def test_sparta_covers_each_entry_once_a_cycle(selector, repeats):
    first, second = (
        np.concatenate([sparta.select(selector, 103, 0.3, 0, update) for update in range(start, start + 4)])
        for start in (0, 4)
    )
    assert sorted(first) == sorted(second) == list(range(103))
    assert np.array_equal(first, second) == repeats


@pytest.mark.parametrize("shape", [(), (7,), (67,), (96, 130), (67, 34), (67, 71), (16, 4, 3, 3), (5, 3, 9)])
def test_demo_on_any_shape(shape):
    torch.manual_seed(0)
    weight, unused = torch.nn.Parameter(torch.zeros(shape)), torch.nn.Parameter(torch.ones(3, 3))
    cfg = SimpleNamespace(**vars(demo.Options()), lr=1.0, momentum=0.999, weight_decay=0.1)
    optimizer = demo.DeMo([{"params": [weight, unused], "lr_scale": 1}], cfg)
    weight.grad = torch.randn(shape)
    optimizer.step()
    for each in (weight, unused):
        optimizer.descend(each, optimizer.extract(each)[None], 1.0)
    delta = weight.grad.reshape(shape[0] if len(shape) > 1 else 1, -1).double().numpy()
    direction = reference.demo_update([delta], 64, 32)
    np.testing.assert_array_equal(weight.detach().flatten(), -direction.flatten())
    np.testing.assert_allclose(optimizer.state[weight]["delta"].flatten(), delta.flatten(), atol=1e-5)
    assert torch.equal(unused, torch.ones(3, 3))


def test_demo_never_sends_more_than_dense():
    for shape in itertools.product([1, 2, 33, 47, 49, 64, 67, 134], repeat=2):
        tiles = Tiles(torch.zeros(shape), 64, 32)
        assert len(tiles.pack(*tiles.none())) == tiles.bytes <= 4 * shape[0] * shape[1]


def test_demo_that_keeps_all_leaves_weights_without_a_gradient_alone():
    gradient = torch.eye(8)
    tiles = Tiles(gradient, 64, 64)
    assert torch.equal(tiles.inverse(tiles.transform(gradient)).sign(), gradient)


@pytest.mark.parametrize("density", [1e-6, 0.03, 0.0625, 0.6, 1])
@pytest.mark.parametrize("shape", [(), (7,), (640,), (128, 192), (96, 130), (67, 71), (16, 4, 3, 3)])
def test_a_sparse_message_on_any_shape(shape, density):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    message = Sparse(tensor, density).encode(tensor)
    decoded = Sparse(torch.empty(shape), density).decode(message)
    expected = reference.sparse_message(tensor.reshape(shape[0] if len(shape) > 1 else 1, -1).double().numpy(), density)
    np.testing.assert_allclose(decoded, expected.reshape(shape), atol=1e-5)
    kept = np.count_nonzero(expected)
    assert message.dtype == torch.uint8
    assert len(message) <= 16 + np.ceil(kept * (2 + 2 + np.log2(tensor.numel() / kept)) / 8)


@pytest.mark.parametrize("value", [0.0, -0.25])
def test_a_sparse_message_of_equal_values_is_exact(value):
    tensor = torch.full((8, 8), value)
    code = Sparse(tensor, 1)
    assert torch.equal(code.decode(code.encode(tensor)), tensor)


def test_every_choice_of_places_comes_back():
    for count in range(1, 10):
        code = bits.Places(count, 9)
        for places in map(torch.tensor, itertools.combinations(range(9), count)):
            assert torch.equal(code.decode(code.encode(places)), places)


@pytest.mark.parametrize("strategy", [diloco, sparseloco])
def test_complex_weights_are_refused_where_they_would_lose_their_imaginary_part(strategy):
    with pytest.raises(ValueError, match="complex weights"):
        strategy.start(SimpleNamespace(cfg=strategy.Options(), weights=lambda: torch.ones(2) * 1j))


GROWING_STATE = """
def sync(replica):
    state = replica.state
    state["seen"] = [*state.get("seen", []), {"sum": replica.weights().sum()}]
    state["last"], before = replica.weights()[: replica.step], state.get("last", 0)
    replica.set_weights(replica.weights() + 0.01 * len(state["seen"]) + 0.01 * (before + replica.weights()[0]).sum())
"""


def test_state_of_any_kind_is_saved_and_a_damaged_checkpoint_is_passed_over(tmp_path):
    (tmp_path / "growing.py").write_text(GROWING_STATE)
    flags = ["--task", TOY, "--strategy", tmp_path / "growing.py", "--checkpoint-every 2 --out"]
    run(*flags, tmp_path / "whole")
    run(*flags, tmp_path / "broken", "--stop-at 5")
    for path in (tmp_path / "broken/checkpoints/step-00000005").glob("*.distcp"):
        path.write_bytes(path.read_bytes()[:-2000])
    run(*flags, tmp_path / "broken")
    assert "step-00000005 is damaged" in (tmp_path / "broken/train.log").read_text()
    assert_identical(tmp_path / "whole", tmp_path / "broken")


def test_a_finished_run_can_be_extended_and_evaluated(tmp_path):
    flags = ["--task", TOY, "--out", tmp_path, "--strategy diloco --sync-every 3"]
    run(*flags, "--steps 4")
    result = run(*flags, "--steps 8")
    assert curve(tmp_path, "comm/round_length") == {3: 3, 4: 1, 7: 3, 8: 1}
    assert run("--out", tmp_path, "--evaluate")["val/loss"] == result["val/loss"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("diloco --parallel fsdp", "--parallel fsdp"),
        ("diloco --parallel zero", "--parallel zero"),
        ("diloco --sync-every 0", "--sync-every"),
        ("diloco --outer-lr nan", "--outer-lr"),
        ("diloco --outer-momentum 1", "--outer-momentum"),
        ("local-sgd --island-size 2", "--island-size"),
        ("local-sgd --local-after -1", "--local-after"),
        ("local-sgd --average-moments", "--average-moments"),
        ("qsr --qsr-alpha 0", "--qsr-alpha"),
        ("qsr --qsr-power 0", "--qsr-power"),
        ("sparta --sync-every 5", "unknown setting --sync-every"),
        ("sparta-diloco --sparta-fraction 1.5", "--sparta-fraction"),
        ("sparseloco --sparse-density 0", "--sparse-density"),
        ("sparseloco --residual-decay 1.1", "--residual-decay"),
        ("sparseloco --residual-ahead nan", "--residual-ahead"),
        ("sparseloco --outer-lr 0", "--outer-lr"),
        ("demo --optimizer adamw", "--optimizer"),
        ("demo --demo-topk 0", "--demo-topk"),
        ("__init__", "no function sync"),
    ],
)
def test_refusals(tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        run("--task", TOY, "--out", tmp_path, "--strategy", flags)
