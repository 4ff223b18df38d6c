"""The tabular task, from a file to its predictions."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, assert_identical, launch_many, run, weights
from sklearn.metrics import f1_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tasks import tabular
from trueloop import classification

BRIEF = "--task tabular --steps 4 --width 8 --batch-size 32 --eval-every 4 --trackers none --checkpoint-every 0"


def shop(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    size, city = rng.uniform(0, 3, rows).round(2), rng.choice(["Köln", "NA", "None"], rows)
    frame = pd.DataFrame({"size": size, "city": city, "noise": rng.normal(size=rows).round(4)})
    frame.loc[::17, "noise"] = np.nan
    return frame.assign(grade=1 + 4 * size.astype(int).clip(max=2), price=1000 * size + 500 * (city == "NA"))


def save(frame, path, **style):
    frame.to_csv(path, index=False, **style)
    return path


def meta(out):
    return json.loads((out / "best" / "meta.json").read_text())


def log(out):
    return (out / "train.log").read_text()


def predictions(out, data, *flags):
    (out / "predictions.csv").unlink(missing_ok=True)  # or the next ones would get another name
    run("--out", out, "--predict", data, *flags)
    return pd.read_csv(out / "predictions.csv", keep_default_na=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A regression and a classification run, with their summaries."""
    folder = tmp_path_factory.mktemp("tabular")
    flags = [
        "--task tabular --steps 150 --width 32 --checkpoint-every 0 --eval-every 75 --data",
        save(shop(), folder / "shop.csv"),
    ]
    return folder, {
        target: run(*flags, "--target", target, "--ignore", other, "--out", folder / target)
        for target, other in (("price", "grade"), ("grade", "price"))
    }


def test_regression_is_scored_and_predicted_in_the_targets_units(trained, tmp_path):
    out, new = trained[0] / "price", shop(40, seed=1)
    data = save(new, tmp_path / "new.csv")
    rmse = np.sqrt(np.mean((predictions(out, data)["prediction"] - new["price"]) ** 2))
    assert rmse < 0.15 * new["price"].std()
    scores = run("--evaluate --out", out, "--data", data)
    assert (scores["test/rmse"], scores["test/count"]) == (pytest.approx(rmse, rel=1e-4), 40)
    assert run("--evaluate --out", out)["test/rmse"] == pytest.approx(trained[1]["price"]["test/rmse"])


def test_classification_keeps_the_users_labels(trained, tmp_path):
    out, new = trained[0] / "grade", shop(60, seed=1).query("grade != 5")  # a class is missing here
    data = save(new, tmp_path / "new.csv")
    found, scores = predictions(out, data), run("--evaluate --out", out, "--data", data)
    assert meta(out)["labels"] == ["1", "5", "9"]
    assert scores["test/accuracy"] == pytest.approx(np.mean(found["prediction"] == found["grade"]))
    assert scores["test/accuracy"] > 0.85
    assert scores["test/macro_f1"] == pytest.approx(f1_score(found["grade"], found["prediction"], average="macro"))
    np.testing.assert_allclose(found[["p_1", "p_5", "p_9"]].sum(axis=1), 1, atol=1e-5)
    with pytest.raises(ValueError, match="line 2: the label '7' is not one of this model's"):
        run("--evaluate --out", out, "--data", save(new.assign(grade=7), data))


def test_tensorboard_shows_the_confusion_matrix(trained):
    board = EventAccumulator(str(trained[0] / "grade" / "tensorboard")).Reload()
    header, *rows = board.Tensors("confusion/text_summary")[-1].tensor_proto.string_val[0].decode().splitlines()
    assert header.split()[-3:] == ["1", "5", "9"]
    assert sum(int(cell) for row in rows for cell in row.split()[1:]) == 20


