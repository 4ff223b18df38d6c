"""--predict replaces no file but its own unchanged output for the same input."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from trueloop.tables.predictions import write_predictions


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a.csv", "b.csv"):
        Path(name).write_text(name)


def write(value, predict="a.csv", out="run", **flags):
    return write_predictions(SimpleNamespace(out=out, predict=predict, **flags), {"prediction": [value]})


def results():
    return {path.name: path.read_text("utf-8-sig").split()[1] for path in Path("run").iterdir()}


def test_another_input_gets_another_file_and_the_same_input_the_same():
    for value, source in enumerate(["a.csv", "b.csv", "a.csv", "b.csv", "Once upon a time"]):
        write(value, source)
    assert results() == {"predictions.csv": "2", "predictions-b.csv": "3", "predictions-Once-upon-a-time.csv": "4"}
    Path("b.csv").write_text("other rows")
    assert write(5, "b.csv").name == "predictions-b-2.csv"


def test_an_edited_result_is_kept():
    write(1).write_text("prediction\nmine\n")
    write(2)
    assert results() == {"predictions.csv": "mine", "predictions-a.csv": "2"}


def test_an_input_with_the_default_name_is_kept():
    write(1)
    write(2, "run/predictions.csv")
    assert results() == {"predictions.csv": "1", "predictions-predictions.csv": "2"}


def test_without_a_cache_only_an_equal_file_is_written_again(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "a.csv")
    assert [write(value).name for value in (1, 1, 2)] == ["predictions.csv", "predictions.csv", "predictions-a.csv"]


@pytest.mark.parametrize(
    "target",
    ["data/train.csv", "data/notes.txt", "link.csv", "run/config.json", "run/best/a.csv", "~/new.csv", "a.csv"],
)
def test_predictions_overwrite_no_file_of_the_user_or_the_run(tmp_path, target):
    for name in ("data/train.csv", "data/notes.txt", "run/config.json", "run/best/a.csv", "new.csv", "a.csv", "b.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "link.csv").symlink_to("data/train.csv")
    with pytest.raises(ValueError, match=r"would overwrite.*set --predictions to another path"):
        write(1, predictions=target)
    assert {path.read_text() for path in tmp_path.rglob("*.*")} == {"mine"}


@pytest.mark.parametrize("target", ["", "~/else/found.csv", "found.csv", "run/found.csv"])
def test_predictions_replace_earlier_ones_of_the_same_input(tmp_path, target):
    for value in (1, 2):
        path = write(value, predictions=target)
    assert path.resolve() == tmp_path / (target.removeprefix("~/") or "run/predictions.csv")
    assert path.read_text("utf-8-sig").split() == ["prediction", "2"]


@pytest.mark.parametrize("other", [{"predict": "b.csv"}, {"out": "another-run"}])
def test_a_named_file_of_another_input_or_run_is_kept(other):
    write(1, predictions="found.csv")
    with pytest.raises(ValueError, match="would overwrite"):
        write(2, predictions="found.csv", **other)
