"""What a GPU would run, on one simulated device and against the CPU's result."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from devices import QUIET, TASKS, Devices, assert_like_the_cpu, assert_never_waits, task_flags, variant
from helpers import assert_close, assert_identical, run, toy, weights

import train
from trueloop.cli import samples

GPT = f"{QUIET} --width 16 --layers 1 --heads 2 --context 16 --steps 6 --trackers none --test-fraction 0"
SMALL = {"seq2seq": "--layers 1 --width 16", "images": "--width 8", "finetune": "--new-tokens 2"}
FRACTION = re.compile(r"-?\d+\.\d+(?:e-\d+)?")
INPUTS = {"images": "sample", "finetune": "two"}


@pytest.fixture(scope="module")
def gpu():
    with Devices() as devices:
        yield devices


@pytest.fixture(scope="module")
def apple():
    with Devices(simulated="apple") as devices:
        yield devices


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gpt(tmp_path):
    """Without the sample, whose hundreds of calls would take longer than the training."""
    (tmp_path / "gpt.py").write_text("from train import *\ndel preview")
    return f"--task gpt.py {samples.text(tmp_path)} {GPT}"


def lines_of(waits):
    return sorted((file.rpartition("/")[2], why, times) for (file, _, why), times in waits.items())


# ---- The simulation itself ----


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("x.sum().item()", "reading a value"),
        ("x.tolist()", "a copy to the host"),
        ("x.nonzero()", "nonzero"),
        ("x[x > 0]", "indexing by a mask or a host tensor"),
        ("torch.tensor([1, 2], device=x.device)", "a copy from the host"),
    ],
)
def test_a_wait_is_noted_with_its_line(tmp_path, gpu, line, why):
    code = f"def run_batch(model, batch, cfg):\n    x = batch[1]\n    {line}\n"
    code += "    return toy_task.run_batch(model, batch, cfg)"
    assert gpu.run(*variant(tmp_path, code), QUIET).waits == [{(str(tmp_path / "task.py"), 5, why): 1}] * 5


def add_a_host_tensor(runs):
    with pytest.raises(RuntimeError) as refusal:
        torch.ones(2, device="sim") + torch.ones(2)
    return str(refusal.value)


def test_a_host_tensor_is_refused_as_on_a_gpu(gpu):
    assert "Expected all tensors to be on the same device" in gpu.call(add_a_host_tensor)[0]


LAYERS = """
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.lstm, model.gru, model.packed = nn.LSTMCell(6, 6), nn.GRUCell(6, 6, bias=False), nn.LSTM(1, 6)
    return model
def run_batch(model, batch, cfg):
    x = model.gru(*model.lstm(batch[1]))
    rows = [row[: 1 + n % 6, None] for n, row in enumerate(x)]
    x = x + model.packed(nn.utils.rnn.pack_sequence(rows, enforce_sorted=False))[1][0][0]
    x = checkpoint(lambda x: F.dropout(x).sin(), x, use_reentrant=False)
    return dict(loss=(F.mse_loss(model(x), batch[2], reduction="sum"), batch[2].numel()))
