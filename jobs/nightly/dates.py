"""Reads the dates in the names of a job's days, such as `day=2024-01-31`, `20240131.csv` or `31-Jan-2024`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Literal, get_args

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features.times import MONTHS

DateOrder = Literal["ymd", "dmy", "mdy"]

_NAMED = f"(?:{'|'.join(MONTHS)})[a-z]*"
_GAP = r"(?:[-_. /]|/\w+=)"


def _patterns(order: DateOrder) -> list[str]:
    """A date with gaps between its parts; with the month's name; and in eight digits, which a time may follow."""
    spaced = {"y": r"(?P<y>\d{4}|\d\d)", "m": r"(?P<m>\d\d?)", "d": r"(?P<d>\d\d?)"}
    named = spaced | {"y": r"(?P<y>\d{4})", "m": f"(?P<m>{_NAMED})"}
    packed = {"y": r"(?P<y>\d{4})", "m": r"(?P<m>\d\d)", "d": r"(?P<d>\d\d)"}
    forms = (spaced, _GAP, ""), (named, f"{_GAP}?", ""), (packed, "", r"(?:\d\d){0,3}")
    return [rf"(?<!\d){gap.join(parts[letter] for letter in order)}{time}(?!\d)" for parts, gap, time in forms]


def _read(name: str, patterns: Sequence[str], short_years: bool) -> date | None:
    for found in filter(None, (re.search(pattern, name.lower()) for pattern in patterns)):
        month = int(found["m"]) if found["m"].isdigit() else MONTHS.index(found["m"][:3]) + 1
        year = int(found["y"]) + 2000 * (short_years and len(found["y"]) == 2)
        with suppress(ValueError):
            if 1970 <= year < 2100:
                return date(year, month, int(found["d"]))
    return None


def dates_of(names: Sequence[str], order: DateOrder | None = None) -> dict[str, date]:
    """Give each name's date; or none at all, unless all have one. Raises `UsageError` if they have two readings."""
    for short_years in (False, True):
        readings = {
            own: {name: found for name in names if (found := _read(name, patterns, short_years))}
            for own, patterns in ((own, _patterns(own)) for own in ([order] if order else get_args(DateOrder)))
        }
        whole = {own: dates for own, dates in readings.items() if len(dates) == len(names)}
        for name in (name for name in names if len({dates[name] for dates in whole.values()}) > 1):
            choices = " or ".join(f'{dates[name]:%-d %B %Y} (dates = "{own}")' for own, dates in whole.items())
            raise UsageError(f"The day '{name}' may be {choices}. Say which in the job, or name days as 2024-01-31.")
        if whole:
            return next(iter(whole.values()))
        # Among dates that start with the year, other names have a place, as all then sort as text.
        if dated := {} if short_years else readings.get("dmy") or readings.get("mdy"):
            odd = next(name for name in names if name not in dated)
            raise UsageError(f"The days '{min(dated)}' and '{odd}' do not spell a date alike, so they have no order.")
    return {}
