"""What a log's times tell about it: how precise they are, and up to when the log is whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Ints
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.features import cells, times

NEVER = 2**62
SECOND = times.MICROS
MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, times.DAY * SECOND

_DIRECTIVES = {"S": SECOND, "M": MINUTE, "H": HOUR, "I": HOUR}
_SPELLINGS = {DAY: r"^\d{4}-\d\d-\d\d$", MINUTE: r"^\d{4}-\d\d-\d\d(.\d\d:\d\d([^:].*)?)?$"}
_MIDNIGHTS = 100  # so many times, all at midnight, are dates however they are spelled
_KEPT_HOURS = 500  # in a state, on each side of the log's end


@dataclass(frozen=True)
class Clock:
    """Cuts time into units of so many microseconds, on a zone's clock."""

    zone: str = "UTC"
    unit: int = 1

    def start(self, instants: Ints, later: int = 0) -> Ints:
        """The start of each instant's unit, or of the unit that is so many `later`."""
        if self.unit <= MINUTE:
            return (instants // self.unit + later) * self.unit
        zone, seconds = times.zone(self.zone), self.unit // SECOND
        clock = (times.local_clock(instants, self.zone) // seconds + later) * seconds
        return np.asarray((clock - zone.offsets[np.searchsorted(zone.clock_changes, clock, "right")]) * SECOND)

    def at(self, instant: int, later: int = 0) -> int:
        """`start`, for one instant."""
        return int(self.start(np.array([instant]), later)[0])


def precision(column: cells.Column, instants: Ints, format: times.TimeFormat) -> int:
    """The unit of a column's times, in microseconds. Below a second its `instants` tell, and above, its spelling."""
    if (fractions := instants % SECOND).any():
        return 1 if (fractions % 1000).any() else 1000
    if pa.types.is_temporal(column.type):
        return DAY if pa.types.is_date(column.type) else SECOND
    if format.unit:
        return SECOND
    if format.format:
        return next((unit for letter, unit in _DIRECTIVES.items() if f"(?P<{letter}>" in format.pattern), DAY)
    coarse = (unit for unit, pattern in _SPELLINGS.items() if cells.matches(cells.trimmed(column[:1]), pattern).all())
    if next(coarse, None) is None:  # as is usual, so the other rows need no look
        return SECOND
    texts = cells.trimmed(cells.unchunked(column).unique())
    return next((unit for unit, pattern in _SPELLINGS.items() if cells.matches(texts, pattern).all()), SECOND)


@dataclass(frozen=True)
class LogTimes(Document):
    """A summary of a log's times: for each hour that has rows, in order, the last time and the number of rows."""

    lasts: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    spelled: int = DAY  # the finest `precision` of its rows
    midnights: bool = True  # whether all are at midnight
    example: str = ""  # of their spelling, which a server follows

    @staticmethod
    def of(instants: Ints, zone: str, spelled: int = DAY) -> "LogTimes":
        midnights = all((Clock(zone, DAY).start(some) == some).all() for some in (instants[:1], instants))
        return LogTimes(*_by_hour(np.sort(instants), np.ones(len(instants), int), np.add), spelled, midnights)

    @staticmethod
    def merged(parts: Sequence["LogTimes"], combine: np.ufunc = np.add) -> "LogTimes":
        """The summary of several parts of a log. If they may hold the same rows, `combine` is `np.maximum`."""
        lasts = np.array([last for each in parts for last in each.lasts], np.int64)
        counts, order = np.array([count for each in parts for count in each.counts], np.int64), np.argsort(lasts)
        spelled, midnights = min((each.spelled for each in parts), default=DAY), all(each.midnights for each in parts)
        example = next((each.example for each in parts if each.example), "")
        return LogTimes(*_by_hour(lasts[order], counts[order], combine), spelled, midnights, example)

    @property
    def unit(self) -> int:
        return DAY if self.midnights and sum(self.counts) >= _MIDNIGHTS else self.spelled

    @property
    def end(self) -> int:
        """The last time, less a few strays that follow a pause unlike any in the log. With no rows, `-NEVER`."""
        if not self.lasts:
            return -NEVER
        total, so_far, pauses = sum(self.counts), np.cumsum(self.counts), np.diff(self.lasts)
        few, after = max(min(total // 10, 10), total // 100), total - so_far[:-1]
        usual = pauses[(so_far[:-1] > few) & (after > few)].max(initial=HOUR)
        strays = (pauses > 2 * usual) & (after <= few) | (pauses > 365 * DAY) & (after <= min((total - 1) // 2, 10))
        return self.lasts[int(np.append(strays, True).argmax())]

    def covers(self, instants: Ints) -> NDArray[np.bool_]:
        """A mask of the instants that are up to the log's end, or are those of strays after it."""
        end = self.end
        strays = [last // HOUR for last in self.lasts if last > end]
        return np.asarray((instants <= end) | np.isin(instants // HOUR, strays) if strays else instants <= end)

    def near_end(self) -> "LogTimes":
        """Only the hours around the end, so that a state does not grow."""
        place = int(np.searchsorted(self.lasts, self.end))
        kept = slice(max(place - _KEPT_HOURS, 0), place + _KEPT_HOURS)
        return replace(self, lasts=self.lasts[kept], counts=self.counts[kept])


def _by_hour(instants: Ints, counts: Ints, combine: np.ufunc) -> tuple[tuple[int, ...], tuple[int, ...]]:
    starts = np.flatnonzero(np.diff(instants // HOUR, prepend=-NEVER))
    return tuple(np.maximum.reduceat(instants, starts).tolist()), tuple(combine.reduceat(counts, starts).tolist())
