import json
import random
import re
import shutil

import pandas as pd
import pytest
import torch
import transformers
from helpers import curve, run, weights
from safetensors.torch import load_file
from task_checks import check_advice, check_resume, moved, predictions, shown, write_csv
from tiny_models import infer, new_cfg, save_encoder

from tasks import classify

CUES = {"good": "9", "fine": "9", "bad": "1", "poor": "1", "NA": "None"}
TASK = "--task classify --batch-size 16 --trackers none"


def make_rows(count, first=0):
    noise, rows = random.Random(0), [("text", "label")]
    for number, cue in enumerate(noise.choices(list(CUES), k=count), first):
        filler = noise.choices(["the", "a", "film", "book", "was"], k=noise.choice([0, 1, 2, 3, 40]))
        rows.append((" ".join([cue, *filler, str(number)]), CUES[cue]))
    return rows


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("data") / "reviews.csv", make_rows(200))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """A run whose --model folder is gone afterwards."""
    folder = tmp_path_factory.mktemp("run")
    model = save_encoder(folder / "model")
    result = run(
        TASK,
        "--data",
        data,
        "--model",
        model,
        "--trackers tensorboard --frozen 0 --lr 5e-3 --epochs 8 --out",
        folder / "run",
    )
    shutil.rmtree(model)
    return folder / "run", result


def test_it_learns_and_evaluate_repeats_the_scores(trained):
    out, result = trained
    assert result["test/accuracy"] == result["test/macro_f1"] == 1
    assert run("--evaluate --out", out).items() <= result.items()
    new = write_csv(out.parent / "new.csv", make_rows(150, first=200))
    assert run("--evaluate --out", out, "--data", new)["test/count"] == 150
    resaved = write_csv(out.parent / "resaved.csv", [row[::-1] for row in make_rows(200)])
    assert run("--evaluate --out", out, "--data", resaved)["test/count"] == result["val/count"] + result["test/count"]
    assert "confusion" in shown(out)


def test_predictions_have_the_users_labels_and_match_from_pretrained(trained, tmp_path):
    texts = ["bad film", "NA", "good " + "the " * 300, "", "=fine", "fine book was a book"]
    source = write_csv(tmp_path / "new.csv", [("id", "Text"), *enumerate(texts)])
    out = moved(trained[0], tmp_path)
    rows = predictions(out, source, "--batch-size 4")
    assert [row["id"] for row in rows] == list("012345")
    assert [rows[index]["prediction"] for index in (0, 1, 5)] == ["1", "None", "9"]
    assert rows[4]["Text"] == "'=fine"
    answers = infer(classify, out, pd.DataFrame({"other": 1, "TEXT": texts}, index=list("abcdef")))
    assert list(answers.index) == list("abcdef") and list(answers.prediction) == [row["prediction"] for row in rows]
    assert list(answers.p_9) == pytest.approx([float(row["p_9"]) for row in rows], abs=2e-6)
    assert (
        list(infer(classify, out, "bad film").prediction)
        == list(infer(classify, out, ["bad film"]).prediction)
        == ["1"]
    )
    pipeline = transformers.pipeline("text-classification", str(out / "best"), device="cpu")
    for row, theirs in zip(rows, pipeline(texts, truncation=True, max_length=128), strict=True):
        assert (row["prediction"], float(row["probability"])) == (theirs["label"], pytest.approx(theirs["score"], 1e-4))


def test_a_stopped_run_predicts(data, encoder, tmp_path):
    run(TASK, "--data", data, "--model", encoder, "--stop-at 1 --out", tmp_path)
    assert len(predictions(tmp_path, data)) == 200


