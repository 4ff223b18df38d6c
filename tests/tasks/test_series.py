"""The forecast task on many series, on dates in parts, and against repeating the last season."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, curve, run, weights
from loaded import loaded
from test_forecast import BRIEF, TASK, load, predictions, save, waves
from test_tabular import warnings_of

from tasks import forecast
from trueloop.tables.timeline import season_of


def shops(**lengths):
    """A long table in the order of time. Each shop has its own level and size, and they end on different days."""
    frames = []
    for index, (name, rows) in enumerate(lengths.items()):
        sales = 10**index * (10 + np.sin(2 * np.pi * np.arange(rows) / 6 + index))
        frames.append(pd.DataFrame({"shop": name, "day": pd.date_range("2020-01-01", periods=rows), "sales": sales}))
    return pd.concat(frames).sort_values("day", kind="stable").round({"sales": 4})


@pytest.mark.parametrize(
    ("run_format", "means", "cuts"),
    [
        (3, [[27], [37]], {"train": [(12, 55), (32, 55)], "val": [(55, 70), (55, 70)], "test": [(70, 100)]}),
        (
            2,
            [[29.5], [34.5]],
            {"train": [(12, 60), (32, 50)], "val": [(60, 80), (50, 60)], "test": [(80, 100), (60, 70)]},
        ),
    ],
)
def test_no_window_crosses_two_series_and_all_are_cut_at_the_same_times(tmp_path, run_format, means, cuts):
    """Older runs cut each by its own length."""
    ramps = [
        pd.DataFrame({"id": name, "step": steps, "x": steps}) for name, steps in ((7, range(100)), (8, range(20, 70)))
    ]
    splits, meta = load(save(pd.concat(ramps), tmp_path / "ramps.csv"), series=["id"], run_format=run_format)
    assert (meta["time"], meta["variables"]) == (["step"], ["x"])
    assert [meta["scalers"][name]["mean"] for name in "78"] == means
    for split, spans in cuts.items():
        expected = [
            (np.arange(first - 12, first + 4) - meta["scalers"][name]["mean"]) / meta["scalers"][name]["std"]
            for name, (start, end) in zip("78", spans, strict=False)
            for first in range(start, end - 3)
        ]
        np.testing.assert_allclose(torch.cat(splits[split][:], dim=-1)[:, 0], expected, atol=1e-5)


def test_one_model_predicts_each_series_from_its_own_end_in_its_own_units(tmp_path, capsys):
    data, out = save(shops(north=120, south=80), tmp_path / "shops.csv"), tmp_path / "run"
    command = [TASK, "--steps 100 --lr 0.02 --trackers none --checkpoint-every 0 --data", data, "--out", out]
    with pytest.raises(ValueError, match="set --series shop,"):
        run(*command)
    assert run(*command, "--series shop")["test/mse"] < 0.01
    assert not warnings_of(capsys)
    found = predictions(out, save(shops(north=120, south=80, unseen=30), tmp_path / "new.csv"))
    truth = shops(north=124, south=84, unseen=34).sort_values(["shop", "day"]).groupby("shop").tail(4)
    assert found[["shop", "day"]].values.tolist() == truth[["shop", "day"]].astype(str).values.tolist()
    np.testing.assert_allclose(found["sales"], truth["sales"], rtol=0.01)
    assert run("--evaluate --out", out, "--data", tmp_path / "new.csv")["test/count"] == 4 * (
        57 + 17 + 15
    )  # from day 60


def test_a_short_series_is_named_and_still_predicted(tmp_path, capsys):
    data = save(shops(north=120, tiny=5), tmp_path / "shops.csv")
    run(BRIEF, "--series shop --data", data, "--out", tmp_path / "run")
    assert any("gave the train split no window ('tiny')" in line for line in warnings_of(capsys))
    found = predictions(tmp_path / "run", data)
    assert found["shop"].tolist() == ["north"] * 4 + ["tiny"] * 4
    assert found["sales"][4:].between(85, 115).all()
    assert any("'tiny': fewer steps than --lookback" in line for line in warnings_of(capsys))


def test_series_may_have_two_columns_and_be_absent_from_a_held_out_file(tmp_path):
    frame = shops(a=100, b=60).assign(land="x")
    early = frame["day"] < "2020-03-21"
    train, val = save(frame[early], tmp_path / "a.csv"), save(frame[~early], tmp_path / "b.csv")
    splits, meta = load(train, val_data=str(val), series=["land", "shop"])
    assert {split: len(windows) for split, windows in splits.items()} == {"train": 65 + 45, "val": 17}
    assert list(meta["scalers"]) == ["x / a", "x / b"]


@pytest.mark.parametrize("form", ["numbers", "month names", "date and hour", "both"])
def test_a_date_in_parts_is_the_time(tmp_path, form):
    frame = waves(100, "h", "2023-12-28")
    when = frame["date"].dt
    parts = {"Hour": when.hour, "year": when.year, "month": when.month, "day": when.day}
    other = {
        "numbers": frame.drop(columns="date").assign(**parts),
        "month names": frame.drop(columns="date").assign(**parts | {"month": when.month_name()}),
        "date and hour": frame.assign(date=when.date, hr=when.hour),
        "both": frame.assign(**parts),
    }[form]
    for name, each in (("clean", frame), ("other", other[::-1])):
        run(BRIEF, "--data", save(each, tmp_path / f"{name}.csv"), "--out", tmp_path / name)
    assert_close(weights(tmp_path / "other"), weights(tmp_path / "clean"), 0)
    if form == "numbers":
        found = predictions(tmp_path / "other", tmp_path / "other.csv")
        assert list(found) == ["year", "month", "day", "Hour", "load", "heat"]
        assert found.iloc[0, :4].tolist() == [2024, 1, 1, 4]


def test_parts_that_give_no_date_are_named(tmp_path):
    data = save(pd.DataFrame({"year": 2023, "month": 2, "day": range(1, 31), "x": 1.5}), tmp_path / "a.csv")
    with pytest.raises(ValueError, match="line 30: '29' in column 'day' gives no real date"):
        load(data)


def test_the_season_follows_the_step():
    seasons = {"h": 24, "15min": 96, "D": 7, "B": 5, "7D": 52, "1MS": 12, "3ME": 4, "12MS": 0, "7h": 0, "2D": 0, 1.0: 0}
    assert {step: season_of(step) for step in seasons} == seasons


def test_seasonal_mse_is_the_error_of_repeating_last_week(tmp_path):
    frame = waves(100)
    frame.loc[85, "heat"] = np.nan
    result = run(BRIEF, "--horizon 9 --data", save(frame, tmp_path / "a.csv"), "--out", tmp_path / "run")
    values = frame[["load", "heat"]]
    scaled = (values - values[:60].mean()) / values[:60].std(ddof=0)
    errors = [
        scaled.ffill().iloc[at - 7 + step % 7] - scaled.iloc[at + step] for at in range(80, 92) for step in range(9)
    ]
    assert result["test/seasonal_mse"] == pytest.approx(np.nanmean(np.square(errors)), rel=1e-5)


def test_losing_to_the_last_season_gets_a_warning(tmp_path, capsys):
    flags = [BRIEF, "--data", save(waves(), tmp_path / "a.csv"), "--out", tmp_path / "run"]
    assert run(*flags, "--season 12 --eval-every 0")["test/seasonal_mse"] == pytest.approx(0, abs=1e-6)
    assert any("loses to repeating the last 12 steps: test/mse" in line for line in warnings_of(capsys))


def test_a_trend_is_followed_and_not_pulled_back_to_the_training_mean(tmp_path, capsys):
    rise = np.random.default_rng(0).normal(0, 1, 300) + np.arange(300).clip(180) / 4  # level while it trains
    flags = [
        TASK,
        "--steps 100 --lr 0.02 --trackers none --checkpoint-every 0 --data",
        save(pd.DataFrame({"x": rise}), tmp_path / "a.csv"),
    ]
    plain, drifting = (run(*flags, f"--drift {drift} --out", tmp_path / drift) for drift in ("no", "yes"))
    assert plain["test/mse"] < drifting["test/mse"]
    assert any("loses to repeating the last value" in line for line in warnings_of(capsys))


def test_training_counts_a_wild_error_linearly():
    past = torch.tensor([[[-1.0, 1.0]]])
    small, double, wild, wilder = forecast.robust_losses(torch.tensor([[[0.1, 0.2, 100, 200]]]), past, 0.5).flatten()
    assert (double / small, wilder / wild) == pytest.approx((4, 2), rel=0.01)


@pytest.mark.parametrize(
    ("frame", "advice"),
    [
        (waves(100), r"set (--lookback \d+ --horizon \d+)"),
        (pd.concat([waves(800), waves(1)]), "set (--repeats mean)"),
        (pd.concat([waves(800), waves(1, start="2050-01-01")]), "set (--gaps ignore)"),
    ],
)
def test_following_an_errors_advice_trains(tmp_path, frame, advice):
    command = ["--task forecast --steps 2 --trackers none --data", save(frame, tmp_path / "a.csv")]
    with pytest.raises(ValueError, match=advice) as error:
        run(*command, "--out", tmp_path / "run")
    assert run(*command, re.search(advice, str(error.value))[1], "--out", tmp_path / "run")["status"] == "finished"


def test_held_out_files_must_follow_every_series(tmp_path):
    frame = shops(a=100, b=60)
    late = frame.groupby("shop").cumcount(ascending=False) < 20
    train, val = save(frame[~late], tmp_path / "a.csv"), save(frame[late], tmp_path / "b.csv")
    with pytest.raises(ValueError, match=r"b\.csv starts at 2020-02-10.* trained on up to 2020-03-20"):
        load(train, val_data=str(val), series=["shop"])


def test_further_validation_files_may_follow_the_first_or_run_beside_it(tmp_path):
    frame = waves(150)
    parts = {"train": frame[:60], "first": frame[60:80], "later": frame[80:110], "test": frame[110:]}
    parts["beside"] = frame[60:70].assign(heat=1)
    train, first, later, test, beside = (str(save(rows, tmp_path / f"{name}.csv")) for name, rows in parts.items())
    splits, _ = load(train, val_data=[first, later, beside], test_data=test)
    expected = {"train": 45, "val": 17, "val_later": 27, "val_beside": 7, "test": 37}
    assert {name: len(windows) for name, windows in splits.items()} == expected
    assert torch.equal(splits["val_beside"][0][0], splits["val"][0][0])


def test_folds_move_forward_in_time_and_share_their_test_rows(tmp_path):
    data = save(waves(100), tmp_path / "a.csv")
    for fold, start in enumerate((20, 40, 60)):
        splits, _ = load(data, folds=3, fold=fold)
        firsts = {name: (windows.starts[[0, -1]] + 12).tolist() for name, windows in splits.items()}
        assert firsts == {"train": [12, start - 4], "val": [start, start + 16], "test": [80, 96]}
    with pytest.raises(ValueError, match="drop --split-seed"):
        load(data, split_seed=1)


@pytest.mark.parametrize("timed", [True, False])
def test_trained_steps_of_a_grown_file_are_not_scored(tmp_path, timed):
    frame = waves(130).assign(heat=np.random.default_rng(0).normal(size=130)).iloc[:, 0 if timed else 1 :]
    _, meta = load(save(frame[:100], tmp_path / "a.csv"))
    grown = save(frame, tmp_path / "b.csv", sep=";", decimal=",")
    scored = load(grown, meta=meta, new_data=True, val_fraction=0, test_fraction=0)[0]["train"]
    assert (scored.starts + 12).tolist() == list(range(60, 127))


def test_a_warm_start_keeps_the_scalers_and_infer_answers_as_predict_does(tmp_path):
    frame, out = shops(a=140, b=140).reset_index(drop=True), tmp_path / "first"
    val = save(frame[200:], tmp_path / "val.csv")
    flags = [BRIEF, "--series shop --val-data", val, "--data"]
    first = run(*flags, save(frame[:200], tmp_path / "a.csv"), "--out", out)
    later = save(
        frame[:200].assign(sales=frame["sales"][:200].where(frame["day"][:200] > "2020-03-01", 3)), tmp_path / "b.csv"
    )
    run(*flags, later, "--init-from", out, "--out", tmp_path / "second")
    assert curve(tmp_path / "second", "val/mse")[0] == pytest.approx(first["val/mse"])

    expected = predictions(out, val).astype({"day": "datetime64[us]"})
    for given in (frame[200:], frame[200:].set_index(["shop", "day"]), frame[200:].set_index("day").rename_axis(None)):
        pd.testing.assert_frame_equal(loaded(forecast, out)(given), expected, check_freq=False)
