"""Several labels a row are refused by name, and the parts of a message are read."""

import pytest
from tiny_models import new_cfg, write_lines

from tasks import classify
from trueloop.language import turns
from trueloop.rules.texts import NEWEST

TAGS = [["bill"], ["ship"], ["login"], ["bill", "ship"], ["ship", "login"], ["bill", "login"]]
LISTS = {
    "JSON": TAGS,
    "numbers": [[0], [3, 7]],
    "multi-hot": [[0, 1, 1], [1, 0, 0]],
    "marks": [{"bill": True, "ship": False}, {"bill": True, "ship": True}],
    "Python": list(map(str, TAGS)),
    "NumPy": ["['bill' 'ship']", "['login']"],
    "tuples": [str(tuple(tags)) for tags in TAGS],
    "always two": ["bill,ship", "ship,login", "bill,login"],
    "only two tags": ["bill", "ship", "bill;ship"],
    "numbered tags": ["8", "20", "27", "3", "3,8", "8,20", "20,27"],
    "a tag given twice": [*map(" ".join, TAGS), "bill bill"],
    "angles": ["".join(f"<{tag}>" for tag in tags) for tags in TAGS],
    **{repr(between): list(map(between.join, TAGS)) for between in (",", ", ", ";", "|", " ", "\n", " / ", "+")},
}
SINGLE = {
    "lists of one": [["bill"], ["ship"]],
    "degrees": ["good", "very good", "bad", "very bad", "not bad"],
    "more degrees": ["good", "very good", "not very good", "bad", "very bad"],
    "verdicts": ["bad film", "good film", "bad book", "good book", "very good film"],
    "before and after": [f"{one} {other}" for one in ("low", "mid", "high") for other in ("low", "mid", "high")],
    "genres": ["science", "fiction", "science fiction"],
    "commas": ["Arts, Culture", "Paris, France", "Lyon, France", "Arts"],
    "two traits": ["good, strong", "good, weak", "bad, strong", "bad, weak"],
    "paths": ["sport/golf", "sport/ski", "sport", "news/world", "N/A"],
    "intervals": ["(0, 10]", "(10, 20]", "(20, 30]", "[30, 40)"],
    "grades": ["A+", "A", "C++", "C#", "C", "R&B", "[deleted]", "[level 2]"],
    "half stars": ["1", "1,5", "2", "2,5", "3", "4,5", "5"],
    "tenths": [f"{whole},{tenth}" for whole in range(1, 5) for tenth in range(10)],
}


def read(path, labels, **changes):
    rows = [{"text": f"box {row}", "label": label} for row, label in enumerate(labels * 4)]
    return classify.read_splits(new_cfg(classify, data=write_lines(path, rows), **{"run_format": 4} | changes))


@pytest.mark.parametrize("form", LISTS)
def test_several_labels_a_row_are_refused(form, tmp_path):
    with pytest.raises(ValueError, match="--target label holds a list of several labels a row"):
        read(tmp_path / "a.jsonl", LISTS[form])


@pytest.mark.parametrize("form", SINGLE)
def test_a_label_that_looks_like_a_list_is_one(form, tmp_path):
    assert len(read(tmp_path / "a.jsonl", SINGLE[form], decimal="comma")[0]["train"]) == 4 * len(SINGLE[form])


def test_the_problem_declares_joined_words_as_classes_but_no_real_list(tmp_path):
    assert len(read(tmp_path / "a.jsonl", LISTS["only two tags"], problem="classification")[0]["train"]) == 12
    with pytest.raises(ValueError, match="several labels"):
        read(tmp_path / "a.jsonl", TAGS, problem="classification")


@pytest.mark.parametrize(
    "words", [{"value": "a"}, {"content": "a"}, {"text": None, "value": "a"}, {"text": {"value": "a", "notes": []}}]
)
def test_the_words_of_a_part_under_any_field(words):
    parts = [{"type": "reasoning"} | words, {"type": "text"} | words, {"type": "output_text", "text": "b"}]
    message = turns.parse({"role": "assistant", "content": parts, "loss_weight": 0.0}, "row 1", NEWEST)
    assert (message["content"], message["reasoning"], message["weight"]) == ("ab", "a", 0)


def test_the_value_of_another_kind_of_part_is_no_text():
    with pytest.raises(ValueError, match="something other than text"):
        turns.parse({"role": "user", "content": [{"type": "image_url", "value": "a.png"}]}, "row 1", NEWEST)
    result = turns.parse({"role": "tool", "content": [{"type": "context", "value": 3}]}, "row 1", NEWEST)
    assert result["content"] == '[{"type": "context", "value": 3}]'
