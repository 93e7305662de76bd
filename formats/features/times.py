"""The one parser of times, `TimeFormat`, and the calendar parts of a time in a zone.

The export repeats it in TensorFlow with the same patterns and arithmetic: Arrow and TensorFlow both match with RE2,
and the functions that take `Integers` use only operators, which NumPy arrays and tensors both have.
"""

import calendar
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features import cells

Instants = NDArray[np.int64]  # microseconds since 1970 in UTC, or one of these two:
MISSING, UNREADABLE = -(2**63), 1 - 2**63
Integers: TypeAlias = Any  # int64, as an array or a tensor

MICROS, DAY = 10**6, 86_400
EPOCH_UNITS = {"seconds": MICROS, "milliseconds": 1000, "microseconds": 1, "nanoseconds": 1e-3}
# With no format, a number's size tells its unit: 1e11 is the year 5138 as seconds, and 1973 as milliseconds.
UNIT_STARTS, UNITS = np.array([1e11, 1e14, 1e17]), np.array(list(EPOCH_UNITS.values()))
NO_TIMES = 0, -1  # with no format, these numbers stand for an unknown time
FIRST_SECOND, END_SECOND = -62_135_596_800, 253_402_300_800  # of the years 1 to 9999
NO_OFFSET = 9999

_ISO = (
    r"(?P<Y>\d{4})-(?P<m>\d\d)-(?P<d>\d\d)"
    r"(?:[T ](?P<H>\d\d):(?P<M>\d\d)(?::(?P<S>\d\d)(?:[.,](?P<f>\d+))?)? ?(?P<z>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
)
_USUAL_ISO = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?Z?$"
_PACKED_DATE = r"^((19|20)\d\d(DAY)(\d\d){0,3}|\d\d(DAY)(\d\d)?)$".replace("DAY", r"(0[1-9]|1[0-2])([0-2]\d|3[01])")
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_PATTERNS = {
    "Y": r"\d{4}",
    "y": r"\d\d",
    **dict.fromkeys("mdHIMS", r"\d\d?"),
    "f": r"\d+",
    "z": r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?",
    "b": f"(?:{'|'.join(MONTHS)})[a-z]*",
    "p": "[ap]m",
}
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%B": "%b", "%A": "%a"}
_AS_NUMBER = {
    "f": [("^(.*)$", r"\1000000"), (r"^(\d{6}).*", r"\1")],
    "z": [("(?i)^[a-z]+$", "0"), (":", ""), (r"^([+-]\d\d)$", r"\100"), (r"\+", ""), ("^$", str(NO_OFFSET))],
    "b": [(f"(?i)^{name}.*", str(number)) for number, name in enumerate(MONTHS, 1)],
    "p": [("(?i)am", "0"), ("(?i)pm", "12")],
}


def replacements(directive: str) -> list[tuple[str, str]]:
    """The regex replacements that turn the text matched by a directive, such as `b` for "Mar", into a whole number."""
    return [*_AS_NUMBER.get(directive, ()), ("^$", "0")]


