"""Opening logs, by their first rows. An ambiguous file stops here, before any work, with the flag to pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.find import find_logs
from ctrmill.formats.features import cells
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs import decimals
from ctrmill.formats.logs.log import Log, Reading
from ctrmill.formats.logs.matching import UNLABELLED, fold, match, numbered
from ctrmill.formats.logs.sample import ENOUGH_ROWS, Row, Sample, take_sample

SAMPLE_ROWS = 200


def open_logs(patterns: Sequence[str], recipe: Recipe, reading: Reading | None = None) -> list[Log]:
    """Find the logs, and match each to the recipe. Each warning is given once, for the first log that earns it."""
    reading = reading or Reading()
    order = reading.names or recipe.columns
    known = {fold(name) for name in (*recipe.inputs, *order)}
    logs, warned = [], set()

    def is_header(row: Row) -> bool:
        named = len(known & set(map(fold, row)))
        return 2 * named > min(len(row), len(recipe.inputs)) + (len(row) == 1 < len(known)) or numbered(row)

    for path in find_logs(patterns):
        sample = take_sample(path, reading, SAMPLE_ROWS, is_header, recipe.plain_text)
        log = match(sample, recipe)
        sample = sample.only(_widths(log.columns, reading))
        for kind, warning in _review(sample, log).items():
            if kind not in warned:
                warned.add(kind)
                terminal.log.warning(warning)
        logs.append(replace(log, unmarked=_unmarked(sample, log)))
    return logs


def _widths(columns: Sequence[str], reading: Reading) -> range:
    return range(1 if reading.pad_rows else len(columns), len(columns) + 1)


def _review(sample: Sample, log: Log) -> dict[str, str]:
    """Refuse values that show a wrong layout, and return warnings, by kind."""
    recipe, path = log.recipe, log.path
    warnings: dict[str, str] = {}
    for name in recipe.labels if len(sample.rows) >= ENOUGH_ROWS else ():
        column = sample.column(log.columns.index(name))
        if len(bad := np.flatnonzero(recipe.read_label(name, column)[1])) > len(column) / 2:
            raise DataError(
                f"{path}, line {sample.numbers[bad[0]]}: the label '{name}' is {column[bad[0]].as_py()!r:.40}, and in "
                f"most rows it is not 0 or 1. {UNLABELLED}. If the "
                "label is in another column, name the columns with --columns."
            )
    for name in (*recipe.numeric, *([recipe.weight] if recipe.weight else [])):
        warnings |= _review_numbers(sample, log, name)
    texts = [name for group in recipe.categories for name in group.fields] + list(recipe.keys)
    scientific = r"^\d([.,]\d+)?E\+\d+$"
    if damaged := [name for name in texts if cells.matches(sample.column(log.columns.index(name)), scientific).any()]:
        warnings["spreadsheet"] = (
            f"{path}: a spreadsheet seems to have turned values of {', '.join(dict.fromkeys(damaged))} into numbers "
            "such as 4.78E+59. They are read as they stand, and will not match the originals. Export the log again."
        )
    return warnings


def _spelled(sample: Sample, index: int) -> bool:
    return not sample.types or cells.is_text(sample.types[index])


def _unmarked(sample: Sample, log: Log) -> frozenset[str]:
    places = {name: log.columns.index(name) for name in log.recipe.numeric}
    return frozenset(
        name for name, index in places.items() if _spelled(sample, index) and decimals.hides_mark(sample.column(index))
    )


def _review_numbers(sample: Sample, log: Log, name: str) -> dict[str, str]:
    index, decimal = log.columns.index(name), log.source.reading.decimal
    column, spelled = sample.column(index), _spelled(sample, index)
    numbers = cells.numbers(column, decimal if spelled else None)
    bad = np.flatnonzero(np.isinf(numbers))
    doubtful = np.flatnonzero(decimals.doubtful(column)) if spelled and not decimal else bad[:0]
    if not len(doubtful) and not len(bad):
        return {}
    at = doubtful[0] if len(doubtful) else bad[0]
    place = f"{log.path}, line {sample.numbers[at]}: '{name}' is {column[at].as_py()!r:.40}"
    if len(doubtful):
        raise DataError(f"{place}. {decimals.ADVICE}")
    if len(bad) >= ENOUGH_ROWS and len(bad) > np.isfinite(numbers).sum():
        raise DataError(
            f"{place}, and most of its values are not plain numbers. Remove any units, check --decimal and the "
            "columns' order, or put it under [[categories]] in the recipe."
        )
    return {f"unreadable:{name}": f"{place}, which is not a plain number. Such cells are read as missing."}
