"""How the GPT's text is found, decoded, tokenized and cached."""

import json
import logging
import os
import pickle
import sys
import time
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokenizers
from helpers import ROOT, run, started, wait_until, weights
from task_checks import check_resume, settings

import train
from trueloop import encoding
from trueloop.base import files
from trueloop.text import cache, code_pages, held_out, nanogpt, records, vocabularies
from trueloop.text.tokens import load_tokens, vocabulary_size

TINY = "--width 16 --layers 1 --heads 2 --context 8 --steps 3 --batch-size 4 --eval-every 0 --trackers none"
RUSSIAN = "Жил старик со своею старухой у самого синего моря, и ловил он неводом рыбу.\n" * 20  # noqa: RUF001
NEW_TEXT = "".join(f"{number} is two times, naïve café.\n" for number in range(9))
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


@pytest.fixture
def all_large(monkeypatch):
    """Every file is then known by its stamp."""
    monkeypatch.setattr(files, "MOST_REREAD_BYTES", 0)
    monkeypatch.setattr(files, "CLOCK_TICK_NS", 0)
    monkeypatch.setattr(code_pages, "MOST_REREAD_BYTES", 0)


def load(data, **changes):
    return load_tokens(settings(train, data=str(data), **{"context": 1, "run_format": 3} | changes))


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
@pytest.mark.parametrize("is_large", [False, True])
def test_a_damaged_cache_is_named_and_made_again(damage, is_large, said, request):
    if is_large:
        request.getfixturevalue("all_large")
    load("a.txt")
    [path] = Path("cache/trueloop").glob("*.bin")
    written = path.stat().st_mtime_ns
    assert texts("a.txt") == {"train": TEXT} and path.stat().st_mtime_ns == written
    time.sleep(0.02 * is_large)  # a tick of the file system's clock
    path.write_bytes(damage(path.read_bytes()))
    assert texts("a.txt") == {"train": TEXT}
    assert f"{path} is damaged" in said.text


@pytest.mark.parametrize("data", ["a.txt", "folder", "ids"])
def test_a_second_start_reads_no_large_input_again(data, all_large, monkeypatch):
    Path(write_files("folder", "b.txt"), "a.txt").write_text(TEXT, "utf-8")
    prepare("ids", range(900), {"vocab_size": 900})
    meta = load(data, test_fraction=0.1)[1]
    for module, name in ((files, "checksum"), (code_pages, "guess"), (held_out, "Sieve"), (nanogpt, "blocks")):
        monkeypatch.delattr(module, name)
    assert load(data, test_fraction=0.1)[1] == meta


def test_the_cache_is_private():
    Path("cache/trueloop").mkdir(0o755, parents=True)
    load("a.txt", folds=3, fold=1)
    paths = [Path("cache/trueloop"), *Path("cache/trueloop").iterdir()]
    assert len(paths) > 4 and not any(path.stat().st_mode & 0o077 for path in paths)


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


@pytest.mark.parametrize("name", ["large.txt", "large.jsonl", "large.json"])
def test_memory_does_not_grow_with_the_file(name, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 1 << 16)
    rows = [json.dumps({"text": "word " * 120})] * 30_100
    Path(name).write_text("[" + ",".join(rows) + "]" if name == "large.json" else "\n".join(rows))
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
    Path("other.txt").write_text(RUSSIAN[:150], "koi8-r")
    _, meta = load("r.txt")
    assert texts("other.txt", meta=meta) == {"train": RUSSIAN[:150]}
    assert texts("a.txt", meta=meta) == {"train": TEXT}
    meta["code_pages"] = dict.fromkeys(meta["code_pages"], "koi8-r")  # as another release of chardet might have said
    files.write_json(Path("run/best/meta.json"), meta)
    assert texts("r.txt", meta=meta) == texts("r.txt", out="run") == texts("r.txt", encoding="koi8-r")


