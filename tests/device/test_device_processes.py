"""Two real processes, each on a simulated device, against the CPU's result."""

from unittest import mock

import pytest
import torch
from devices import QUIET, Devices, assert_like_the_cpu, assert_never_waits, variant
from helpers import assert_close, launch_many, run, toy, weights, words

import train
from trueloop.base.tensors import local
from trueloop.storage.saver import Saver

COMMON = f"{QUIET} --rows 17 --momentum 0.9 --clip-norm 1 --ema-decay 0.9 --steps 6"
STRATEGIES = {
    "diloco": "--optimizer adamw --lr 0.01 --sync-every 4 --outer-precision int8",
    "local_sgd": "--sync-every 4 --average-moments --batch-norm --bn-batches 1",
    "sparseloco": "--sync-every 4 --sparse-density 0.2",
    "demo": "--lr 0.01",
    "sparta": "--sparta-fraction 0.1",
}


@pytest.fixture(scope="module")
def two():
    with Devices(2) as devices:
        yield devices


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resumed(two, *flags):
    """The outcome of the second part of a run that is stopped after its first update."""
    two.run(*toy("resumed", COMMON, *flags, "--stop-at 1"))
    return two.run(*toy("resumed", COMMON, *flags))


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--optimizer muon --lr 0.01 --nan-rows 4 --micro-batch-size 2", "ddp"),
        ("--optimizer adamw --lr 0.01 --nan-rows 4", "ddp --cuda-graphs"),
        ("--optimizer muon --lr 0.01", "zero"),
        ("--optimizer muon --lr 0.01 --micro-batch-size 2", "fsdp"),
        ("--most-rows 0 --micro-batch-size auto", "ddp --most-rows 2"),
    ],
)
def test_each_layout_gives_one_cpus_result_and_never_waits(two, flags, layout):
    run(*toy("cpu", COMMON, flags))
    assert_never_waits(resumed(two, flags, "--parallel", layout))
    assert_like_the_cpu("resumed", "cpu", 1e-5)


@pytest.mark.parametrize("layout", ["ddp", "zero --cuda-graphs"])
def test_frozen_tied_and_unused_weights(two, layout):
    flags = "--odd-parameters --micro-batch-size 3 --weight-decay 0.1"
    run(*toy("cpu", COMMON, flags))
    outcome = two.run(*toy("device", COMMON, flags, "--parallel", layout))
    assert_like_the_cpu("device", "cpu")
    assert {waits.total() for waits in outcome.waits} == {1}  # to learn whether the other process used that weight


@pytest.mark.parametrize("layout", ["zero", "fsdp"])
def test_fp16(two, layout):
    flags = "--mixed-precision fp16 --nan-rows 4 --micro-batch-size 4"
    expected = run(*toy("cpu", COMMON, flags))
    outcome = two.run(*toy("device", COMMON, flags, "--parallel", layout))
    assert outcome.summary["train/skipped"] == expected["train/skipped"] > 0
    assert_never_waits(outcome)
    assert_like_the_cpu("device", "cpu", 1e-4)


@pytest.mark.parametrize("graphs", ["", "--cuda-graphs"])
def test_deterministic_gives_one_cpus_bits(two, graphs):
    flags = "--deterministic --micro-batch-size 2 --batch-norm --rows 16"
    run(*toy("cpu", COMMON, flags))
    assert_never_waits(resumed(two, flags, graphs))
    assert_close(weights("resumed"), weights("cpu"), 1e-6 if graphs else 0)  # a recorded step has its rate in 32 bits


@pytest.fixture(scope="module")
def on_two_cpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strategies")
    launch_many(2, [toy(folder / name, COMMON, "--strategy", name, flags) for name, flags in STRATEGIES.items()])
    return folder


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_waits_once_an_update(two, on_two_cpus, name):
    outcome = resumed(two, "--strategy", name, STRATEGIES[name])
    assert_like_the_cpu("resumed", on_two_cpus / name)
    logging = (4,) if "--sync-every" in STRATEGIES[name] else ()  # a longer round ends in a log line
    ordinary = [
        waits.total() for step, waits in zip([*range(3, 6)] * 2, outcome.waits, strict=True) if step not in logging
    ]
    assert set(ordinary) == {1}, outcome.waits


def test_a_sync_waits_once_more_for_any_number_of_buffers(two):
    """To learn whether they have moved, and whether the replicas agree."""
    outcome = two.run(*toy("run", COMMON, "--steps 3 --strategy sparta --batch-norm --bn-batches 1"))
    assert [waits.total() for waits in outcome.waits] == [2, 2]


SPARSE = """
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.table = nn.Embedding(17, 6, sparse=True)
    return model
def run_batch(model, batch, cfg):
    return toy_task.run_batch(model, [batch[0], batch[1] + model.table(batch[0]), *batch[2:]], cfg)
"""


def test_sparse_gradients_are_made_dense_for_the_exchange(tmp_path, two):
    run(*variant(tmp_path, SPARSE), COMMON, "--out cpu")
    two.run(*variant(tmp_path, SPARSE), COMMON)
    assert_like_the_cpu("run", "cpu")
    own = "def build_optimizer(model, cfg): return torch.optim.SparseAdam(model.table.parameters())"
    with pytest.raises(ValueError, match="cannot exchange sparse gradients; drop sparse=True"):
        two.run(*variant(tmp_path, SPARSE + own), "--rows 17 --out own")


def snapshot_bytes(runs, argv):
    with mock.patch.object(Saver, "write", autospec=True, side_effect=Saver.write) as write:
        runs.run(train.main, argv)
    tensors = [local(value) for value in write.call_args.args[0].snapshot.values() if torch.is_tensor(value)]
    assert all(tensor.is_cpu for tensor in tensors)
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp"])
def test_the_processes_together_snapshot_one_copy(two, layout):
    sizes = two.call(snapshot_bytes, words(*toy("run", COMMON, "--steps 2 --parallel", layout)))
    state = 3 * sum(weight.nbytes for weight in weights("run").values())  # with the momentum and the average
    assert sum(sizes) == state and max(sizes) < 0.7 * state
