"""The forecast task, from a file to its predictions."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, assert_identical, launch_many, run, summary, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tasks import forecast

TASK = "--task forecast --lookback 12 --horizon 4"
BRIEF = f"{TASK} --steps 4 --batch-size 32 --eval-every 4 --trackers none --checkpoint-every 0"


def waves(rows=200, step="D", start="2023-01-01"):
    turns = 2 * np.pi * np.arange(rows)
    values = {"load": 500 + 100 * np.sin(turns / 6), "heat": 3 * np.cos(turns / 12)}
    return pd.DataFrame({"date": pd.date_range(start, periods=rows, freq=step), **values}).round({"load": 4, "heat": 4})


def save(frame, path, **style):
    frame.to_csv(path, index=False, **style)
    return path


def load(data, **flags):
    usual = {"lookback": 12, "horizon": 4, "val_fraction": 0.2, "test_fraction": 0.2, "meta": None, "new_data": False}
    usual |= {"run_format": 4}
    return forecast.load_data(SimpleNamespace(**vars(forecast.Options()) | usual | flags, data=str(data)))


def predictions(out, data):
    (out / "predictions.csv").unlink(missing_ok=True)  # or the next ones would get another name
    run("--out", out, "--predict", data)
    return pd.read_csv(out / "predictions.csv")


def test_from_a_file_to_future_times_in_the_users_units(tmp_path):
    series, out = waves(204), tmp_path / "run"
    data = save(series[:200], tmp_path / "waves.csv")
    result = run(TASK, "--steps 100 --lr 0.02 --checkpoint-every 0 --eval-every 50 --data", data, "--out", out)
    assert result["test/mse"] < 0.01 < 1 < result["test/last_value_mse"]
    assert run("--evaluate --out", out)["test/mse"] == pytest.approx(result["test/mse"])
    assert (
        run("--evaluate --out", out, "--data", save(waves(20, start="2024-01-01"), tmp_path / "new.csv"))["test/count"]
        == 5 * 4 * 2
    )
    found = predictions(out, save(series[:200][["heat", "date", "load"]].assign(extra=1)[::-1], tmp_path / "p.csv"))
    assert found["date"].tolist() == ["2023-07-20", "2023-07-21", "2023-07-22", "2023-07-23"]
    np.testing.assert_allclose(found["load"], series["load"][200:], atol=5)
    np.testing.assert_allclose(found["heat"], series["heat"][200:], atol=0.2)
    images = EventAccumulator(str(out / "tensorboard")).Reload().Tags()["images"]
    assert images == ["forecast_load", "forecast_heat", "best/forecast_load", "best/forecast_heat"]
    for frame, message in (
        (series[:11], "has 11 steps, but needs 12"),
        (series.drop(columns="heat"), "no column 'heat'"),
        (waves(step="h"), "falls between steps of D"),
    ):
        with pytest.raises(ValueError, match=message):
            predictions(out, save(frame, tmp_path / "bad.csv"))


def test_windows_are_views_whose_targets_lie_in_their_own_split(tmp_path):
    splits, meta = load(save(pd.DataFrame({"x": range(120)}), tmp_path / "ramp.csv"), max_rows=100)
    assert (meta["mean"], meta["std"]) == ([29.5], [pytest.approx(np.arange(60).std())])
    for split, (first, last) in {"train": (12, 59), "val": (60, 79), "test": (80, 99)}.items():
        past, future = ((part[:, 0] * meta["std"][0] + 29.5).round() for part in splits[split][:])
        assert future[:, 0].tolist() == list(range(first, last - 2)) and future.max() == last
        assert torch.equal(past[:, -1] + 1, future[:, 0])
        assert splits[split].past.untyped_storage().nbytes() == 120 * 4


def test_scores_match_a_plain_calculation_with_weights_and_blanks(tmp_path):
    frame = waves(100)
    frame.loc[[85, 86], "heat"] = np.nan
    data = save(frame, tmp_path / "waves.csv")
    result = run(BRIEF, "--lr 1e-30 --weights HEAT=3 --data", data, "--out", tmp_path / "run")
    values = frame[["load", "heat"]]
    scaled = (values - values[:60].mean()) / values[:60].std(ddof=0)
    pasts = np.stack([scaled.ffill()[start - 12 : start] for start in range(80, 97)])
    futures = np.stack([scaled[start : start + 4] for start in range(80, 97)])
    errors = pasts.mean(1, keepdims=True) - futures  # the untrained model repeats the window's mean
    expected = {
        "mse": np.nanmean(errors**2),
        "mae": np.nanmean(abs(errors)),
        "loss": np.nanmean(errors**2 * [0.5, 1.5]),
        "loss/heat": np.nanmean(errors[..., 1] ** 2),
        "last_value_mse": np.nanmean((pasts[:, -1:] - futures) ** 2),
        "count": np.isfinite(futures).sum(),
    }
    assert {name: result[f"test/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_day_first_unsorted_and_two_column_times_give_the_clean_weights(tmp_path):
    frame = waves(400, "h")
    save(frame, tmp_path / "clean.csv")
    save(frame.sample(frac=1, random_state=0), tmp_path / "shuffled.csv", date_format="%d/%m/%Y %H:%M")
    apart = frame.assign(date=frame["date"].dt.strftime("%d.%m.%Y"), clock=frame["date"].dt.strftime("%H:%M"))
    apart.to_csv(tmp_path / "apart.csv", sep=";", decimal=",")  # with pandas' unnamed index
    for data in list(tmp_path.iterdir()):
        run(BRIEF, "--data", data, "--out", tmp_path / data.stem)
    for name in ("shuffled", "apart"):
        assert_close(weights(tmp_path / name), weights(tmp_path / "clean"), 0)
    assert "sorted the rows by time" in (tmp_path / "shuffled" / "train.log").read_text()


def test_a_gap_is_named_and_never_filled_from_the_future(tmp_path):
    frame = waves(100)
    gaps = save(frame.drop([30, 31]), tmp_path / "gaps.csv")
    past, future = load(gaps)[0]["train"][:]
    assert future[18, :, :2].isnan().all() and not future[18, :, 2:].isnan().any()  # steps 30 to 33
    assert torch.equal(past[20, :, -1], past[20, :, -3])  # steps 31 and 29
    assert not load(gaps, gaps="ignore")[0]["train"][:][1].isnan().any()
    run(BRIEF, "--data", gaps, "--out", tmp_path / "run")
    assert "2 missing times as blank (first: 2023-01-31" in (tmp_path / "run" / "train.log").read_text()


def test_a_repeated_time_is_named_or_averaged(tmp_path):
    frame = waves(100)
    twice = save(pd.concat([frame, frame[5:6].assign(heat=frame["heat"][5] + 120)]), tmp_path / "twice.csv")
    with pytest.raises(ValueError, match=r"line 102: the time 2023-01-06.* is on line 7 too.*--repeats mean"):
        load(twice)
    assert load(twice, repeats="mean")[1]["mean"][1] == pytest.approx(frame["heat"][:60].mean() + 1)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (pd.date_range("2010-01-01", periods=60, freq="MS").strftime("%Y-%m"), ["2015-01-01", "2015-02-01"]),
        (pd.date_range("2010-01-31", periods=60, freq="ME"), ["2015-01-31", "2015-02-28"]),
        (pd.date_range("2010-01-01", periods=60, freq="QS") + pd.Timedelta(days=14), ["2025-01-15", "2025-04-15"]),
        (pd.date_range(end="2024-05-30", periods=60, freq="B"), ["2024-05-31", "2024-06-03"]),
        (pd.date_range(end="2024-05-30", periods=60).strftime("%Y%m%d"), ["2024-05-31", "2024-06-01"]),
        (
            pd.date_range(end="2024-10-28", periods=60, freq="h", tz="Europe/Berlin"),
            ["2024-10-28 01:00:00+01:00", "2024-10-28 02:00:00+01:00"],
        ),
        (range(1961, 2021), [2021, 2022]),
    ],
)
def test_future_times_follow_the_calendar(tmp_path, times, following):
    data = save(waves(60).assign(date=times).drop(20), tmp_path / "series.csv")
    run(BRIEF, "--data", data, "--out", tmp_path / "run")
    assert predictions(tmp_path / "run", data)["date"][:2].tolist() == following


def test_separate_files_are_one_series(tmp_path):
    frame = waves(100)
    train, val, test = (save(frame[a:b], tmp_path / f"{a}.csv") for a, b in ((0, 60), (60, 80), (80, 100)))
    apart, whole = load(train, val_data=str(val), test_data=str(test))[0], load(save(frame, tmp_path / "all.csv"))[0]
    for split in ("train", "val", "test"):
        torch.testing.assert_close(apart[split][:], whole[split][:])
    with pytest.raises(ValueError, match="must follow each other in time"):
        load(train, val_data=str(test), test_data=str(val))


@pytest.mark.parametrize(
    ("date", "flags", "message"),
    [
        ("2032-01-10", {}, "none between 2023-04-10.* and 2032-01-10.*--gaps ignore"),
        ("2023-01-10 07:00", {}, "07:00:00 falls between steps of D"),
        ("", {}, "line 11: '' in column 'date' is no time"),
        ("soon", {}, "line 11: 'soon' in column 'date' is not a date"),
        ("2023-01-10", {"lookback": 57}, "train split has 60 steps, but needs 61"),
        ("2023-01-10", {"horizon": 21}, "val split has 20 steps, but needs 21"),
        ("2023-01-10", {"weights": ["lod=2"]}, "did you mean 'load'"),
        ("2023-01-10", {"weights": ["load=-1"]}, "NAME=WEIGHT"),
        ("2023-01-10", {"weights": ["load=0", "heat=0"]}, "all 0"),
    ],
)
def test_bad_times_and_settings_are_refused(tmp_path, date, flags, message):
    frame = waves(100).astype({"date": str})
    frame.loc[9, "date"] = date
    with pytest.raises(ValueError, match=message):
        load(save(frame, tmp_path / "bad.csv"), **flags)


def test_a_resume_is_exact_and_two_processes_agree_with_one(tmp_path):
    data = save(waves(101).drop(40), tmp_path / "waves.csv")
    flags = [TASK, "--steps 6 --batch-size 15 --width 4 --optimizer sgd --lr 0.05 --clip-norm 0 --data", data]
    one, parts, two = tmp_path / "one", tmp_path / "parts", tmp_path / "two"
    run(*flags, "--out", one)
    run(*flags, "--out", parts, "--stop-at 5")
    run(*flags, "--out", parts)
    assert_identical(one, parts)
    steps = [[*flags, "--stop-at 5"], flags, ["--evaluate"], ["--predict", data]]
    launch_many(2, [[*step, "--out", two] for step in steps])
    assert_close(weights(two), weights(one))
    assert summary(two)["test/loss/heat"] == pytest.approx(summary(one)["test/loss/heat"], rel=1e-4)
    assert json.loads((two / "best" / "meta.json").read_text())["variables"] == ["load", "heat"]
    np.testing.assert_allclose(pd.read_csv(two / "predictions.csv")["load"], predictions(one, data)["load"], rtol=1e-5)
