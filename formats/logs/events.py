"""From a log's columns to events, which `prepare` then groups into sequences: who met which item, and when."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells, times
from ctrmill.formats.logs.log import Log

if TYPE_CHECKING:
    from ctrmill.formats.logs.rows import Verdicts

# `time` is a float, so its spelling goes along to tell apart two times of over 15 digits.
SCHEMA = pa.schema([("user", pa.string()), ("item", pa.string()), ("time", pa.float64()), ("spelled", pa.string())])


def convert(columns: Mapping[str, cells.Column], log: Log, verdicts: "Verdicts", first_row: int) -> pa.RecordBatch:
    """The rows that `verdicts` still keeps, less those that cannot take a place in a sequence."""
    rule, (field,) = log.recipe.sequences, log.recipe.schema.lists
    assert rule
    user, item, spelled = (cells.trimmed(columns[name]) for name in (rule.by, field, rule.order))
    instants = times.TimeFormat().parse(spelled)
    time, numeric = instants / times.MICROS, instants <= times.UNREADABLE
    time[numeric] = cells.numbers(columns[rule.order].filter(pa.array(numeric)), log.source.reading.decimal)
    good = np.ones(len(time), bool)
    for reason, bad in (
        (f"'{rule.by}' is empty", cells.flags(pc.equal(user, ""))),
        (f"'{field}' is empty", cells.flags(pc.equal(item, ""))),
        (f"'{rule.order}' is neither a number nor a time such as 2024-01-31 09:30:00", ~np.isfinite(time)),
    ):
        verdicts.reject(bad[good], reason)
        good &= ~bad
    table = pa.record_batch([user, item, time, spelled], schema=SCHEMA)
    return table.filter(good).append_column("row", pa.array(verdicts.kept + first_row))
