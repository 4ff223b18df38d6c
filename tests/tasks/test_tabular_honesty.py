"""`tabular` holds out rows that are new to the model, keeps its plan in a warm start, and learns what was meant."""

# ruff: noqa: F811

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import curve, run
from loaded import loaded
from logs import logged  # noqa: F401
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from test_tabular import BRIEF, meta, predictions, save, shop

from tasks import tabular
from trueloop.tables.features import value_edges
from trueloop.tables.reader import read_table


def settings(**flags):
    usual = {"seed": 0, "val_fraction": 0.2, "test_fraction": 0.2, "meta": None, "new_data": False, "run_format": 4}
    return SimpleNamespace(**vars(tabular.Options(target="y")) | usual | flags)


def plan(frame, tmp_path, style=None, **flags):
    return tabular.make_plan(settings(data=str(save(frame, tmp_path / "a.csv", **style or {})), **flags))


def people(visits=4):
    person = np.arange(60).repeat(visits)
    return pd.DataFrame({"height": 150 + person * 0.5, "eyes": np.array(["blue", "grey"])[person % 2], "y": person % 3})


def sides(tables, column="height"):
    """The split of each value, which must have only one."""
    values = {name: set(table.frame[column].str.replace(",", ".").astype(float)) for name, table in tables.items()}
    assert sum(map(len, values.values())) == len(set.union(*values.values()))
    return values


def test_copies_stay_together_whatever_their_row_ids_targets_spellings_and_order(tmp_path):
    frame = people()
    expected = sides(plan(frame, tmp_path)[0])
    assert list(map(len, expected.values())) == [36, 12, 12]
    other = frame.assign(id=range(240), y=frame["y"] % 2, eyes=frame["eyes"].str.upper())
    other = other.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert sides(plan(other, tmp_path, {"sep": ";", "decimal": ",", "float_format": "%.2f"}, seed=3)[0]) == expected