def test_prediction_takes_any_column_order_extra_columns_and_unseen_categories(trained, tmp_path):
    out, new = trained[0] / "price", shop(10, seed=2)
    expected = predictions(out, save(new, tmp_path / "a.csv"))["prediction"]
    other = new[["noise", "city", "size"]].assign(note="=cmd").rename(columns=str.upper)
    other.loc[0, "CITY"] = "Oslo"
    found = predictions(
        out, save(other, tmp_path / "b.csv", sep=";", decimal=",", encoding="cp1252"), "--encoding cp1252"
    )
    assert found["prediction"][1:].tolist() == expected[1:].tolist()
    assert np.isfinite(found["prediction"][0]) and set(found["NOTE"]) == {"'=cmd"}
    with pytest.raises(ValueError, match="no column 'city'"):
        predictions(out, save(new.drop(columns="city"), tmp_path / "c.csv"))


def test_every_form_of_a_file_gives_the_same_weights(tmp_path):
    frame = shop(60).assign(day=pd.date_range("2024-01-01", periods=60), open=lambda frame: frame["size"] > 1)
    save(frame, tmp_path / "clean.csv")
    save(frame, tmp_path / "german.csv", sep=";", decimal=",", encoding="cp1252", date_format="%d.%m.%Y")
    save(frame.rename(columns=lambda name: f" {name.title()}"), tmp_path / "tabs.xls", sep="\t", encoding="utf-16")
    frame.to_excel(tmp_path / "book.xlsx", index=False, startrow=2)
    frame.to_json(tmp_path / "lines.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_parquet(tmp_path / "table.parquet")
    for data in list(tmp_path.iterdir()):
        flags = "--encoding cp1252" * (data.stem == "german")  # one umlaut is too little for a guess
        run(BRIEF, flags, "--target grade --data", data, "--out", tmp_path / data.stem)
    for name in ("german", "tabs", "book", "lines", "table"):
        assert_close(weights(tmp_path / name), weights(tmp_path / "clean"), 0)


def test_the_run_says_how_it_took_each_column_and_what_it_left_out(tmp_path):
    frame = shop(100).assign(
        customerId=np.arange(100)[::-1] + 7000,
        row=range(100),
        name=[f"person {row}" for row in range(100)],
        postcode=["01067", "80331"] * 50,
        day=pd.date_range("2024-01-01", periods=100),
        same="x",
    )
    frame.loc[[3, 4], "grade"] = np.nan  # pandas then writes 1.0, 5.0 and 9.0
    data, out = save(frame, tmp_path / "shop.csv"), tmp_path / "run"
    result = run(BRIEF, "--target GRADE --test-fraction 0 --data", data, "--out", out)
    for line in (
        "read 100 rows of 11 columns",
        "left out 2 rows with no 'grade' (first: line 5)",
        "classification (--problem) into '1', '5', '9'",
        "number columns: 'size', 'noise', 'price'",
        "category columns: 'city', 'postcode'",
        "date columns: 'day'",
        "left out (an id; --numeric keeps it): 'customerId', 'row'",
        "left out (an id or free text; --categorical keeps it): 'name'",
        "left out (one value in all training rows): 'same'",
        "train: filled in the training median for",
    ):
        assert line in log(out)
    assert result["val/count"] == 10


def test_scalers_and_categories_come_from_training_rows_and_labels_from_all(tmp_path):
    train = save(pd.DataFrame({"x": [1, 2, 3, 4], "c": list("aabb"), "y": ["NA", "null"] * 2}), tmp_path / "t.csv")
    val = save(pd.DataFrame({"y": ["None"], "c": ["z"], "x": [1000]}), tmp_path / "v.csv")
    run(BRIEF, "--target y --test-fraction 0 --data", train, "--val-data", val, "--out", tmp_path / "run")
    saved = meta(tmp_path / "run")
    assert (saved["columns"][0]["center"], saved["columns"][1]["categories"]) == (2.5, ["a", "b"])
    assert saved["labels"] == ["NA", "None", "null"]


def test_flags_overrule_what_is_inferred(tmp_path):
    data, out = save(shop(60).assign(id=range(60)), tmp_path / "shop.csv"), tmp_path / "run"
    flags = "--target grade --problem regression --numeric id --categorical size --ignore noise price --frequencies 2"
    assert "test/rmse" in run(BRIEF, flags, "--data", data, "--out", out)
    kinds = {plan["name"]: plan["kind"] for plan in meta(out)["columns"]}
    assert kinds == {"size": "category", "city": "category", "id": "number"}
    assert weights(out)["frequencies"].shape == (1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "set --target to a column"),
        ("--target prise", "did you mean 'price'"),
        ("--target grade", r"line 9: 'about 3' in column 'price' is not a number.*--categorical"),
        ("--target price", r"line 9: 'about 3' in column 'price' is not a number"),
        ("--target city --problem regression", "is not a number"),
        ("--target grade --ignore size city noise price", "no column to predict 'grade' from"),
        ("--target grade --ignore size --numeric size", "given to two of"),
    ],
)
def test_a_bad_request_is_refused(tmp_path, flags, message):
    frame = shop(60).astype({"price": object})
    frame.loc[7, "price"] = "about 3"
    with pytest.raises(ValueError, match=message):
        run(BRIEF, flags, "--data", save(frame, tmp_path / "shop.csv"), "--out", tmp_path / "run")


