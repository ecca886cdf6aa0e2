"""Dates and times of day in any usual spelling, and the features that they give."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

_DAY_AND_MONTH = r"^(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d.])"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = r"([01]?\d|2[0-3]):\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
_DATE = re.compile(
    rf"{_DAY_AND_MONTH}.*|\d{{4}}[-/.]\d\d?[-/.]\d\d?(\D.*)?|[12]\d{{3}}[-/](0\d|1[0-2])|{_TIME}"
    rf"|([a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[ -]?{_MONTH}\.?,?[ -]?|{_MONTH}\.? (\d\d?[a-z]*,? )?)"
    r"(\d{4}|(?<=-)\d\d)(\D.*)?"
)
_PERIODS = {"year": 365.2425, "week": 7, "day": 1}  # in days
FEATURES = ["days", *(f"{wave} of the {it}" for it in _PERIODS for wave in ("sine", "cosine"))]


class AmbiguousDate(Exception):
    """Holds a cell such as 01/02/2024, in a column that does not say which is the day."""


def looks_like_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def read_dates(cells: Sequence[str], order: str | None) -> np.ndarray:
    """Days since 1970, in UTC, and NaN for what is no date. Cells are in lower case."""
    texts = pd.Series(cells, dtype=object)
    texts = texts.where(texts.map(looks_like_date), "")
    parts = texts.str.extract(_DAY_AND_MONTH).dropna()
    first, second = parts[0].astype(int), parts[2].astype(int)
    if order is None:  # no country puts the month first between full stops
        day_first = (first > 12).any() or (parts[1] == ".").all()
        order = "day_first" if day_first else "month_first"
        if not day_first and not (second > 12).any() and (first != second).any():
            raise AmbiguousDate(texts[(first != second).idxmax()])
    iso = r"\4-\3-\1" if order == "day_first" else r"\4-\1-\3"
    texts = texts.str.replace(_DAY_AND_MONTH, lambda found: _with_century(found, iso), regex=True)
    texts = texts.mask(texts.str.fullmatch(_TIME), "1970-01-01 " + texts).str.upper()
    # pandas would take 2020-13-01 for the 13th of January.
    texts = texts.mask(texts.str.match(r"\d{4}[-/.](1[3-9]|[2-9]\d)"), "")
    return in_days(pd.to_datetime(texts, format="mixed", utc=True, errors="coerce"))


def in_days(times: pd.Series) -> np.ndarray:
    since = pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return (since / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def features_of(days: np.ndarray) -> np.ndarray:
    """The trend, and the place in each cycle."""
    angles = [2 * np.pi * (days % period) / period for period in _PERIODS.values()]
    waves = [wave(angle).round(9) for angle in angles for wave in (np.sin, np.cos)]
    return np.column_stack([days, *waves])


def _with_century(found: re.Match, template: str) -> str:
    """A table's dates are mostly past: 40 is 1940, and 39 is 2039."""
    century = "" if len(found[4]) == 4 else "19" if found[4] >= "40" else "20"
    return century + found.expand(template)
