"""The sweeps and the study in examples/."""

import csv
import glob
import io
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TOY, TRAIN, execute, run, summary, with_trueloop

from trueloop.compare import compare_command

EXAMPLES = ROOT / "examples"
NOTING = 'set -f; python() { echo python "$@"; }; trueloop() { echo trueloop "$@"; }\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(TOY.read_text() + 'DEFAULTS |= {"steps": 2, "checkpoint_every": 0, "threads": 1}')


def stage(heading):
    """One part of study.sh, with its comments."""
    return (EXAMPLES / "study.sh").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def follow(script, more="", **variables):
    """Bash expands the script, and its commands run in this process, with `more` flags for train.py."""
    command = ["bash", "-c", NOTING + script, "script", "mine.py"]
    noted = subprocess.check_output(command, text=True, env=with_trueloop(**variables))
    for program, name, *words in map(str.split, noted.splitlines()):
        assert (program, name) in (("python", "train.py"), ("trueloop", "compare"))
        if program == "python":
            run(*words, more)
        else:
            compare_command([each for word in words for each in sorted(glob.glob(word)) or [word]])


def run_example(name):
    """As a program whose argument is the task. Returns its names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, "mine.py"])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def table_of(pattern, capsys):
    capsys.readouterr()
    compare_command([*glob.glob(pattern), "--csv"])
    printed, warned = capsys.readouterr()
    assert not warned
    return list(csv.DictReader(io.StringIO(printed)))


def test_the_grid(capsys):
    run_example("grid.py")
    found = {(row["lr"], row["batch_size"], row["runs"]) for row in table_of("runs/mine-*", capsys)}
    assert found == {(lr, size, "3") for lr in ("0.001", "0.01") for size in ("16", "64")}
    follow(re.search(r"^trueloop compare .*", (ROOT / "docs/after-training.md").read_text(), re.MULTILINE)[0])
    assert len(capsys.readouterr().out.split("\n\n")[1].splitlines()) == 1 + 4


def test_a_stopped_run_ends_a_recipe():
    with Path("mine.py").open("a") as task:
        task.write('\nDEFAULTS["stop_at"] = 1')
    run_example("grid.py")
    with pytest.raises(KeyboardInterrupt):
        run_example("optuna_search.py")
    assert [summary(folder)["status"] for folder in Path("runs").iterdir()] == ["stopped"] * 2


def test_the_slurm_array(capsys):
    script = (EXAMPLES / "sweep.sbatch").read_text()
    first, last = map(int, re.search(r"--array=(\d+)-(\d+)", script).groups())
    for job in range(first, last):
        follow(script, SLURM_ARRAY_TASK_ID=job)
    shutil.copy(TRAIN, "train.py")
    Path("sweep.sbatch").write_text(script)
    variables = with_trueloop(SLURM_ARRAY_TASK_ID=last, SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_LOCALID=0)
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    result = execute(["bash", "sweep.sbatch", "mine.py"], env=variables)
    assert result.returncode == 0, result.stderr
    found = sorted((row["lr"], row["seed"]) for row in table_of("runs/array/*", capsys))
    assert found == [(lr, "0..1") for lr in ("0.001", "0.003", "0.01")]


def test_optuna_finds_the_run_that_compare_puts_first_and_a_second_start_trains_nothing(capsys):
    search = runpy.run_path(str(EXAMPLES / "optuna_search.py"))["search"]
    study = search("mine.py")
    table = table_of("runs/*", capsys)
    assert len(table) == len(study.trials) == 15
    assert {name: float(table[0][name]) for name in study.best_params} == study.best_params
    assert search("mine.py").best_value == float(table[0]["val/loss"])
    assert capsys.readouterr().out.count("this run is already over") == 15


def test_the_study(capsys):
    noise = np.random.default_rng(0)
    income, coast = noise.uniform(1, 9, 200).round(3), noise.choice(["NEAR BAY", "INLAND"], 200)
    value = 40_000 * income + 50_000 * (coast == "NEAR BAY") + noise.normal(0, 5_000, 200)
    districts = pd.DataFrame({"median_income": income, "ocean_proximity": coast, "median_house_value": value.round()})
    districts.to_csv("housing.csv", index=False)
    small = "--width 16 --layers 1 --members 1 --eval-every 30 --log-every 30 --checkpoint-every 0 --trackers none"
    follow(stage("Train"), small)
    table = table_of("runs/housing/*", capsys)
    assert [(row["fold"], row["runs"]) for row in table] == [("0..4", "5")] * 3

    follow(stage("Choose on validation"))
    printed = capsys.readouterr().out
    heading, winner, *_ = printed.split("\n\n")[1].splitlines()
    assert heading.split() == re.search(r"# +(--lr .*)", stage("Choose on validation"))[1].split()
    assert winner.split()[1] == table[0]["lr"] and "test/" not in printed

    follow(commands := stage("Read the test score"))
    scores = [summary(folder)["test/rmse"] for folder in glob.glob(re.search(r"compare (\S+)", commands)[1])]
    assert len(scores) == 5 and f" {np.mean(scores):.0f} ± " in capsys.readouterr().out
    prices = run_example("study_predict.py")["prices"]
    assert np.abs(prices - value[:5]).mean() < value.std() / 3
