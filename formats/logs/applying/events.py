"""Reads a log's rows as events (a user, an item and a time), which `prepare` then groups into sequences."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells, times
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.reading.raw_rows import RawRows


def columns(rows: RawRows, recipe: Recipe, respell: cells.Respeller | None) -> dict[str, pa.Array]:
    """The events' `user`, `item`, `time` and `spelled` time. A row that lacks one is added to `rows.faults`.

    `time` is a float: any number as it stands, or else seconds since 1970. `spelled` orders those of over 15 digits.
    """
    rule, (field,) = recipe.sequences, recipe.schema.lists
    assert rule
    user, item = (cells.cleaned(cells.trimmed(rows.columns[name]), (), respell) for name in (rule.by, field))
    spelled = cells.trimmed(rows.columns[rule.order])
    time = cells.numbers(rows.columns[rule.order], rows.log.source.reading.decimal).copy()
    instants = times.TimeFormat().parse(spelled.filter(dated := np.isinf(time)))
    time[dated] = np.where(instants > times.UNREADABLE, instants / times.MICROS, np.nan)
    rows.faults.append((f"'{rule.by}' is empty", cells.to_mask(pc.equal(user, ""))))
    rows.faults.append((f"'{field}' is empty", cells.to_mask(pc.equal(item, ""))))
    rows.faults.append((f"'{rule.order}' is neither a number nor a time such as 2024-01-31 09:30:00", np.isnan(time)))
    return {"user": user, "item": item, "time": pa.array(time), "spelled": spelled}
