"""`make test-gpu`: what only a real card can show. The second word of a test's name is its part."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import reference
import torch
import torch.distributed as dist
from devices import QUIET, TASKS, Devices, assert_like_the_cpu, assert_never_waits, task_flags, trained, variant
from helpers import (
    ROOT,
    TRAIN,
    assert_close,
    assert_identical,
    batches_of,
    environment,
    error_lines,
    execute,
    launch_many,
    run,
    toy,
    weights,
    words,
)
from torch.nn.modules.module import register_module_forward_hook

from trueloop.base.tensors import local
from trueloop.cli import samples
from trueloop.storage.saver import Saver

DRY = bool(os.getenv("DRY"))
SIMULATED = "gpu" if DRY else "no"
pytestmark = pytest.mark.skipif(not (DRY or torch.cuda.is_available()), reason="needs a CUDA GPU")
not_dry = pytest.mark.skipif(DRY, reason="the simulated device has nothing like it")

TF32, FP32 = 2e-3, 2e-5
EXACT = "--tf32 false"
GPT = "--steps 12 --optimizer adamw --lr 1e-3 --eval-every 6 --new-tokens 4 --trackers none"
GPT += " --width 16 --layers 1" * DRY
MODELS = ["--batch-norm --rows 17", "--odd-parameters --micro-batch-size 3"]  # each with a short last batch
BUSY_UPDATES = f"{QUIET} --optimizer muon --micro-batch-size 8 --ema-decay 0.9"
PAIR = f"{EXACT} --rows 17 --momentum 0.9 --ema-decay 0.9 --clip-norm 1"
LAYOUTS = ["ddp", "zero", "fsdp", "ddp --cuda-graphs"]


@pytest.fixture(scope="module")
def card():
    with Devices(1, SIMULATED) as devices:
        yield devices


@pytest.fixture(scope="module")
def two_ranks():
    with Devices(2, SIMULATED) as devices:
        yield devices


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gpt(tmp_path):
    return f"{samples.text(tmp_path)} {GPT}"


def on_cards(**variables):
    """For a command, since pytest's own runs stay on the CPU."""
    return environment(ACCELERATE_USE_CPU="false", **variables)


def assert_near_fp32(mixed, exact):
    assert mixed["val/loss"] == pytest.approx(exact["val/loss"], rel=0.02 + 0.05 * mixed["train/skipped"])


# ---- Eager: kernels, streams and pinned memory ----


@pytest.mark.parametrize(("flags", "tolerance"), [("", TF32), (EXACT, 1e-5), ("--workers 2", TF32)])
def test_eager_result_is_plain_sgds(tmp_path, card, flags, tolerance):
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))
    allowed = card.call(allows_tf32, words(*toy("run", "--threads 1 --micro-batch-size 3", flags)), card.device)
    assert f"1 x {card.device.partition(':')[0]}" in Path("run/train.log").read_text()
    assert_close(weights("run"), expected, tolerance)
    assert allowed == [{flags != EXACT}]


def allows_tf32(runs, argv, device):
    """While the model runs."""
    seen = set()
    with register_module_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.allow_tf32)):
        trained(runs, argv, device)
    return seen


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_eager_gpt_in_mixed_precision(card, gpt, precision):
    mixed = card.run(gpt, "--out mixed --peak-tflops 100 --mixed-precision", precision)
    assert_near_fp32(mixed.summary, card.run(gpt, "--out exact").summary)
    assert "perf/mfu" in Path("mixed/history.csv").read_text()


def test_eager_wait_is_counted(tmp_path, card):
    """Or the tests that count none would show nothing."""
    code = "def run_batch(model, batch, cfg): batch[1].sum().item(); return toy_task.run_batch(model, batch, cfg)"
    assert [waits.total() for waits in card.run(*variant(tmp_path, code), QUIET).waits] == [1] * 5


@pytest.mark.parametrize("flags", ["", "--mixed-precision fp16"])
def test_eager_update_never_waits(card, gpt, flags):
    assert_never_waits(card.run(gpt, BUSY_UPDATES, flags))


BEHIND = """
def run_batch(model, batch, cfg):
    if batch[1].is_cuda:
        torch.cuda._sleep(50_000_000)  # cycles, before the batch is read
    return toy_task.run_batch(model, batch, cfg)
"""


