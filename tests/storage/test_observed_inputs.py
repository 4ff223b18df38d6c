"""A run's inputs are told by what it reads and writes, whatever its settings are called."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, forget_other_projects, launch_many, run

TASK = """
import os, time
from dataclasses import dataclass
import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn
DEFAULTS = dict(steps=4, batch_size=10, eval_every=2, checkpoint_every=2, trackers=["none"], lr=0.02)
@dataclass
class Options:
    log_file: str = ""
    notes: str = ""
    place: str = ""
class Lazy(list):
    def __getitem__(self, row):
        return torch.ones(1), torch.tensor([float(open(super().__getitem__(row)).read())])
def load_data(cfg):
    {load}
    rows = y if isinstance(y, Lazy) else [(torch.ones(1), torch.tensor([float(each)])) for each in y]
    return dict(train=rows, val=[rows[0], rows[1], rows[2]]), dict()
def build_model(cfg, meta):
    return nn.Linear(1, 1)
def run_batch(model, batch, cfg):
    {step}
    return dict(loss=((model(batch[0]) - batch[1]).square().sum(), len(batch[1])))
{more}
"""
FIXED = "y = np.loadtxt('store/marks.txt')"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("store").mkdir()
    write_marks(1)


def write_marks(middle, path="store/marks.txt"):
    Path(path).write_text("1\n" * 10 + f"{middle}\n" * 10 + "1\n" * 10)


def command(load, flags="", step="", more=""):
    Path("mine.py").write_text(TASK.format(load=load, step=step, more=more))
    return f"--task mine.py --out run {flags}"


def recorded():
    config = json.loads(Path("run/config.json").read_text())
    return {*config["inputs"], *config["files_read"]}


@pytest.mark.parametrize(
    ("load", "flags", "name"),
    [
        (FIXED, "", "store/marks.txt"),
        ("y = open(cfg.log_file)", "--log-file store/marks.txt", "log_file"),
        ("y = open(cfg.place + '/marks.txt')", "--place store", "place"),
    ],
)
def test_a_file_that_is_read_is_an_input(load, flags, name):
    same = command(load, flags)
    run(same)
    assert recorded() == {name}
    write_marks(5)
    for again in (same, "--out run --evaluate"):
        with pytest.raises(ValueError, match="changed"):
            run(again)
    write_marks(1)
    assert run(same)["status"] == "finished"


def test_a_folder_is_an_input_if_rows_are_read_there_later_or_in_c():
    for row in range(30):
        Path(f"store/{row}").write_text("1")
    run(command("y = Lazy(f'{cfg.place}/{row}' for row in range(30))", "--place store"))
    assert recorded() == {"place"}
    Path("tensors").mkdir()
    shutil.copy("run/best/model.safetensors", "tensors/y.safetensors")
    run(command("y = load_file(cfg.place + '/y.safetensors')['bias'].repeat(30)", "--place tensors --restart"))
    assert recorded() == {"place"}


def test_a_folder_that_is_first_read_in_training_becomes_an_input():
    run(command("y = [1] * 30", "--place store", step="cfg.step == 1 and open(cfg.place + '/marks.txt').close()"))
    assert recorded() == {"place"}


def test_a_folder_that_is_only_named_is_none():
    shutil.copytree("store", "species")
    run(command("y = open(cfg.data)", "--data store/marks.txt --place store --notes species"))
    assert recorded() == {"data"}


def test_a_file_that_no_setting_names_is_watched_in_mid_run():
    with pytest.raises(ValueError, match=r"store/marks\.txt changed while"):
        run(command(FIXED, step="if cfg.step == 1: open('store/marks.txt', 'w').write('2')"))


def test_a_cache_stands_in_for_its_source_which_is_still_watched():
    load = "os.path.exists('y.pt') or torch.save(torch.tensor(np.loadtxt('store/marks.txt')), 'y.pt')"
    same = command(f"{load}; y = torch.load('y.pt')")
    run(same, "--stop-at 1")
    run(same, "--stop-at 2")
    write_marks(5)
    with pytest.raises(ValueError, match=r"marks\.txt"):
        run(same)


@pytest.mark.parametrize(
    "writing",
    [
        {"load": "y = open(cfg.data + '/marks.txt'); print(time.time(), file=open(cfg.notes, 'w'))"},
        {"step": "print(time.time(), file=open(cfg.notes, 'a'))"},
        {"step": "open(f'store/{time.time()}.txt', 'w').close()"},
        {"step": "torch.save(time.time(), cfg.log_file)"},
        {"more": "def export(model, folder, cfg, meta): torch.save(time.time(), 'kept.txt')"},
    ],
)
def test_what_the_run_writes_is_no_input(writing):
    for name in ("store/notes.txt", "old.txt", "kept.txt"):
        Path(name).write_text("of an earlier run")
    flags = "--data store --notes store/notes.txt --log-file old.txt --place kept.txt"
    same = command(**{"load": "y = open(cfg.data + '/marks.txt')", "flags": flags} | writing)
    run(same, "--stop-at 2")
    summary = run(same)
    assert run(same) == summary
    assert run("--out run --evaluate")["val/loss"] == summary["val/loss"]


def test_what_another_process_alone_reads_is_an_input():
    write_marks(1, "second.txt")
    load = "y = np.loadtxt('second.txt' if cfg.rank else 'store/marks.txt')"
    launch_many(2, [[command(load)]], cwd=Path.cwd())
    assert recorded() == {"store/marks.txt", "second.txt"}


def test_a_run_of_format_3_keeps_its_inputs_and_no_longer_stores_its_password(tmp_path_factory):
    forget_other_projects(tmp_path_factory)
    stored = json.loads((ROOT / "tests/format-3/runs.json").read_text())["private"]
    shutil.copytree(ROOT / "tests/format-3", ".", dirs_exist_ok=True)
    Path("stopped", stored["folder"]).rename("run")
    before = json.loads(Path("run/config.json").read_text())
    run(stored["flags"].replace("hunter22", "another-one"), "--out run")
    after = json.loads(Path("run/config.json").read_text())
    assert (after["inputs"], after["data"]) == (before["inputs"], before["data"])
    assert "opensesame" not in json.dumps(after)
