"""From a log's columns to events, which `prepare` then groups into sequences: who met which item, and when."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding.verdicts import Verdicts
from ctrmill.formats.logs.opening.log import Log

# `time` is a float, so its spelling goes along to tell apart two times of over 15 digits.
SCHEMA = pa.schema([("user", pa.string()), ("item", pa.string()), ("time", pa.float64()), ("spelled", pa.string())])

# `features.times` takes and refuses slightly other spellings. Released versions keep their rows, so this stays apart.
_ISO_TIME = (
    r"^(?P<day>\d{4}-\d\d-\d\d)"
    r"(?:[T ](?P<hour>[01]\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>(?:[0-5]\d|60)(?:\.\d+)?))?"
    r" ?(?:Z|UTC|(?P<zone_hour>[+-]\d\d)(?::?(?P<zone_minute>\d\d))?)?)?$"
)


def _seconds(texts: pa.StringArray) -> NDArray[np.float64]:
    """ISO 8601 times as Unix times, and NaN for other text. One with no zone is in UTC."""
    found = pc.extract_regex(texts, _ISO_TIME)
    day, *clock = found.flatten()
    hour, minute, second, zone_hour, zone_minute = (np.nan_to_num(cells.numbers(part)) for part in clock)
    midnight = pc.strptime(day, "%Y-%m-%d", "s", error_is_null=True).cast(pa.int64()).to_numpy(zero_copy_only=False)
    return np.asarray(
        midnight + 3600 * (hour - zone_hour) + 60 * (minute - np.copysign(zone_minute, zone_hour)) + second
    )


def convert(columns: Mapping[str, cells.Column], log: Log, verdicts: Verdicts, first_row: int) -> pa.RecordBatch:
    """The events, in `SCHEMA` with their `row`. Rows that lack a user, an item or a time are rejected in `verdicts`."""
    rule, (field,) = log.recipe.sequences, log.recipe.schema.lists
    assert rule
    user, item, spelled = (cells.trimmed(columns[name]) for name in (rule.by, field, rule.order))
    time = _seconds(spelled)
    numeric = np.isnan(time)
    time[numeric] = cells.numbers(columns[rule.order].filter(pa.array(numeric)), log.source.reading.decimal)
    faults = [
        (f"'{rule.by}' is empty", cells.to_mask(pc.equal(user, ""))),
        (f"'{field}' is empty", cells.to_mask(pc.equal(item, ""))),
        (f"'{rule.order}' is neither a number nor a time such as 2024-01-31 09:30:00", ~np.isfinite(time)),
    ]
    table, good = pa.record_batch([user, item, time, spelled], schema=SCHEMA), verdicts.reject_all(faults)
    return table.filter(good).append_column("row", pa.array(verdicts.kept + first_row))
