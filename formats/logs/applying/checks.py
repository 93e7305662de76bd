"""Checks a log's first rows against the recipe: a wrong layout is refused, and a likely mistake gets a warning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying import events
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.detecting import decimals
from ctrmill.formats.logs.detecting.matching import UNLABELLED
from ctrmill.formats.logs.opening.log import ENOUGH_ROWS, Log
from ctrmill.formats.logs.source import Opened

_SCIENTIFIC = r"^\d([.,]\d+)?E\+\d+$"
_JOINED = r"\x02|^\W?\d+([ ,;|^] ?\d+)+\W?$"
# The start of a list in brackets, or a whole one. A value such as "(no genres listed)" is neither.
_BRACKETED = r"^(\[[^\]]*|\([^)]*|\{[^}]*|\[\]|[\[({].*(,|' '|\d \d).*[\])}])$"
_KEPT_VALUES = 200
_LONE_CELLS = 2  # so many ambiguous numbers among plain ones are bad rows, and not the log's habit


class LogChecker:
    """Checks logs one by one, and gathers one warning for each topic."""

    def __init__(self, recipe: Recipe, fitted: bool) -> None:
        """A `fitted` recipe can no longer be changed, so a doubt that only a change would settle is no error."""
        self.recipe, self.fitted = recipe, fitted
        self.warnings: dict[str, str] = {}
        self._items: dict[str, pa.StringArray] = {}  # some of each list field's, from the logs so far

    def check(self, opened: Opened) -> Log:
        """Check a log's first rows. Returns the log, with `singles` and `floats` set."""
        recipe, log, columns, lines = self.recipe, opened.log, opened.columns, opened.lines
        floats = () if log.source.reading.decimal else recipe.numeric.keys() - {*recipe.keys, *log.unmarked}
        log = replace(log, singles=_singles(log, recipe, columns), floats=frozenset(floats))
        events.check_first_line(opened, recipe)
        for name in recipe.labels if len(lines) >= ENOUGH_ROWS else ():
            _check_label(log, recipe, name, typed.stacked_texts([columns[name]]), lines)
        for name in _columns_with(partial(_may_be_misread, log), columns, recipe.quantities):
            texts, spelled = typed.stacked_texts([columns[name]]), arrays.item_type(columns[name].type)
            if name in log.unmarked:
                decimals.refuse_thousands(log.path, name, texts, lines)
            if warning := _check_numbers(log, name, texts, lines, cells.may_need_decimal(spelled)):
                self.warnings.setdefault(f"unreadable:{name}", warning)
        for name in (name for group in recipe.times if group.parts for name in group.fields):
            if warning := _check_times(log, recipe, name, columns[name], lines, self.fitted):
                self.warnings.setdefault(f"times:{name}", warning)
        coded = dict.fromkeys([*(name for group in recipe.categories for name in group.fields), *recipe.keys])
        singles = [name for name in coded if name in log.singles and not pa.types.is_primitive(columns[name].type)]
        if damaged := _columns_with(partial(cells.matches, pattern=_SCIENTIFIC), columns, singles):
            self.warnings.setdefault(
                "spreadsheet",
                f"{log.path}: a spreadsheet seems to have turned values of {', '.join(damaged)} into "
                "numbers such as 4.78E+59. They are read as they stand, and will not match the originals. Export the "
                "log again.",
            )
        for rule in () if recipe.sequential else recipe.lists:
            for name in rule.fields:
                self._check_items(rule, name, typed.as_utf8(columns[name])[0], name in log.singles)
        return log

    def _check_items(self, rule: Lists, name: str, column: pa.Array, single: bool) -> None:
        column = typed.item_at(column, 0) if single and arrays.is_list(column.type) else column
        found = cells.lists(column, rule.separator, None, rule.brackets, self.recipe.missing).values.dictionary
        self._items[name] = pa.concat_arrays([self._items.get(name, found)[:_KEPT_VALUES], found]).unique()
        self.warnings = dict(list_warnings(rule, name, self._items[name])) | self.warnings


def list_warnings(rule: Lists, name: str, items: pa.StringArray) -> Iterator[tuple[str, str]]:
    """Warnings, each after its topic, if a list's distinct items show that it was split in the wrong way."""
    cut = items.filter(cells.matches(items, _BRACKETED))
    if len(cut) and not rule.brackets and cells.matches(items, r"[\])}]$").any():
        yield (
            f"brackets:{name}",
            f"The items of '{name}' keep the brackets around its lists, as in {cut[0].as_py()!r:.40}. To drop "
            "them, add brackets = true to its [[lists]], and check its separator.",
        )
    pieces = pc.split_pattern_regex(items, "[,;|^#] ?")
    foreign = ~cells.to_mask(pc.is_in(pieces.flatten(), items))
    strays = np.bincount(np.asarray(pc.list_parent_indices(pieces))[foreign], minlength=len(items))
    joined = items.filter(cells.matches(items, _JOINED) | ((np.asarray(pieces.value_lengths()) > 1) & (strays == 0)))
    if 2 * len(joined) > len(items):
        yield (
            f"separator:{name}",
            f"Most items of '{name}' look like whole lists, as {joined[0].as_py()!r:.40} "
            f"does. Check the separator of its [[lists]], which is {rule.separator!r}.",
        )


