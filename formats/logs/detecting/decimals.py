"""Spots numbers whose value depends on the decimal mark, such as 1,5 and 3.157, so that none is guessed at."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.opening.log import LogFile

ADVICE = "Pass --decimal comma if the log's numbers are like 1.234,5, or --decimal point if like 1,234.5."

_POINTED = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"  # 3.157, which in German is 3157
_FRACTION, _SMALL, _UNGROUPED = r"(?i)^[+-]?\d*\.\d+(e[+-]?\d+)?$", r"^[+-]?\d{1,3}$", r"^[+-]?[1-9]\d{3,}$"


def _shows_point(column: pa.StringArray) -> bool:
    """Whether a cell, such as 0.157 or 2.5, has a point that can only be the decimal mark."""
    return bool((cells.matches(column, _FRACTION) & ~cells.matches(column, _POINTED)).any())


def unmarked(source: LogFile, texts: Mapping[str, pa.StringArray]) -> frozenset[str]:
    """The columns of numbers whose first rows, in `texts`, leave it open whether 3.000 is 3 or 3000.

    Spreadsheets with a decimal comma part their cells by semicolons, and never by commas.
    """
    separator = source.separator if source.is_delimited else ""
    texts = {name: cells.without_currency(column) for name, column in texts.items()}
    shown = {name for name, column in texts.items() if _shows_point(column)}

    def is_settled(column: pa.StringArray) -> bool:
        fixed = cells.matches(column, _POINTED).any() and not cells.matches(column, _SMALL).any()  # as by %.3f
        return bool(cells.matches(column, _UNGROUPED).any() or (fixed and (shown or separator == ",")))

    open_names = (name for name in texts if name not in shown and (separator == ";" or not is_settled(texts[name])))
    return frozenset(() if source.reading.decimal else open_names)


def refuse_thousands(path: str, name: str, column: cells.Column, lines: Sequence[int] | NDArray[np.int64]) -> None:
    """Raise a `DataError` at a cell such as 3.000, unless another of these rows shows the point to be decimal."""
    if _has_points(column):
        coded = cells.categories(column)
        values = cells.without_currency(coded.dictionary)
        pointed = cells.matches(values, _POINTED)[np.asarray(coded.indices)]
        if pointed.any() and not _shows_point(values):
            at = int(pointed.argmax())
            raise DataError(f"{path}, line {lines[at]}: '{name}' is {coded[at].as_py()!r:.40}. {ADVICE}")


def _has_points(column: cells.Column) -> bool:
    """Whether it is text with a point anywhere. It is quick, as most such columns hold whole numbers."""
    values = cells.unchunked(column).dictionary if pa.types.is_dictionary(column.type) else column
    return values.type == pa.string() and bool(pc.any(pc.match_substring(values, ".")).as_py())


def ambiguous(column: pa.StringArray) -> NDArray[np.bool_]:
    """The cells, such as 1,5, that are numbers only once the mark is known."""
    if (unread := np.isinf(cells.numbers(column))).any():
        unread &= np.isfinite(cells.numbers(column, "comma")) | np.isfinite(cells.numbers(column, "point"))
    return unread
