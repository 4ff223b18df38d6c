"""`trueloop compare`."""

import csv
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TOY, curve, run, scripted, summary, toy

from trueloop.base.run_files import read_history
from trueloop.cli import curves
from trueloop.compare import compare_command

QUICK = "--checkpoint-every 0"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two rates, with three seeds each."""
    folder = tmp_path_factory.mktemp("sweep")
    for lr in (0.001, 0.1):
        for seed, layout in enumerate(["", "--micro-batch-size 3", "--log-every 2 --keep 1"]):
            run(*toy(folder / f"{lr}-{seed}", QUICK, "--lr", lr, "--seed", seed, layout))
    return sorted(folder.iterdir())


@pytest.fixture
def compare(capsys):
    def printed(*words):
        capsys.readouterr()
        compare_command(list(map(str, words)))
        return capsys.readouterr()

    return printed


@pytest.fixture
def rows(compare):
    return lambda *words: list(csv.DictReader(io.StringIO(compare(*words, "--csv").out)))


@pytest.fixture
def made_up(sweep, tmp_path):
    """Copies of a real run, with other settings and scores."""

    def copy(name, scores=None, config=None, **settings):
        folder = tmp_path / name
        folder.mkdir()
        shutil.copy(sweep[0] / "history.csv", folder)
        saved = json.loads((sweep[0] / "config.json").read_text())
        saved |= {part: saved[part] | settings for part in ("settings", "shaping")} | (config or {})
        (folder / "config.json").write_text(json.dumps(saved))
        (folder / "summary.json").write_text(json.dumps(summary(sweep[0]) | (scores or {})))
        return folder

    return copy


def column(table, name):
    return [row[name] for row in table]


def test_seeds_share_a_row_whatever_their_layout_and_the_best_comes_first(sweep, rows):
    table = rows(*sweep)
    assert list(table[0])[:6] == ["lr", "seed", "runs", "status", "val/loss", "val/loss std"]
    assert [(row["lr"], row["seed"], row["runs"]) for row in table] == [("0.1", "0..2", "3"), ("0.001", "0..2", "3")]
    for row, folders in zip(table, (sweep[3:], sweep[:3]), strict=True):
        for name in ("val/loss", "test/loss"):
            scores = [summary(folder)[name] for folder in folders]
            assert float(row[name]) == pytest.approx(statistics.mean(scores), rel=1e-12)
            assert float(row[f"{name} std"]) == pytest.approx(statistics.stdev(scores), rel=1e-9)
        assert row["folder"] == str(folders[0])


def test_the_text_has_a_caption_the_table_and_the_curves(sweep, compare):
    printed, warned = compare(*sweep)
    caption, table, *charts = printed.split("\n\n")
    scores = [summary(folder)["val/loss"] for folder in sweep[3:]]
    mean, spread = f"{statistics.mean(scores):.5g}", f"{statistics.stdev(scores):.2g}"
    assert caption.startswith("the lowest val/loss first") and not warned
    assert table.splitlines()[0].split()[:6] == ["--lr", "--seed", "runs", "status", "val/loss", "test/loss"]
    assert table.splitlines()[1].split()[:8] == ["1", "0.1", "0..2", "3", "finished", mean, "±", spread]
    assert [chart.splitlines()[0] for chart in charts] == ["train/loss", "val/loss"]


def test_each_gives_every_run_a_row_with_its_layout(sweep, rows):
    table = rows(*sweep, "--each")
    assert column(table, "folder") == [str(each) for each in sorted(sweep, key=lambda each: summary(each)["val/loss"])]
    assert sorted(column(table, "micro_batch_size")) == ["3"] * 2 + ["None"] * 4


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        ("--monitor error", ["low", "high"]),
        ("--monitor accuracy", ["low", "high"]),  # the scripted accuracy is minus the error
        ("--monitor oddity --monitor-mode max", ["high", "low"]),
        ("--monitor val_ema/oddity --monitor-mode max --ema-decay 0.5", ["high", "low"]),
    ],
)
def test_the_direction_is_the_runs_own(tmp_path, rows, flags, order):
    for name, score in (("high", 2.0), ("low", 1.0)):
        run(*scripted(tmp_path, [score] * 2), "--steps 1", QUICK, flags, "--out", tmp_path / name)
    for given in (order, order[::-1]):
        assert [Path(row["folder"]).name for row in rows(*(tmp_path / name for name in given))] == order


def test_a_test_score_ranks_nothing(made_up, rows, compare, tmp_path):
    lucky = made_up("lucky", {"val/loss": 2.0, "test/loss": 0.1}, lr=1)
    sound = made_up("sound", {"val/loss": 1.0, "test/loss": 5.0}, lr=2)
    assert column(rows(lucky, sound, "--scores", "test/loss"), "lr") == ["2", "1"]
    for lr in (0.001, 0.1):
        run(*toy(tmp_path / str(lr), QUICK, "--splits train test --lr", lr))
    by_test = [made_up(f"by-test-{n}", {"test/loss": -n}, monitor="test/loss", lr=n) for n in (1, 2)]
    for folders in ([tmp_path / "0.001", tmp_path / "0.1"], by_test):
        assert column(rows(*folders), "folder") == list(map(str, folders))
        assert compare(*folders).out.startswith("not ranked")


def test_a_score_that_is_not_finite_spoils_its_mean_and_comes_last(made_up, rows):
    broken = [made_up("nan", {"val/loss": float("nan"), "warnings": ["x"]}), made_up("fine", {"val/loss": 0}, seed=1)]
    table = rows(*broken, made_up("poor", {"val/loss": 9.0}, lr=1))
    assert [(row["val/loss"], row["warnings"]) for row in table] == [("9.0", "0"), ("nan", "1")]


def test_runs_that_monitor_other_scores_are_named(made_up, compare):
    printed, warned = compare(made_up("a"), made_up("b", lr=1), made_up("c", {"val/loss": -1}, monitor="number"))
    assert printed.startswith("the lowest val/loss first")
    assert warned == "warning: in row 1, another score than val/loss chose the best weights\n"


def test_runs_that_are_not_over_are_in_no_mean(sweep, tmp_path, rows, compare):
    stopped, killed = tmp_path / "stopped", tmp_path / "killed"
    run(*toy(stopped, "--lr 0.1 --seed 3 --stop-at 3 --eval-every 2"))
    shutil.copytree(sweep[-1], killed)
    (killed / "summary.json").unlink()
    with (killed / "history.csv").open("a") as history:
        history.write("8,val/loss,9")  # as far as a running writer has come
    table = rows(stopped, killed, *sweep[:-1])
    assert [(row["status"], row["runs"]) for row in table[:2]] == [("finished", "2"), ("finished", "3")]
    assert {row["status"]: (row["step"], float(row["val/loss"])) for row in table[2:]} == {
        "stopped": ("3", curve(stopped, "val/loss")[2]),
        "not over": ("7", curve(sweep[-1], "val/loss")[7]),
    }
    assert f"not over, and so in no mean: {stopped}, {killed}" in compare(stopped, killed, *sweep, "--csv").err


def test_folds_share_a_row_and_a_missing_one_is_named(made_up, compare, rows):
    study = [(lr, fold) for lr in (1, 2) for fold in range(4) if (lr, fold) != (2, 2)]
    folders = [
        made_up(f"{lr}-{fold}", {"val/loss": lr + fold}, {"data": [f"rows of {fold}"]}, lr=lr, folds=4, fold=fold)
        for lr, fold in study
    ]
    assert [(row["fold"], row["runs"]) for row in rows(*folders)] == [("0..3", "4"), ("0..1 3", "3")]
    [warning] = compare(*folders).err.splitlines()
    assert warning.startswith("warning: in row 2, a fold is missing")


def test_a_repeated_run_counts_once(sweep, tmp_path, rows, compare):
    again = tmp_path / "again"
    run(*toy(again, QUICK, "--lr 0.001 --warmup-steps 0 --monitor loss --gradient-accumulation-steps 2"))
    assert rows(*sweep, again) == rows(*sweep)
    assert compare(*sweep, again).err.startswith(f"warning: {again} repeats {sweep[0]}")
    assert not compare(sweep[0], sweep[0] / ".." / sweep[0].name).err


def test_data_counts_by_its_content_and_not_by_its_place(tmp_path, rows):
    for seed, (name, text) in enumerate([("a.txt", "one"), ("moved.txt", "one"), ("a.txt", "other")]):
        (tmp_path / name).write_text(text)
        run(*toy(tmp_path / f"run-{seed}", QUICK, "--seed", seed, "--data", tmp_path / name))
    table = rows(*tmp_path.glob("run-*"))
    assert sorted(column(table, "seed")) == ["0..1", "2"] and len(set(column(table, "content:data"))) == 2


def test_data_that_no_setting_names_is_told_by_its_rows(made_up, rows, compare):
    first, second = made_up("first"), made_up("second", seed=1)
    changed = made_up("changed", config={"data": ["other rows"]})
    table = rows(first, second, changed)
    assert sorted(column(table, "runs")) == ["1", "2"] and len(set(column(table, "content:splits"))) == 2
    assert "in row 1, the splits differ between seeds" in compare(second, changed).err


def test_other_code_is_another_row_and_the_file_is_named(tmp_path, rows):
    task = tmp_path / "mine.py"
    for seed, addition in enumerate(["", "# a comment\n", "MOST_TARGETS = 40\n"]):
        task.write_text(TOY.read_text() + addition)
        run("--task", task, QUICK, "--seed", seed, "--out", tmp_path / f"run-{seed}")
    table = rows(*tmp_path.glob("run-*"))
    assert sorted(column(table, "seed")) == ["0..1", "2"]
    assert [name for name in table[0] if name.startswith("code:")] == ["code:task"]
    assert all(Path(row["folder"], "source", f"{row['code:task']}.py.txt").is_file() for row in table)


def test_a_layout_that_shapes_the_result_is_another_row(tmp_path, made_up, rows):
    for seed, size in enumerate((4, 8)):
        run(*toy(tmp_path / f"bn-{seed}", QUICK, "--batch-norm --rows 16 --seed", seed, "--micro-batch-size", size))
    assert sorted(column(rows(*tmp_path.glob("bn-*")), "micro-batches")) == ["1", "2"]
    replicas = [made_up(str(n), config={"layout": f"{n} x cpu"}, seed=n, strategy="diloco") for n in (2, 4)]
    assert column(rows(*replicas), "processes") == ["2", "4"]


def test_a_setting_that_some_runs_lack_is_missing_in_the_others(made_up, rows, compare):
    folders = made_up("a", extra=None, status="mine"), made_up("b", seed=1)
    table = rows(*folders)
    assert (column(table, "extra"), column(table, "setting:status")) == (["None", ""], ["mine", ""])
    assert [line.split()[:2] for line in compare(*folders).out.splitlines()[3:5]] == [["1", "None"], ["2", "-"]]


def test_splits_of_any_name_are_shown(made_up, rows):
    table = rows(made_up("a", {"old books/loss": 3.0, "old books/count": 5, "val/loss/one variable": 1.0}))
    scores = [name for name in table[0] if "/" in name and not name.endswith(" std")]
    assert scores == ["val/loss", "test/loss", "old books/loss", "val/number", "test/number"]
    assert table[0]["old books/loss"] == "3.0"


def test_users_text_stays_text(made_up, rows, compare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = ["=1+1", "+a", "-b", " @c", 'say "x",\nand\ry\x1b[2J']
    folders = [made_up(f"={n}", {"=odd/loss": -1.5}, note=text, shift=-n).name for n, text in enumerate(texts)]
    table = rows(*folders)
    assert column(table, "note") == ["'=1+1", "'+a", "'-b", "' @c", 'say "x",\\nand?y?[2J']
    assert (table[1]["folder"], table[1]["shift"], table[1]["'=odd/loss"]) == ("'=1", "-1", "-1.5")
    assert "\x1b" not in compare(*folders).out


def test_folders_of_earlier_formats_are_read(sweep, rows, compare):
    old = [path.parent for path in ROOT.glob("tests/format-[12]*/**/history.csv")]
    assert sorted(column(rows(*old, sweep[0]), "folder")) == sorted(map(str, [*old, sweep[0]]))
    finished = ROOT / "tests/format-2-kinds/finished"
    table = rows(ROOT / "tests/format-1/stopped", finished)
    assert column(table, "format") == ["2", "1"] and float(table[0]["test/loss"]) == summary(finished)["test/loss"]
    assert "left out" not in compare(*old).err


def test_a_secret_that_an_earlier_format_kept_is_masked(made_up, rows):
    assert column(rows(made_up("a", api_token="open sesame"), made_up("b")), "api_token") == ["***", ""]


def test_wrong_folders_and_flags(sweep, made_up, tmp_path, compare):
    damaged = made_up("damaged", config={"shaping": []})
    warned = compare(sweep[0], tmp_path, damaged).err.splitlines()
    assert warned[0] == f"warning: left out {tmp_path}: it holds no run" and "damaged (" in warned[1]
    for words, message in [
        ([tmp_path], "no run to compare"),
        ([sweep[0], "--curves", "val/los"], "--curves takes val/loss"),
        ([sweep[0], "--scores", "val/los"], "--scores takes val/loss"),
        ([sweep[0], "--csv", "--curves", "val/loss"], "--csv prints no curves"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}"):
            compare(*words)


def test_a_hundred_runs_fit_a_terminal_and_keep_whole_rows_in_a_pipe(made_up, compare, monkeypatch):
    folders = [made_up(f"{n}-{seed}", {"val/loss": -n + seed}, lr=n, seed=seed) for n in range(50) for seed in (0, 1)]
    _, table, *charts = compare(*folders).out.split("\n\n")
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [[str(n + 1), str(49 - n)] for n in range(50)]
    assert charts[0].startswith("train/loss, of rows 1 to 9\n")

    monkeypatch.chdir(folders[0].parent)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    blocks = compare(*(folder.name for folder in folders)).out.split("\n\n")[1:-2]
    assert len(blocks) > 1 and max(len(line) for block in blocks for line in block.splitlines()) <= 60
    assert [word for block in blocks for word in block.splitlines()[0].split()] == table.splitlines()[0].split()
    assert all(block.splitlines()[-1].startswith("50 ") for block in blocks)


def test_a_closed_pipe_ends_the_command_quietly(sweep):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "trueloop", "compare", *sweep, ROOT]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True, cwd=ROOT, timeout=300)
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, f"warning: left out {ROOT}: it holds no run\n")


def test_the_picture_overwrites_nothing(sweep, made_up, tmp_path, compare):
    command = [made_up(r"$\nosuch$"), sweep[-1], "--plot", tmp_path / "curves.png"]
    compare(*command)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="exists"):
        compare(*command)


def test_a_curve_is_drawn_where_its_values_are():
    drawn = curves.as_text({"a": {0: 2.0, 5: float("nan"), 10: 0.0}, "b": {0: 2.0, 5: 2.0}, "c": {}})
    top, *_, bottom, axis = drawn.splitlines()
    assert top.split()[0] == "2" and top.split("|")[1].startswith("*") and top.endswith("b")
    assert bottom.split()[0] == "0" and bottom.endswith("a") and len(top) < len(bottom) == len(axis)
    assert axis.split() == ["step", "0", "10"]


@pytest.mark.parametrize("damage", ["\0" * 3_000_000, '2,"train/lo'], ids=["zeros", "an open quote"])
def test_a_damaged_row_of_the_history_costs_no_other(tmp_path, damage):
    (tmp_path / "history.csv").write_text(f'step,name,value\n1,"a,b",0.5\n{damage}\n3,"a,b",0.25\n')
    assert read_history(tmp_path) == {"a,b": {1: 0.5, 3: 0.25}}