def days_since_1970(year: Integers, month: Integers, day: Integers) -> Integers:
    """The days from 1970-01-01 to a date, by Howard Hinnant's `days_from_civil`. It starts years in March."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469


def _date(days: Integers) -> tuple[Integers, Integers, Integers]:
    """The year, month and day that lie so many days after 1970-01-01."""
    era, day = (days + 719_468) // 146_097, (days + 719_468) % 146_097
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day = day - (365 * year + year // 4 - year // 100)
    month = (5 * day + 2) // 153
    return era * 400 + year + month // 10, (month + 2) % 12 + 1, day - (153 * month + 2) // 5 + 1


def _day_of_year(days: Integers) -> Integers:
    return days - days_since_1970(_date(days)[0], 1, 0)


# Each takes the seconds since 1970 on the zone's own clock.
PARTS: dict[str, Callable[[Integers], Integers]] = {
    "minute": lambda clock: clock // 60 % 60,
    "hour": lambda clock: clock // 3600 % 24,
    "weekday": lambda clock: (clock // DAY + 3) % 7,  # Monday is 0
    "weekend": lambda clock: (clock // DAY + 3) % 7 // 5,
    "day": lambda clock: _date(clock // DAY)[2],
    "day_of_year": lambda clock: _day_of_year(clock // DAY),
    "week": lambda clock: (_day_of_year((clock // DAY + 3) // 7 * 7) + 6) // 7,  # ISO: that of its Thursday
    "month": lambda clock: _date(clock // DAY)[1],
    "quarter": lambda clock: (_date(clock // DAY)[1] + 2) // 3,
    "year": lambda clock: _date(clock // DAY)[0],
}
PART_VALUES = {"minute": range(60), "hour": range(24), "weekday": range(7), "weekend": range(2), "day": range(1, 32)}
PART_VALUES |= {"day_of_year": range(1, 367), "week": range(1, 54), "month": range(1, 13), "quarter": range(1, 5)}


def clock_time(found: Mapping[str, Integers]) -> tuple[Integers, Any]:
    """From each directive's number: the seconds since 1970 on the clock that was written, and whether that exists."""
    year = found["Y"] if "Y" in found else (found["y"] + 31) % 100 + 1969
    month, day = found["m" if "m" in found else "b"], found["d"]
    hour = found["I"] % 12 + found["p"] if "I" in found else found.get("H", 0)
    minute, second, days = found.get("M", 0), found.get("S", 0), days_since_1970(year, month, day)
    exists = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1) & (days < days_since_1970(year, month + 1, 1))
    exists &= (hour < 24) & (found.get("I", 0) <= 12) & (minute < 60) & (second <= 60)
    return days * DAY + hour * 3600 + minute * 60 + second, exists


