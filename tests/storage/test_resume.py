"""Checkpoints and the run folder, on one process."""

import errno
import json
import os
import shutil
import threading
from collections import Counter
from types import SimpleNamespace

import filelock
import pytest
import safetensors.torch
import torch.distributed.checkpoint as dcp
from helpers import assert_close, assert_identical, checkpoints, curve, history, run, summary, toy, untimed, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trueloop import Optimizer
from trueloop.storage import saver as checkpoint_files

NOISY = "--noise --batch-norm --optimizer adamw --momentum 0.9 --ema-decay 0.9 --schedule cosine --log-every 2"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run(*toy(out, NOISY))
    return out


def files_of(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.suffix != ".log"}


@pytest.mark.parametrize("stops", [[0], [3], [4], [1, 5], [4, 4]])  # an epoch has three updates
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_is_bit_identical(tmp_path, unbroken, stops, workers):
    for stop in stops:
        result = run(*toy(tmp_path, NOISY, f"--stop-at {stop} --workers {workers}"))
        assert (result["status"], result["step"], checkpoints(tmp_path)[-1]) == ("stopped", stop, stop)
    assert untimed(run(*toy(tmp_path, NOISY, f"--workers {workers}"))) == untimed(summary(unbroken))
    assert_identical(tmp_path, unbroken)


def test_a_finished_run_prints_its_result_and_trains_no_more(tmp_path, capsys):
    first = run(*toy(tmp_path))
    before = files_of(tmp_path)
    capsys.readouterr()
    assert run(*toy(tmp_path, "--fail step")) == first
    assert "val/loss" in capsys.readouterr().out and files_of(tmp_path) == before


def test_a_longer_run_extends_it(tmp_path):
    run(*toy(tmp_path / "extended", "--steps 6"))
    run(*toy(tmp_path / "extended", "--epochs 3"))
    run(*toy(tmp_path / "long", "--steps 9"))
    assert_identical(tmp_path / "extended", tmp_path / "long")


@pytest.mark.parametrize(
    ("flags", "named"),
    [("--lr 0.2", "--lr 0.05, not 0.2"), ("--steps 5", "--steps"), ("--noise", "--noise"), ("--seed 1", "--seed")],
)
def test_a_changed_setting_is_refused_by_name(tmp_path, flags, named):
    run(*toy(tmp_path, "--stop-at 4"))
    before = files_of(tmp_path)
    with pytest.raises(ValueError, match=named):
        run(*toy(tmp_path, flags))
    assert files_of(tmp_path) == before


def test_probe_flags_are_fixed_only_when_they_shape_the_result(tmp_path):
    run(*toy(tmp_path / "free", "--stop-at 4"))
    assert run(*toy(tmp_path / "free", "--eval-every 2"))["status"] == "finished"
    run(*toy(tmp_path / "patient", "--stop-at 4 --patience 5"))
    with pytest.raises(ValueError, match="--eval-every"):
        run(*toy(tmp_path / "patient", "--eval-every 2 --patience 5"))


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.txt").write_text("one")
    run(*toy(tmp_path / "run", "--stop-at 2 --data", tmp_path / "a.txt"))
    (tmp_path / "a.txt").write_text("two")
    with pytest.raises(ValueError, match="data changed"):
        run(*toy(tmp_path / "run", "--data", tmp_path / "a.txt"))
    assert run(*toy(tmp_path / "run", "--data", tmp_path / "b.txt"))["status"] == "finished"


def test_a_folder_in_use_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="another run is using"):
        run(*toy(tmp_path))


def test_someone_elses_best_folder_is_not_overwritten(tmp_path):
    (tmp_path / "best").mkdir()
    with pytest.raises(ValueError, match="not a run folder"):
        run(*toy(tmp_path))


