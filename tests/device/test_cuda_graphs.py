"""--cuda-graphs on the simulated device, whose replays run no Python. Each result is held against the CPU's."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
from devices import QUIET, Devices, assert_like_the_cpu, assert_never_waits, variant
from helpers import assert_identical, run, toy, words

import train
from trueloop.forward import graphs

EVERYTHING = "--clip-norm 0.3 --ema-decay 0.9 --momentum 0.9 --weight-decay 0.1 --schedule cosine --nan-rows 4"


@pytest.fixture(scope="module")
def gpu():
    with Devices() as devices:
        yield devices


@pytest.fixture
def compare(gpu, tmp_path):
    def compare(flags, tolerance=2e-6):
        run(*flags, "--out", tmp_path / "cpu")
        outcome = gpu.run(*flags, "--cuda-graphs --out", tmp_path / "graphs")
        assert_like_the_cpu(tmp_path / "graphs", tmp_path / "cpu", tolerance)
        assert outcome.replays > 2 * outcome.summary["step"]  # a micro-batch and a step in each, and the probe
        return outcome

    return compare


@pytest.mark.parametrize("flags", ["--odd-parameters --micro-batch-size 3", "--batch-norm --rows 17"])
def test_replays_give_the_eager_result_with_short_batches_and_probes(tmp_path, compare, flags):
    assert 5 <= compare(toy(tmp_path, flags)).graphs <= 6  # the optimizer's; full and short, in training and probes


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_the_recorded_optimizer_follows_the_rate_skips_and_resumes(tmp_path, gpu, compare, optimizer):
    flags = toy(tmp_path / "broken", EVERYTHING, QUIET, "--lr 0.01 --optimizer", optimizer)
    outcome = compare(flags)
    assert outcome.summary["train/skipped"] >= 2
    assert_never_waits(outcome)
    for stop in ("--stop-at 3", ""):
        gpu.run(*flags, "--cuda-graphs", stop)
    assert_identical(tmp_path / "broken", tmp_path / "graphs")


BATCHES = {
    "tokenizer": ("BatchEncoding(dict(x=x, y=y, mask=mask))", "batch.x, batch.y, batch.pop('mask')"),
    "dataclass": ("Frozen(x, y, mask)", "batch.x, batch.y, batch.mask"),
    "moving itself": ("Movable(x, y, mask)", "batch.x, batch.y, batch.mask"),
    "nested, with a number": (
        "dict(a=[x, dict(y=y)], b=Pair(mask, len(x)))",
        "batch['a'][0] / batch['b'].rows, batch['a'][1]['y'], batch['b'].mask",
    ),
    "written into": ("x, y, mask", "batch[0].mul_(2).requires_grad_(), *batch[1:]"),
}
CONTAINERS = """
from collections import namedtuple
Pair = namedtuple("Pair", "mask rows")
@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor
    mask: torch.Tensor
class Movable:
    def __init__(self, x, y, mask):
        self.x, self.y, self.mask = x, y, mask
    def to(self, device):
        return Movable(self.x.to(device), self.y.to(device), self.mask.to(device))
"""


def with_batch(folder, made, used, more=""):
    code = f"def collate(rows):\n    _, x, y, mask = toy_task.collate(rows)\n    return {made}\n"
    code += f"def run_batch(model, batch, cfg):\n    return toy_task.run_batch(model, (torch.ones(1), {used}), cfg)\n"
    return variant(folder, CONTAINERS + more + code)


@pytest.mark.parametrize("kind", BATCHES)
def test_each_replay_gets_its_own_batch(tmp_path, compare, kind):
    if kind == "tokenizer":
        pytest.importorskip("transformers")
    compare(with_batch(tmp_path, *BATCHES[kind], "from transformers import BatchEncoding\n" * (kind == "tokenizer")))


@pytest.mark.parametrize(
    ("extra", "kind"),
    [("x.numpy()", "ndarray"), ("nn.utils.rnn.pack_sequence(list(x))", "tensor that stays on the CPU")],
)
def test_a_batch_that_cannot_be_copied_in_is_refused(tmp_path, gpu, extra, kind):
    with pytest.raises(ValueError, match=f"would freeze the batch's {kind}; let collate return tensors"):
        gpu.run(*with_batch(tmp_path, f"x, y, mask, {extra}", "*batch[:3]"), "--cuda-graphs")


MODEL = """
import itertools
CALLS, STATE, HIDDEN = 0, dict(calls=0, losses=[]), itertools.count()
class Annealer:
    calls = 0
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.register_buffer("centre", torch.zeros(50))
    model.calls, model.factor, model.annealer, model.cache = 0, 1.0, Annealer(), None
    {built}
    return model
