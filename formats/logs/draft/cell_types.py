"""Guesses whether a sampled column holds times, vectors or lists, and how it spells them."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.groups import MAX_VECTOR
from ctrmill.formats.logs.draft.columns import SampledColumn, list_lengths

TIME_WORDS = r"\w*time|time\w*|ts|date\w*|hour|day|dt|ds|at|when|created|epoch"

_USUAL_TIMES = tuple(times.days_since_1970(year, 1, 1) * times.DAY * times.MICROS for year in (1990, 2100))
_DIGITS = "%Y%m%d", "%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", *times.EPOCH_UNITS
_SHORT_YEARS = "%d.%m.%y", "%d/%m/%y", "%m/%d/%y"  # as spreadsheets save dates
_DATES = "%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%b %d, %Y"
_CLOCKS = "", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"
_WEB_SERVERS = "%d/%b/%Y:%H:%M:%S", "%d/%b/%Y:%H:%M:%S %z"
_SPELLED = *(date + clock for date in (*_DATES, *_SHORT_YEARS) for clock in _CLOCKS), *_WEB_SERVERS
_DAY_MONTH = r"\d\d?[-./]\d\d?|\d\d?[-/ ][A-Z][A-Za-z]{2,8}|[A-Z][a-z]{2,8} \d\d?,?"
DATE = rf"^(\d{{4}}[-/]\d\d?[-/]\d\d?|({_DAY_MONTH})[-./ ]\d{{4}}|\d\d?/\d\d?/\d\d\b|\d\d\.\d\d\.\d\d\b)"

_SURE_MARKS = "\x02", "|", "^"
_TEXT_MARKS = ",", ";", "#", " "  # these occur in plain text too
_VECTOR_ROWS = 200


@dataclass(frozen=True)
class Time:
    """How a column spells its times: the recipe's `format`, and whether they have a time of day."""

    format: str | None
    has_clock: bool


def time_of(column: SampledColumn) -> Time | None:
    """Guess the format of a column of times. None if it holds none, or if two formats fit, as for 01/02/2024."""
    if not (column.is_scalar and len(column.filled)):
        return None
    values = column.filled.unique()
    if column.numeric:
        if not column.name_has(TIME_WORDS):
            return None
        formats = sorted(_DIGITS, key=lambda format: not (format == "%y%m%d%H" and column.name_has("hour")))
        found = next((format for format in formats if _fits(values, format, 1.0)), None)
        return Time(found, found != "%Y%m%d") if found else None
    if column.share(DATE) < 0.9:
        return None
    if pa.types.is_temporal(column.kind) or _fits(values, None, 0.9):
        return Time(None, column.share(r"\d[T ]\d") > column.share(r"[T ]00:00(:00)?(Z|$)"))
    fitting = [format for format in _SPELLED if _fits(values[:20], format, 0.5) and _fits(values, format, 0.98)]
    return Time(fitting[0], ":" in fitting[0]) if len(fitting) == 1 else None


def _fits(values: pa.StringArray, format: str | None, share: float) -> bool:
    instants = times.TimeFormat(format).parse(values)
    if format in _DIGITS:  # any number is a time of some kind, so it must be a likely one. Few may be 0 or -1
        likely = (instants >= _USUAL_TIMES[0]) & (instants < _USUAL_TIMES[1])
        return bool(likely.any() and (likely | (cells.numbers(values) <= 0)).mean() >= share - 0.01)
    return bool((instants > times.UNREADABLE).mean() >= share)


def vector_length(column: SampledColumn) -> int | None:
    """Return the number of floats in each cell, or None unless all cells hold the same number of them."""
    if not column.is_scalar:
        floats = pa.types.is_floating(arrays.item_type(column.kind))
        sizes = list_lengths(column) - {0} if floats else set()
    elif column.numeric or column.share(r"\d[\s,;|]+[-+.\d]") < 0.9 or column.declared.startswith("token"):
        return None
    else:
        vectors = cells.vectors(column.filled[:_VECTOR_ROWS], column.decimal)
        values = np.asarray(vectors.values)
        floats = not np.isinf(values).any() and (column.share(r"\d\.") > 0.5 or column.declared.startswith("float"))
        sizes = set(vectors.value_lengths().to_pylist()) - {0} if floats else set()
    return max(sizes) if len(sizes) == 1 and max(sizes) <= MAX_VECTOR else None


@dataclass(frozen=True)
class ListFormat:
    """How a column spells its lists, by the keys of the recipe's [[lists]]."""

    separator: str = "|"
    brackets: bool = False

    def items(self, column: SampledColumn) -> pa.StringArray:
        return arrays.decoded(cells.lists(column.filled, self.separator, None, self.brackets).flatten())


def list_format_of(column: SampledColumn) -> ListFormat | None:
    """Guess a list's separator and brackets. None if the cells hold single values."""
    if not column.is_scalar:
        return ListFormat()
    if column.declared.endswith(("_seq", "[]")):
        return ListFormat(next((mark for mark in (*_SURE_MARKS, ",", ";") if column.share(re.escape(mark))), " "))
    if column.numeric and not np.isinf(column.numbers).any():
        return None
    if column.share(r"(?s)^(\[.*\]|\(.*\)|\{[^:]*\}|set\(\))$") > 0.9:
        mark = next((mark for mark in (",", ";", "|", " ") if column.share(rf"[^\s\[({{]{re.escape(mark)}")), ",")
        return ListFormat(mark, True)
    return next((ListFormat(mark) for mark in (*_SURE_MARKS, *_TEXT_MARKS) if _splits_at(column, mark)), None)


def _splits_at(column: SampledColumn, mark: str) -> bool:
    share = column.share(rf"\S\x{ord(mark):02x} ?\S")
    if not share or (mark in _SURE_MARKS and share > 0.1):
        return bool(share)
    items, whole = ListFormat(mark).items(column), column.filled.unique()
    if share <= 0.1:  # few rows have several items, but those items also stand alone
        several = ListFormat(mark).items(SampledColumn("", [whole.filter(pc.match_substring(whole, mark))]))
        return share > 0.01 and pc.is_in(several, whole).true_count > 0.9 * len(several)
    sizes = pc.count_substring(whole, mark).unique()
    codes = len(sizes) > 2 and cells.matches(items, r"^[\w-]*\d[\w-]*$").all()
    return bool(codes or 2 * len(items.unique()) < len(whole))  # a text's pieces do not recur as a list's items do
