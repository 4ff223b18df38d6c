"""What `finetune` and `classify` hold out is new to the model."""

import json
import random

import pytest
from task_checks import write_csv
from tiny_models import new_cfg, turns, write_lines

from tasks import classify, finetune
from trueloop.language import corpus, plain_text, pretrained

FRACTIONS = {"val_fraction": 0.2, "test_fraction": 0.2, "given": set()}
LINES = [f"This is the sentence with the number {number:03}.\n" for number in range(100)]


def read(data, **changes):
    return corpus.read(new_cfg(finetune, data=data, **FRACTIONS | changes))


def first_columns(data, **changes):
    return {name: columns[0] for name, columns in read(data, **changes).splits.items()}


def lines_of(data, **changes):
    return {name: text.strip().split("\n") for name, [text] in first_columns(data, **changes).items()}


def assert_apart(splits):
    assert all(splits.values()) and splits.keys() == {"train", "val", "test"}
    assert sum(len(set(rows)) for rows in splits.values()) == len(set().union(*splits.values()))


def write(path, lines):
    path.write_text("".join(lines))
    return path


def test_a_prompt_stays_on_one_side_whatever_its_answer_the_order_and_the_seed(tmp_path):
    rows = [{"prompt": f"box {number % 60}", "completion": str(number)} for number in range(180)]
    splits = first_columns(write_lines(tmp_path / "a.jsonl", rows))
    assert_apart(splits)
    shuffled = write_lines(tmp_path / "b.jsonl", random.Random(0).sample(rows, len(rows)))
    assert sorted(first_columns(shuffled, seed=1)["test"]) == sorted(splits["test"])
    assert sorted(first_columns(shuffled, split_seed=1)["test"]) != sorted(splits["test"])


def test_the_beginnings_of_a_conversation_stay_with_it_but_a_greeting_joins_none(tmp_path):
    rows = [turns(f"box {number}", "a", "more", "b")[:length] for number in range(60) for length in (2, 4)]
    rows += [turns("Hello", "Hi", f"box {number}", "a") for number in range(60, 120)]
    splits = first_columns(write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in rows]))
    assert_apart({name: [cell.split("box ")[1].split('"')[0] for cell in cells] for name, cells in splits.items()})
    assert all(any("Hello" in cell for cell in cells) for cells in splits.values())


def test_a_trained_conversation_is_known_in_another_form(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"messages": turns(f"box {number}", "a")} for number in range(50)])
    trained = read(data)
    alpaca = write_lines(
        tmp_path / "b.jsonl", [{"instruction": f"box {number}", "output": "b"} for number in range(50)]
    )
    meta = {"columns": trained.columns, "chat": {}} | trained.guesses
    assert len(first_columns(alpaca, meta=meta, new_data=True, val_fraction=0, test_fraction=0)["train"]) == 20


def test_rows_that_the_model_of_an_earlier_run_has_seen_are_not_held_out(tmp_path):
    data = write(tmp_path / "a.csv", ["text\n", *LINES])
    earlier = read(data)
    (tmp_path / "meta.json").write_text(json.dumps(earlier.guesses))
    later = corpus.read(
        pretrained.for_splitting(new_cfg(finetune, data=data, model=tmp_path, split_seed=1, **FRACTIONS))
    )
    assert later.splits["test"][0] and set(later.splits["test"][0]).isdisjoint(earlier.splits["train"][0])


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_folds_validate_each_row_once_beside_the_same_test_rows(tmp_path, name):
    data = write(tmp_path / name, ["text\n"] * (name == "a.csv") + LINES)
    folds = [(lines_of if name == "a.txt" else first_columns)(data, folds=4, fold=fold) for fold in range(4)]
    for fold in folds:
        assert len(fold["val"]) == pytest.approx(20, abs=1) and fold["test"] == folds[0]["test"]
        assert set(fold["val"]).isdisjoint(fold["train"])
    validated = [line for fold in folds for line in fold["val"]]
    assert sorted(validated + folds[0]["test"]) == [line.strip() for line in LINES]


def test_trained_sentences_are_left_out_of_held_out_text(tmp_path):
    data = write(tmp_path / "a.txt", LINES[:40] + LINES[:5] + LINES[40:45])
    val = write(tmp_path / "val.txt", LINES[10:20] + LINES[60:62])
    far = write(tmp_path / "far away.txt", [LINES[70].strip(), " ", LINES[0]])
    splits = lines_of(data, val_data=[str(val), str(far)])
    numbers = {name: [int(line.strip()[-4:-1]) for line in lines] for name, lines in splits.items()}
    assert numbers == {"train": [*range(40)], "val": [60, 61], "test": [*range(40, 45)], "val_far_away": [70]}


def test_trained_text_is_known_when_it_comes_back(tmp_path):
    meta = {"columns": {}} | read(write(tmp_path / "a.txt", LINES)).guesses
    resaved = tmp_path / "b.txt"
    resaved.write_text("".join(LINES[::-1]), "utf-16", newline="\r\n")
    scored = lines_of(resaved, meta=meta, new_data=True, val_fraction=0, test_fraction=0)["train"]
    assert sorted(scored) == [line.strip() for line in LINES[60:]]
    with pytest.raises(ValueError, match="--init-from"):
        read(resaved, meta=meta, warm_start=True, first_settings={})


def test_a_text_that_is_there_twice_has_nothing_to_hold_out(tmp_path):
    data = write(tmp_path / "a.txt", LINES * 2)
    assert read(data).splits.keys() == {"train"}
    assert read(data, split_copies=True).splits.keys() == read(data, run_format=2).splits.keys() >= {"val", "test"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val_data": "a.txt", "given": {"val_fraction"}}, "--val-fraction has no effect"),
        ({"split_seed": 1}, "drop --split-seed"),
        ({"folds": 3}, "--fold I"),
        ({"group": "id"}, "--group is for tables"),
    ],
)
def test_plain_text_refuses_what_would_have_no_effect(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path / "a.txt", LINES), **changes)


def test_too_large_a_text_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(plain_text.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="the limit for plain text is 1,073,741,824"):
        read(tmp_path / "a.txt")


def test_classify_keeps_copies_and_authors_together(tmp_path):
    def splits(rows, column):
        data = write_csv(tmp_path / "a.csv", rows)
        tables = classify.read_splits(new_cfg(classify, data=data, **FRACTIONS))[0]
        return {name: [cell.lower().strip() for cell in table.text(column)] for name, table in tables.items()}

    copies = [(spelling.format(number), number % 2) for number in range(60) for spelling in ("box {}", "BOX {} ")]
    assert_apart(splits([("text", "label"), *copies], "text"))
    by_author = [(number % 60, f"box {number}", number % 2) for number in range(180)]
    assert_apart(splits([("author_id", "text", "label"), *by_author], "author_id"))
