"""Converts arrays from one type to another, as Spark does with ANSI mode off. Text is read as in the logs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns.arrays import absent_rows, is_list, join_lists, split_lists
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.times import DAY, MICROS, TimeFormat

NULL, BOOLEAN, TEXT, DATE, TIME = pa.null(), pa.bool_(), pa.string(), pa.date32(), pa.timestamp("us", "UTC")
INT, BIGINT, DOUBLE = pa.int32(), pa.int64(), pa.float64()
NUMBERS = [pa.int8(), pa.int16(), INT, BIGINT, pa.float32(), DOUBLE]  # of two, the later holds the result
EXACT = 2.0**53  # up to here, a double holds every whole number

_LEAST_SECONDS = 10**8  # in 1973
_TRUE, _FALSE = ["t", "true", "y", "yes", "1"], ["f", "false", "n", "no", "0"]
_FLOAT = r"^(?P<sign>-?)(?P<whole>\d+)\.?(?P<fraction>\d*)(?:e\+?(?P<power>-?\d+))?$"


@dataclass(frozen=True)
class Spelling:
    """How text spells times and numbers, and the zone on whose clock times are shown."""

    zone: str
    times: TimeFormat
    decimal: str | None = None


def with_numpy(function: Callable[..., Any], *arrays: pa.Array) -> pa.Array:
    """Apply a NumPy function to arrays of numbers. A row with any null gives null."""
    masks = [mask for array in arrays if (mask := absent_rows(array)) is not None]
    with np.errstate(all="ignore"):
        found = function(*(np.asarray(array.fill_null(1) if array.null_count else array) for array in arrays))
    return pa.array(found, mask=np.logical_or.reduce(masks) if masks else None)


def only(kept: pa.Array, array: pa.Array) -> pa.Array:
    """The array, with null where `kept` is not true."""
    return pc.if_else(kept, array, pa.scalar(None, array.type))


def each_item(function: Callable[[pa.Array], pa.Array], array: pa.Array) -> pa.Array:
    """Apply a function to single values, or to the items of lists."""
    if not is_list(array.type):
        return function(array)
    items, offsets = split_lists(array)
    return join_lists(each_item(function, items), offsets, absent_rows(array))


def convert(array: pa.Array, kind: pa.DataType, spelling: Spelling) -> pa.Array:
    """Single values in another type, with null for text that does not spell one."""
    own = array.type
    if own in (kind, NULL):
        return array.cast(kind)
    if kind in (TIME, DATE) and own in (TEXT, TIME, DATE, *NUMBERS):
        instants = array if own == TIME else read_times(array, spelling)
        return instants if kind == TIME else as_date(with_numpy(lambda at: at // DAY, clock(instants, spelling.zone)))
    if kind == TEXT:
        return _spelled(array, spelling.zone)
    if own == TEXT and kind == BOOLEAN:
        words = pc.ascii_lower(pc.ascii_trim_whitespace(array))
        return only(pc.is_in(words, pa.array(_TRUE + _FALSE)), pc.is_in(words, pa.array(_TRUE)))
    if own == TEXT and kind in NUMBERS:
        return _read_numbers(array, kind, spelling.decimal)
    if own not in (BOOLEAN, *NUMBERS) or kind not in (BOOLEAN, *NUMBERS):
        raise UsageError(f"{own} cannot be used as {kind}. Convert it first, as unix_timestamp does a time.")
    if pa.types.is_floating(own) and pa.types.is_integer(kind):
        array = with_numpy(lambda values: _truncated(values, np.int64 if kind == BIGINT else np.int32), array)
    return array.cast(kind, safe=False)


def _truncated(values: Any, dtype: Any) -> Any:
    """Floats as Java makes them whole: NaN is 0, and those out of range take the nearest end."""
    values, ends = values.astype(np.float64), np.iinfo(dtype)
    beyond = [np.isnan(values), values >= ends.max, values <= ends.min]
    return np.select(beyond, [dtype(0), dtype(ends.max), dtype(ends.min)], values.astype(dtype))


def _read_numbers(texts: pa.Array, kind: pa.DataType, decimal: str | None) -> pa.Array:
    found = cells.numbers(texts, decimal)
    if pa.types.is_floating(kind):
        return pa.array(found, mask=~np.isfinite(found)).cast(kind, safe=False)
    small = np.abs(found) < EXACT
    whole = pa.array(np.where(small, found, 0).astype(np.int64), mask=~small)
    if (np.isfinite(found) & ~small).any():  # ids of 64 bits, which a double would round
        digits = pc.struct_field(pc.extract_regex(texts, r"^\s*\+?(?P<n>-?\d{16,19})(?:\.0*)?\s*$"), "n")
        wide = digits.cast(pa.decimal128(19))
        narrow = wide.cast(BIGINT, safe=False)
        whole = pc.coalesce(whole, only(pc.equal(narrow.cast(wide.type), wide), narrow))
    fitted = whole.cast(kind, safe=False)
    return only(pc.equal(fitted, whole), fitted)


def read_times(array: pa.Array, spelling: Spelling) -> pa.Array:
    """Text, numbers, dates or timestamps as instants."""
    own = spelling.times if array.type in (TEXT, *NUMBERS) else TimeFormat(zone=spelling.zone)
    return as_time(instants_in(array, own))


def instants_in(array: pa.Array, own: TimeFormat) -> times.Instants:
    """Parse times in the logs' own format, or else in ISO 8601."""
    found = own.parse(array)
    if own.format and (other := found == times.UNREADABLE).any():
        if not own.unit:  # 20241399 is a wrong date, and no number of seconds
            other &= ~cells.matches(cells.trimmed(array), own.pattern)
        found[other] = replace(own, format=None).parse(array.filter(other))
    return found


