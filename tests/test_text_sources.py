"""How the GPT's text is found, decoded, tokenized and cached."""

import json
import logging
import os
import pickle
import sys
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokenizers
import transformers
from helpers import ROOT, run, started, wait_until, weights
from task_checks import check_resume, settings

import train
from trueloop import encoding
from trueloop.text import cache, nanogpt, vocabularies
from trueloop.text.tokens import load_tokens, vocabulary_size

TINY = "--width 16 --layers 1 --heads 2 --context 8 --steps 3 --batch-size 4 --eval-every 0"
RUSSIAN = "Жил старик со своею старухой у самого синего моря, и ловил он неводом рыбу.\n" * 20  # noqa: RUF001
TEXT = "".join(f"{number} times two is {2 * number}, naïve café.\n" for number in range(60))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT, "utf-8")


@pytest.fixture
def said(caplog, monkeypatch):
    """What is logged outside a run."""
    monkeypatch.setattr(logging.getLogger("trueloop"), "propagate", True)
    caplog.set_level(logging.INFO, "trueloop")
    return caplog


def load(data, **changes):
    return load_tokens(settings(train, data=str(data), **{"context": 1} | changes))


def texts(data, **changes):
    return {split: tokens.tobytes().decode() for split, tokens in load(data, **changes)[0].items()}


def write_files(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"<{name}>")
    return folder


# ---- The cache ----


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:900], lambda data: b"", lambda data: data[:9] + b"#" + data[10:], lambda data: data * 2],
    ids=["cut", "empty", "changed", "longer"],
)
def test_a_damaged_cache_is_named_and_made_again(damage, said):
    load("a.txt")
    [path] = Path("cache/trueloop").glob("*.bin")
    written = path.stat().st_mtime_ns
    assert texts("a.txt") == {"train": TEXT} and path.stat().st_mtime_ns == written
    path.write_bytes(damage(path.read_bytes()))
    assert texts("a.txt") == {"train": TEXT}
    assert f"{path} is damaged" in said.text


STALLED_WRITER = """
import sys, numpy
from trueloop.text.cache import cached_tokens
def pieces():
    yield numpy.ones(5, "u1")
    sys.stdin.read()
print(cached_tokens(sys.argv[1], pieces(), numpy.dtype("u1")).sum())
"""