"""


def test_layers_that_torch_runs_in_another_way_off_the_cpu(tmp_path, gpu):
    run(*variant(tmp_path, LAYERS), QUIET, "--out cpu")
    gpu.run(*variant(tmp_path, LAYERS), QUIET)
    assert_like_the_cpu("run", "cpu")


# ---- The GPT and the six tasks ----


@pytest.mark.parametrize("graphs", ["", "--cuda-graphs"])
def test_the_gpt_with_dropout_and_a_resume(gpu, gpt, graphs):
    flags = f"{gpt} --dropout 0.1 --ema-decay 0.9 --gradient-accumulation-steps 2"
    run(flags, "--out cpu")
    assert_never_waits(gpu.run(flags, graphs, "--out whole"))
    assert_like_the_cpu("whole", "cpu", 2e-5)  # Adam and Muon magnify the rounding of another attention kernel
    assert_close(weights("whole", name="ema"), weights("cpu", name="ema"), 2e-5)
    for stop in ("--stop-at 3", ""):
        gpu.run(flags, graphs, "--out broken", stop)
    assert_identical("broken", "whole")


@pytest.mark.parametrize("flags", ["bf16", "bf16 --cuda-graphs", "fp16"])
def test_the_gpt_in_mixed_precision(gpu, gpt, flags):
    common = f"{gpt} --optimizer sgd --lr 0.1 --mixed-precision"
    run(common, flags.split()[0], "--out cpu")
    run(common, "no --out exact")
    assert_never_waits(gpu.run(common, flags, "--out device"))
    assert_like_the_cpu("device", "cpu", 3e-4)
    with pytest.raises(AssertionError):
        assert_close(weights("device"), weights("exact"), 1e-6)


def test_the_gpt_writes_the_cpus_text(tmp_path, gpu):
    flags = f"{samples.text(tmp_path)} {GPT}"
    run(flags, "--out cpu")
    gpu.run(flags, "--out device")
    [expected], [found] = ((tmp_path / out / "previews").glob("*") for out in ("cpu", "device"))
    assert found.read_text() == expected.read_text() != ""


@pytest.mark.parametrize("task", TASKS)
def test_each_task_eager_recorded_and_without_float64(tmp_path, gpu, apple, task):
    flags = [*task_flags(task, tmp_path), QUIET, SMALL.get(task, ""), "--out"]
    run(*flags, "cpu")
    assert_never_waits(gpu.run(*flags, "eager"))
    recorded = gpu.run(*flags, "graphs --cuda-graphs")
    assert_never_waits(recorded)
    assert 3 <= recorded.graphs <= 8
    apple.run(*flags, "apple")
    for out in ("eager", "graphs", "apple"):
        assert_like_the_cpu(out, "cpu")
    predicted = [
        devices.call(prediction, ["--out", "apple", "--predict", INPUTS.get(task, "sample.csv")], device)[0]
        for devices, device in ((gpu, "cpu"), (apple, "sim:0"))
    ]
    (text, numbers), found = predicted
    assert text and found == (text, pytest.approx(numbers, rel=1e-3, abs=1e-4))


def prediction(runs, argv, device):
    """What --predict prints and writes, without its fractions, and those."""
    with redirect_stdout(io.StringIO()) as said:
        runs.run(train.main, argv, device)
    text = said.getvalue() + "".join(path.read_text() for path in Path("apple").glob("predictions*"))
    return FRACTION.sub("", text), list(map(float, FRACTION.findall(text)))


# ---- The loop's own parts ----


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer muon --batch-norm --ema-decay 0.9 --micro-batch-size 3 --clip-norm 0.5 --nan-rows 4",
        "--optimizer adamw --odd-parameters --deterministic --micro-batch-size 2",
        "--momentum 0.9 --micro-batch-size auto --most-rows 2",
    ],
)
def test_an_update_never_waits(gpu, flags):
    run(*toy("cpu", flags, QUIET))
    assert_never_waits(gpu.run(*toy("device", flags, QUIET)))
    assert_like_the_cpu("device", "cpu")


def test_fp16_skips_on_the_device_and_resumes(gpu):
    flags = f"{QUIET} --mixed-precision fp16 --momentum 0.9 --nan-rows 4"
    expected, outcome = run(*toy("cpu", flags)), gpu.run(*toy("whole", flags))
    assert outcome.summary["train/skipped"] == expected["train/skipped"] > 0
    assert_never_waits(outcome)
    assert_like_the_cpu("whole", "cpu", 1e-4)
    for stop in ("--stop-at 3", ""):
        gpu.run(*toy("broken", flags, stop))
    assert_identical("broken", "whole")


def test_a_run_moves_between_the_cpu_and_a_device(gpu):
    flags = "--optimizer muon --batch-norm --ema-decay 0.9"
    run(*toy("cpu", flags))
    run(*toy("moved", flags, "--stop-at 2"))
    gpu.run(*toy("moved", flags, "--stop-at 4"))
    scores = run(*toy("moved", flags))
    assert_like_the_cpu("moved", "cpu")
    assert gpu.run("--out moved --evaluate").summary["val/loss"] == pytest.approx(scores["val/loss"])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_an_update_is_skipped_where_fused_kernels_would_not(apple, optimizer):
    flags = f"--optimizer {optimizer} --momentum 0.9 --clip-norm 0.5 --nan-rows 4 --deterministic --micro-batch-size 4"
    run(*toy("cpu", flags))
    assert apple.run(*toy("device", flags)).summary["train/skipped"] > 0
    assert_like_the_cpu("device", "cpu")


@pytest.mark.parametrize("strategy", ["demo", "diloco --sync-every 2 --outer-precision int8", "sparta"])
def test_a_strategy_without_float64(apple, strategy):
    run(*toy("cpu", "--lr 0.01 --strategy", strategy))
    apple.run(*toy("device", "--lr 0.01 --strategy", strategy))
    assert_like_the_cpu("device", "cpu")


OWN_ADAMW = "def build_optimizer(model, cfg): return torch.optim.AdamW(model.parameters(), cfg.lr)"


def test_a_tasks_optimizer_waits_once_also_after_a_resume(tmp_path, gpu):
    flags = [*variant(tmp_path, OWN_ADAMW), QUIET]
    run(*flags, "--out cpu")
    gpu.run(*flags, "--stop-at 2")
    assert list(map(lines_of, gpu.run(*flags).waits)) == [[("optimizer.py", "reading a value", 1)]] * 3
    assert_like_the_cpu("run", "cpu")


FLOAT64 = """
def build_model(cfg, meta):
    torch.set_default_dtype(torch.float64)
    return toy_task.build_model(cfg, meta)
