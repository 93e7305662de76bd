"""Guesses at how text is laid out, from its first lines: the separator, the quotes and the header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells
from ctrmill.formats.logs.opening import lines
from ctrmill.formats.logs.opening.log import ENOUGH_ROWS, Reading

MAX_TITLE_LINES = 30

Row = list[str]
IsHeader = Callable[[Row], bool]

_SEPARATORS = "\t,;|\x01 "
_NEVER_IN_CELLS = "\t\x01"
_NUMBER = f"(?i:{cells.DECIMAL})"
# Text whose lines name their own features, and so have no columns.
_SPARSE = {
    "LIBFFM (label field:index:value ...)": rf"{_NUMBER}([ \t]+\w+:\w+:{_NUMBER})+",
    "LIBSVM (label index:value ...)": rf"{_NUMBER}([ \t]+(qid|\d+):{_NUMBER})+([ \t]*#.*)?",
    "Vowpal Wabbit (label |namespace feature ...)": rf"{_NUMBER}( {_NUMBER})? ('\S+ ?)?\|\w* [^\s|].*",
}


def split(line: str, separator: str, quoted: bool) -> Row:
    """Split one sampled row into its cells."""
    line = line.strip("\r\n")
    if quoted and '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator))
        except csv.Error:
            pass
    return line.split(separator)


def guess_separator(texts: Sequence[str], rows_at: Callable[[str], Sequence[Row]], is_header: IsHeader) -> str:
    """Choose the character at which the lines `texts` give a header, and rows of one width. A space counts for less.

    `rows_at` splits those lines at a character.
    """

    def evidence(mark: str) -> tuple[bool, float, bool, int]:
        rows = rows_at(mark)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            return False, 0, False, 0
        ((width, times),) = widths.most_common(1)
        top = (row for row in rows[:MAX_TITLE_LINES] if len(row) > 1)
        headed = any(is_header(row) and not any(_holds_separator(cell, mark) for cell in row) for row in top)
        return headed, round(times / len(rows), 1) * (0.5 if mark == " " else 1), mark in _NEVER_IN_CELLS, width

    present = [mark for mark in _SEPARATORS if any(mark in line for line in texts)]
    return present[0] if len(present) == 1 else max(dict.fromkeys(["\t", *present]), key=evidence)


def _holds_separator(name: str, mark: str) -> bool:
    """Whether a supposed name holds another separator, as when a row of data is split at the `|` of its lists."""
    runs = f"[{_NEVER_IN_CELLS}]" if mark in _NEVER_IN_CELLS else rf"[{_NEVER_IN_CELLS}]|(^|[,;])[\d.]+[,;]|[,;][\d.]+$"
    return bool(re.search(runs, name.strip()))


def guess_quoted(texts: Sequence[str], mark: str, reading: Reading) -> bool:
    """Whether quotes enclose values. Between tabs a quote is text, unless most lines have a value in quotes."""
    if reading.quotes or mark not in _NEVER_IN_CELLS:
        return reading.quotes != "no"
    enclosed = re.compile(f"(?:^|{mark}){lines.QUOTED}(?:{mark}|\r?$)")
    marked = [bool('"' in line and enclosed.search(line)) for line in texts]
    return len(marked) > 1 and sum(marked) >= max(2, len(marked) / 2)


def find_header(rows: Sequence[Row], width: int, said: str | None, is_header: IsHeader) -> int | None:
    """The index of the header among the first rows, or None. `said` is the value of --header."""
    top = rows[:MAX_TITLE_LINES]
    # Only a title may be passed over, so the search ends at the first row that is wide and filled enough to be data.
    filled = (at for at, row in enumerate(top) if len(row) == width < 2 * sum(map(bool, row)))
    candidates = range(0 if said == "no" else next(filled, len(top) - 1) + 1)
    headers = [index for index in candidates if is_header(rows[index])] or (candidates if said == "yes" else ())
    return min(headers, key=lambda index: len(rows[index]) < width - 1, default=None)  # a title is narrower


def is_generic_header(row: Row) -> bool:
    """Whether these are the names that pandas, Spark or R make up: 0, 1, 2 or _c0, _c1, _c2."""
    names = [name.strip() for name in (row[1:] if row[:1] == [""] else row)]
    stem = names[0][:-1] if names else ""
    runs = ([f"{stem}{number}" for number in range(first, first + len(names))] for first in (0, 1))
    return len(names) > 3 and stem.lower().strip("_ ") in ("", "c", "v", "x", "f", "col", "column") and names in runs


def looks_like_names(row: Row) -> bool:
    """Whether the row is a header, judged by its holding no numbers or labels."""
    names = pa.array([name.strip() for name in row if name.strip()], pa.string())
    values = np.isfinite(cells.numbers(names)) | (cells.labels(names) >= 0)
    return is_generic_header(row) or (len(names) >= max(2, len(row) - 2) and not values.any())


def repeats_below(first: Row, below: Sequence[pa.StringArray]) -> bool:
    """Whether most cells of the first row come again in the columns below it, as values do and names do not."""
    again = (
        cell.strip() and pc.index(column, cell.strip()).as_py() >= 0 for cell, column in zip(first, below, strict=False)
    )
    return 2 * sum(map(bool, again)) > len(first)


def differs_from_rows(first: Row, below: Sequence[pa.StringArray]) -> bool | None:
    """Whether a first row that holds numbers is a header all the same, as 0,1,2,click is. None if that is unclear."""
    first = [cell.strip() for cell in first]
    if len(below[0]) < ENOUGH_ROWS or len(set(first)) != len(below) or len(first) != len(below) or not all(first[1:]):
        return False
    own = pa.array(first, pa.string())
    words = labels = codes = 0  # a word above numbers, another number above 0s and 1s, a small number above words
    for cell, column, number, label in zip(first, below, cells.numbers(own), cells.labels(own), strict=True):
        values = cells.numbers(column)
        numbers, texts = np.isfinite(values).any(), np.isinf(values).any()
        words += bool(numbers and not texts and np.isinf(number) and re.match(r"[^\W\d]", cell))
        labels += bool(np.isfinite(number) and label < 0 and (cells.labels(column) >= 0).all())
        codes += bool(texts and not numbers and re.fullmatch(r"\d{1,4}", cell))
    counts = len(first) > 2 and all(a.isdecimal() and b == str(int(a[:18]) + 1) for a, b in pairwise(first))
    if (words or counts) and words + labels + codes + counts >= 2:
        return True
    return None if words or labels or codes > 1 else False


def sparse_format(texts: Sequence[str]) -> str | None:
    """The name of the format, if most of these lines are labels with features such as 12:0.5."""
    stripped = [line.strip()[:1000].rpartition(" ")[0] if len(line) > 1000 else line.strip() for line in texts]
    for name, pattern in _SPARSE.items():
        if 2 * sum(bool(re.fullmatch(pattern, line)) for line in stripped) > len(texts):
            return name
    return None