@pytest.mark.parametrize(
    ("name", "spelling"), [("patient_id", "{}"), ("SubjectID", "{}"), ("customer", "Ms {}"), ("who", "P{:03}")]
)
def test_a_repeating_id_keeps_its_rows_together_and_is_no_input(tmp_path, logged, name, spelling):
    frame = people().assign(pulse=np.arange(240) / 7, visit_id=np.arange(240) // 2, clinic_id=np.arange(240) // 20)
    tables, found = plan(frame.assign(**{name: [spelling.format(row // 4) for row in range(240)]}), tmp_path)
    assert list(map(len, sides(tables).values())) == [36, 12, 12]
    assert found["group"] == name not in [column["name"] for column in found["columns"]]
    assert f"{name!r} looks like an id that repeats" in "".join(logged())


def test_the_group_flag_overrules_the_guess(tmp_path):
    frame = people().assign(pulse=np.arange(240) / 7, store_id=np.arange(240) % 20, family=np.arange(240) // 8)
    assert (
        plan(frame, tmp_path, group="none")[1]["group"]
        == plan(frame, tmp_path, categorical=["store_id"])[1]["group"]
        == ""
    )
    assert list(map(len, sides(plan(frame, tmp_path, group="FAMILY")[0], "family").values())) == [18, 6, 6]


def test_infinity_is_a_blank_and_a_stray_word_makes_no_categories(tmp_path):
    frame = people(1).assign(dose=["1.5", "2", "Infinity", "4", "-inf"] * 12, y=["0.5", "1.5", "inf"] * 20)
    tables, found = plan(frame, tmp_path)
    assert (found["columns"][2]["kind"], found["columns"][2]["blanks"], "labels" in found) == ("number", True, False)
    assert sum(map(len, tables.values())) == 40
    for doses in (["1.5", "2", "2.5", "3", "3.5", "high"] * 10, [*range(30), *["below 1"] * 30]):
        with pytest.raises(ValueError, match=r"in column 'dose' is not a number.*--categorical"):
            plan(people(1).assign(dose=doses), tmp_path)
    assert plan(people(1).assign(kids=["0", "1", "2", "3+"] * 15), tmp_path)[1]["columns"][2]["kind"] == "category"


def test_a_rare_class_keeps_its_rate():
    cfg = tabular.Options(members=1)
    logits = torch.tensor([0.97, 0.03]).log().requires_grad_()
    model = SimpleNamespace(members=1, classifies=True, combine=lambda outputs: outputs)
    tabular.training_pairs(model, logits.expand(100, 2), (torch.arange(100) < 3).long(), cfg)["loss"][0].backward()
    assert logits.grad.abs().max() < 1e-4  # the true rate is where the loss is least


def test_an_amount_that_is_mostly_zero_gets_its_bins_where_it_is_not():
    amounts = torch.cat([torch.zeros(5000), torch.arange(1.0, 21).repeat(10)])
    assert set(value_edges(amounts[:, None], 48)[0]) == set(range(21))
    assert value_edges(torch.arange(101.0)[:, None], 4) == [[0, 25, 50, 75, 100]]


def claims(rows, seed):
    """Nine in ten amounts are zero. The others take 24 values, and every second one makes the answer likely."""
    rng = np.random.default_rng(seed)
    age, tariff = rng.normal(size=rows).round(4), rng.integers(1, 25, rows) * (rng.random(rows) < 0.1)
    logits = age + 5 * np.where(tariff % 2, 1, -1) * (tariff > 0)
    return pd.DataFrame({"age": age, "amount": tariff * 137, "y": logits > rng.logistic(size=rows)})


def test_exact_amounts_are_told_apart_as_well_as_boosting_does(tmp_path):
    train, test = claims(5000, 0), claims(3000, 1)
    flags = [
        "--task tabular --target y --width 32 --epochs 15 --trackers none --checkpoint-every 0 --out",
        tmp_path / "run",
    ]
    found = run(*flags, "--data", save(train, tmp_path / "a.csv"), "--test-data", save(test, tmp_path / "b.csv"))
    boosting = HistGradientBoostingClassifier(random_state=0).fit(train[["age", "amount"]], train["y"])
    assert found["test/auc"] >= roc_auc_score(test["y"], boosting.predict_proba(test[["age", "amount"]])[:, 1])


@pytest.mark.parametrize(
    ("classes", "rows", "run_format", "epochs"),
    [(2, 20_000, 3, 15), (2, 10_000, 3, 30), (3, 20_000, 3, 30), (2, 20_000, 2, 30)],
)
def test_only_a_new_run_on_a_large_table_of_two_classes_is_shorter(classes, rows, run_format, epochs):
    cfg = settings(**tabular.DEFAULTS, given=set(), run_format=run_format)
    defaults = tabular.DEFAULTS | tabular.defaults_for(cfg, {"labels": list("abc"[:classes]), "rows": rows})
    assert defaults["epochs"] == epochs


@pytest.fixture(scope="module")
def may(tmp_path_factory):
    folder = tmp_path_factory.mktemp("may")
    files = [save(shop(rows, seed), folder / f"{seed}.csv") for seed, rows in enumerate((200, 30, 20))]
    flags = [BRIEF, "--target grade --ignore price --test-fraction 0 --val-data", *files[1:]]
    return folder, flags, run(*flags, "--data", files[0], "--out", folder / "run")


def test_each_validation_file_is_a_split(may):
    folder, flags, _ = may
    cfg = settings(target="grade", data=str(folder / "0.csv"), val_data=list(map(str, flags[2:])), test_fraction=0)
    assert {name: len(rows) for name, rows in tabular.load_data(cfg)[0].items()} == {
        "train": 200,
        "val": 30,
        "val_2": 20,
    }
    with pytest.raises(ValueError, match="--val-fraction has no effect"):
        run(*flags, "--val-fraction 0.2 --data", folder / "0.csv", "--out", folder / "refused")


def test_a_grown_and_resaved_file_is_scored_on_its_new_rows(may, tmp_path, capsys):
    grown = pd.concat([shop(), shop(25, seed=9)]).sample(frac=1, random_state=0).iloc[:, ::-1]
    grown.to_parquet(tmp_path / "grown.parquet")
    assert run("--evaluate --out", may[0] / "run", "--data", tmp_path / "grown.parquet")["test/count"] == 25
    assert "left out 200 of 225 rows that were trained on" in capsys.readouterr().out


def test_a_warm_start_begins_as_the_earlier_model_or_is_refused(may, tmp_path):
    folder, flags, _ = may
    june = shop(90, seed=5).query("city != 'Köln' and grade > 1").assign(size=lambda rows: rows["size"] * 3)
    warm = [*flags, "--init-from", folder / "run", "--out", tmp_path / "run", "--data"]
    for frame, more in ((june.assign(grade=7), ""), (june.drop(columns="size"), ""), (june, "--target city")):
        with pytest.raises(ValueError, match="--init-from"):
            run(*warm, save(frame, tmp_path / "june.csv"), more)
    run(*warm, tmp_path / "june.csv")
    assert curve(tmp_path / "run", "val/loss")[0] == pytest.approx(may[2]["val/loss"])
    assert len(meta(tmp_path / "run")["trained"]) == 2


def test_infer_takes_a_frame_of_any_types_and_answers_as_predict_does(may, tmp_path):
    out, new = may[0] / "run", shop(20, seed=7)
    expected = predictions(out, save(new, tmp_path / "new.csv")).iloc[:, -5:]
    infer = loaded(tabular, out)
    typed = new.astype({"city": "category", "noise": "Float64", "size": "float32"}).iloc[:, ::-1]
    for frame in (new, typed, new.astype(object), new.astype(str), new.convert_dtypes(dtype_backend="pyarrow")):
        pd.testing.assert_frame_equal(infer(frame), expected)
    pd.testing.assert_frame_equal(infer(new[5:9]), expected[5:9], atol=1e-5)
    with pytest.raises(ValueError, match="the input has no column 'city'"):
        infer(new.drop(columns="city"))


@pytest.mark.parametrize("kept", ["train.log", "best/meta.json"])
def test_an_older_run_reads_its_file_in_the_code_page_that_it_began_with(tmp_path, kept):
    data = save(shop(20), tmp_path / "a.csv", encoding="cp1252")
    (tmp_path / "best").mkdir()
    said = (
        f"{data}: not UTF-8, so read as cp1252; if"
        if kept == "train.log"
        else json.dumps({"reading": {"encoding": "cp1252"}})
    )
    (tmp_path / kept).write_text(said)
    assert "Köln" in read_table(data, settings(run_format=2, out=str(tmp_path))).text("city")
