"""Each guard of `tabular` and `forecast`, on its fault and on the ordinary table that looks most like it."""

# ruff: noqa: F811

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import run
from logs import logged  # noqa: F401

from tasks import forecast, tabular
from trueloop.tables.features import read_values
from trueloop.tables.reader import read_table

USUAL = {"seed": 0, "val_fraction": 0.1, "test_fraction": 0.2, "meta": None, "new_data": False, "given": set()}


@pytest.fixture(autouse=True)
def rng(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def save(frame, name="a.csv", **style):
    pd.DataFrame(frame).to_csv(name, index=False, **style)
    return name


def settings(data, **flags):
    return SimpleNamespace(**vars(tabular.Options(target="y")) | USUAL | flags, data=data, init_from="first")


def plan(frame, **flags):
    return tabular.make_plan(settings(save(frame), **flags))


def scored(frame, meta, **style):
    """The rows that --evaluate scores."""
    return tabular.reuse_plan(settings(save(frame, "b.csv", **style), meta=meta, new_data=True))[0]["train"]


def series(data, **flags):
    options = forecast.Options(lookback=12, horizon=3)
    return forecast.load_data(SimpleNamespace(**vars(options) | USUAL | flags, data=data, init_from="first"))


def kinds(meta):
    return {column["name"]: column["kind"] for column in meta["columns"]}


def are_apart(tables, name):
    sides = [set(table.text(name)) for table in tables.values()]
    return sum(map(len, sides)) == len(set.union(*sides))


def coins(rng, rows=200, decimals=3):
    return pd.DataFrame(rng.normal(size=(rows, 4)).round(decimals), columns=list("abcd")).assign(
        y=rng.integers(0, 2, rows)
    )


def visits(rng, people=45, each=10):
    """A coin toss for each person, whom three columns give away."""
    frame = coins(rng, people).loc[np.arange(people).repeat(each)]
    return frame.assign(a=rng.normal(size=len(frame)).round(3)).reset_index(names="who")


@pytest.mark.parametrize("name", ["patient.id", "ID/Patient", "Patient ID (masked)", "PatientNo", "subject#", "id2"])
def test_a_name_is_split_into_words_at_any_separator(rng, name):
    assert plan(coins(rng).assign(**{name: np.arange(200) // 4}))[1]["group"] == name


@pytest.mark.parametrize("spelling", ["{}", "P{:03}", "mouse {} of the cage"])
def test_a_column_of_any_name_is_an_id_if_its_rows_share_other_inputs(rng, spelling):
    frame = visits(rng).sample(frac=1, random_state=0)
    tables, meta = plan(frame.assign(who=frame["who"].map(spelling.format)))
    assert meta["group"] == "who"
    assert are_apart(tables, "b")


def test_serial_numbers_are_ids_if_their_measurements_are_near(rng):
    frame = visits(rng)
    frame[["b", "c", "d"]] += rng.normal(0, 0.1, (450, 3))
    assert plan(frame.assign(who=frame["who"].map("S{:02}".format)))[1]["group"] == "who"


def test_codes_places_fractions_and_the_cells_of_copies_are_no_ids(rng):
    code = np.sort(rng.integers(10, 90, 800))
    chapter = np.array(list("EIJK"))[code % 4]
    stays = coins(rng, 800).assign(row=range(800), chapter=chapter, x=chapter + code.astype(str), y=code / 7)
    places = visits(rng).rename(columns={"who": "x"}).assign(y=rng.normal(size=450))
    copies = pd.concat([coins(rng).assign(x=rng.integers(0, 10**5, 200))] * 3).assign(row=range(600))
    for frame in (stays, places, copies, coins(rng).assign(x=1.5, user=np.arange(200) // 4 / 8)):
        meta = plan(frame)[1]
        assert meta["group"] == ""
        assert {"x", "user"} & kinds(meta).keys()


@pytest.mark.parametrize("people", [12, 45])
def test_the_coarser_id_keeps_its_rows_together(rng, people):
    frame = visits(rng, people).rename(columns={"who": "patient_id"})
    rows = np.arange(len(frame))
    frame = frame.assign(record_id=rows.clip(1), visit_id=rows // 2, batch_id=rows % 55, doctor_id=rows % 11)
    assert plan(frame)[1]["group"] == "patient_id"


def test_a_held_out_file_says_whether_ids_will_be_new(rng):
    january, february = (coins(rng).assign(store_id=np.arange(200) % 20) for _ in range(2))
    tables, meta = plan(january, val_data=save(february, "b.csv"))
    assert (meta["group"], kinds(meta)["store_id"], len(tables["val"])) == ("", "category", 200)
    tables, meta = plan(january, val_data=save(february.assign(store_id=february["store_id"] + 20), "b.csv"))
    assert are_apart(tables, "store_id")


def test_row_numbers_are_left_out_and_rising_quantities_are_not(rng):
    rows = np.arange(200)
    frame = coins(rng).assign(sample=10_001 + rows, dose=rows + rows // 2, year=1800 + rows, NO=rows % 70)
    assert kinds(plan(frame.assign(y=rows / 3))[1]) == dict.fromkeys([*"abcd", "dose", "year", "NO"], "number")
    assert "tube" not in kinds(plan(coins(rng).assign(tube=500 + 10 * rows, y=rows // 100))[1])


@pytest.mark.parametrize("spelling", ["{}.0", "{:,}"])
def test_row_numbers_are_known_however_they_were_saved(rng, spelling):
    frame = coins(rng).assign(sample=[spelling.format(10_001 + row) for row in range(200)], x=1 + np.arange(200) / 1000)
    assert list(kinds(plan(frame)[1])) == [*"abcd", "x"]


def test_a_gas_is_forecast_and_a_row_number_is_not(rng):
    days = {"date": pd.date_range("2024-01-01", periods=100), "No.": range(100), "station id": 7}
    for gas in (rng.random(100), rng.integers(0, 40, 100)):
        assert series(save(days | {"NO": gas, "index": rng.random(100)}))[1]["variables"] == ["NO", "index"]


@pytest.mark.parametrize("target", ["rent", "class", "fixed"])
def test_every_town_is_learned_and_scored_again(rng, target):
    def rents():
        town = np.arange(60).repeat(20)
        rent = (10 * town + rng.normal(0, 20, 1200)).round(1)
        y = {"rent": rent, "class": rent + rng.normal(0, 200, 1200) > 300, "fixed": 10.5 * town}[target]
        return pd.DataFrame({"town": town.astype(str) + "ton", "y": y} | ({} if target == "fixed" else {"size": town}))

    tables, meta = plan(rents())
    assert len(set(tables["train"].text("town"))) == 60
    assert len(scored(rents(), meta)) == 1200
    assert are_apart(plan(rents(), split_copies=False)[0], "town")


def test_readings_that_agree_by_chance_are_all_scored(rng):
    readings = {"pulse": rng.normal(75, 12, 3000).round(), "heat": rng.normal(37, 0.6, 3000).round(1)}
    tables, _ = plan(readings | {"patient_id": np.arange(3000) // 10, "y": rng.integers(0, 2, 3000)})
    assert list(map(len, tables.values())) == [2100, 300, 600]
    assert are_apart(tables, "patient_id")


def test_copies_stay_together_also_if_they_were_measured_again(rng, logged):
    copies = pd.concat([coins(rng, decimals=6)] * 3)
    for frame in (copies, copies.assign(y=rng.normal(size=600)), copies[["a", "y"]]):
        assert are_apart(plan(frame)[0], "a")
    assert "as copies, they stay in one split (--split-copies true)" in "".join(logged())


@pytest.mark.parametrize("style", ["%.8f", "%.6f", "%.4f", "%.3f", "%g"])
def test_trained_rows_are_known_with_fewer_digits(rng, style):
    frame = coins(rng, 400, decimals=12)
    tables, meta = plan(frame)
    assert len(scored(frame, meta, float_format=style)) == 400 - len(tables["train"])
    assert len(scored(coins(rng, 400, decimals=12), meta, float_format=style)) == 400


def test_new_values_for_the_same_days_are_new_rows(rng):
    first, second = ({"day": range(365), "x": rng.random(365), "y": rng.random(365)} for _ in range(2))
    assert len(scored(second, plan(first)[1])) == 365


@pytest.mark.parametrize("time", [None, ["none"]])
def test_trained_steps_are_known_with_fewer_digits(rng, time):
    frame = {"date": pd.date_range("2024-01-01", periods=100), "x": rng.normal(size=100)}
    meta = series(save(frame), time=time)[1]
    again = series(save(frame, float_format="%.6f"), time=time, meta=meta, new_data=True)[0]
    assert len(again["train"]) == 30 - 2


def test_a_warm_start_finds_the_rows_of_a_run_that_kept_no_record(rng, tmp_path):
    frame = coins(rng)
    before, meta = plan(frame, run_format=2)
    first = {"data": "a.csv", "seed": 0, "val_fraction": 0.1, "test_fraction": 0.2}

    def held_out(data):
        tables = tabular.reuse_plan(settings(data, meta=meta, warm_start=True, first_settings=first))[0]
        return set(tables["test"].frame.index)

    assert held_out("a.csv").isdisjoint(before["train"].frame.index)
    assert min(held_out(save(pd.concat([frame, coins(rng)]), "grown.csv"))) > 201
    (tmp_path / "a.csv").unlink()
    with pytest.raises(ValueError, match=r"--init-from first has no record.*--split-copies"):
        held_out("grown.csv")


def test_a_warm_start_finds_the_steps_of_a_run_that_kept_no_record(rng):
    data = save({"x": rng.normal(size=100)})
    warm = {"meta": series(data, run_format=2)[1], "warm_start": True}
    first = {"val_fraction": 0.1, "test_fraction": 0.2, "max_rows": 0}
    assert len(series(data, val_fraction=0.4, first_settings=first, **warm)[0]["val"]) == 10 - 2


@pytest.mark.parametrize(
    ("years", "asked", "meant"),
    [
        (range(35, 99, 7), "45", 1945),
        (range(35, 99, 7), "03", 2003),
        ([98, 99, 0, 5], "21", 2021),
        ([1935, 1990], "45", 1945),
    ],
)
def test_the_century_of_training_holds_for_later_rows(rng, years, asked, meant):
    born = [f"{rng.integers(13, 29)}/6/{year:02}" for year in rng.choice(years, 100)]
    [column] = plan({"born": born, "y": rng.random(100)})[1]["columns"]
    cfg = settings(save({"born": [f"15/6/{asked}"]}))
    assert 1970 + read_values(read_table(cfg.data, cfg), column, cfg)[0][0] // 365.25 == meant


def test_a_series_keeps_its_century():
    months = pd.date_range("1955-01-15", periods=240, freq=pd.DateOffset(months=1))
    frame = pd.DataFrame({"date": months.strftime("%d/%m/%y"), "x": np.arange(240.0)})
    meta = series(save(frame))[1]
    cfg = SimpleNamespace(**vars(forecast.Options(lookback=12, horizon=3)), meta=meta, run_format=4)
    answer = forecast.infer(forecast.build_model(cfg, meta).requires_grad_(False), frame[:24], cfg, meta)
    assert answer["date"][0] == pd.Timestamp("1957-01-15")


@pytest.mark.parametrize("delimiter", ["\t", "|"])
def test_points_that_may_mark_thousands_get_a_question(delimiter):
    rents = {"size": range(20, 140, 3), "y": ["870", "1.250", "2.900", "1.005"] * 10}
    with pytest.raises(ValueError, match="set --decimal point or comma"):
        tabular.make_plan(settings(save(rents, sep=delimiter)))
    assert tabular.make_plan(settings("a.csv", decimal="comma", problem="regression"))[1]["mean"] > 1000
    for weights in (["2", "1.250", "0.5", "3"], ["2.000", "1.250", "1.125", "3.000"]):
        assert tabular.make_plan(settings(save(rents | {"y": weights * 10}, sep=delimiter)))[1]["mean"] < 3


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Europe/Berlin", "Europe/London", "Pacific/Auckland"])
@pytest.mark.parametrize(("step", "found"), [("MS", ("1MS", "1ME")), ("7D", ("7D",)), ("D", ("D",)), ("h", ("h",))])
def test_times_in_utc_may_follow_summer_time(zone, step, found):
    times = pd.date_range("2015-03-01", periods=240, freq=step, tz=zone).tz_convert("UTC")
    splits, meta = series(save({"date": times, "x": np.arange(240.0)}))
    assert meta["step"] in found
    assert len(splits["train"]) == 168 - 14


def test_the_case_of_a_word_makes_no_category_but_that_of_a_code_does(rng):
    frame = coins(rng).assign(sex=["FEMALE", "female", "female", "male"] * 50, genes=["AA", "Aa", "aa", "aa"] * 50)
    meta = plan(frame.assign(y=["Yes", "yes", "yes", "no", "no"] * 40))[1]
    assert [set(column["categories"]) for column in meta["columns"][4:]] == [{"female", "male"}, {"AA", "Aa", "aa"}]
    assert meta["labels"] == ["no", "yes"]
    assert len(plan(frame, categorical=["sex"])[1]["columns"][4]["categories"]) == 3


def test_the_best_forecaster_is_no_worse_than_the_last_season(rng, tmp_path):
    week = np.tile(rng.normal(size=7), 20)
    data = save({"date": pd.date_range("2024-01-01", periods=140), "x": week + rng.normal(0, 0.01, 140)})
    found = run("--task forecast --lookback 14 --horizon 9 --steps 2 --trackers none --out run --data", data)
    assert found["val/mse"] == found["val/seasonal_mse"] < 0.001
    assert run("--evaluate --season 3 --out run")["val/mse"] == found["val/mse"]
    run("--out run --predict", data)
    np.testing.assert_allclose(pd.read_csv("run/predictions.csv")["x"], week[:9], atol=0.05)
