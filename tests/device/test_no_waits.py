"""Between two log lines an update reads no value back from the simulated GPU, which would make the host wait."""

from collections import Counter
from unittest import mock

import pytest
from devices import Devices, variant
from helpers import run, toy, words

import train
from trueloop import Batches, History
from trueloop.forward.meter import Meter

GPT = "--width 16 --layers 1 --heads 2 --steps 4 --val-fraction 0.001 --test-fraction 0 --eval-every 0"


@pytest.fixture(scope="module")
def gpu():
    with Devices() as devices:
        yield devices


def watched(runs, argv):
    take, add, found = Batches.take, History.add, []

    def begin(*arguments):
        batch = take(*arguments)
        runs.state.waits = Counter()
        return batch

    def end(*arguments):
        add(*arguments)
        found.append([f"{why} at {file}:{line}" for file, line, why in runs.state.waits.elements()])

    with mock.patch.object(Batches, "take", begin), mock.patch.object(History, "add", end):
        summary, *_ = runs.run(train.main, argv)
    return summary, found


def waits_of(gpu, *flags):
    """The summary, and the waits of each update, the first too, from its batch to its entry in the history."""
    return gpu.call(watched, words("--threads 1", *flags))[0]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("more", ["", "--mixed-precision fp16 --nan-rows 4 --clip-follows-lr"])
def test_the_toy_task(tmp_path, gpu, optimizer, more):
    flags = "--batch-norm --clip-norm 0.5 --ema-decay 0.9 --momentum 0.9 --micro-batch-size 3 --optimizer"
    _, waits = waits_of(gpu, *toy(tmp_path, flags, optimizer, more))
    assert waits == [[]] * 7


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_the_gpt(tmp_path, gpu, precision):
    flags = "--dropout 0.1 --ema-decay 0.9 --gradient-accumulation-steps 2 --mixed-precision"
    _, waits = waits_of(gpu, GPT, flags, precision, "--out", tmp_path)
    assert waits == [[]] * 4


def test_a_tasks_own_optimizer_waits_for_one_value(tmp_path, gpu):
    code = "def build_optimizer(model, cfg): return torch.optim.SGD(model.parameters(), cfg.lr)"
    _, waits = waits_of(gpu, *variant(tmp_path, code))
    assert [[wait.partition(" at ")[0] for wait in update] for update in waits] == [["reading a value"]] * 7


def test_the_totals_are_read_at_log_lines_only(tmp_path, monkeypatch):
    take, updates = Meter.take, []
    monkeypatch.setattr(Meter, "take", lambda meter: updates.append(len(meter.unread)) or take(meter))
    run(*toy(tmp_path, "--steps 12 --log-every 5 --eval-every 0"))
    assert updates == [5, 5, 2]


def test_a_tasks_fused_adamw_does_not_wait(tmp_path, gpu):
    code = "def build_optimizer(model, cfg): return torch.optim.AdamW(model.parameters(), fused=True)"
    summary, waits = waits_of(gpu, *variant(tmp_path, code), "--nan-rows 4")
    assert summary["train/skipped"] > 0
    assert waits == [[]] * 7