def test_a_resume_is_exact_and_sees_an_edit_to_any_file(tmp_path):
    data, val = save(shop(), tmp_path / "shop.csv"), save(shop(9, seed=1), tmp_path / "val.csv")
    flags = [
        "--task tabular --target grade --epochs 3 --dropout 0.1 --width 8 --trackers none --data",
        data,
        "--val-data",
        val,
    ]
    run(*flags, "--out", tmp_path / "whole")
    run(*flags, "--out", tmp_path / "parts", "--stop-at 3")
    save(shop(9, seed=2), val)
    with pytest.raises(ValueError, match="data"):
        run(*flags, "--out", tmp_path / "parts")
    save(shop(9, seed=1), val)
    run(*flags, "--out", tmp_path / "parts")
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_two_processes_resume_and_agree_with_one(tmp_path):
    data, one, two = save(shop(91), tmp_path / "shop.csv"), tmp_path / "one", tmp_path / "two"
    flags = ["--task tabular --target grade --steps 6 --batch-size 36 --optimizer sgd --clip-norm 0 --data", data]
    alone = run(*flags, "--out", one)
    steps = [[*flags, "--stop-at 4"], flags, ["--evaluate"], ["--predict", data]]
    launch_many(2, [[*step, "--out", two] for step in steps])
    assert_close(weights(two), weights(one))
    assert json.loads((two / "summary.json").read_text())["test/macro_f1"] == alone["test/macro_f1"]
    found = pd.read_csv(two / "predictions.csv")
    np.testing.assert_allclose(found["p_5"], predictions(one, data)["p_5"], atol=1e-4)


def test_very_many_classes_get_scores_without_a_matrix_and_then_a_refusal():
    targets = torch.tensor([0, 1, 1999])
    pairs = classification.classification_pairs(torch.eye(2000)[[0, 1, 1]], targets)
    assert "confusion" not in pairs
    assert classification.classification_metrics(pairs)["macro_f1"] == pytest.approx((1 + 2 / 3 + 0) / 3)
    with pytest.raises(ValueError, match="50,001 classes; the limit is 50,000"):
        classification.label_map(map(str, range(50_001)))


def warnings_of(capsys):
    return {line for line in capsys.readouterr().out.splitlines() if line.startswith("warning:")}


