"""The built-in task, and the files that it reads."""

import json
import math
import os
import random

import datasets
import numpy as np
import pytest
import torch
from helpers import configured, run, weights
from hypothesis import given
from hypothesis import strategies as st
from task_checks import settings

import train
from trueloop.text.sampling import sample

LINES = [f"Zeile {number}: „Viele Grüße“ aus dem Café, für 3 € – schön" for number in range(40)]  # noqa: RUF001
TEXT = "\n".join(LINES) + "\n"
TINY = "--width 16 --layers 1 --heads 2 --context 8 --steps 3 --batch-size 4 --eval-every 0 --trackers none"
TENTHS = "--val-fraction 0.1 --test-fraction 0.1"


def splits_of(data, *flags):
    splits, _ = train.load_data(configured("--context 8 --data", data, *flags))
    return {name: split.text.tobytes() for name, split in splits.items()}


def whole_text(data, *flags):
    return splits_of(data, "--val-fraction 0 --test-fraction 0", *flags)["train"].decode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_encoding_reads_as_its_twin(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    rows = "".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in LINES)
    (tmp_path / "a [1].jsonl").write_text(rows, encoding, newline=newline)
    assert whole_text(tmp_path / "a.txt") == whole_text(tmp_path / "a [1].jsonl") == TEXT


def test_parquet_with_another_column(tmp_path):
    datasets.Dataset.from_dict({"body": LINES, "id": range(40)}).to_parquet(tmp_path / "a.parquet")
    assert whole_text(tmp_path / "a.parquet", "--text-column body") == TEXT
    with pytest.raises(ValueError, match=r"no column 'text' among body, id; set --text-column"):
        whole_text(tmp_path / "a.parquet")


