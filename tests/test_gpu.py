"""`make test-gpu`: each GPU path against the eager result."""

import json
import warnings

import pytest
import reference
import torch
from helpers import assert_close, assert_identical, batches_of, curve, launch_many, run, toy, weights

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


def test_an_update_waits_for_the_gpu_once(tmp_path, monkeypatch):
    step, synchronize, waits = train.train_step, torch.cuda.synchronize, []

    def watched_step(state, passes):
        with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
            warnings.simplefilter("always")
            patch.setattr(
                torch.cuda, "synchronize", lambda: (warnings.warn("synchronizing", stacklevel=1), synchronize())
            )
            torch.cuda.set_sync_debug_mode("warn")
            totals = step(state, passes)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(warning.message) for warning in caught))
        return totals

    monkeypatch.setattr(train, "train_step", watched_step)
    run(GPT, "--optimizer muon --micro-batch-size 8 --ema-decay 0.9 --out", tmp_path)
    assert waits[1:] == [1] * 11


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