def test_an_ordinary_run_warns_of_nothing_and_its_auc_is_that_of_its_predictions(trained, tmp_path):
    out = trained[0] / "grade"
    assert "warning" not in log(out) + log(trained[0] / "price")
    new = shop(300, seed=3)
    new["grade"] = np.where(new.index % 4, new["grade"], 5)  # so that the AUC is not simply 1
    data = save(new, tmp_path / "new.csv")
    found = predictions(out, data)
    expected = np.mean([roc_auc_score(found["grade"] == grade, found[f"p_{grade}"]) for grade in (1, 5, 9)])
    assert run("--evaluate --out", out, "--data", data)["test/auc"] == pytest.approx(expected, abs=2e-3)
    assert expected < 0.95


def test_bins_follow_a_step_that_a_plain_linear_model_cannot(tmp_path):
    x = np.random.default_rng(0).uniform(0, 6, 600).round(3)
    data = save(pd.DataFrame({"x": x, "y": x.astype(int) % 2 + 0.5}), tmp_path / "steps.csv")
    flags = [
        "--task tabular --target y --layers 0 --steps 150 --lr 0.05 --trackers none --checkpoint-every 0 --data",
        data,
    ]
    binned, plain = (run(*flags, f"--bins {bins} --out", tmp_path / f"{bins}")["test/rmse"] for bins in (48, 0))
    assert binned < 0.2 and plain > 0.4


def test_members_differ_and_the_model_gives_their_mean():
    plan = {"columns": [{"kind": "number", "blanks": False}], "rows": 9, "labels": ["a", "b"], "edges": [[0, 0, 1.0]]}
    torch.manual_seed(0)
    model = tabular.build_model(tabular.Options(members=3), plan)
    inputs = torch.randn(5, 1), torch.zeros(5, 0, dtype=torch.long)
    each = model.each_member(*inputs).view(3, 5, 2).softmax(-1)
    assert (each[0] != each[1]).all()
    torch.testing.assert_close(model(*inputs).softmax(-1), each.mean(0))


def test_predict_keeps_the_training_files_decimal_mark(tmp_path):
    frame = pd.DataFrame({"menge": [f"{1 + row % 9}.{row:03}" for row in range(60)], "rabatt": ["1,5", "2"] * 30})
    data = save(frame.assign(preis=range(100, 160)), tmp_path / "train.tsv", sep="\t")
    run(BRIEF, "--target preis --data", data, "--out", tmp_path / "run")
    found = []
    for amount in ("8.000", "8000", "8"):
        (tmp_path / "new.tsv").write_text(f"menge\trabatt\n{amount}\t2\n")
        found += predictions(tmp_path / "run", tmp_path / "new.tsv")["prediction"].tolist()
    assert found[0] == found[1] != found[2]


def test_test_labels_that_training_never_saw_get_a_warning(tmp_path, capsys):
    test = save(shop(20).assign(city="Köln."), tmp_path / "test.csv")
    run(BRIEF, "--target city --data", save(shop(), tmp_path / "a.csv"), "--test-data", test, "--out", tmp_path / "run")
    assert any("20 rows with a label that training never saw ('Köln.')" in line for line in warnings_of(capsys))


def test_a_hidden_test_split_is_left_out(tmp_path):
    (tmp_path / "set").mkdir()
    save(shop(), tmp_path / "set" / "train.csv")
    save(shop(7).assign(grade=-1), tmp_path / "set" / "test.csv")
    assert run(BRIEF, "--target grade --data", tmp_path / "set", "--out", tmp_path / "run")["test/count"] == 20
    assert meta(tmp_path / "run")["labels"] == ["1", "5", "9"]


