"""Dates and times in a field, for bounds. One with no zone is in UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_COUNTED = (2.2e8, 1.97e9)
DAY_SECONDS = 86_400
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)((?:[ T].*)?)")
_DAY_FIRST = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})((?: .*)?)")  # with slashes, it has two readings
_COMPACT = re.compile(r"((?:19|20)\d{6})(\d{6})?")  # as web archives write them
_WITH_MONTH_NAMES = ("%B %d, %Y", "%b %d, %Y", "%d %B %Y", "%d %b %Y", "%d-%b-%Y")


def seconds_of(text: str) -> float | None:
    """Return the seconds since 1970 of a date or a time, or None unless it has one reading."""
    if (moment := _moment(text.strip())) is None:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def is_day(text: str) -> bool:
    return ":" not in text


def _moment(text: str) -> datetime | None:
    with suppress(ValueError):
        if match := _YEAR_FIRST.fullmatch(text):
            year, month, day, time = match.groups()
        elif match := _DAY_FIRST.fullmatch(text):
            day, month, year, time = match.groups()
        elif match := _COMPACT.fullmatch(text):
            return datetime.fromisoformat("T".join(filter(None, match.groups())))
        else:
            return _with_month_name(text)
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time.removesuffix(' UTC')}")
    return None


def _with_month_name(text: str) -> datetime:
    for pattern in _WITH_MONTH_NAMES:
        with suppress(ValueError):
            return datetime.strptime(text, pattern)
    return parsedate_to_datetime(text)


def seconds_of_count(number: float) -> float | None:
    """Return the time of a count of seconds, or of their thousandths and so on, from 1970.

    Between 1977 and 2032 its size tells the unit, and it is no date such as 2025013112.
    """
    times = (number / 1000**power for power in range(4))
    return next((time for time in times if _COUNTED[0] <= time < _COUNTED[1]), None)
