"""The functions of dates and times. All work on the clock of the spec's zone."""

import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.expressions import casts
from ctrmill.etl.enrich.expressions.casts import BIGINT, DATE, DOUBLE, INT, TEXT, TIME, with_numpy
from ctrmill.etl.enrich.expressions.syntax import unlisted
from ctrmill.etl.enrich.expressions.values import Function, Value, number_type
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features.times import DAY, END_SECOND, FIRST_SECOND, MICROS, PARTS, TimeFormat, days_since_1970

# Each takes the seconds since 1970 on the zone's clock.
_PARTS: dict[str, Callable[[Any], Any]] = {
    **{name: PARTS[name] for name in ("year", "quarter", "month", "day", "hour", "minute", "weekday")},
    "dayofmonth": PARTS["day"],
    "dayofyear": PARTS["day_of_year"],
    "weekofyear": PARTS["week"],
    "dayofweek": lambda clock: (clock // DAY + 4) % 7 + 1,  # Sunday is 1
    "second": lambda clock: clock % 60,
}
_FIELDS = {name: name for name in ("year", "quarter", "month", "day", "dayofweek", "hour", "minute")}
_FIELDS |= {"week": "weekofyear", "dow": "dayofweek", "doy": "dayofyear"}
_SECONDS, _MONTHS = {"second": 1, "minute": 60, "hour": 3600}, {"month": 1, "quarter": 3, "year": 12}
_DIRECTIVES = {"yyyy": "%Y", "MM": "%m", "dd": "%d", "HH": "%H", "hh": "%I", "mm": "%M", "ss": "%S", "a": "%p"}
_DIRECTIVES |= {"MMM": "%b", "MMMM": "%B", "E": "%a", "EEE": "%a", "EEEE": "%A"}


def _clock(value: Value) -> pa.Array:
    return casts.clock(value.to(TIME), value.spelling.zone)


def _part(name: str, value: Value) -> pa.Array:
    return with_numpy(_PARTS[name], _clock(value)).cast(INT)


def _date_part(field: Value, value: Value) -> pa.Array:
    name = field.constant(str, "field").lower()
    if name not in _FIELDS:
        raise unlisted(f"the field '{name}'")
    return _part(_FIELDS[name], value)


def add_days(sign: int, start: Value, days: Value) -> pa.Array:
    return casts.as_date(with_numpy(lambda day, more: day + sign * more, start.to(DATE).cast(INT), days.to(INT)))


def shifted(value: Value, interval: timedelta) -> pa.Array:
    """Add an interval. Its whole days follow the zone's calendar, so they keep the time of day."""
    days = timedelta(int(interval / timedelta(1)))
    if value.kind == DATE and days == interval:
        return casts.as_date(pc.add(value.array.cast(INT), days.days))
    instants = value.to(TIME)
    if days:
        instants = casts.read_times(pc.add(casts.wall_time(instants, value.spelling.zone), days), value.spelling)
    return pc.add(instants, interval - days)


def _truncate(unit: Value, value: Value) -> pa.Array:
    name, clock = unit.constant(str, "unit").lower(), _clock(value)
    if name in _SECONDS:
        seconds = _count(MICROS, value)
        return with_numpy(lambda at, local: (at - local % _SECONDS[name]) * MICROS, seconds, clock).cast(TIME)
    if name not in ("day", "week", *_MONTHS):
        raise unlisted(f"the unit '{name}'")

    def first_day(local: Any) -> Any:
        if name not in _MONTHS:
            return local // DAY - (name == "week") * PARTS["weekday"](local)
        month = PARTS["month"](local)
        return days_since_1970(PARTS["year"](local), month - (month - 1) % _MONTHS[name], 1)

    return value.giving(casts.as_date(with_numpy(first_day, clock))).to(TIME)


def _strftime(pattern: Value) -> str:
    """One of Spark's patterns, such as yyyy-MM-dd, as `strftime` directives."""

    def directive(found: re.Match[str]) -> str:
        if found[1] is not None:
            return found[1].replace("%", "%%") or "'"
        if found[0] not in _DIRECTIVES:
            raise unlisted(f"'{found[0]}' in a pattern of times")
        return _DIRECTIVES[found[0]]

    return re.sub(r"'([^']*)'|([A-Za-z%\[\]'])\2*", directive, pattern.constant(str, "pattern"))


def _read(value: Value, pattern: Value | None = None) -> Value:
    if pattern is None or value.kind in (TIME, DATE):
        return value
    try:
        format = TimeFormat(_strftime(pattern), value.spelling.zone)
    except ValueError:
        raise UsageError("the pattern must give the year, month and day once each, and hh needs a.") from None
    if value.on_pattern:
        value.on_pattern(format)
    return value.giving(casts.as_time(format.parse(value.to(TEXT))))


def _format(value: Value, pattern: Value) -> pa.Array:
    return pc.strftime(_clock(value).cast(pa.timestamp("s")), _strftime(pattern))


def _count(unit: int, value: Value) -> pa.Array:
    return with_numpy(lambda micros: micros // unit, value.to(TIME).cast(BIGINT))


def _from_count(unit: int, value: Value) -> pa.Array:
    """The times that lie so many units, of `unit` microseconds, after 1970. Outside the years 1 to 9999, null."""
    counts = value.to(BIGINT if pa.types.is_integer(number_type(value)) else DOUBLE)
    known = with_numpy(lambda n: (n * (unit / MICROS) >= FIRST_SECOND) & (n * (unit / MICROS) < END_SECOND), counts)
    return casts.only(known, pc.multiply(counts, unit)).cast(BIGINT, safe=False).cast(TIME)


def _from_unixtime(seconds: Value, pattern: Value | None = None) -> pa.Array:
    time = seconds.giving(_from_count(MICROS, seconds.giving(seconds.to(BIGINT))))
    return _format(time, pattern) if pattern else time.to(TEXT)


def to_timestamp(value: Value, pattern: Value | None = None) -> pa.Array:
    counted = value.kind in casts.NUMBERS and not (value.is_time or pattern)
    return _from_count(MICROS, value) if counted else _read(value, pattern).to(TIME)


_UNITS = {"seconds": MICROS, "millis": 1000, "micros": 1}
FUNCTIONS: dict[str, Function] = {
    **{name: partial(_part, name) for name in _PARTS},
    **{f"unix_{name}": partial(_count, unit) for name, unit in _UNITS.items()},
    **{f"timestamp_{name}": partial(_from_count, unit) for name, unit in _UNITS.items()},
    "date_part": _date_part,
    "datediff": lambda end, start: pc.subtract(end.to(DATE).cast(INT), start.to(DATE).cast(INT)),
    "date_add": partial(add_days, 1),
    "date_sub": partial(add_days, -1),
    "date_trunc": _truncate,
    "date_format": _format,
    "to_date": lambda value, pattern=None: _read(value, pattern).to(DATE),
    "to_timestamp": to_timestamp,
    "unix_timestamp": lambda value, pattern=None: _count(MICROS, _read(value, pattern)),
    "from_unixtime": _from_unixtime,
}