@pytest.mark.parametrize("flags", ["", "--workers 2", "--cuda-graphs"])
def test_eager_host_may_run_far_ahead(tmp_path, card, flags):
    """Later batches are copied, and a checkpoint begun, while earlier ones still wait for their turn."""
    task = [*variant(tmp_path, BEHIND), QUIET, EXACT, "--steps 24 --momentum 0.9 --lr 0.01 --micro-batch-size 4"]
    run(*task, "--out cpu")
    for stop in ("--stop-at 16", ""):
        assert_never_waits(card.run(*task, flags, stop))
    assert_like_the_cpu("run", "cpu", FP32)


@not_dry
def test_eager_batches_come_from_pinned_memory_on_their_own_stream(card, gpt):
    card.run(gpt, QUIET, "--profile --out run")
    events = json.loads(Path("run/profile/rank0.json").read_text())["traceEvents"]
    kernels = {event["args"]["stream"] for event in events if event.get("cat") == "kernel"}
    copies = [event for event in events if event.get("cat") == "gpu_memcpy" and "HtoD" in event["name"]]
    assert kernels and copies and any(event["name"] == "forward" for event in events)
    assert all("Pinned" in copy["name"] for copy in copies), copies
    assert sum(copy["args"]["stream"] not in kernels for copy in copies) == 2 * 5  # inputs and targets, in five updates


def pinned_in_the_snapshot(runs, argv, device):
    with mock.patch.object(Saver, "write", autospec=True, side_effect=Saver.write) as write:
        trained(runs, argv, device)
    snapshot = write.call_args.args[0].snapshot
    return {local(value).is_pinned() for key, value in snapshot.items() if key.startswith("model/")}


def test_eager_snapshot_is_pinned(card):
    assert card.call(pinned_in_the_snapshot, words(*toy("run")), card.device) == [{not DRY}]


# ---- Graphs ----


@pytest.mark.parametrize("model", MODELS)
def test_graphs_give_the_cpus_result(card, model):
    run(*toy("cpu", model))
    assert card.run(*toy("run", model, EXACT, "--cuda-graphs")).replays > 14
    assert_like_the_cpu("run", "cpu", FP32)


def test_graphs_of_the_gpt_in_bf16(card, gpt):
    mixed = card.run(gpt, "--out mixed --mixed-precision bf16 --cuda-graphs")
    assert_near_fp32(mixed.summary, card.run(gpt, "--out exact").summary)
    assert_never_waits(card.run(gpt, BUSY_UPDATES, "--mixed-precision bf16 --cuda-graphs"))


def test_graphs_and_eager_runs_resume_bit_for_bit(gpt):
    with Devices(1, SIMULATED) as fresh:  # cuBLAS must be told before its first use
        for name, graphs in (("eager", ""), ("graphs", "--cuda-graphs")):
            for out in (name, f"{name}-broken --stop-at 5", f"{name}-broken"):
                fresh.run(gpt, "--dropout 0.1 --deterministic", graphs, "--out", out)
            assert_identical(name, f"{name}-broken")


RECURRENT = """
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.rnn = nn.{}(2, 6, num_layers=2, batch_first=True)
    return model
def run_batch(model, batch, cfg):
    x = batch[1] + model.rnn(batch[1].view(-1, 3, 2))[0][:, -1]
    return toy_task.run_batch(model, [batch[0], x, *batch[2:]], cfg)
def preview(model, batch, totals, cfg, meta):
    run_batch(model, batch, cfg)  # an eager call, between replays
    litter = [torch.full((2**n,), torch.nan, device=cfg.device) for n in range(12) for _ in range(64)]
    return dict(litter=str(len(litter)))
"""


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_graphs_keep_the_weights_of_cudnns_recurrent_layers(tmp_path, card, layer):
    """If they moved, a replay would read freed memory, which the preview fills with NaN."""
    task = [*variant(tmp_path, RECURRENT.format(layer)), EXACT, "--rows 16 --held-out 8 --steps 12 --ema-decay 0.9"]
    run(*task, "--out cpu")
    assert card.run(*task, "--cuda-graphs").graphs == 3  # of training, of the probe and of the optimizer
    assert_like_the_cpu("run", "cpu", FP32)


@pytest.mark.parametrize("task", TASKS)
def test_graphs_of_each_task(tmp_path, card, task):
    flags = [*task_flags(task, tmp_path), QUIET]
    eager, replayed = card.run(*flags, "--out eager"), card.run(*flags, "--out graphs --cuda-graphs")
    assert replayed.summary["val/loss"] == pytest.approx(eager.summary["val/loss"], rel=0.02)
    assert_never_waits(replayed)


