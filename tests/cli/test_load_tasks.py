"""`trueloop.load(...).predict` gives the answers of --predict, for each ready task."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, run
from PIL import Image

import trueloop

FLAGS = {
    "tabular": "--data shop.csv --target grade --ignore price --width 4 --members 2",
    "forecast": "--data days.csv --lookback 8 --horizon 3",
    "seq2seq": "--data words.csv --source word --target spelt --width 8 --layers 1 --lr 0.05 --steps 40",
    "classify": "--data reviews.csv --model model --max-tokens 16",
    "finetune": "--data pairs.jsonl --model model --lora 2 --new-tokens 5",
    "images": "--data pictures --image-size 7 --width 4",
}


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """The loaded run, and what --predict wrote. The inputs are those of the stored runs."""

    def train(task, source, *flags):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1-tasks" / task, tmp_path / "copy"))
        run("--task", task, "--steps 3 --eval-every 0 --checkpoint-every 0 --trackers none --out run", FLAGS[task])
        run("--out run --predict", source, *flags)
        written = pd.read_csv("run/predictions.csv", keep_default_na=False)
        Path("run/predictions.csv").unlink()
        return trueloop.load("run"), written

    yield train
    assert not Path("run/predictions.csv").exists()


def assert_same(answers, written):
    assert len(answers.columns) > 1
    pd.testing.assert_frame_equal(
        answers.reset_index(drop=True), written[answers.columns], check_dtype=False, atol=1e-6
    )


def test_tabular_matches_columns_by_name_and_keeps_the_index(trained):
    saved, written = trained("tabular", "shop.csv")
    rows = pd.read_csv("shop.csv", keep_default_na=False)  # a city is called NA
    rows = rows.drop(columns="grade").iloc[:, ::-1].rename(index="row {}".format)
    answers = saved.predict(rows)
    assert_same(answers, written)
    assert answers.index.equals(rows.index)
    with pytest.raises(ValueError, match="size"):
        saved.predict(rows.drop(columns="size"))


def test_forecast(trained):
    saved, written = trained("forecast", "days.csv")
    for rows in (pd.read_csv("days.csv"), pd.read_csv("days.csv", index_col="date", parse_dates=True)):
        assert_same(saved.predict(rows).astype({"date": str}), written)


def test_seq2seq(trained):
    saved, written = trained("seq2seq", "new.csv")
    assert saved.predict(written["word"].tolist()) == written["prediction"].tolist()
    assert saved.predict(written["word"][0]) == written["prediction"][0] != ""


def test_classify(trained):
    saved, written = trained("classify", "new.csv")
    assert_same(saved.predict(written["text"].tolist()), written)


def test_finetune_samples_the_same_text(trained):
    saved, written = trained("finetune", "new.csv", "--new-tokens 7 --temperature 1")
    prompts = pd.read_csv("new.csv")
    assert saved.predict(prompts, new_tokens=7, temperature=1) == written["prediction"].tolist()
    assert saved.predict(prompts, new_tokens=1, temperature=1) != written["prediction"].tolist()


def test_images(trained):
    saved, written = trained("images", "pictures")
    paths = list(map(Path, written["image"]))
    for pictures in (paths, [Image.open(path).copy() for path in paths]):
        assert_same(saved.predict(pictures).drop(columns="image", errors="ignore"), written)