def offset_seconds(hhmm: Integers) -> Integers:
    """The seconds in a zone's offset, which is given as a number: -330 for -03:30."""
    sign = hhmm // 10_000 * 2 + 1
    return sign * (abs(hhmm) // 100 * 3600 + abs(hhmm) % 100 * 60)


@dataclass(frozen=True)
class Zone:
    """A zone's offsets from UTC, in seconds. `offsets[searchsorted(changes, t, "right")]` holds at the time t."""

    changes: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @property
    def clock_changes(self) -> NDArray[np.int64]:
        """`changes`, on the zone's own clock. A time that a change skips or repeats takes the offset before it."""
        return np.asarray(self.changes + np.maximum(self.offsets[:-1], self.offsets[1:]))


@cache
def zone(name: str) -> Zone:
    """Look up a zone's offsets from 1900 to 2200. It probes each day, as `zoneinfo` does not list the changes."""
    rules = UTC if name == "UTC" else ZoneInfo(name)

    def offset(second: int) -> int:
        return (datetime.fromtimestamp(second, rules).utcoffset() or timedelta()) // timedelta(seconds=1)

    first, end = (calendar.timegm((year, 1, 1, 0, 0, 0)) for year in (1900, 2200))
    changes, offsets = [first], [offset(first)] * 2
    for start in () if rules is UTC else range(first, end, DAY):
        if offset(start + DAY) != offsets[-1]:
            changes.append(start + bisect_left(range(start, start + DAY), True, key=lambda t: offset(t) != offsets[-1]))
            offsets.append(offset(start + DAY))
    return Zone(np.array(changes), np.array(offsets))


def _pattern(format: str) -> str:
    """A `strptime` format as a regex, with a named group for each directive."""
    tokens = re.findall("(?s)%.?|.", re.sub("%.", lambda found: _SHORTHANDS.get(found[0], found[0]), format))
    named = [token[1:] for token in tokens if token[0] == "%" and token not in ("%%", "%a")]
    if unknown := set(named) - set(_PATTERNS):
        known = " ".join(sorted([*(f"%{letter}" for letter in (*_PATTERNS, "a")), *_SHORTHANDS], key=str.lower))
        raise ValueError(f"format has '%{min(unknown)}', and the directives are {known}")
    counts = [sum(letter in choice for letter in named) for choice in ("Yy", "mb", "d")]
    if counts != [1, 1, 1]:
        units = ", ".join(map(repr, EPOCH_UNITS))
        raise ValueError(f"format must give a year, a month and a day, as '%Y%m%d' does, or be {units}: {format!r:.40}")
    if len(set(named)) < len(named) or ("I" in named) != ("p" in named) or {"H", "I"} <= set(named):
        raise ValueError(f"format may give each thing once, and the hour as %H, or as %I with %p: {format!r:.40}")
    pieces = []
    for at, token in enumerate(tokens):
        if token[1:] in _PATTERNS:  # with no mark between two numbers, only their widths tell them apart
            packed = any(other[1:] in tuple("YymdHIMS") for other in (*tokens[at - 1 : at], *tokens[at + 1 : at + 2]))
            own = _PATTERNS[token[1]]
            pieces.append(f"(?P<{token[1]}>{own.removesuffix('?') if packed else own})")
        else:
            pieces.append({"%a": "[a-z]+", " ": " +"}.get(token) or re.escape(token[0]))
    return "".join(pieces)


@dataclass(frozen=True)
class TimeFormat:
    """How a column spells its times. Raises `ValueError` for an unknown format or zone.

    `format` holds `strptime` directives, or names one of `EPOCH_UNITS`. With none, a time is in ISO 8601, or is a
    number since 1970 whose size tells its unit.
    """

    format: str | None = None
    zone: str = "UTC"  # of the times that state no offset

    def __post_init__(self) -> None:
        try:
            _ = self.zone == "UTC" or ZoneInfo(self.zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"the zone {self.zone!r:.40} is unknown. Use a name such as 'Europe/Paris'") from None
        _ = self.pattern

    @property
    def unit(self) -> float | None:
        """The microseconds in the unit that `format` names, if it names one."""
        return EPOCH_UNITS.get(self.format or "")

    @cached_property
    def pattern(self) -> str:
        """A regex that matches a whole time, with a group for each directive."""
        return f"(?i)^{_pattern(self.format) if self.format and not self.unit else _ISO}$"

    def parse(self, column: cells.Column, missing: Collection[str] = ()) -> Instants:
        """A column as instants. Typed timestamps and dates need no format. Values in `missing` count as empty."""
        column = cells.unchunked(column)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return self._from_timestamps(column)
        if self.unit:
            return _from_epoch(cells.numbers(column), self.unit)
        if not (self.format or missing) and (pa.types.is_integer(column.type) or column.type == pa.float64()):
            return _from_epoch(cells.numbers(column), None)
        coded = cells.categories(column, missing=[*cells.NULLS, "NaT", *missing])
        texts, found = coded.dictionary, np.empty(len(coded.dictionary), np.int64)
        counted = np.zeros(len(texts), bool) if self.format else ~cells.matches(texts, r"^\d{4}-")
        if counted.any():
            found[counted] = _from_epoch(cells.numbers(texts.filter(counted)), None)
        if not counted.all():
            found[~counted] = self._from_text(texts.filter(~counted))
        return found.take(np.asarray(coded.indices))

    def spell(self, instant: int, example: str = "") -> str:
        """Write a time in this format. With none, it is in ISO 8601, unless the `example` is a number since 1970."""
        unit = self.unit
        if not self.format and re.fullmatch(r"\d+\.?\d*", example):
            unit = UNITS[np.searchsorted(UNIT_STARTS, float(example), "right")]
        if unit:
            return str(instant // int(unit) if unit >= 1 else instant * 1000)
        own = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=instant)
        return own.astimezone(ZoneInfo(self.zone)).strftime(self.format) if self.format else isoformat(instant)

    def _in_utc(self, clock: Instants) -> Instants:
        own = zone(self.zone)
        return np.asarray(clock - own.offsets[np.searchsorted(own.clock_changes, clock, "right")])

    def _from_timestamps(self, column: pa.Array) -> Instants:
        column = column.cast(pa.timestamp("s")) if pa.types.is_date(column.type) else column
        each = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[column.type.unit]
        seconds, rest = np.divmod(np.asarray(column.cast(pa.int64()).fill_null(0)), each)
        known = (seconds >= FIRST_SECOND) & (seconds < END_SECOND)
        instants = (seconds if column.type.tz else self._in_utc(seconds)) * MICROS + rest * MICROS // each
        return np.select([cells.to_mask(column.is_null()), known], [MISSING, instants], UNREADABLE)

    def _from_text(self, texts: pa.StringArray) -> Instants:
        if len(texts) and not self.format and cells.matches(texts, _USUAL_ISO).all():
            with suppress(pa.ArrowInvalid):  # Arrow's parser is far faster, but refuses all for one that does not exist
                return self._from_timestamps(texts.cast(pa.timestamp("us", "UTC" if "Z" in str(texts[0]) else None)))
        groups = pc.extract_regex(texts, self.pattern)
        found = {}
        for field, column in zip(groups.type, groups.flatten(), strict=True):
            coded = column.fill_null("").dictionary_encode()
            words = coded.dictionary
            for pattern, replacement in replacements(field.name):
                words = pc.replace_substring_regex(words, pattern, replacement)
            found[field.name] = np.asarray(words.cast(pa.int64()).take(coded.indices))
        clock, exists = clock_time(found)
        stated = found.get("z", NO_OFFSET)
        seconds = np.where(stated == NO_OFFSET, self._in_utc(clock), clock - offset_seconds(stated))
        read = exists & cells.to_mask(groups.is_valid())
        instants = seconds * MICROS + found.get("f", 0)
        return np.select([read, cells.to_mask(pc.equal(texts, ""))], [instants, MISSING], UNREADABLE)


def _from_epoch(numbers: NDArray[np.float64], unit: float | None) -> Instants:
    numbers = numbers if unit else np.where(np.isin(numbers, NO_TIMES), np.nan, numbers)
    micros = np.round(numbers * (unit or UNITS[np.searchsorted(UNIT_STARTS, np.abs(numbers), "right")]))
    known = (micros >= FIRST_SECOND * MICROS) & (micros < END_SECOND * MICROS)
    return np.select([np.isnan(numbers), known], [MISSING, np.where(known, micros, 0).astype(np.int64)], UNREADABLE)


def counts_from_zero(texts: pa.StringArray) -> bool:
    """Whether a sample of times with no format holds only small numbers, so that 0 is a time like the others.

    Raises `ValueError` if the numbers could as well be dates such as 20240131, or a spreadsheet's days.
    """
    numbers = cells.numbers(texts)
    known = np.isfinite(numbers) & ~np.isin(numbers, NO_TIMES)
    if not known.any():
        return False
    low, high, spelled = numbers[known].min(), numbers[known].max(), cells.trimmed(texts.filter(known))
    span = f"runs from {low:.15g} to {high:.15g}, which may be"
    if cells.matches(spelled, _PACKED_DATE).all():
        raise ValueError(f'{span} dates or times since 1970. Give a format, such as "%Y%m%d", "%y%m%d%H" or "seconds"')
    if low >= 30_000 and high < 60_000:  # the years 1982 to 2064
        raise ValueError(f'{span} a spreadsheet\'s days. Save them as dates; or if they are not, give "seconds"')
    return bool(high < 1e8)


def instant_of_flag(flag: str, text: str, own: TimeFormat, zone: str) -> int:
    """Parse a time on the command line: in ISO 8601, on the clock of `zone`; or in the logs' `own` format."""
    column = pa.array([text])
    try:
        if np.isinf(cells.numbers(column)[0]):
            formats = [TimeFormat(zone=zone), own]
        else:
            formats = [TimeFormat("seconds") if not own.format and (counts_from_zero(column) or text == "0") else own]
        return next(instant for each in formats if (instant := int(each.parse(column)[0])) > UNREADABLE)
    except (ValueError, StopIteration):
        raise UsageError(
            f"{flag} must be a time such as 2024-01-31 or 2024-01-31T09:30:00Z, not {text!r:.60}."
        ) from None


def local_clock(instants: Instants, name: str) -> Instants:
    """The seconds since 1970 on a zone's clock."""
    seconds, own = instants // MICROS, zone(name)
    return np.asarray(seconds + own.offsets[np.searchsorted(own.changes, seconds, "right")])


def isoformat(instant: int) -> str:
    """An instant in ISO 8601, in UTC."""
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=instant)).isoformat().replace("+00:00", "Z")
