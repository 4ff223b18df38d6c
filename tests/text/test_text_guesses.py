"""Lines that agree by chance are no copies, and a title names no split."""

import random
from pathlib import Path

import pytest
from task_checks import settings
from test_text_held_out import TENTHS, lines, own_folder, write  # noqa: F401

import train
from trueloop.tasklib.split_names import titles
from trueloop.text.tokens import load_tokens

WORDS = [line[: 3 + number % 12] for number, line in enumerate(lines(300))]
EVENTS = {
    "numbers": lambda rng: str(rng.randrange(1000)),
    "rare numbers": lambda rng: str(rng.randrange(20_000)),
    "notes": lambda rng: f"{rng.choice('ABCDEFG')}{rng.randrange(8)} 1/{rng.choice('248')}",
    "words": lambda rng: rng.choice(WORDS),
    "few words": lambda rng: rng.choice(WORDS[5:17]),
    "mostly one word": lambda rng: "ok" if rng.random() < 0.9 else rng.choice(WORDS[:30]),
    "tosses": lambda rng: rng.choice(["heads", "tails"]),
    "double spaced": lambda rng: f"{rng.randrange(1000)}\n",
    "some are long": lambda rng: rng.choice(WORDS[:9]) * (1 if rng.random() < 0.9 else 8),
}


def events(kind, count=20_000, seed=0):
    rng = random.Random(seed)
    return [EVENTS[kind](rng) + "\n" for _ in range(count)]


def load(data, **changes):
    tokens, meta = load_tokens(settings(train, data=data, **{"context": 1, "run_format": 4} | changes))
    return {split: ids.tobytes().decode() for split, ids in tokens.items()}, meta


def scored(data, meta):
    return load(data, meta=meta, new_data=True, evaluate=True)[0]["train"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("kind", EVENTS)
def test_short_lines_in_a_new_order_are_scored(kind, name):
    rows, others = events(kind), events(kind, 2000, seed=1)
    found, meta = load(write(name, rows), **TENTHS)
    assert found["train"] + found["val"] + found["test"] == "".join(rows)
    assert scored(write("b.txt", others), meta) == "".join(others)


def test_short_lines_in_the_same_order_are_a_copy_to_the_line():
    rows, new = events("numbers", 40_000), events("numbers", 100, seed=1)
    found, meta = load(write("a.txt", rows[:39_000] + rows[16_500:17_200] + rows[39_000:]), **TENTHS)
    assert "".join(rows[:39_000] + rows[39_000:]) == found["train"] + found["val"] + found["test"]
    assert scored(write("b.txt", new[:50] + rows[777:30_000] + new[50:]), meta) == "".join(new)


def test_of_short_lines_that_are_there_twice_the_originals_are_not_trained_on():
    found, _ = load(write("a.txt", events("numbers", 5000) * 2), val_fraction=0.1, test_fraction=0)
    assert len(found["val"]) > 3000 and found["val"][10:40] not in found["train"]


def test_short_records_that_do_not_recur_are_copies_in_any_order():
    names = [line[:9] + "\n" for line in lines(1100)]
    write("data/train.txt", names[:1000])
    write("data/test.txt", random.Random(0).sample(names[:1000], 100) + names[1000:])
    assert load("data")[0]["test"] == "".join(names[1000:])


def test_where_short_lines_may_be_records_the_choice_is_printed_and_can_be_overruled(capsys):
    write("a.txt", random.Random(0).sample([line[:9] + "\n" for line in lines(400)] * 5, 2000))
    load("a.txt", val_fraction=0.02)
    assert "set --split-copies no" in capsys.readouterr().out
    found, _ = load("a.txt", val_fraction=0.02, split_copies=False)
    assert found["val"] and not set(found["val"].split()[1:]) & set(found["train"].split())


def test_prose_is_split_as_it_was_and_the_record_of_an_older_run_is_understood():
    prose = [f"FIRST CITIZEN:\n{line}{line.upper()}\n" for line in lines(200)]
    write("a.txt", prose + random.Random(0).sample(prose, 10))
    assert load("a.txt", **TENTHS) == load("a.txt", **TENTHS, run_format=3)
    old, new = events("words", 3000), events("numbers", 3000)
    start = {"meta": load(write("old.txt", old), run_format=3)[1], "warm_start": True, "first_settings": {}}
    found, _ = load(write("b.txt", new + old[:50]), val_fraction=0.1, **start)
    assert found["train"] + found["val"] == "".join(new)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("dog-training.txt cats.txt", "dog-training.txt"),
        ("dog-training.txt dog.txt cat_training.txt", "dog-training.txt cat_training.txt"),
        ("the_blood_test.md cats.md WEB-DEV/1.md", "the_blood_test.md WEB-DEV/1.md"),
        ("dog-training.txt cats.txt test.txt", "dog-training.txt"),
        ("wiki.train.tokens wiki.valid.tokens README dog-training.txt", "dog-training.txt"),
        ("book.txt book.dev.txt", ""),
        ("book.train book.test notes.txt", ""),
        ("data/train-00001-of-00002.parquet README.md", ""),
        ("train.txt test_hard.txt README.md", ""),
        ("english_train.txt french_test.txt", ""),
    ],
)
def test_a_name_has_a_role_if_that_is_all_it_says_or_the_others_show_a_layout(names, expected):
    assert titles(names.split()) == set(expected.split())


def test_a_title_pushes_no_book_out_and_holds_none_out(capsys):
    for seed, (name, count) in enumerate({"blood-test": 5, "cats": 9, "dog-training": 90}.items()):
        write(f"books/{name}.txt", lines(count, seed))
    assert load("books")[0] == {"train": "".join(path.read_text() for path in sorted(Path("books").iterdir()))}
    assert "read blood-test.txt, dog-training.txt like any other text" in capsys.readouterr().out


def test_a_warm_start_from_a_run_that_kept_no_record_scores_none_of_its_text():
    old, new = lines(100), lines(90, seed=1)
    meta = load(write("old.txt", old), run_format=2, **TENTHS)[1]
    start = {"meta": meta, "warm_start": True, "init_from": "run", "first_settings": TENTHS | {"data": "old.txt"}}
    assert load(write("grown.txt", new + old[70:90]), val_fraction=0.2, **start)[0]["val"].endswith(
        "".join(new[-1:] + old[80:90])
    )
    Path("old.txt").rename("moved.txt")
    assert load("moved.txt", val_fraction=0.5, **start)[0]["val"] == "".join(old[80:])
    with pytest.raises(ValueError, match=r"--init-from run has no record .* set --split-copies"):
        load("grown.txt", **TENTHS, **start)
    assert len(load("grown.txt", **TENTHS, **start, split_copies=True)[0]) == 3