def run_batch(model, batch, cfg):
    global CALLS
    _, x, y, mask = batch
    out = model(x)
    {line}
    errors = (out - model.centre - y) * mask
    return dict(loss=(errors.square().sum(), mask.sum()))
"""
TEACHER = "model.teacher = nn.Linear(6, 10).requires_grad_(False)"
RECORDED = {
    "a buffer assigned anew": ("", "if model.training: model.centre = 0.9 * model.centre + 0.1 * out.detach().mean(0)"),
    "a buffer changed in place": ("", "if model.training: model.centre.lerp_(out.detach().mean(0), 0.1)"),
    "a weight assigned anew": ("", "model.last.bias.data = model.last.bias.data.clamp(-0.1, 0.1)"),
    "a result kept for later": ("", "model.last_out = out"),
    "a cache": ("", "model.cache = torch.ones(50).to(x) if model.cache is None else model.cache; out *= model.cache"),
    "filling by a mask": ("", "out[~mask] = 0"),
    "dropout": ("", "out = nn.functional.dropout(out, 0.5, model.training)"),
    "spectral norm": ("nn.utils.parametrizations.spectral_norm(model.last)", "pass"),
    "a hook on a weight": ("model.last.bias.register_hook(lambda gradient: 2 * gradient)", "pass"),
    "a recurrent layer": ("model.rnn = nn.LSTM(6, 50)", "out = out + model.rnn(x[None])[0][0]"),
}
REFUSED = {
    "calls": ("", "model.calls += 1"),
    "CALLS": ("", "CALLS += 1"),
    "STATE": ("", "STATE['losses'].append(out.detach())"),
    "annealer": ("", "model.annealer.calls += 1"),
    "pause": ("", "cfg.pause += 1"),
    "cache": ("", "model.cache = out.detach().mean() + (0 if model.cache is None else 0.9 * model.cache)"),
    "weight": (TEACHER, "model.teacher.weight.data.lerp_(model.first.weight.data, 0.1)"),
    "the CPU's noise": ("", "out = out * random.random()"),
}


def with_line(folder, built, line):
    return variant(folder, MODEL.format(built=built, line=line))


def line_of(folder, line):
    number = [each.strip() for each in (folder / "task.py").read_text().splitlines()].index(line) + 1
    return f"--cuda-graphs cannot record {folder / 'task.py'}, line {number} (`{line}`), which "


@pytest.mark.parametrize("case", RECORDED)
def test_state_that_a_graph_can_follow(tmp_path, compare, case):
    assert compare([*with_line(tmp_path, *RECORDED[case]), "--rows 16 --held-out 8"]).graphs == 3


@pytest.mark.parametrize("name", REFUSED)
def test_state_that_a_graph_would_freeze_is_refused_with_its_line(tmp_path, gpu, name):
    with pytest.raises(ValueError) as refusal:
        gpu.run(*with_line(tmp_path, *REFUSED[name]), "--cuda-graphs --eval-every 0")
    assert str(refusal.value).startswith(f"{line_of(tmp_path, REFUSED[name][1])}changes {name}; ")


@pytest.mark.parametrize(
    "line", ["out = out / out.max().item()", "out[mask] = out[mask] * 2", "out = out * torch.ones(50).to(out.device)"]
)
def test_a_line_that_waits_is_named(tmp_path, gpu, line):
    with pytest.raises(ValueError) as refusal:
        gpu.run(*with_line(tmp_path, "", line), "--cuda-graphs")
    assert str(refusal.value).startswith(f"{line_of(tmp_path, line)}waits for the GPU")


@pytest.mark.parametrize(
    ("built", "line", "message"),
    [
        ("", "out = out * min(1, next(HIDDEN) / 100)", "a replay of --cuda-graphs differs from run_batch"),
        ("", "out = out * cfg.step", "would freeze cfg.step"),
        ("model.register_buffer('seen', torch.zeros(0))", "model.seen = torch.cat([model.seen, x[0]])", "buffer seen"),
        ("model.scales = [model.last.bias]", "out = out * model.scales[0]", "get last.bias from its module"),
        (
            "",
            "if model.training > model.calls: model.calls = 1; model.centre += 3",
            "whose first call sets weights or buffers",
        ),
        ("model.rnn = nn.GRU(6, 50, 2, dropout=0.1)", "pass", "cannot record the dropout inside GRU"),
    ],
)
def test_other_refusals(tmp_path, gpu, built, line, message):
    with pytest.raises(ValueError, match=message):
        gpu.run(*with_line(tmp_path, built, line), "--cuda-graphs --eval-every 0")


def test_fp16_and_batch_loss_are_refused(tmp_path, gpu):
    with pytest.raises(ValueError, match="cannot scale fp16's loss"):
        gpu.run(*toy(tmp_path, "--cuda-graphs --mixed-precision fp16"))
    with pytest.raises(ValueError, match="cannot record a task with batch_loss"):
        gpu.run(*variant(tmp_path, "def batch_loss(values, cfg): ..."), "--cuda-graphs")


def edited(runs, edit, argv, device):
    """A run of a train.py in which `edit` stands in for accumulate_gradients, and the graphs soon run out."""
    accumulate = partial(edit, train.accumulate_gradients)
    with mock.patch.object(train, "accumulate_gradients", accumulate), mock.patch.object(graphs, "MOST_GRAPHS", 4):
        return runs.run(train.main, argv, device)


def anneal(accumulate, accelerator, prepared, forward, batch):
    forward.model.factor = 1 / (1 + batch[0].part.step // 2)
    return accumulate(accelerator, prepared, forward, batch)


def freeze(accumulate, accelerator, prepared, forward, batch):
    forward.model.first.requires_grad_(batch[0].part.step % 4 < 2)
    return accumulate(accelerator, prepared, forward, batch)


def move(accumulate, accelerator, prepared, forward, batch):
    forward.model.last.bias.data = forward.model.last.bias.data * 0.9
    return accumulate(accelerator, prepared, forward, batch)


def two_at_once(accumulate, accelerator, prepared, forward, batch):
    sum(prepared(micro_batch)["loss"][0] for micro_batch in batch).backward()
    return accumulate(accelerator, prepared, forward, batch)


@pytest.mark.parametrize("edit", [anneal, freeze, move, two_at_once])
def test_an_edited_loop(tmp_path, gpu, edit):
    flags = [*with_line(tmp_path, "", "out = out * model.factor"), QUIET, "--rows 16 --micro-batch-size 4 --out"]
    gpu.call(edited, edit, words(*flags, tmp_path / "cpu"), "cpu")
    gpu.call(edited, edit, words(*flags, tmp_path / "graphs", "--cuda-graphs"), "sim:0")
    assert_like_the_cpu(tmp_path / "graphs", tmp_path / "cpu")


def drop_the_cache(accumulate, accelerator, prepared, forward, batch):
    totals = accumulate(accelerator, prepared, forward, batch)
    cache, forward.model.cache = weakref.ref(forward.model.cache), forward.model.cache.clone()
    gc.collect()
    assert cache() is not None
    return totals


def test_a_graph_keeps_the_cache_that_it_reads_alive(tmp_path, gpu):
    flags = words(*with_line(tmp_path, *RECORDED["a cache"]), QUIET, "--steps 1 --cuda-graphs")
    gpu.call(edited, drop_the_cache, flags, "sim:0")


def rolled_back(runs, argv, device):
    """After three updates the optimizer loads a copy of its own state, as in a loop that goes back on a spike."""
    step = train.Optimizer.step

    def step_and_load(optimizer):
        step(optimizer)
        if optimizer.steps == 3:
            saved = copy.deepcopy(optimizer.state_dict())
            for state in saved["state"].values():
                state["momentum_buffer"].zero_()
            optimizer.load_state_dict(saved)

    with mock.patch.object(train.Optimizer, "step", step_and_load):
        return runs.run(train.main, argv, device)


def test_the_recorded_optimizer_takes_a_state_that_is_loaded_later(tmp_path, gpu):
    gpu.call(rolled_back, words(*toy(tmp_path / "cpu", "--momentum 0.9")), "cpu")
    gpu.call(rolled_back, words(*toy(tmp_path / "graphs", "--momentum 0.9 --cuda-graphs")), "sim:0")
    assert_like_the_cpu(tmp_path / "graphs", tmp_path / "cpu")