def test_rows_without_text_are_reported(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": null}\n{"id": 2}\n' + json.dumps({"text": TEXT}))
    run(TINY, "--data", tmp_path / "a.jsonl", "--out", tmp_path)
    assert "left out 2 rows" in capsys.readouterr().out


def test_a_folder_is_read_in_order_without_its_litter(tmp_path):
    (tmp_path / "b").mkdir()
    for name, text in {"b/utils.py": "second\n", "a.txt": "the first\n", "contest.txt": "third\n"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert whole_text(tmp_path) == "the first\nsecond\nthird\n"


def test_splits_that_a_folder_brings_are_used(tmp_path):
    (tmp_path / "train.txt").write_text("a" * 90 + "b" * 10)
    (tmp_path / "validation.txt").write_text("held out")
    assert splits_of(tmp_path, "--test-fraction 0.1") == {"train": b"a" * 90, "val": b"held out", "test": b"b" * 10}
    with pytest.raises(ValueError, match="--val-fraction has no effect"):
        splits_of(tmp_path, TENTHS)


def test_a_name_on_the_hub(monkeypatch):
    def load_dataset(*names):
        assert names == ("owner/corpus", "small")
        parts = {"train": LINES, "validation": ["val"], "test": ["test"]}
        return {name: datasets.Dataset.from_dict({"text": lines}) for name, lines in parts.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert splits_of("owner/corpus:small") == {"train": TEXT.encode(), "val": b"val\n", "test": b"test\n"}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_an_edit_is_seen_though_size_and_date_stay(tmp_path, name):
    for word in ("before", "after!"):
        (tmp_path / name).write_text(json.dumps({"text": word * 9}))
        os.utime(tmp_path / name, (1, 1))
        assert word in whole_text(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "does not exist"),
        ("empty.txt", b"", "empty or too short"),
        ("empty.jsonl", b"", "empty or too short"),
        ("short.txt", b"too short", "empty or too short"),
        ("random.txt", random.Random(0).randbytes(5000), "binary"),
        ("broken.jsonl", b'{"text": "fine"}\n{"text": \n', "cannot read .*broken.jsonl"),
        ("numbers.jsonl", b'{"text": 3}\n', "holds more than text"),
        ("fake.parquet", b"text", "cannot read .*fake.parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        splits_of(tmp_path / name)


@given(st.integers(100, 400), st.floats(0.02, 0.4), st.floats(0.02, 0.4))
def test_splits_are_contiguous_and_in_order(tmp_path_factory, size, val, test):
    path = tmp_path_factory.getbasetemp() / "split.txt"
    path.write_bytes(bytes(random.Random(size).choices(range(32, 127), k=size)))
    cfg = settings(train, data=str(path), context=8, val_fraction=val, test_fraction=test, run_format=3)
    splits = {name: split.text.tobytes() for name, split in train.load_data(cfg)[0].items()}
    assert splits["train"] + splits["val"] + splits["test"] == path.read_bytes()
    assert abs(len(splits["val"]) - size * val) <= 1 and abs(len(splits["test"]) - size * test) <= 1


@given(st.binary(min_size=2, max_size=90), st.integers(1, 20))
def test_every_byte_but_the_first_is_a_target_once(text, context):
    windows = train.text.Windows(np.frombuffer(text, np.uint8), context)
    inputs, targets = windows.__getitems__(list(range(len(windows))))
    assert bytes(targets[targets >= 0].tolist()) == text[1:]
    assert bytes(inputs[targets >= 0].tolist()) == text[:-1]


def test_the_model_cannot_see_ahead():
    model = train.GPT(configured(TINY))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    one, other = model(torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 9, 5]]))
    assert torch.allclose(one[:3], other[:3]) and not torch.allclose(one[4], other[4])


@pytest.mark.parametrize(("flags", "hidden"), [("", 64), ("--mlp-width 24", 24)])
def test_the_mlps_width_sets_the_weights_and_the_flops(flags, hidden):
    cfg = configured(TINY, flags)
    weights_of_a_block = sum(weight.numel() for weight in train.GPT(cfg).blocks.parameters())
    assert weights_of_a_block == 4 * 16 * 16 + 2 * 16 * hidden
    assert train.flops_per_row(cfg, {}) == 8 * (6 * (weights_of_a_block + 256 * 16) + 12 * 16 * 8)


def test_from_a_file_to_scores_and_a_prediction(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    (tmp_path / "new.txt").write_text("some other text")
    result = run(TINY, TENTHS, "--data", tmp_path / "a.txt", "--out", tmp_path)
    assert result["val/count"] == math.ceil(len(TEXT.encode()) / 10) - 1
    assert result["val/perplexity"] == pytest.approx(math.exp(result["val/loss"]))
    train.GPT(configured(TINY)).load_state_dict(weights(tmp_path, "best"))
    assert run("--evaluate --out", tmp_path, "--data", tmp_path / "new.txt")["test/count"] == 14
    (tmp_path / "a.txt").unlink()
    capsys.readouterr()
    train.main(["--out", str(tmp_path), "--predict", "Once upon"])
    assert capsys.readouterr().out.startswith("Once upon")


def test_a_sample_takes_a_length_and_a_temperature():
    cfg = settings(train, width=16, layers=1, heads=2, context=8, predict="ab", new_tokens=5, temperature=0)
    meta = {"characters": list("abcdefgh")}
    torch.manual_seed(0)
    model = train.build_model(cfg, meta)
    likeliest = [0, 1]
    for _ in range(5):
        likeliest.append(int(model(torch.tensor([likeliest]))[0, -1].argmax()))
    assert sample(model, cfg, meta) == "".join("abcdefgh"[token] for token in likeliest)
    cfg.temperature = 5
    assert len({sample(model, cfg, meta) for _ in range(4)}) == 4


@pytest.mark.parametrize("flags", ["--new-tokens 0", "--temperature=-1", "--temperature nan", "--text-column body"])
def test_options_that_cannot_work_are_refused_before_training(tmp_path, flags):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    with pytest.raises(ValueError, match=flags[:12]):
        splits_of(tmp_path / "a.txt", flags)
