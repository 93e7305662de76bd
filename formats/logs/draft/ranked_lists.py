"""Guesses whether the rows are ranked lists, such as the results of searches, and which column says so.

A wrong guess would cost a field, so it takes both a name and rows that look the part. A user or a session is no list.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.features.ranked_lists import MAX_GROUP_ROWS
from ctrmill.formats.logs.draft.columns import SampledColumn
from ctrmill.formats.logs.draft.evidence import Floats

LEAST_GROUPS, TOP_GRADE = 10, 30

_ONE_LIST = "qid|(search|srch|request|impression|slate)(id|uuid|key)"  # its value never comes again for another list
_MAYBE_LIST = "(query|search|request|impression|slate|list|group)(id|uuid|key)?"  # may as well be a useful field


def are_grades(numbers: Floats) -> bool:
    """Whether the numbers, less the missing ones, are whole, from 0 to `TOP_GRADE`, and not all the same."""
    values = np.unique(numbers[np.isfinite(numbers)])
    return len(values) > 1 and bool(np.isin(values, np.arange(TOP_GRADE + 1)).all())


def find(columns: Iterable[SampledColumn], truths: Floats) -> str | None:
    """Name the column whose values are ranked lists, if any. `truths` are the main label's or target's."""
    named = [each for each in columns if each.is_scalar and each.name_is(f"{_ONE_LIST}|{_MAYBE_LIST}")]
    for column in sorted(named, key=lambda each: not each.name_is(_ONE_LIST)) if are_grades(truths) else ():
        rows = np.asarray(pc.not_equal(column.texts, "")) & np.isfinite(truths)
        groups = np.asarray(column.texts.filter(rows).dictionary_encode().indices)
        sizes = np.bincount(groups)
        if len(sizes) < LEAST_GROUPS or len(column.filled) < 0.9 * len(rows) or sizes.max() > MAX_GROUP_ROWS / 4:
            continue
        together = np.count_nonzero(np.diff(groups)) < 1.1 * len(sizes)
        # Scattered rows may be a category's, or a filler's. Then a few values have far more rows than the rest.
        sure = column.name_is(_ONE_LIST) or (column.name_has("query") and np.nanmax(truths) > 1)
        if sizes.mean() >= 2 and (together or (sure and sizes.max() <= 10 * sizes.mean())):
            return column.name
    return None
