"""Reads a log's rows as events (a user, an item and a time), which are then put in order for each user."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.reading.raw_rows import RawRows
from ctrmill.formats.logs.source import Opened

ORDER = [(name, "ascending") for name in ("user", "time", "spelled", "row")]  # so equal times keep the logs' order


def times_of(column: cells.Column, recipe: Recipe, decimal: str | None) -> NDArray[np.float64]:
    """Parse the column that orders events: any number as it stands, or else seconds since 1970, or else NaN."""
    assert recipe.sequences
    format = recipe.time_format(recipe.sequences.order)
    time = np.full(len(column), np.inf) if format.format else cells.numbers(column, decimal).copy()
    instants = format.parse(cells.trimmed(column).filter(dated := np.isinf(time)))
    time[dated] = np.where(instants > times.UNREADABLE, instants / times.MICROS, np.nan)
    return time


def check_first_line(opened: Opened, recipe: Recipe) -> None:
    """Refuse a header with other names than the recipe's, unless they show that user and item are not swapped."""
    rule, source = recipe.sequences, opened.log.source
    if not (rule and source.is_delimited and 1 in opened.lines[:1]):
        return
    names = rule.by, recipe.item or recipe.schema.lists[0], rule.order
    found = [cells.trimmed(opened.columns[name][:1])[0].as_py() for name in names]
    in_place = any(name.lower() in cell.lower() for name, cell in zip(names[:2], found, strict=False))
    if not in_place and not any(map(str.isdigit, found[2])):
        raise DataError(
            f"{source.path}, line 1: {', '.join(found)!r:.80} looks like a header, but the recipe calls these columns "
            f"{', '.join(names)}. Name them in the file's order, as in --header yes --columns "
            f"{','.join(name or '_' for name in opened.log.columns)}."
        )


def columns(rows: RawRows, recipe: Recipe, respell: cells.Respeller | None) -> dict[str, pa.Array]:
    """The events' `user`, `item`, `time` and `spelled` time. A row that lacks one is added to `rows.faults`.

    `time` is a float, so `spelled` orders those of over 15 digits.
    """
    rule, field = recipe.sequences, recipe.item or recipe.schema.lists[0]
    assert rule
    missing = recipe.missing if recipe.item else ()
    user, item = (cells.cleaned(cells.trimmed(rows.columns[name]), missing, respell) for name in (rule.by, field))
    time = times_of(rows.columns[rule.order], recipe, rows.log.source.reading.decimal)
    rows.faults.append((f"'{rule.by}' is empty", cells.to_mask(pc.equal(user, ""))))
    rows.faults.append((f"'{field}' is empty", cells.to_mask(pc.equal(item, ""))))
    rows.faults.append((f"'{rule.order}' is neither a number nor a time such as 2024-01-31 09:30:00", np.isnan(time)))
    return {"user": user, "item": item, "time": pa.array(time), "spelled": cells.trimmed(rows.columns[rule.order])}
