"""`make test-gpu`: each GPU path against the eager result."""

import json
import shutil
import sys
import warnings

import graphs
import pytest
import reference
import torch
from helpers import (
    TOY,
    TRAIN,
    assert_close,
    assert_identical,
    batches_of,
    curve,
    environment,
    error_lines,
    execute,
    launch_many,
    run,
    toy,
    weights,
)

import train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
TF32 = 2e-3
GPT = "--steps 12 --optimizer adamw --lr 1e-3 --val-fraction 0.002 --test-fraction 0.002 --eval-every 6"


def test_eager_with_tf32_matches_the_reference(tmp_path):
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))
    run(*toy(tmp_path, "--micro-batch-size 3"))
    assert "1 x cuda" in (tmp_path / "train.log").read_text() and torch.backends.cuda.matmul.allow_tf32
    assert_close(weights(tmp_path), expected, TF32)


@pytest.mark.parametrize("flags", ["--compile", "--cuda-graphs", "--compile --cuda-graphs", "--workers 2"])
@pytest.mark.parametrize("model", ["--batch-norm --rows 17", "--odd-parameters --micro-batch-size 3"])
def test_against_eager_with_a_short_last_batch(tmp_path, flags, model):
    run(*toy(tmp_path / "eager", model))
    run(*toy(tmp_path / "fast", model, flags))
    assert_close(weights(tmp_path / "fast"), weights(tmp_path / "eager"), TF32)
    assert curve(tmp_path / "fast", "val/loss") == pytest.approx(curve(tmp_path / "eager", "val/loss"), abs=TF32)


@pytest.mark.parametrize("flags", ["bf16", "fp16", "bf16 --cuda-graphs", "bf16 --compile --cuda-graphs"])
def test_the_gpt_in_mixed_precision(tmp_path, flags):
    eager = run(GPT, "--out", tmp_path / "eager")
    mixed = run(GPT, "--out", tmp_path / "mixed", "--peak-tflops 100 --mixed-precision", flags)
    assert mixed["val/loss"] == pytest.approx(eager["val/loss"], rel=0.02 + 0.05 * mixed["train/skipped"])
    assert "perf/mfu" in (tmp_path / "mixed/history.csv").read_text()


@pytest.mark.parametrize("flags", ["", "--cuda-graphs"])
def test_a_deterministic_resume_is_bit_identical(tmp_path, flags):
    flags += f" {GPT} --dropout 0.1 --deterministic --out"
    run(flags, tmp_path / "whole")
    run(flags, tmp_path / "broken", "--stop-at 5")
    run(flags, tmp_path / "broken")
    torch.use_deterministic_algorithms(False)
    assert_identical(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("flags", ["", "--cuda-graphs", "--compile --cuda-graphs", "--mixed-precision fp16"])
def test_between_log_lines_the_host_never_waits(tmp_path, monkeypatch, flags):
    step, waits = train.train_step, []

    def watched_step(state, passes):
        with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
            warnings.simplefilter("always")
            if waits:  # the first update records and compiles
                patch.setattr(torch.cuda, "synchronize", lambda *_: warnings.warn("synchronizing", stacklevel=1))
            torch.cuda.set_sync_debug_mode("warn" if waits else "default")
            step(state, passes)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(warning.message) for warning in caught))

    monkeypatch.setattr(train, "train_step", watched_step)
    run(GPT, "--optimizer muon --micro-batch-size 8 --ema-decay 0.9 --out", tmp_path, flags)
    assert waits[1:] == [0] * 11


@pytest.mark.parametrize("task", graphs.TASKS)
def test_every_task_under_graphs(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    flags = graphs.task_flags(task, tmp_path)
    eager, replayed = run(*flags, "--out eager"), run(*flags, "--out graphs --cuda-graphs")
    assert replayed["val/loss"] == pytest.approx(eager["val/loss"], rel=0.02)


def test_a_task_that_cannot_be_recorded_gets_one_line(tmp_path):
    body = "return dict(loss=((model(batch[1]) - batch[2])[batch[3]].square().sum(), batch[3].sum()))"
    shutil.copy(TOY, tmp_path)
    (tmp_path / "task.py").write_text(f"from toy_task import *\ndef run_batch(model, batch, cfg):\n    {body}")
    result = execute([sys.executable, TRAIN, "--task", "task.py", "--cuda-graphs"], cwd=tmp_path)
    [line] = error_lines(result)
    assert "task.py, line 3" in line and "Traceback" not in result.stderr


def test_tf32_can_be_turned_off(tmp_path):
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))
    run(*toy(tmp_path, "--tf32 false"))
    assert_close(weights(tmp_path), expected, 1e-5)


def test_two_nccl_ranks_on_one_card(tmp_path):
    layouts = {"ddp": "ddp", "zero": "zero", "fsdp": "fsdp", "graphs": "ddp --cuda-graphs"}
    flags, runs = "--rows 17 --momentum 0.9 --ema-decay 0.9 --deterministic", []
    for name, layout in layouts.items():
        runs.append(toy(tmp_path / name, flags, "--parallel", layout))
        runs += [toy(tmp_path / f"{name}-broken", flags, "--parallel", layout, stop) for stop in ("--stop-at 3", "")]
    assert "gloo" not in launch_many(2, runs, "one_card.py").stdout
    run(*toy(tmp_path / "one", flags.removesuffix("--deterministic")))
    for name in layouts:
        assert_close(weights(tmp_path / name), weights(tmp_path / "one"), TF32)
        assert_identical(tmp_path / name, tmp_path / f"{name}-broken")


def test_two_processes_share_one_card_over_gloo(tmp_path):
    result = launch_many(2, [toy(tmp_path / "two")], env=environment(CUDA_VISIBLE_DEVICES=0))
    assert "they talk over gloo" in result.stdout
    run(*toy(tmp_path / "one"))
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), TF32)


def test_the_profile_shows_kernels(tmp_path):
    run(GPT, "--profile --out", tmp_path)
    events = json.loads((tmp_path / "profile/rank0.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events) and any(event["name"] == "forward" for event in events)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_match_one(tmp_path):
    layouts, flags = ["ddp", "zero", "fsdp", "ddp --cuda-graphs"], "--rows 17 --momentum 0.9 --ema-decay 0.9"
    launch_many(2, [toy(tmp_path / str(n), flags, "--parallel", layout) for n, layout in enumerate(layouts)])
    run(*toy(tmp_path / "one", flags))
    for number in range(len(layouts)):
        assert_close(weights(tmp_path / str(number)), weights(tmp_path / "one"), TF32)
