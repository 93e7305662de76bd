"""Numbers whose meaning hangs on the decimal mark. With no --decimal, one stops the work, wherever it stands."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block
from ctrmill.formats.logs.log import Log

ADVICE = "Pass --decimal comma if the log's numbers are like 1.234,5, or --decimal point if like 1,234.5."

_SMALL, _POINTED = r"^[+-]?\d{1,3}$", r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


def hides_mark(column: pa.StringArray) -> bool:
    """Whether this may be a column of whole numbers with points between their thousands, such as 7 and 3.157."""
    return bool(cells.matches(column, _SMALL).any() and cells.matches(column, f"{_SMALL}|{_POINTED}|^$").all())


def doubtful(column: pa.StringArray) -> NDArray[np.bool_]:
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
    block: Block, log: Log, columns: Mapping[str, cells.Column], kept: NDArray[np.intp], lines: NDArray[np.int64]
) -> None:
    """Refuse a doubtful number in a block. Its rows stand at `kept` in `columns`, and on these `lines` of the log."""
    for name in () if log.source.reading.decimal else log.recipe.numeric:
        values = block.coded_numbers(name)[0]
        if not (np.isinf(values).any() or (name in log.unmarked and (values > np.floor(values)).any())):
            continue
        numbers, column = block.numbers(name), columns[name]
        places = _thousands(numbers) if name in log.unmarked else kept[:0]
        if not len(places) and cells.is_text(column.type) and len(unread := np.flatnonzero(np.isinf(numbers))):
            places = unread[doubtful(cells.trimmed(column.take(kept[unread])))]
        if len(places):
            cell = column[kept[places[0]]].as_py()
            raise DataError(f"{log.path}, line {lines[places[0]]}: '{name}' is {str(cell)!r:.40}. {ADVICE}")