def test_grouping_by_length_changes_nothing(encoder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder)
    lengths = torch.tensor([3, 120, 5, 40, 3, 38, 2, 4, 100])
    ids = torch.randint(1, 18, (9, 120)).masked_fill(torch.arange(120) >= lengths[:, None], classify.PADDING)
    assert len(classify.length_groups(sorted(lengths.tolist(), reverse=True))) == 3
    alone = torch.cat([model(row[None, :length]).logits for row, length in zip(ids, lengths, strict=True)])
    torch.testing.assert_close(classify.logits_by_length(model, ids), alone)


def test_the_lower_half_is_frozen_and_cut_texts_are_reported(data, encoder, tmp_path, capsys):
    run(TASK, "--data", data, "--model", encoder, "--steps 3 --max-tokens 20 --out", tmp_path)
    before, after = load_file(encoder / "model.safetensors"), weights(tmp_path)
    changed = {".".join(name.split(".")[:3]) for name in before if not before[name].equal(after[f"bert.{name}"])}
    assert changed == {"encoder.layer.1", "pooler.dense.weight", "pooler.dense.bias"}
    assert "to --max-tokens 20" in capsys.readouterr().out


def test_a_head_for_other_labels_is_replaced(trained, tmp_path):
    two = write_csv(tmp_path / "two.csv", [row for row in make_rows(40) if row[1] != "None"])
    run(TASK, "--data", two, "--model", trained[0] / "best", "--steps 1 --out", tmp_path / "run")
    assert len(weights(tmp_path / "run")["classifier.bias"]) == 2


