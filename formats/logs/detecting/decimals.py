"""Spots numbers whose value depends on the decimal mark, such as 1,5 and 3.157, so that none is guessed at."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.opening.log import LogFile

ADVICE = "Pass --decimal comma if the log's numbers are like 1.234,5, or --decimal point if like 1,234.5."

_POINTED = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"  # 3.157, which in German is 3157
_FRACTION, _SMALL, _UNGROUPED = r"(?i)^[+-]?\d*\.\d+(e[+-]?\d+)?$", r"^[+-]?\d{1,3}$", r"^[+-]?[1-9]\d{3,}$"


def _decimal_points(texts: pa.StringArray) -> NDArray[np.bool_]:
    """Mark the cells, such as 0.157 or 2.5, whose point can only be the decimal mark."""
    return cells.matches(texts, _FRACTION) & ~cells.matches(texts, _POINTED)


def unmarked(source: LogFile, columns: Mapping[str, pa.Array]) -> frozenset[str]:
    """Name the columns of numbers whose first rows, in `columns`, leave it open whether 3.000 is 3 or 3000.

    Spreadsheets with a decimal comma part their cells by semicolons, and never by commas.
    """
    columns = {name: own for name, own in columns.items() if cells.may_need_decimal(arrays.item_type(own.type))}
    if source.reading.decimal or not columns:
        return frozenset()
    separator = source.separator if source.is_delimited else ""
    texts = cells.without_currency(typed.stacked_texts(columns.values()))
    masks = _decimal_points(texts), *(cells.matches(texts, pattern) for pattern in (_POINTED, _SMALL, _UNGROUPED))
    shown, pointed, small, ungrouped = np.reshape(masks, (4, len(columns), -1)).sum(2) > 0
    fixed = pointed & ~small & (shown.any() or separator == ",")  # as by %.3f
    return frozenset(compress(columns, ~(shown | (ungrouped | fixed) & (separator != ";"))))


def refuse_thousands(path: str, name: str, column: cells.Column, lines: Sequence[int] | NDArray[np.int64]) -> None:
    """Raise a `DataError` at a cell such as 3.000, unless another of these rows shows the point to be decimal."""
    texts = cells.texts_among(column)
    if texts is not None and pc.any(pc.match_substring(texts, ".")).as_py():  # most such columns hold whole numbers
        coded = cells.categories(column)
        values = cells.without_currency(coded.dictionary)
        pointed = cells.matches(values, _POINTED)[np.asarray(coded.indices)]
        if pointed.any() and not _decimal_points(values).any():
            at = int(pointed.argmax())
            raise DataError(f"{path}, line {lines[at]}: '{name}' is {coded[at].as_py()!r:.40}. {ADVICE}")


def ambiguous(column: pa.StringArray) -> NDArray[np.bool_]:
    """The cells, such as 1,5, that are numbers only once the mark is known."""
    if (unread := np.isinf(cells.numbers(column))).any():
        unread &= np.isfinite(cells.numbers(column, "comma")) | np.isfinite(cells.numbers(column, "point"))
    return unread