def run_batch(model, batch, cfg):
    return toy_task.run_batch(model, [batch[0], batch[1].double(), *batch[2:]], cfg)
"""


@pytest.mark.parametrize("graphs", ["", "--cuda-graphs"])
def test_float64_as_the_default(tmp_path, gpu, graphs):
    flags = [*variant(tmp_path, FLOAT64), "--optimizer adamw --lr 0.01"]
    gpu.run(*flags, "--out cpu", device="cpu")
    gpu.run(*flags, graphs)
    assert weights("run")["last.bias"].dtype == torch.float64
    assert_like_the_cpu("run", "cpu")


ODD_BATCH = """
@dataclass
class Batch:
    rows: list
    weights: torch.Tensor
    expanded: torch.Tensor
def collate(rows):
    weights = torch.utils.data.default_collate([0.5] * len(rows))
    return Batch(toy_task.collate(rows), weights, torch.ones(1, 6).expand(len(rows), 6))
def run_batch(model, batch, cfg):
    numbers, x, *rest = batch.rows
    return toy_task.run_batch(model, [numbers, x * batch.weights[:, None].float() + batch.expanded, *rest], cfg)
"""


def test_a_dataclass_with_pythons_floats_and_an_expanded_tensor(tmp_path, gpu, apple):
    flags = [*variant(tmp_path, ODD_BATCH), QUIET, "--out"]
    run(*flags, "cpu")
    assert_never_waits(gpu.run(*flags, "gpu"))
    apple.run(*flags, "apple")
    for out in ("gpu", "apple"):
        assert_like_the_cpu(out, "cpu")


COUNT_ON_THE_HOST = """
def run_batch(model, batch, cfg):
    return dict(_errors=(model(batch[1]) - batch[2]).square().mean(1))
def batch_loss(values, cfg):
    return dict(loss=(values["_errors"].sum(), torch.tensor(len(values["_errors"]))))
"""


@pytest.mark.parametrize("flags", ["", "--micro-batch-size 3"])
def test_a_batch_loss_whose_count_is_on_the_host(tmp_path, gpu, flags):
    task = [*variant(tmp_path, COUNT_ON_THE_HOST), QUIET, flags]
    run(*task, "--out cpu")
    assert_never_waits(gpu.run(*task))
    assert_like_the_cpu("run", "cpu")


@pytest.mark.parametrize("device", ["sim:0", "sim"])
def test_the_named_card_is_the_one_that_is_seeded_and_waited_for(tmp_path, gpu, device):
    """Another card is the current one at first, and the simulation refuses to touch that."""
    code = "def build_model(cfg, meta): return nn.Sequential(nn.Dropout(0.5), toy_task.build_model(cfg, meta))"
    run(*variant(tmp_path, code), "--out cpu")
    gpu.run(*variant(tmp_path, code), device=device)
    assert_like_the_cpu("run", "cpu")
