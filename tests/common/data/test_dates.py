import numpy as np
import pandas as pd
import pytest

from common.data.table import Table
from common.errors import InputError

WHEN = pd.Series(pd.date_range("2019-12-28", periods=40, freq="3D"))
SPELLINGS = [
    "%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%Y", "%-m/%-d/%y",
    "%d-%m-%Y", "%-d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %-d, %Y", "%A, %d %B %Y",
    "%Y-%m-%dT00:00:00Z", "%Y-%m-%d 01:00:00+01:00", "%m/%d/%Y 12:00 AM",
]  # fmt: skip


def features(tmp_path, cells, suffix="csv", **options):
    frame = pd.DataFrame({"when": cells, "y": np.arange(len(cells)) % 2})
    getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(tmp_path / f"t.{suffix}", index=False)
    return Table(path=str(tmp_path / f"t.{suffix}"), label="y", **options).read().inputs


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_days_since_1970(tmp_path, spelling):
    days = features(tmp_path, WHEN.dt.strftime(spelling).mask(WHEN.index == 5))[:, 0]
    assert np.array_equal(days, np.where(WHEN.index == 5, np.nan, 18258 + 3 * WHEN.index), True)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_so_do_typed_dates(tmp_path, suffix):
    times = WHEN + pd.Timedelta(hours=6)
    assert np.array_equal(features(tmp_path, times, suffix), features(tmp_path, times))


def test_the_cycles_follow_the_year_the_week_and_the_day(tmp_path):
    cells = ["2020-03-01 06:00", "2021-03-01 18:00", "2020-03-08 06:00", "2020-09-01 06:00"]
    first, next_year, next_week, autumn = features(tmp_path, cells)[:, 1:].reshape(4, 3, 2)
    assert np.allclose([next_year[0], -autumn[0]], first[0], atol=0.03)
    assert np.array_equal(first[1], next_week[1])
    assert first[2].tolist() == [1, 0] and next_year[2].tolist() == [-1, 0]
    assert features(tmp_path, ["06:00", "6:00 pm"])[:, 0].tolist() == [0.25, 0.75]


def test_day_and_month_are_never_guessed(tmp_path):
    cells = ["01/01/1970", "01/02/1970"]
    with pytest.raises(InputError, match=r"line 3: '01/02/1970' .* dataset.dates=day_first"):
        features(tmp_path, cells)
    assert features(tmp_path, cells, dates="day_first")[1, 0] == 31
    assert features(tmp_path, cells, dates="month_first")[1, 0] == 1


@pytest.mark.parametrize("stray", ["02/13/2020", "30/02/2020", "soon"])
def test_a_stray_among_dates_is_named(tmp_path, stray):
    with pytest.raises(InputError, match=f"line 4: '{stray}' is no date"):
        features(tmp_path, ["13/02/2020", "14/02/2020", stray])
