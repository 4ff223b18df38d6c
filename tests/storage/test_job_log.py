"""What a job without a terminal can be followed by, and the bar of a long evaluation on one."""

import io
import re
import sys
import time
from types import SimpleNamespace

import pytest
import toy_task
from helpers import curve, run, summary, toy

from trueloop.base.clock import device_name
from trueloop.loading import batches
from trueloop.storage import history


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def an_hour_an_update(monkeypatch):
    """By the clock that the log reads."""
    add, hours = history.History.add, []
    monkeypatch.setattr(history.History, "add", lambda *arguments: hours.append(add(*arguments)))
    monkeypatch.setattr(history, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(hours)))
    return hours


def probes_in(printed):
    return [line for line in printed.splitlines() if line.startswith("step ")]


def times_in(line):
    """The updates an hour, and the hours spent and left."""
    rate, *times = re.search(r"\((\S+) updates/s, (\d+):(\d\d):\d\d spent, (\d+):(\d\d):\d\d left\)$", line).groups()
    spent, left = (round(int(hours) + int(minutes) / 60) for hours, minutes in (times[:2], times[2:]))
    return round(float(rate) * 3600, 1), spent, left


def test_the_first_line_gives_the_device_the_weights_the_batch_and_the_length(tmp_path, capsys):
    run(*toy(tmp_path, "--steps 1200 --stop-at 1"))
    first = capsys.readouterr().out.splitlines()[0]
    count = sum(weight.numel() for weight in toy_task.Model().parameters())
    assert f"1 x cpu ({device_name()})" in first and f"{count:,} weights, 1,200 updates of 8 rows" in first
    assert device_name() and first in (tmp_path / "train.log").read_text()


def test_a_probe_gives_its_scores_the_rate_and_the_time_spent_and_left(tmp_path, capsys, an_hour_an_update):
    run(*toy(tmp_path))
    printed, bars = capsys.readouterr()
    first, *later = probes_in(printed)
    assert re.fullmatch(r"step 0/7 .*\(0:00:\d\d spent\)", first)
    assert list(map(times_in, later)) == [(1, 3, 4), (1, 6, 1), (1, 7, 0)]
    assert later[0].startswith("step 3/7  train/loss ") and f"val/loss {curve(tmp_path, 'val/loss')[3]:.5g}" in later[0]
    assert not bars and probes_in((tmp_path / "train.log").read_text()) == [first, *later]


def test_the_duration_adds_up_over_all_starts(tmp_path, capsys, an_hour_an_update):
    assert run(*toy(tmp_path, "--stop-at 4"))["perf/duration_seconds"] == pytest.approx(4 * 3600, abs=300)
    an_hour_an_update.clear()
    capsys.readouterr()
    run(*toy(tmp_path))
    assert times_in(probes_in(capsys.readouterr().out)[0]) == (1, 6, 1)
    duration = summary(tmp_path)["perf/duration_seconds"]
    assert duration == pytest.approx(7 * 3600, abs=300) and run(*toy(tmp_path))["perf/duration_seconds"] == duration


@pytest.mark.parametrize(
    ("stream", "delay", "shown"), [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)]
)
def test_only_a_long_evaluation_on_a_terminal_shows_a_bar(tmp_path, monkeypatch, stream, delay, shown):
    run(*toy(tmp_path, "--steps 1 --held-out 20"))
    monkeypatch.setattr(batches, "SECONDS_BEFORE_BAR", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    run("--out", tmp_path, "--evaluate")
    assert set(re.findall(r"(\w+): +0%.*?0/(\d)", sys.stderr.getvalue())) == (
        {("val", "3"), ("test", "3")} if shown else set()
    )