def test_a_killed_writers_draft_is_cleared_and_a_live_ones_is_not(monkeypatch):
    def drafts():
        return {path.name.split(".")[1] for path in Path("cache/trueloop").glob(".*.draft")}

    options = {"stdin": -1, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    with (
        started([sys.executable, "-c", STALLED_WRITER, "live"], **options) as live,
        started([sys.executable, "-c", STALLED_WRITER, "killed"], **options) as killed,
    ):
        wait_until(lambda: drafts() == {"live", "killed"}, live)
        killed.kill()
        killed.wait()
        monkeypatch.setattr(cache, "is_other_process", lambda number: False)  # as if they were on another machine
        load("a.txt")
        assert drafts() == {"live"}
        assert live.communicate(timeout=60)[0] == "5\n"
        live.stdin = None


def test_without_a_home_the_error_names_a_variable_that_works(tmp_path, monkeypatch):
    def no_such_user(_):
        raise KeyError

    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("pwd.getpwuid", no_such_user)
    with pytest.raises(OSError, match="set XDG_CACHE_HOME"):
        load("a.txt")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert texts("a.txt") == {"train": TEXT}


@pytest.mark.parametrize("name", ["large.txt", "large.jsonl"])
def test_memory_does_not_grow_with_the_file(name, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(cache, "BLOCK_BYTES", 1 << 16)
    Path(name).write_text((json.dumps({"text": "word " * 60}) + "\n") * 60_000)
    load("a.txt")  # the imports
    tracemalloc.start()
    sizes = [len(load(name)[0]["train"]) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(sizes) > 18e6 and peak < 5e6


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert texts("~/a.txt") == {"train": TEXT}
    assert texts(f"~/{write_files('books', 'b.txt')}") == {"train": "<b.txt>"}


# ---- Encodings ----


def test_a_code_page_is_reported_at_each_start_and_can_be_overruled(said):
    Path("r.txt").write_text(RUSSIAN, "cp1251")
    assert texts("r.txt") == texts("r.txt") == {"train": RUSSIAN}
    assert said.text.count("read as cp1251; if letters look wrong, set --encoding") == 2
    assert texts("r.txt", encoding="koi8-r") == {"train": RUSSIAN.encode("cp1251").decode("koi8-r")}


def test_later_commands_make_the_stored_guess():
    Path("r.txt").write_text(RUSSIAN, "cp1251")
    Path("short.txt").write_text("item 12: я", "cp1251")
    _, meta = load("r.txt")
    assert texts("short.txt") != texts("short.txt", meta=meta) == {"train": "item 12: я"}
    assert texts("a.txt", meta=meta) == {"train": TEXT}
    meta["code_pages"] = dict.fromkeys(meta["code_pages"], "koi8-r")  # as another release of chardet might have said
    assert texts("r.txt", meta=meta) == texts("r.txt", encoding="koi8-r")


def test_utf8_that_is_cut_inside_a_character_is_named_with_its_line():
    Path("cut.txt").write_bytes(RUSSIAN.encode()[:-3])
    with pytest.raises(ValueError, match=r"cut\.txt, line 20: not valid utf-8"):
        load("cut.txt")
    assert not list(Path("cache/trueloop").glob("*.bin"))


def test_an_older_run_goes_on_with_the_text_and_the_splits_that_it_began_with():
    Path(write_files("old", "train.txt", "dev.txt"), "test.txt").write_text(RUSSIAN, "cp1251")
    garbled = RUSSIAN.encode("cp1251").decode("cp1252")
    assert texts("old", run_format=1) == {"train": "<dev.txt><train.txt>", "test": garbled}
    released = {"test": "7912e4417451b270", "train": "8b5c24b340cdaaaf"}  # as commit a2d6f11 gave
    assert load("old", run_format=1)[1] == released


# ---- Splits and records ----


def test_the_split_names_of_datasets(said):
    folder = write_files("data", "training.txt", "dev.txt", "eval/a.txt", "test_sft.txt")
    assert texts(folder) == {"train": "<training.txt>", "val": "<dev.txt>", "test": "<eval/a.txt><test_sft.txt>"}
    assert "took dev.txt as the val split" in said.text and "WARNING" not in said.text


@pytest.mark.parametrize(
    ("names", "doubtful", "renamed"),
    [(["train.txt", "holdout.txt"], "holdout.txt", "val.txt"), (["dev.txt", "book.txt"], "dev.txt", "train.txt")],
)
def test_nothing_doubtful_is_trained_on_in_silence_and_the_advice_works(names, doubtful, renamed, said):
    assert list(texts(write_files("data", *names))) == ["train"]
    [warning] = [record.message for record in said.records if record.levelname == "WARNING"]
    assert f"trains on {doubtful} too" in warning
    said.clear()
    Path("data", names[1]).rename(Path("data", renamed))
    assert list(texts("data")) == ["train", "val"] and "WARNING" not in said.text


def test_a_hub_sets_held_out_and_unknown_splits_are_not_trained_on(monkeypatch, said):
    names = ["train_sft", "validation_matched", "testing", "unsupervised"]
    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: parts)
    assert texts("owner/set") == {"train": "train_sft\n", "val": "validation_matched\n", "test": "testing\n"}
    assert "left out unsupervised" in said.text


ROWS = [{"text": "one", "id": 1}, {"text": "2024-01-01", "id": "b"}]


@pytest.mark.parametrize(
    "content",
    [json.dumps(ROWS), json.dumps(ROWS, indent=1), "\n\n".join(json.dumps(row, indent=1) for row in ROWS)],
    ids=["list", "indented list", "indented objects"],
)
def test_other_layouts_of_json(content):
    Path("a.json").write_text(content)
    assert texts("a.json") == {"train": "one\n2024-01-01\n"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "line 1502: broken JSON"),
        ('{"text": "a",', "line 1502: broken JSON"),
        ('{"text": ', "line 1502: broken JSON"),
        ("{'text': 'a'}", "line 1502: broken JSON"),
        ('{"text": 3}', "line 1502: 'text' holds more than text"),
        ('{"text": "\\ud83d"}', "line 1502: half of a"),
        ("3", "line 1502: expected an object"),
    ],
)
def test_a_broken_json_line_is_named(line, message):
    Path("a.jsonl").write_text('{"text": "fine"}\n' * 1500 + f"\n{line}\n" + '{"text": "fine"}\n' * 3)
    with pytest.raises(ValueError, match=message):
        load("a.jsonl")