def test_a_newer_format_is_refused(tmp_path):
    run(*toy(tmp_path, "--stop-at 1"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": config["format_version"] + 1}))
    with pytest.raises(ValueError, match="unknown format"):
        run(*toy(tmp_path))


def test_after_a_kill_each_step_is_logged_once(tmp_path, unbroken):
    run(*toy(tmp_path, NOISY, "--stop-at 6 --checkpoint-every 3 --trackers tensorboard"))
    shutil.move(tmp_path / "checkpoints/step-00000006", tmp_path / "checkpoints/.step-00000006.draft")
    with (tmp_path / "history.csv").open("a") as file:
        file.write("7,train/lo")
    run(*toy(tmp_path, NOISY, "--trackers tensorboard"))
    assert_identical(tmp_path, unbroken)
    assert not list(tmp_path.rglob("*.draft"))
    assert max(Counter(row[:2] for row in history(tmp_path)).values()) == 1
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("train/loss", "val/loss"):
        assert [event.step for event in board.Scalars(name)] == list(curve(tmp_path, name))


@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_checkpoint_is_passed_over(tmp_path, unbroken, capsys, pattern, share):
    run(*toy(tmp_path, NOISY, "--stop-at 4 --checkpoint-every 2"))
    [path] = (tmp_path / "checkpoints/step-00000004").glob(pattern)
    os.truncate(path, int(path.stat().st_size * share))
    run(*toy(tmp_path, NOISY, "--checkpoint-every 2"))
    assert "step-00000004 is damaged" in capsys.readouterr().out
    assert_identical(tmp_path, unbroken)


def test_a_start_from_before_the_best_weights_does_not_overwrite_them(tmp_path):
    run(*toy(tmp_path, "--stop-at 6"))
    best = weights(tmp_path, "best")
    shutil.rmtree(tmp_path / "checkpoints")  # as after a kill before the first checkpoint
    run(*toy(tmp_path, "--stop-at 3"))
    assert_close(weights(tmp_path, "best"), best, 0)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(tmp_path):
    run(*toy(tmp_path, "--stop-at 4"))
    for index in (tmp_path / "checkpoints/step-00000004").glob(".metadata*"):
        index.unlink()
    before = files_of(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        run(*toy(tmp_path))
    assert files_of(tmp_path) == before


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("target", "name", "stand_in", "path"),
    [
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=100), "step-00000005"),
        (dcp.FileSystemWriter, "finish", no_space, "step-00000005"),
        (safetensors.torch, "save_file", no_space, "best/model.safetensors"),
    ],
)
def test_a_full_disk_names_the_path_and_loses_nothing(tmp_path, unbroken, monkeypatch, target, name, stand_in, path):
    run(*toy(tmp_path, NOISY, "--stop-at 2"))
    with monkeypatch.context() as patch, pytest.raises((OSError, ValueError), match=path):
        patch.setattr(target, name, stand_in)
        run(*toy(tmp_path, NOISY, "--checkpoint-every 5 --keep 1"))
    assert weights(tmp_path, "best") and len(checkpoints(tmp_path)) == 1
    run(*toy(tmp_path, NOISY))
    assert_identical(tmp_path, unbroken)


def test_a_background_save_holds_the_state_of_its_own_step(tmp_path, unbroken, monkeypatch):
    write, step, moved_on = checkpoint_files.write_checkpoint, Optimizer.step, threading.Event()
    written = []

    def late_write(folder, *more):
        assert moved_on.wait(30), "training waited for the writer"
        write(folder, *more)
        written.append(folder.name)

    def noting_step(optimizer):
        step(optimizer)
        if optimizer.steps == 5:
            moved_on.set()

    monkeypatch.setattr(checkpoint_files, "write_checkpoint", late_write)
    monkeypatch.setattr(Optimizer, "step", noting_step)
    run(*toy(tmp_path, NOISY, "--keep-steps 2 --stop-at 6"))
    assert written == ["step-00000002", "step-00000006"]
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    run(*toy(tmp_path, NOISY))
    assert_identical(tmp_path, unbroken)


def test_keep_removes_old_checkpoints_and_nothing_else(tmp_path):
    mine = [tmp_path / "checkpoints/notes.txt", tmp_path / "checkpoints/step-1/mine", tmp_path / "notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    run(*toy(tmp_path, "--steps 12 --checkpoint-every 1 --keep 1 --keep-steps 3,9 --stop-at 10"))
    run(*toy(tmp_path, "--steps 12 --checkpoint-every 1 --keep 1"))
    assert checkpoints(tmp_path) == [1, 3, 9, 12]
    assert all(path.read_text() == "mine" for path in mine) and weights(tmp_path, "best")


def test_checkpoints_by_the_clock(tmp_path):
    run(*toy(tmp_path / "off", "--checkpoint-every 0"))
    run(*toy(tmp_path / "timed", "--checkpoint-every 0 --checkpoint-minutes 1e-9 --keep 9"))
    assert checkpoints(tmp_path / "off") == [] and checkpoints(tmp_path / "timed") == list(range(1, 8))
    with pytest.raises(ValueError, match="no checkpoint to extend"):
        run(*toy(tmp_path / "off", "--steps 9"))


@pytest.mark.parametrize("stream", ["generator", "one-shot"])
def test_a_stream_resumed_twice(tmp_path, stream):
    flags = f"--stream {stream} --rows 60 --noise"
    run(*toy(tmp_path / "whole", flags))
    for stop in ("--stop-at 2", "--stop-at 5", ""):
        run(*toy(tmp_path / "broken", flags, stop))
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert curve(tmp_path / "whole", "train/number") == {step + 1: 8 * step + 3.5 for step in range(7)}


def test_auto_micro_batches_with_workers_resume_at_their_size(tmp_path):
    flags = "--micro-batch-size auto --most-rows 2 --workers 1 --noise"
    run(*toy(tmp_path / "broken", flags, "--stop-at 4"))
    run(*toy(tmp_path / "broken", flags, "--most-rows 0"))
    run(*toy(tmp_path / "fixed", "--noise --micro-batch-size 2"))
    assert_close(weights(tmp_path / "broken"), weights(tmp_path / "fixed"), 0)
