"""What a run reports: history.csv, TensorBoard, W&B, the profile and the terminal."""

import csv
import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import toy_task
from helpers import TRAIN, assert_close, curve, history, run, summary, toy, weights, words
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._dynamo.utils import counters

GPT = "--width 16 --layers 1 --heads 2 --steps 4 --val-fraction 0.001 --test-fraction 0.001"


def test_tensorboard_holds_the_csv_the_settings_and_samples(tmp_path):
    run(GPT, "--peak-tflops 1 --eval-every 1 --out", tmp_path)
    with (tmp_path / "history.csv").open() as file:
        rows = {(int(row["step"]), row["name"]): float(row["value"]) for row in csv.DictReader(file)}
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    shown = {(event.step, name): event.value for name in board.Tags()["scalars"] for event in board.Scalars(name)}
    assert shown == pytest.approx(rows, rel=1e-6)
    assert set(board.Tags()["tensors"]) == {f"{name}/text_summary" for name in ("settings", "sample", "best/sample")}
    expected = {f"train/{name}" for name in ("loss", "lr", "grad_norm", "epoch", "rows", "count", "skipped")}
    expected |= {f"perf/{name}_seconds" for name in ("data", "train", "eval", "save")}
    expected |= {"perf/rows_per_second", "perf/count_per_second", "perf/peak_memory_mb", "perf/mfu"}
    assert {name for step, name in rows if step == 4 and name[:3] not in ("val", "tes")} == expected
    flops_a_token = 6 * (12 * 16 * 16 + 256 * 16) + 12 * 16 * 64  # the matrices, and attention
    assert rows[4, "perf/mfu"] == pytest.approx(rows[4, "perf/rows_per_second"] * 64 * flops_a_token / 1e12)


def test_a_log_row_pools_the_updates_since_the_last(tmp_path):
    run(*toy(tmp_path / "each", "--steps 6"))
    result = run(*toy(tmp_path / "third", "--steps 6 --log-every 3"))
    losses, counts = curve(tmp_path / "each", "train/loss"), {0: 0} | curve(tmp_path / "each", "train/count")
    pooled = sum(losses[step] * (counts[step] - counts[step - 1]) for step in (4, 5, 6)) / (counts[6] - counts[3])
    assert curve(tmp_path / "third", "train/loss")[6] == pytest.approx(pooled)
    assert curve(tmp_path / "third", "train/rows") == {3: 21, 6: 42}
    assert curve(tmp_path / "third", "train/epoch") == {3: 1, 6: 2}
    assert result["train/count"] == 2 * sum(int(row[3].sum()) for row in toy_task.make_rows(21, 1))
    assert result == summary(tmp_path / "third") and result["parameters"] == 950


def test_a_terminal_gets_one_bar_with_loss_rate_and_time_left(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [sys.executable, TRAIN, *words(*toy(tmp_path))]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True, timeout=120)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while piece := os.read(ours, 4096):
            shown += piece
    assert shown.count(b"\n") == 1
    assert all(part in shown.decode().strip().split("\r")[-1] for part in ("7/7", "<00:00", "loss=", "lr=0.05"))


def test_the_profile_has_named_ranges_and_changes_nothing(tmp_path):
    run(*toy(tmp_path / "plain", "--steps 12"))
    run(*toy(tmp_path / "traced", "--steps 12 --profile"))
    names = [event["name"] for event in json.loads((tmp_path / "traced/profile/rank0.json").read_text())["traceEvents"]]
    assert names.count("data") == names.count("optimizer") == 5 and {"train", "forward", "eval"} <= set(names)
    assert history(tmp_path / "plain") == history(tmp_path / "traced")


def test_compile_gives_the_eager_result(tmp_path):
    run(*toy(tmp_path / "eager", "--rows 16 --held-out 8 --splits train"))
    train_flags = toy(tmp_path / "compiled", "--rows 16 --held-out 8 --splits train --compile")
    run(*train_flags)
    assert counters["stats"]["unique_graphs"] > 0
    assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "eager"))


def test_wandb_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    seen, finish = [], wandb.Run.finish

    def noting_finish(remote, **options):
        seen.append((remote.id, remote.project, remote.name, remote.tags, dict(remote.summary)))
        finish(remote, **options)

    monkeypatch.setattr(wandb.Run, "finish", noting_finish)
    flags = "--trackers wandb --wandb-project p --wandb-name n --wandb-tags a b --wandb-upload --probe-rows 3"
    run(*toy(tmp_path, flags, "--stop-at 3"))
    result = run(*toy(tmp_path, flags))
    wandb.teardown()
    assert seen[0][:4] == seen[1][:4] == (seen[0][0], "p", "n", ("a", "b"))
    assert seen[1][4]["val/loss"] == result["val/loss"] != curve(tmp_path, "val/loss")[7]
    records = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-*/*.wandb"))
    assert b"train/grad_norm" in records and b"model.safetensors" in records
    assert not (tmp_path / "tensorboard").exists()