# ---- Tokenizers, and nanoGPT's files ----


@pytest.fixture
def tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], vocab_size=300, show_progress=False)
    trained.save("tokenizer.json")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json")
    wrapped.save_pretrained("subwords")
    return wrapped


@pytest.mark.parametrize("name", ["subwords", "tokenizer.json"])
def test_text_in_pieces_gets_the_ids_of_the_whole(tokenizer, name, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 30_001)
    Path("a.txt").write_text(TEXT * 40, "utf-8")
    load("a.txt")  # so that the cache holds its bytes
    tokens, meta = load("a.txt", tokenizer=name)
    assert tokens["train"].tolist() == tokenizer.encode(TEXT * 40)
    assert vocabulary_size(meta) == len(tokenizer) > 256


def test_a_run_with_a_tokenizer_resumes_and_then_needs_only_its_folder(tokenizer, capsys):
    check_resume([TINY, "--data a.txt --tokenizer tokenizer.json"], Path(), stop_at=2)
    Path("tokenizer.json").unlink()
    assert len(weights("broken")["head.weight"]) == len(tokenizer)
    Path("b.txt").write_text(TEXT[:200], "utf-8")
    assert run("--evaluate --out broken --data b.txt")["test/count"] == len(tokenizer.encode(TEXT[:200])) - 1
    capsys.readouterr()
    run("--out broken --predict", Path("naïve times\x1b[2J"))
    assert capsys.readouterr().out.startswith("naïve times?[2J")


def prepare(folder, ids, meta=None):
    Path(folder).mkdir()
    for split, part in zip(("train", "val"), np.split(np.array(ids, np.uint16), [-100]), strict=True):
        part.tofile(f"{folder}/{split}.bin")
    if meta is not None:
        Path(folder, "meta.pkl").write_bytes(pickle.dumps(meta))
    return folder


def test_nanogpts_characters(capsys):
    characters = sorted(set(TEXT))
    ids = [characters.index(character) for character in TEXT]
    prepare("chars", ids, {"vocab_size": len(characters), "itos": dict(enumerate(characters))})
    for data in ("chars", "chars/train.bin"):
        tokens, _ = load(data, val_fraction=0.5)
        assert (tokens["train"].tolist(), tokens["val"].tolist()) == (ids[:-100], ids[-100:])
    assert run(TINY, "--data chars --out run")["val/count"] == 99
    assert len(weights("run")["head.weight"]) == len(characters)
    assert run("--evaluate --out run --data a.txt")["test/count"] == len(TEXT) - 1
    assert run("--evaluate --out run --data chars/val.bin")["test/count"] == 99
    capsys.readouterr()
    run("--out run --predict café")
    written = capsys.readouterr().out
    assert written.startswith("café") and len(written) == 4 + 160 + 1 and set(written) <= set(TEXT)
    with pytest.raises(ValueError, match="do not include 'Z'"):
        run("--out run --predict Zoo")


def test_without_meta_the_tokens_are_gpt2s_with_or_without_its_tokenizer(tokenizer, monkeypatch, said):
    prepare("bpe", tokenizer.encode(TEXT))
    monkeypatch.setattr(nanogpt, "GPT2", "subwords")
    assert vocabularies.vocabulary_of(load("bpe")[1]).decode(tokenizer.encode("times")) == "times"
    monkeypatch.setattr(nanogpt, "GPT2", "./cache")  # which holds no tokenizer
    _, meta = load("bpe")
    assert (vocabulary_size(meta), vocabularies.vocabulary_of(meta).decode([5, 50_256])) == (50_304, "5 50256")
    assert "taken for GPT-2's" in said.text and "samples will show token ids" in said.text


class Touch:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("meta", "message"),
    [({"vocab_size": 300, "itos": Touch()}, "it would run .*mkdir"), ({"vocab_size": 10}, "the vocabulary has 10")],
)
def test_a_meta_that_holds_code_or_does_not_fit_is_refused_and_the_advice_works(tokenizer, meta, message):
    prepare("bpe", tokenizer.encode(TEXT), meta)
    with pytest.raises(ValueError, match=f"{message}.*set --tokenizer"):
        load("bpe")
    assert not Path("ran").exists()
    assert vocabulary_size(load("bpe", tokenizer="subwords")[1]) == len(tokenizer)