def _columns_with(
    test: Callable[[pa.StringArray], NDArray[np.bool_]], columns: Mapping[str, pa.Array], names: Sequence[str]
) -> list[str]:
    """Keep the `names` whose column has a cell that `test` marks. It is called once, on the text of all their cells."""
    marked = test(typed.stacked_texts(columns[name] for name in names))
    return [names[at] for at in np.unique(np.flatnonzero(marked) * len(names) // len(marked))]


def _may_be_misread(log: Log, texts: pa.StringArray) -> NDArray[np.bool_]:
    """Mark the cells that are no plain numbers, or whose point may stand between thousands."""
    return np.isinf(cells.numbers(texts, log.source.reading.decimal)) | cells.matches(texts, r"\d\.\d{3}(\D|$)")


def _singles(log: Log, recipe: Recipe, columns: Mapping[str, pa.Array]) -> frozenset[str]:
    """Find the columns that hold one value a row. One whose type the recipe cannot read raises a `DataError`."""
    singles, lists = set(), {*recipe.schema.lists, *recipe.schema.vector_names}
    for name, column in columns.items():
        several = name in lists
        if not typed.is_plain(column.type) or (arrays.is_list(column.type) and not (several or _mostly_single(column))):
            member = next(iter(typed.members(column)), None)
            fix = f"Name a member, as in '{name}.{member}'" if member else "Flatten it"
            raise DataError(
                f"{log.path}: '{name}' holds {column.type!s:.200}. {fix}. A list goes in [[lists]] or [[vectors]]."
            )
        if several and log.source.is_records and typed.is_single(column):  # one string may spell a whole list
            separator = getattr(recipe.rules[name], "separator", ",")
            several = not any(separator in cell for cell in typed.texts(column).to_pylist())
        if not several:
            singles.add(name)
    return frozenset(singles)


def _mostly_single(lists: pa.Array) -> bool:
    return bool(20 * (typed.lengths(lists) > 1).sum() <= len(lists))


def _first_cell(log: Log, name: str, column: pa.StringArray, lines: Sequence[int], mask: NDArray[np.bool_]) -> str:
    """The start of a message: the file, line, column and text of the first cell in `mask`."""
    at = int(mask.argmax())
    return f"{log.path}, line {lines[at]}: '{name}' is {column[at].as_py()!r:.40}"


def _check_label(log: Log, recipe: Recipe, name: str, column: pa.StringArray, lines: Sequence[int]) -> None:
    if len(bad := np.flatnonzero(recipe.read_label(name, column)[1])) > len(column) / 2:
        spelled = " or ".join(map(repr, recipe.label_values.get(name, (0, 1))))
        values = set(column.take(bad).to_pylist())
        if values == {""}:
            fix = "If rows may lack it, list it in the recipe's `optional`"
        elif len(column.unique()) == 2:
            fix = "If it has two other spellings, name them in the recipe's label_values"
        else:
            fix = "Check the recipe"
        raise DataError(
            f"{log.path}, line {lines[bad[0]]}: the label '{name}' is {column[bad[0]].as_py()!r:.40}, and in most "
            f"rows it is not {spelled}. {fix}; if it is in another column, name the columns with --columns. "
            f"{UNLABELLED}."
        )


def _check_times(
    log: Log, recipe: Recipe, name: str, column: pa.Array, lines: Sequence[int], fitted: bool
) -> str | None:
    """Refuse times that are not in the recipe's format. Returns a warning if they seem to be in another unit."""
    expected, texts = recipe.time_format(name), typed.stacked_texts([column])
    instants = expected.parse(column if pa.types.is_temporal(column.type) else texts, recipe.missing)
    bad, read = instants == times.UNREADABLE, instants > times.UNREADABLE
    place = partial(_first_cell, log, name, texts, lines)
    if bad.sum() >= ENOUGH_ROWS and bad.sum() > read.sum():
        raise DataError(
            f"{place(bad)}, and most of its values are not times in {expected.format or 'ISO 8601'}. Spell them so, "
            "or give their `format` in the recipe's [[times]]."
        )
    try:
        _ = expected.format or times.counts_from_zero(texts)
    except ValueError as doubt:
        message = f"{log.path}: '{name}' {doubt}, as the `format` of its [[times]]."
        if not fitted:
            raise DataError(message) from None
        return f"{message} It is read as seconds since 1970."
    early = read & (instants > 0) & (instants < 365 * times.DAY * times.MICROS)
    if (expected.unit or times.MICROS) < times.MICROS and 2 * early.sum() > read.sum():
        return f"{place(early)}, which as {expected.format} is in 1970. Check the unit, the `format` of its [[times]]."
    return None


def _check_numbers(log: Log, name: str, column: pa.StringArray, lines: Sequence[int], spelled: bool) -> str | None:
    """Refuse numbers that cannot be right, or return a warning. Only `spelled` ones can have a decimal comma."""
    decimal, place = log.source.reading.decimal, partial(_first_cell, log, name, column, lines)
    numbers = cells.numbers(column, decimal if spelled else None)
    bad, plain = np.isinf(numbers), np.isfinite(numbers).sum()
    if spelled and not decimal and (ambiguous := decimals.ambiguous(column)).any():
        if ambiguous.sum() > min(_LONE_CELLS, plain // 20):
            raise DataError(f"{place(ambiguous)}. {decimals.ADVICE}")
        bad &= ~ambiguous
    if bad.sum() >= ENOUGH_ROWS and bad.sum() > plain:
        raise DataError(
            f"{place(bad)}, and most of its values are not plain numbers. Remove any units, check "
            "--decimal and the columns' order, or put it under [[categories]] in the recipe."
        )
    return f"{place(bad)}, which is not a plain number. Such cells are read as missing." if bad.any() else None
