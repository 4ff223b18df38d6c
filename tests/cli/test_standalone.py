"""standalone.py, which `trueloop init --single-file` writes, against train.py."""

import csv

import pytest
import torch
from helpers import ROOT, assert_close, error_lines, on_ranks, run, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

STANDALONE = ROOT / "standalone.py"
SAME = "--steps 9 --batch-size 7 --optimizer sgd --lr 0.3 --warmup-steps 2 --weight-decay 0 --clip-norm 0.5"
SAME += " --context 8 --layers 1 --width 8 --heads 2 --eval-every 3 --log-every 1 --data sums.txt"
AS_A_TASK = f"""
import runpy
from dataclasses import make_dataclass

alone = runpy.run_path({str(STANDALONE)!r})
Options = make_dataclass("Options", [(name, int, 0) for name in ("context", "layers", "width", "heads")])

def load_data(cfg): return alone["load_data"](cfg), {{}}
def build_model(cfg, meta): return alone["build_model"](cfg)
def run_batch(model, batch, cfg): return dict(loss=alone["run_batch"](model, batch))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    (folder / "sums.txt").write_text("".join(f"{n} times two is {2 * n}.\n" for n in range(14)))
    for processes, flags in ((1, "--out whole"), (1, "--out broken --stop-at 4"), (1, "--out broken")):
        assert alone(folder, processes, flags).returncode == 0
    return folder


def alone(folder, processes, flags):
    return on_ranks(processes, STANDALONE, SAME, flags, cwd=folder)


def last_weights(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)["model"]


def test_it_is_short_and_the_readme_links_to_it():
    assert len(STANDALONE.read_text().splitlines()) <= 300
    assert "(standalone.py)" in (ROOT / "README.md").read_text()


def test_it_gives_the_weights_of_train_py_on_one_process_and_on_two(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "task.py").write_text(AS_A_TASK)
    run(SAME, "--task task.py --momentum 0 --trackers none --out full")
    assert_close(last_weights(folder / "whole"), weights(folder / "full"), 1e-6)
    assert_close(torch.load(folder / "whole/best.pt"), weights(folder / "full", "best"), 1e-6)
    for stop in ("--stop-at 5", ""):
        result = alone(folder, 2, f"--out two --gradient-accumulation-steps 3 {stop}")
        assert result.returncode == 0 and result.stdout.count("stands at step") == 1, result.stderr
    assert_close(last_weights(folder / "two"), weights(folder / "full"), 1e-6)


def test_a_resume_is_bit_identical(folder):
    assert_close(last_weights(folder / "broken"), last_weights(folder / "whole"), 0)
    assert (folder / "broken/history.csv").read_text() == (folder / "whole/history.csv").read_text()
    with (folder / "broken/history.csv").open() as file:
        logged = [float(row["value"]) for row in csv.DictReader(file) if row["name"] == "train/loss"]
    board = EventAccumulator(str(folder / "broken/tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(logged) and len(logged) == 9


def test_bf16_rounds_and_no_more(folder):
    assert alone(folder, 1, "--out bf16 --mixed-precision bf16").returncode == 0
    narrow, whole = last_weights(folder / "bf16"), last_weights(folder / "whole")
    assert 1e-6 < max((narrow[name] - whole[name]).abs().max() for name in whole) < 2e-2


@pytest.mark.parametrize(("flags", "named"), [("--lr 0.1", "--lr 0.3, not 0.1"), (f"--data {STANDALONE}", "--data")])
def test_a_folder_of_other_settings_is_refused(folder, flags, named):
    before = (folder / "whole/checkpoint.pt").read_bytes()
    result = alone(folder, 1, f"--out whole {flags}")
    assert result.returncode == 1 and named in error_lines(result)[0]
    assert (folder / "whole/checkpoint.pt").read_bytes() == before