def test_an_older_runs_plain_text_gets_no_code_page():
    Path("pages.txt").write_text("A page.\n\f\nAnother page.\n" * 20)
    assert list(load("pages.txt", run_format=2)[1]) == ["train"]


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
    ("names", "expected"),
    [
        ("corpus.txt test.txt", {"train": "<corpus.txt>", "test": "<test.txt>"}),
        ("book.txt book.dev.txt val/a.txt", {"train": "<book.txt>", "val": "<book.dev.txt><val/a.txt>"}),
        ("training.txt holdout.txt", {"train": "<training.txt>"}),
        ("a.txt the_train.txt zebras.txt", {"train": "<a.txt><the_train.txt><zebras.txt>"}),
        ("train/test_a.py train/b.py", {"train": "<train/b.py><train/test_a.py>"}),
        ("test.txt", {"train": "<test.txt>"}),
    ],
)
def test_what_is_meant_to_be_held_out_is_not_trained_on(names, expected, said):
    assert texts(write_files("data", *names.split())) == expected
    assert ("left out holdout.txt" in said.text) == ("holdout" in names) and "WARNING" not in said.text
    before = texts("data", run_format=2)
    assert list(before) == ["train"] and before["train"].count("<") == len(names.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [("train.txt the_whole_corpus.txt", "into a folder named train"), ("val.txt test.txt", "add one named train")],
)
def test_a_folder_whose_training_text_is_unclear_is_refused(names, message):
    with pytest.raises(ValueError, match=message):
        load(write_files("data", *names.split()))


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
@pytest.mark.parametrize(("name", "piece_bytes"), [("a.json", 1 << 20), ("a.ndjson", 1)])
def test_other_layouts_of_json(content, name, piece_bytes, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", piece_bytes)
    Path(name).write_text(content)
    assert texts(name) == {"train": "one\n2024-01-01\n"}


def test_a_number_of_any_length_beside_the_text():
    Path("a.jsonl").write_text('{"text": "fine", "y": ' + "9" * 5000 + "}")
    assert texts("a.jsonl") == {"train": "fine\n"}


def test_the_limit_on_a_record_does_not_lock_an_older_run_out(monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 100)
    Path("a.jsonl").write_text('{"text": "fine"}\n' + json.dumps({"text": TEXT}))
    with pytest.raises(ValueError, match="line 2: a record has over 100 characters"):
        load("a.jsonl")
    assert texts("a.jsonl", run_format=2) == {"train": f"fine\n{TEXT}\n"}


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
        ('["a" "b"]', "line 1502: broken JSON"),
        pytest.param('{"y": ' + "[" * 100_000, "line 1502: .*nested too deeply", id="deep"),
    ],
)
def test_a_broken_json_line_is_named(line, message):
    Path("a.jsonl").write_text('{"text": "fine"}\n' * 1500 + f"\n{line}\n" + '{"text": "fine"}\n' * 3)
    with pytest.raises(ValueError, match=message):
        load("a.jsonl")


# ---- Tokenizers, and nanoGPT's files ----


@pytest.fixture
def tokenizer():
    import transformers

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
    Path("b.txt").write_text(NEW_TEXT, "utf-8")
    assert run("--evaluate --out broken --data b.txt")["test/count"] == len(tokenizer.encode(NEW_TEXT)) - 1
    capsys.readouterr()
    run("--out broken --predict", Path("naïve times\x1b[2J"))
    assert capsys.readouterr().out.startswith("naïve times?[2J")


def test_a_warm_start_keeps_the_vocabulary_and_what_shapes_the_model(tokenizer):
    first = run(TINY, "--data a.txt --tokenizer tokenizer.json --out first")
    second = run(TINY, "--data a.txt --init-from first --lr 1e-30 --muon-lr 1e-30 --seed 1 --out second")
    assert second["val/loss"] == pytest.approx(first["val/loss"])
    with pytest.raises(ValueError, match="--init-from first was trained with another --heads"):
        run(TINY, "--data a.txt --init-from first --heads 1 --out third")
    with pytest.raises(ValueError, match="--init-from first was trained with other tokens"):
        load(
            "a.txt",
            tokenizer="subwords",
            warm_start=True,
            init_from="first",
            first_settings={},
            meta={"train": "of bytes"},
        )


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
    Path("b.txt").write_text(NEW_TEXT, "utf-8")
    assert run("--evaluate --out run --data b.txt")["test/count"] == len(NEW_TEXT) - 1
    assert run("--evaluate --out run --data chars/val.bin")["test/count"] == 99
    capsys.readouterr()
    run("--out run --predict café")
    written = capsys.readouterr().out
    assert written.startswith("café") and len(written) == 4 + 160 + 1 and set(written) <= set(TEXT)
    with pytest.raises(ValueError, match="do not include 'Z'"):
        run("--out run --predict Zoo")
    prepare("others", ids, {"vocab_size": len(characters), "itos": dict(enumerate(characters[::-1]))})
    with pytest.raises(ValueError, match="numbers its characters otherwise than the run of --init-from"):
        run(TINY, "--data others --init-from run --out next")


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