def plausible_instants(array: pa.Array, own: TimeFormat) -> times.Instants:
    """As `instants_in`. But if most are small numbers, such as 45352 or 20240301, they are no seconds since 1970."""
    found = instants_in(array, own)
    early = (found > 0) & (found < _LEAST_SECONDS * MICROS)
    if not own.format and 2 * early.sum() > (found != times.MISSING).sum():
        found[early & np.isfinite(cells.numbers(array))] = times.UNREADABLE
    return found


def as_time(instants: times.Instants) -> pa.Array:
    return pa.array(instants, TIME, mask=instants <= times.UNREADABLE)


def as_date(days: pa.Array) -> pa.Array:
    return days.cast(INT, safe=False).cast(DATE)


def clock(instants: pa.Array, zone: str) -> pa.Array:
    """The seconds since 1970 on a zone's clock."""
    return with_numpy(lambda micros: times.local_clock(micros, zone), instants.cast(BIGINT))


def wall_time(instants: pa.Array, zone: str) -> pa.Array:
    """Instants as timestamps with no zone, on a zone's clock."""
    micros = with_numpy(lambda at: times.local_clock(at, zone) * MICROS + at % MICROS, instants.cast(BIGINT))
    return micros.cast(pa.timestamp("us"))


def _spelled(array: pa.Array, zone: str) -> pa.Array:
    if array.type == TIME:
        return only(array.is_valid(), cells.text(wall_time(array, zone)))
    texts = array.cast(TEXT)
    if not pa.types.is_floating(array.type):
        return texts
    # Java writes 5.0, and powers of ten outside 0.001 to 9999999, as in 1.25E-4.
    sign, whole, fraction, power = pc.extract_regex(texts, _FLOAT).flatten()
    digits = pc.utf8_ltrim(pc.binary_join_element_wise(whole, fraction, ""), "0")
    power = pc.replace_substring_regex(power, "^$", "0").cast(INT)
    power = with_numpy(lambda a, b, c: a + b - c - 1, power, pc.binary_length(digits), pc.binary_length(fraction))
    first = pc.replace_substring_regex(digits, r"^(\d)(\d*?)0*$", r"\1.\2E")
    scientific = pc.binary_join_element_wise(sign, pc.replace_substring(first, ".E", ".0E"), power.cast(TEXT), "")
    plain = with_numpy(lambda size: ~np.isfinite(size) | (size == 0) | ((size >= 1e-3) & (size < 1e7)), pc.abs(array))
    for pattern, replacement in ((r"^(-?\d+)$", r"\1.0"), ("inf", "Infinity"), ("-?nan", "NaN")):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.if_else(plain, texts, scientific)
