"""Numbers whose value depends on the decimal mark, such as 1,5 and 3.157. With no --decimal, none is guessed at."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block
from ctrmill.formats.logs.log import Log
from ctrmill.formats.logs.verdicts import Verdicts

ADVICE = "Pass --decimal comma if the log's numbers are like 1.234,5, or --decimal point if like 1,234.5."

_SMALL, _POINTED = r"^[+-]?\d{1,3}$", r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


def hides_mark(column: pa.StringArray) -> bool:
    """Whether this may be a column of whole numbers with points between their thousands, such as 7 and 3.157."""
    return bool(cells.matches(column, _SMALL).any() and cells.matches(column, f"{_SMALL}|{_POINTED}|^$").all())


def ambiguous(column: pa.StringArray) -> NDArray[np.bool_]:
    """The cells that are numbers only once the mark is known, and those like 3.157 in a column that hides it."""
    if (pointed := cells.matches(column, _POINTED)).sum() >= 3 and hides_mark(column):
        return pointed
    if (unread := np.isinf(cells.numbers(column))).any():
        unread &= np.isfinite(cells.numbers(column, "comma")) | np.isfinite(cells.numbers(column, "point"))
    return unread


def _thousands(numbers: NDArray[np.float64]) -> NDArray[np.intp]:
    """Where numbers like 3.157 stand, if all others are whole and under 1000. Their spelling is gone by now."""
    places = np.flatnonzero(numbers > np.floor(numbers))
    sizes = np.abs(numbers[places])
    if (sizes.round(2) == sizes).all() or (sizes.round(3) != sizes).any() or sizes.min() < 1:
        return places[:0]
    return places[sizes.round(2) != sizes] if np.abs(numbers[np.isfinite(numbers)]).max() < 1000 else places[:0]


def check(
    table: pa.RecordBatch,
    log: Log,
    columns: Mapping[str, cells.Column],
    kept: NDArray[np.intp],
    lines: NDArray[np.int64],
    verdicts: Verdicts,
) -> pa.RecordBatch:
    """Reject the rows of a `Block`'s table that hold a number such as 1,5. `kept` has their indices in `columns`.

    One such as 3.157 stops the work: if it stands for 3157, then 3.000 has been misread, and nothing shows that.
    """
    block, lines, faults = Block(table), lines[verdicts.kept], []
    for name in () if log.source.reading.decimal else log.recipe.numeric:
        values = block.coded_numbers(name)[0]
        if not (np.isinf(values).any() or (name in log.unmarked and (values > np.floor(values)).any())):
            continue
        numbers, column = block.numbers(name), columns[name]
        if name in log.unmarked and len(places := _thousands(numbers)):
            cell = column[kept[places[0]]].as_py()
            raise DataError(f"{log.path}, line {lines[places[0]]}: '{name}' is {str(cell)!r:.40}. {ADVICE}")
        if cells.may_need_decimal(column.type) and (bad := np.isinf(numbers)).any():
            bad[bad] = ambiguous(cells.trimmed(column.take(kept[bad])))
            faults += [(f"'{name}' needs --decimal: comma if like 1.234,5, or point if like 1,234.5", bad)]
    good = verdicts.reject_all(faults)
    return table if good.all() else table.filter(good)
