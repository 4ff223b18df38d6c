"""A time column gives the order and the steps that a person reads in it, or a refusal."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from tasks import forecast
from trueloop.tables.reader import read_table
from trueloop.tables.series import plan_series, read_many_series

ROWS = 60
QUARTERS = pd.date_range("2005-01-01", periods=ROWS, freq="QS")
MONTHS = pd.date_range("1966-01-01", periods=ROWS, freq="MS")  # across 1969, where years of two digits turn
WEEKS = pd.date_range("2020-06-01", periods=ROWS, freq="7D")
DAYS = pd.date_range("2022-10-10", periods=ROWS)
HOURS = pd.date_range("2021-03-12", periods=ROWS, freq="h")


def quarters(layout):
    return [layout.format(year=time.year, quarter=time.quarter) for time in QUARTERS]


def day_numbers(times):
    return np.round((times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1), 5)


def read(tmp_path, columns, **flags):
    """The series of a file that has its newest row first."""
    pd.DataFrame(columns | {"level": np.arange(ROWS) + 0.5})[::-1].to_csv(tmp_path / "a.csv", index=False)
    cfg = SimpleNamespace(**vars(forecast.Options()) | {"meta": None, "run_format": 4} | flags)
    table = read_table(tmp_path / "a.csv", cfg)
    return read_many_series([table], plan_series(table, cfg), cfg)[()][0]


SPELLINGS = [
    *(
        ({"when": quarters(layout)}, QUARTERS)
        for layout in ("{year} Q{quarter}", "Q{quarter}/{year}", "{quarter}Q{year}")
    ),
    ({"period": quarters("{year}{quarter}")}, QUARTERS),
    ({"Year": QUARTERS.year, "Quarter": QUARTERS.quarter}, QUARTERS),
    *(({"when": MONTHS.strftime(layout)}, MONTHS) for layout in ("%YM%m", "%Y %b", "%m/%Y", "%b-%y", "%d.%m.%y")),
    ({"month": MONTHS.strftime("%Y%m")}, MONTHS),
    ({"Date": day_numbers(MONTHS)}, MONTHS),
    *(({"week": WEEKS.strftime(layout)}, WEEKS) for layout in ("%G-W%V", "%G%V")),
    ({"year": WEEKS.strftime("%G"), "week": WEEKS.strftime("%V")}, WEEKS),
    ({"when": DAYS.tz_localize("America/New_York")}, DAYS),
    ({"when": day_numbers(DAYS).astype(int)}, DAYS),
    ({"Time": HOURS.strftime("%H.%M.%S"), "Date": HOURS.strftime("%d/%m/%Y")}, HOURS),
    *(({"time": HOURS.strftime(layout)}, HOURS) for layout in ("%d.%m.%Y %H.%M", "%Y%m%d%H", "%Y%m%d%H%M")),
    ({"timestamp": day_numbers(HOURS)}, HOURS),
    ({"Jahr": range(1950, 2010)}, range(1950, 2010)),
    ({"step": range(30_000, 30_060)}, range(30_000, 30_060)),
    ({"": range(ROWS)[::-1], "ds": range(5, 65)}, range(5, 65)),
]


@pytest.mark.parametrize(("columns", "times"), SPELLINGS, ids=lambda each: str(each)[:30] * isinstance(each, dict))
def test_the_newest_row_may_come_first_however_times_are_spelt(tmp_path, columns, times):
    series = read(tmp_path, columns)
    assert list(series.index) == list(times)
    assert series.to_dict("list") == {"level": list(np.arange(ROWS) + 0.5)}


@pytest.mark.parametrize(
    "columns",
    [
        {"Monat": [f"{name} {year}" for year in range(2000, 2030) for name in ("Mai", "Okt")]},
        {"season": [f"{year}/{year + 1}" for year in range(1950, 2010)]},
        {"month": ["summer", "winter"] * 30},
        {"year": np.arange(ROWS) // 4 + 2000},
    ],
)
def test_a_time_that_cannot_be_read_is_refused_and_not_taken_in_the_files_order(tmp_path, columns):
    with pytest.raises(ValueError, match="--time"):
        read(tmp_path, columns)
    assert read(tmp_path, columns, time=["none"])["level"].iloc[0] == ROWS - 0.5


def test_an_older_run_keeps_the_order_that_it_had(tmp_path):
    assert read(tmp_path, SPELLINGS[0][0], run_format=2)["level"].iloc[0] == ROWS - 0.5


def test_midnights_of_utc_stay_days_when_written_in_local_time(tmp_path):
    times = DAYS.tz_localize("UTC")
    assert list(read(tmp_path, {"when": times.tz_convert("Europe/Berlin")}).index) == list(times)