def test_numbers_with_a_unit_are_numbers_and_mixed_units_are_refused(tmp_path, capsys):
    frame = pd.DataFrame({"height": [f"{150 + row % 40}cm" for row in range(120)]})
    frame["weight"] = [f"{50 + row / 2} kg" for row in range(120)]
    flags = [BRIEF, "--target weight --data", save(frame, tmp_path / "kg.csv")]
    assert "test/rmse" in run(*flags, "--out", tmp_path / "run")
    assert "regression (--problem), of numbers with the unit 'kg'" in log(tmp_path / "run")
    assert not any("unit" in line for line in warnings_of(capsys))
    assert meta(tmp_path / "run")["mean"] == pytest.approx(80, abs=3)
    assert meta(tmp_path / "run")["columns"][0]["center"] == pytest.approx(170, abs=3)
    assert predictions(tmp_path / "run", tmp_path / "kg.csv")["prediction"].between(40, 120).all()
    assert "test/accuracy" in run(*flags, "--problem classification --out", tmp_path / "classes")
    frame.loc[0, "weight"] = "110 lb"
    save(frame, tmp_path / "kg.csv")
    with pytest.raises(ValueError, match=r"120 classes in 120 rows.*--problem classification"):
        run(*flags, "--out", tmp_path / "mixed")


def test_escape_codes_reach_the_predictions_but_not_the_terminal(tmp_path, capsys):
    red = "\x1b[31mred\x07"
    frame = shop(60).assign(kind=[red, "plain"] * 30).rename(columns={"size": "\x1b[2Jsize"})
    data = save(frame, tmp_path / "a.csv")
    run(BRIEF, "--target kind --data", data, "--out", tmp_path / "run")
    assert set(predictions(tmp_path / "run", data)["kind"]) == {red, "plain"}
    assert not re.search("[\x1b\x07]", "".join(capsys.readouterr()) + log(tmp_path / "run"))
    assert "\x1b" not in classification.confusion_preview({"confusion": (np.eye(2), 2)}, [red, "a"])["confusion"]


@pytest.mark.parametrize(
    ("column", "flags", "advice", "followed"),
    [
        ([*range(590, 0, -10), "many"], "--target grade", "--categorical or --ignore", "--categorical odd"),
        ([*range(590, 0, -10), "many"], "--target grade", "--categorical or --ignore", "--ignore odd"),
        ([*range(590, 0, -10), "many"], "--target odd", "--problem classification", "--problem classification"),
        (["01/02/2024", "03/04/2024"] * 30, "--target grade", "--date-order dmy", "--date-order dmy"),
        (range(60), "--target grade --ignore size city noise price", "--numeric", "--numeric odd"),
    ],
)
def test_following_an_errors_advice_trains(tmp_path, column, flags, advice, followed):
    command = [BRIEF, flags, "--data", save(shop(60).assign(odd=column), tmp_path / "a.csv"), "--out", tmp_path / "run"]
    with pytest.raises(ValueError, match=advice):
        run(*command)
    assert run(*command, followed)["status"] == "finished"


def test_a_small_table_gets_defaults_of_its_own_which_yield_to_flags(tmp_path):
    flags = [
        "--task tabular --target grade --width 8 --stop-at 2 --trackers none --data",
        save(shop(), tmp_path / "a.csv"),
    ]

    def settings(out, *more):
        run(*flags, "--out", tmp_path / out, *more)
        saved = json.loads((tmp_path / out / "config.json").read_text())["shaping"]
        return [saved[name] for name in ("batch_size", "lr", "epochs", "monitor")]

    assert settings("auto") == settings("auto", "--stop-at 3") == [64, 0.0075, 60, "val/brier"]
    assert "defaults for this data: --monitor val/brier --batch-size 64" in log(tmp_path / "auto")
    assert settings("steps", "--steps 9 --monitor val/loss") == [64, 0.0075, None, "val/loss"]
    assert settings("batch", "--batch-size 100") == [100, 0.015, 30, "val/brier"]
    (tmp_path / "mine.py").write_text("from tasks.tabular import *\nDEFAULTS = {'epochs': 2}")
    assert settings("mine", "--task", tmp_path / "mine.py") == [32, 0.001, 2, "val/loss"]


def test_the_brier_score():
    logits = torch.tensor([[0.8, 0.2], [0.5, 0.5], [1.0, 0.0]]).log()
    total, rows = classification.brier_pair(logits, torch.tensor([0, 1, 1]))["brier"]
    assert (float(total), rows) == (pytest.approx(0.08 + 0.5 + 2), 3)