@not_dry
@pytest.mark.parametrize("line", ["batch[2][batch[3]].sum()", "torch.ones(2).to(cfg.device)"])
def test_graphs_refuse_a_wait_in_one_line(tmp_path, line):
    code = f"def run_batch(model, batch, cfg):\n    {line}\n    return toy_task.run_batch(model, batch, cfg)"
    env = on_cards(PYTHONPATH=os.pathsep.join([str(ROOT / "tests"), os.getenv("PYTHONPATH", "")]))
    result = execute([sys.executable, TRAIN, *variant(tmp_path, code), "--cuda-graphs"], env=env)
    [error] = error_lines(result)
    assert f"task.py, line 4 (`{line}`)" in error and "Traceback" not in result.stderr


# ---- Two ranks ----


def backend_of(runs, argv, device):
    with mock.patch.object(dist, "init_process_group", side_effect=dist.init_process_group) as start:
        trained(runs, argv, device)
    return start.call_args.args[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_on_one_card_give_one_cpus_result_over_nccl(two_ranks, layout):
    run(*toy("cpu", PAIR))
    flags = words(*toy("run", PAIR, "--parallel", layout))
    backends = two_ranks.call(backend_of, [*flags, "--stop-at", "3"], two_ranks.device)
    assert backends == ["simulated" if DRY else "nccl"] * 2
    two_ranks.run(*flags)
    assert_like_the_cpu("run", "cpu", FP32)


def test_ranks_resume_bit_for_bit():
    with Devices(2, SIMULATED) as fresh:
        for number, layout in enumerate(LAYOUTS):
            for out, stop in ((f"whole-{number}", ""), (f"broken-{number}", "--stop-at 3"), (f"broken-{number}", "")):
                fresh.run(*toy(out, PAIR, "--deterministic --parallel", layout, stop))
            assert_identical(f"whole-{number}", f"broken-{number}")


@pytest.mark.parametrize("strategy", ["diloco --sync-every 3 --outer-precision int8", "sparta_diloco --sync-every 3"])
def test_ranks_run_a_strategy(two_ranks, strategy):
    flags = f"{EXACT} --lr 0.01 --steps 6 --strategy {strategy}"
    launch_many(2, [toy("cpu", flags)])
    two_ranks.run(*toy("run", flags))
    assert_close(weights("run"), weights("cpu"), TF32)  # int8 may round the other way


@not_dry
def test_ranks_that_share_a_card_openly_talk_over_gloo():
    run(*toy("cpu", PAIR))
    runs = [toy(layout, PAIR, "--parallel", layout) for layout in ("ddp", "zero")]
    result = launch_many(2, runs, entry="many_runs.py", env=on_cards(ACCELERATE_TORCH_DEVICE="cuda:0"))
    assert "they talk over gloo" in result.stdout
    for layout in ("ddp", "zero"):
        assert_like_the_cpu(layout, "cpu", FP32)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_ranks_on_two_cards_give_one_cpus_result():
    run(*toy("cpu", PAIR))
    runs = [toy(str(number), PAIR, "--parallel", layout) for number, layout in enumerate(LAYOUTS)]
    assert "gloo" not in launch_many(2, runs, entry="many_runs.py", env=on_cards()).stdout
    for number in range(len(LAYOUTS)):
        assert_like_the_cpu(str(number), "cpu", FP32)


# ---- Compiling ----


def compiled(runs, argv, device):
    from torch._dynamo.utils import counters

    torch.compiler.reset()  # or after a few runs torch would give up, and run eagerly
    counters.clear()
    real = torch.compile
    with mock.patch.object(
        torch, "compile", lambda function: real(function, backend="aot_eager" if DRY else "inductor")
    ):
        outcome = trained(runs, [*argv, "--compile"], device)
    assert counters["stats"]["unique_graphs"] > 0
    return outcome


@pytest.mark.parametrize("graphs", ["", "--cuda-graphs"])
@pytest.mark.parametrize("model", MODELS)
def test_compile_gives_the_cpus_result(card, model, graphs):
    run(*toy("cpu", model))
    card.call(compiled, words(*toy("run", model, EXACT, graphs)), card.device)
    assert_like_the_cpu("run", "cpu", FP32)


def test_compile_and_graphs_on_the_gpt_in_bf16(card, gpt):
    flags = f"{gpt} {BUSY_UPDATES} --dropout 0.1"
    [fast] = card.call(compiled, words(flags, "--mixed-precision bf16 --cuda-graphs --out fast"), card.device)
    assert_never_waits(fast)
    assert_near_fp32(fast.summary, card.run(flags, "--out exact").summary)
