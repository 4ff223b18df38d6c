"""The GPT's held-out text is new to the model."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_identical, run
from task_checks import settings

import train
from trueloop.messages import start_logging
from trueloop.text import passages
from trueloop.text.tokens import load_tokens

TINY = "--width 16 --layers 1 --heads 2 --context 8 --steps 1 --batch-size 64 --eval-every 0 --trackers none"
TENTHS = {"val_fraction": 0.1, "test_fraction": 0.1}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    start_logging()


def lines(count, seed=0, length=39):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length)) + "\n" for _ in range(count)]


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    as_records = name.endswith(".jsonl")
    Path(name).write_text("".join(json.dumps({"text": row[:-1]}) + "\n" if as_records else row for row in rows))
    return name


def load(data, **changes):
    tokens, meta = load_tokens(settings(train, data=data, **{"context": 1, "run_format": 3} | changes))
    return {split: ids.tobytes().decode() for split, ids in tokens.items()}, meta


def scored(data, meta):
    return load(data, meta=meta, new_data=True, evaluate=True)[0]["train"]


def test_the_phrases_that_a_language_repeats_stay_in_the_held_out_end(capsys):
    text = "".join(f"{line}\nFIRST CITIZEN:\nAy, my good lord.\n\n" for line in lines(100))
    found, _ = load(write("a.txt", text), **TENTHS)
    assert found["train"] + found["val"] + found["test"] == text
    assert not capsys.readouterr().out


def test_a_copied_passage_is_left_out_of_the_held_out_text(capsys):
    rows = lines(200)
    rows[165:170] = rows[20:25]
    found, _ = load(write("a.txt", rows), **TENTHS)
    assert (found["train"], found["val"]) == ("".join(rows[:160]), "".join(rows[160:165] + rows[170:180]))
    assert "left out 200 of 800 val tokens" in capsys.readouterr().out
    for kept in ({"split_copies": True}, {"run_format": 2}):
        assert load("a.txt", **TENTHS, **kept)[0]["val"] == "".join(rows[160:180])


@pytest.mark.parametrize("copies", ["files", "shuffled.txt", "shuffled.jsonl"])
def test_where_the_end_is_a_copy_its_originals_are_not_trained_on(copies):
    rows = lines(400)
    if copies == "files":
        for name in ("files/book.txt", "files/book (1).txt"):
            write(name, rows)
    else:
        write(copies, random.Random(0).sample(rows * 5, 2000))
    found, _ = load(copies, val_fraction=0.02, test_fraction=0.02)
    trained = set(found["train"].split())
    for split in ("val", "test"):
        assert len(found[split].split()) >= 16 and not trained & set(found[split].split())
    assert trained | set(found["val"].split()) | set(found["test"].split()) == {row[:-1] for row in rows}


def test_single_records_of_the_training_file_leave_the_datas_own_splits():
    old, new = lines(50, length=24), lines(20, seed=1, length=24)
    write("data/train.jsonl", old)
    write("data/test.jsonl", [row for pair in zip(old[:20], new, strict=True) for row in pair])
    assert load("data")[0] == {"train": "".join(old), "test": "".join(new)}
    write("data/test.jsonl", old[::-1])
    with pytest.raises(ValueError, match="all test text of data was trained on"):
        load("data")


def test_a_text_that_repeats_throughout_gets_no_held_out_score(capsys):
    write("a.txt", lines(10) * 50)
    assert list(load("a.txt", **TENTHS)[0]) == ["train"]
    assert "warning: a.txt repeats itself throughout" in capsys.readouterr().out
    with pytest.raises(ValueError, match="set --split-copies"):
        load("a.txt", **TENTHS, given={"val_fraction"})
    assert len(load("a.txt", **TENTHS, given={"val_fraction"}, split_copies=True)[0]) == 3


def test_a_saved_and_grown_file_is_scored_without_what_was_trained_on(capsys):
    rows = lines(100)
    result = run(TINY, "--data", write("a.txt", rows), "--val-fraction 0.1 --test-fraction 0.1 --out run")
    assert run("--evaluate --out run").items() <= result.items()
    Path("b.txt").write_text("".join(lines(5, seed=1) + rows + lines(10, seed=2)), "utf-16", newline="\r\n")
    assert run("--evaluate --out run --data b.txt")["test/count"] == (5 + 20 + 10) * 40 - 1
    assert "left out 3,200 of 4,600 tokens" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"all the text of c\.txt was trained on"):
        run("--evaluate --out run --data", write("c.txt", rows[30:60]))


def test_a_warm_start_remembers_what_each_earlier_run_trained_on():
    old, new = lines(100), lines(95, seed=1)
    run(TINY, "--data", write("a.txt", old), "--out first")
    flags = "--val-fraction 0.1 --test-fraction 0 --init-from first --out second"
    result = run(TINY, "--data", write("b.txt", new + old[:5]), flags)
    assert result["val/count"] == 5 * 40 - 1
    assert run("--evaluate --out second").items() <= result.items()
    meta = json.loads(Path("second/best/meta.json").read_text())
    assert scored(write("c.txt", old[:50] + lines(3, seed=2) + new[:50]), meta) == "".join(lines(3, seed=2))


@pytest.mark.parametrize("start", ["first", "first/final", "first/best/model.safetensors"])
def test_a_warm_start_resumes_without_the_run_that_it_started_from(start):
    run(TINY, "--data", write("a.txt", lines(100)), "--out first")
    flags = f"{TINY} --data a.txt --init-from {start} --steps 2"
    with pytest.raises(ValueError, match="trained with another --heads; set --heads 2"):
        run(flags, "--heads 4 --out other")
    run(flags, "--out whole")
    run(flags, "--out broken --stop-at 1")
    shutil.rmtree("first")
    run(flags, "--out broken")
    assert_identical("broken", "whole")


def test_a_restart_takes_the_meta_of_the_run_that_it_names():
    for name, seed in ("a", 0), ("b", 1):
        run(TINY, "--data", write(f"{name}.txt", lines(100, seed)), "--out", name)
    run(TINY, "--data a.txt --init-from a --out second")
    run(TINY, "--data b.txt --init-from b --out second --restart")
    assert json.loads(Path("second/source/first-meta.json").read_text()) == json.loads(
        Path("b/best/meta.json").read_text()
    )


def test_a_text_without_line_breaks_is_recognized_wherever_it_starts():
    [old], [new] = lines(1, length=150_000), lines(1, seed=1, length=5000)
    _, meta = load(write("a.txt", old))
    kept = scored(write("b.txt", new[:-1] + old[777:]), meta)
    assert kept.startswith(new[:-1]) and len(kept) < len(new) + 1500


@pytest.mark.parametrize(("recorded", "least_kept"), [(1000, 5900), (10, 1000)])
def test_a_long_text_is_recognized_by_a_sample_of_its_passages(recorded, least_kept, monkeypatch):
    monkeypatch.setattr(passages, "MOST_RECORDED", recorded)
    old, new = lines(9000), lines(6000, seed=1)
    _, meta = load(write("a.txt", old))
    kept = scored(write("b.txt", old[1000:] + new), meta)
    assert len(meta["trained_text"][0]) < 30 + 6 * recorded
    assert kept.count("\n") > least_kept and "".join(new).endswith(kept)


def test_token_files_are_sifted_too():
    ids = np.random.default_rng(0).integers(0, 50, 20_000, np.uint16)
    ids[:15_000].tofile("train.bin")
    ids[10_000:].tofile("val.bin")
    tokens, _ = load_tokens(settings(train, data=".", run_format=3, meta={"token_ids": 50}, warm_start=False))
    assert 5000 <= len(tokens["val"]) < 5700 and (tokens["val"][-5000:] == ids[15_000:]).all()


def test_folds_are_contiguous_and_validate_each_token_once():
    text = "".join(lines(101))
    folds = [load(write("a.txt", text), **TENTHS, folds=3, fold=fold)[0] for fold in range(3)]
    [test] = {fold["test"] for fold in folds}
    assert "".join(fold["val"] for fold in folds) + test == text
    assert folds[1]["train"] == folds[0]["val"] + folds[2]["val"]
    with pytest.raises(ValueError, match="give --folds K --fold I"):
        load("a.txt", folds=3)
