"""Gives a caller's values the types that they have in the logs, and marks rows so that repeats are noticed."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.blocks import grouped
from ctrmill.etl.enrich.clocks import MINUTE, SECOND, Clock, LogTimes
from ctrmill.etl.enrich.columns import EventColumn
from ctrmill.etl.enrich.expressions import casts
from ctrmill.etl.enrich.kernels import hashed
from ctrmill.etl.enrich.reading import LogTable
from ctrmill.formats.core.columns.arrays import Ints
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.strings import unwrap
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.decoding.common_types import conformed
from ctrmill.formats.logs.decoding.json_values import refuse

AHEAD = 5 * MINUTE  # how far a caller's clock may run ahead of the server's

Given = Mapping[str, pa.Array]  # by name. Each has a value for every row, or one that they share


def marks(rows: Sequence[Mapping[str, Any]]) -> Ints:
    """Hash each row as it was sent. Equal rows of one batch are different events, so they are numbered."""
    found = hashed(pa.array([orjson.dumps(row, option=orjson.OPT_SORT_KEYS) for row in rows], pa.binary()))
    order, bounds = grouped(np.unique(found, return_inverse=True)[1])
    found[order] += np.arange(len(found)) - np.repeat(bounds[:-1], np.diff(bounds))
    return found


def _is_clean(values: pa.Array) -> bool:
    """Whether it is text that `conformed` would leave as it is. That is usual, and far quicker to see."""
    if values.type != pa.string():
        return False
    offsets, content = unwrap(values)
    return bool((offsets[1:] > offsets[:-1]).all() and content.min() > ord(" ") and b"\\" not in content.tobytes())


@lru_cache(64)
def _instant(text: str | None, format: times.TimeFormat) -> int:
    return int(format.parse(pa.array([text], pa.string()))[0])


def _instants(name: str, values: pa.Array, format: times.TimeFormat) -> Ints:
    if pa.types.is_nested(values.type):
        raise DataError(f"'{name}' must be a single value.")
    is_one = len(values) == 1 and values.type == pa.string()
    found = np.array([_instant(values[0].as_py(), format)]) if is_one else format.parse(values)
    spelling = format.format or "ISO 8601, or a number since 1970"
    refuse(name, values, found == times.UNREADABLE, f"must be a time in {spelling}")
    return found


class SentLog:
    """The log of the events or of an outcome, whose rows callers send. `seen` are its times in the state."""

    def __init__(self, table: LogTable, seen: LogTimes) -> None:
        assert table.time
        self.columns, self.time, self.format, self.example = table.columns, table.time, table.time_format, seen.example
        # It cuts the present to the minute, the hour or the day, if the log's times are so coarse.
        self.clock = Clock(self.format.zone, seen.unit if seen.lasts and seen.unit > SECOND else 1)

    def has(self, name: str) -> bool:
        """Whether a name is that of a column, or of an object that holds one."""
        return bool(self.columns.find(name) or typed.top_columns((own.name for own in self.columns), [name]))

    def named(self, given: Given) -> dict[str, pa.Array]:
        """Respell the names that differ from the log's only in case or punctuation."""
        return {own.name if (own := self.columns.find(name)) else name: values for name, values in given.items()}

    def _format(self, column: EventColumn) -> times.TimeFormat:
        own = self.time.time_format or self.format
        return times.TimeFormat(zone=own.zone) if pa.types.is_temporal(column.type) else own

    def timed(self, given: Given, now: int) -> tuple[pa.Array, Ints, np.ndarray]:
        """Each row's time, with `now` where it has none: as the log spells it; as an instant; and whether it is now."""
        name, format, values = self.time.name, self._format(self.time), typed.reached(given, self.time.name)
        latest, now = now + AHEAD, int(self.clock.start(np.array([now]))[0])
        if values.null_count == len(values):
            instants, absent = np.full(len(values), now), np.ones(len(values), bool)
        else:
            absent = (instants := _instants(name, values, format)) == times.MISSING
            refuse(name, values, absent & cells.to_mask(values.is_valid()), "must be a time, or be left out")
            refuse(name, values, instants > latest, f"may be at most {AHEAD // MINUTE} minutes in the future")
        if absent.any():
            spelled = format.spell(now, "" if pa.types.is_temporal(self.time.type) else self.example)
            values = pc.if_else(absent, spelled, cells.text(values))
        return values, np.where(absent, now, instants), absent

    def typed(self, given: Given, columns: Iterable[EventColumn]) -> dict[str, pa.Array]:
        """These columns by their slots, in their types. One that was not given is a single null."""
        return {column.slot: self._typed(column, typed.reached(given, column.name)) for column in columns}

    def _typed(self, column: EventColumn, values: pa.Array) -> pa.Array:
        name, kind, format = column.name, column.type, self._format(column)
        if values.null_count == len(values):
            return pa.nulls(len(values), kind)
        if pa.types.is_nested(values.type) and not pa.types.is_nested(kind):
            raise DataError(f"'{name}' must be a single value, as it is in the logs.")
        try:
            if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
                found = casts.as_time(_instants(name, values, format))
                return (found if getattr(kind, "tz", None) else casts.wall_time(found, format.zone)).cast(
                    kind, safe=False
                )
            found = values if pa.types.is_nested(values.type) or _is_clean(values) else conformed(values, pa.string())
            found = found if column.is_text else conformed(found, kind, format.zone)  # so "" is missing in any type
        except (pa.ArrowException, AttributeError) as error:
            raise DataError(f"'{name}' must fit its type in the logs, {kind}: {error!s:.200}") from None
        if column.number_for:
            refuse(name, values, np.isinf(cells.numbers(found, column.decimal)), "must be a number")
        if column.time_for:
            unread = np.all([parse(found) == times.UNREADABLE for parse in column.time_parsers.values()], 0)
            refuse(name, values, unread, "must be a time")
        return found