def test_a_kept_head_keeps_its_order_of_labels(trained, data, tmp_path):
    """The trained head, with its outputs turned round, must be right before any update."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained[0] / "best")
    for weight in model.classifier.parameters():
        weight.data = weight.data.flip(0)
    model.config.id2label = {0: "NONE", 1: "9", 2: "1"}
    model.save_pretrained(shutil.copytree(trained[0] / "best", tmp_path / "model"))
    run(TASK, "--data", data, "--model", tmp_path / "model", "--steps 1 --out", tmp_path / "run")
    assert curve(tmp_path / "run", "val/accuracy")[0] == 1
    assert json.loads((tmp_path / "run/best/config.json").read_text())["label2id"] == {"None": 0, "9": 1, "1": 2}
    assert classify.in_order_of_head(["a", "neutral", "z"], {"0": "neutral", "1": "x", "2": "y"}) == [
        "neutral",
        "a",
        "z",
    ]


def test_labels_that_training_never_saw_are_doubted_and_escape_codes_are_not_printed(data, encoder, tmp_path, capsys):
    test = write_csv(tmp_path / "test.csv", [("text", "label"), ("good", "9"), ("bad", "\x1b[31m1\x9b")])
    run(TASK, "--data", data, "--test-data", test, "--model", encoder, "--steps 1 --out", tmp_path / "run")
    printed = capsys.readouterr().out
    assert "warning: the test split has 1 row with a label that training never saw" in printed
    assert not {"\x1b", "\x9b"} & set(printed)


def test_a_tilde_is_the_home_folder(data, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(encoder.parent))
    run(TASK, "--data", data, f"--model ~/{encoder.name} --steps 1 --out", tmp_path)
    assert (tmp_path / "best/tokenizer.json").is_file()


def test_code_in_a_model_folder_is_not_run(data, encoder, tmp_path):
    model = shutil.copytree(encoder, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ValueError, match=r"cannot be loaded.*custom code"):
        run(TASK, "--data", data, "--model", model, "--out", tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_a_model_with_no_tokenizer_is_refused(data, encoder, tmp_path):
    model = shutil.copytree(encoder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match=r"cannot be loaded.*tokenizer"):
        run(TASK, "--data", data, "--model", model, "--out", tmp_path / "run")


def test_resume_is_exact(data, tmp_path):
    model = save_encoder(tmp_path / "model", dropout=0.1)
    check_resume([TASK, "--data", data, "--model", model], tmp_path, stop_at=13)


def test_a_warm_start_keeps_the_labels_and_refuses_new_ones(trained, tmp_path):
    later = write_csv(tmp_path / "later.csv", [row for row in make_rows(60, first=300) if row[1] != "1"])
    flags = [TASK, "--model", trained[0].parent / "model", "--init-from", trained[0], "--steps 1"]
    run(*flags, "--data", later, "--out", tmp_path / "run")
    assert curve(tmp_path / "run", "val/accuracy")[0] == 1
    assert json.loads((tmp_path / "run/best/meta.json").read_text())["labels"] == ["1", "9", "None"]
    other = write_csv(tmp_path / "other.csv", [*make_rows(20, first=300), ("good book", "5")])
    with pytest.raises(ValueError, match=r"'5' is not one of this model's.*--init-from"):
        run(*flags, "--data", other, "--out", tmp_path / "other")


def test_ratings_stay_a_quantity_in_their_own_units(encoder, tmp_path):
    ratings = {"good": 1004.5, "fine": 1003.25, "poor": 1002, "bad": 1000.5}
    rows = [(f"{cue} {number}", rating) for number in range(20) for cue, rating in ratings.items()]
    data = write_csv(tmp_path / "a.csv", [("text", "label"), *rows, ("good film", "n/a")])
    result = run(TASK, "--data", data, "--model", encoder, "--frozen 0 --lr 5e-3 --steps 50 --out", tmp_path / "run")
    assert "test/accuracy" not in result and result["test/mae"] <= result["test/rmse"] < 0.3
    texts = [f"{cue} 99" for cue in ratings]
    answers = infer(classify, tmp_path / "run", texts).prediction
    assert list(answers) == pytest.approx(list(ratings.values()), abs=0.4)
    [theirs] = transformers.pipeline("text-classification", str(tmp_path / "run/best"), device="cpu")(texts[0])
    mean, std = map(float, re.fullmatch(r"\(label - (.*)\) / (.*)", theirs["label"]).groups())
    assert mean + std * theirs["score"] == pytest.approx(answers[0], abs=1e-4)


def test_whole_numbers_are_classes_if_few_and_else_need_a_word(encoder, tmp_path):
    def plan(labels, **changes):
        data = write_csv(tmp_path / "a.csv", [("text", "label"), *enumerate(labels)])
        return classify.load_data(new_cfg(classify, data=data, model=encoder, **changes))[1]

    assert plan([1.0, 2.0, 5.0])["labels"] == ["1", "2", "5"]
    with pytest.raises(ValueError, match=r"30 different whole numbers.*--problem"):
        plan(range(30))
    assert len(plan(range(30), problem="classification")["labels"]) == 30
    assert plan(range(30), problem="regression")["mean"] == 14.5
    assert plan([f"{number}.5 kg" for number in range(30)])["mean"] == 15
    assert plan([0.5, 1.5], run_format=2)["labels"] == ["0.5", "1.5"]


def test_a_rare_label_keeps_its_rate(encoder, tmp_path):
    data = write_csv(tmp_path / "a.csv", [("text", "label"), *((number, number % 32 == 0) for number in range(64))])
    flags = "--val-fraction 0 --test-fraction 0 --batch-size 64 --lr 5e-3 --steps 40"
    run(TASK, "--data", data, "--model", encoder, flags, "--out", tmp_path / "run")
    assert infer(classify, tmp_path / "run", "99").p_True[0] == pytest.approx(1 / 32, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "message", "advised"),
    [
        ("--max-tokens 129", "--max-tokens must be from 3 to 128", "--max-tokens 128"),
        ("--target lable", "did you mean 'label'", "--target label"),
        ("--text 2", "both the column 'label'", "--text 1"),
        ("--frozen 1", "--frozen must be", "--frozen 0.9"),
    ],
)
def test_refusals(data, encoder, tmp_path, flags, message, advised):
    check_advice([TASK, "--data", data, "--model", encoder, "--out", tmp_path / "run"], flags, message, advised)
