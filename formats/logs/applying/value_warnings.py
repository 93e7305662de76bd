"""Warnings about values that a recipe takes literally, though the log meant something else: \\N, [3, 8], and 7.0."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe

HIVE_NULL = "\\N"

_JOINED = r"\x02|^\W?\d+([ ,;|^] ?\d+)+\W?$"
# The start of a list in brackets, or a whole one. A value such as "(no genres listed)" is neither.
_BRACKETED = r"^(\[[^\]]*|\([^)]*|\{[^}]*|\[\]|[\[({].*(,|' '|\d \d).*[\])}])$"


def _joined(items: pa.StringArray) -> pa.StringArray:
    """The items that look like lists: runs of numbers, or of other items."""
    pieces = pc.split_pattern_regex(items, "[,;|^#] ?")
    foreign = ~cells.to_mask(pc.is_in(pieces.flatten(), items))
    strays = np.bincount(np.asarray(pc.list_parent_indices(pieces))[foreign], minlength=len(items))
    return items.filter(cells.matches(items, _JOINED) | ((np.asarray(pieces.value_lengths()) > 1) & (strays == 0)))


def check(recipe: Recipe, name: str, values: pa.StringArray) -> Iterator[tuple[str, str]]:
    """Warnings, each with its topic, about distinct values that the recipe has made of a column."""
    if pc.index(values, HIVE_NULL).as_py() >= 0:
        yield (
            f"missing:{name}",
            f"'{name}' holds \\N, which Hive and MySQL write for an empty cell, and it is read as a value. To read it "
            "as missing, put missing = ['\\N'] at the top of the recipe.",
        )
    rule = recipe.rules.get(name)
    if isinstance(rule, Lists) and not rule.brackets:
        cut = values.filter(cells.matches(values, _BRACKETED))
        if len(cut) and cells.matches(values, r"[\])}]$").any():
            yield (
                f"brackets:{name}",
                f"The items of '{name}' keep the brackets around its lists, as in {cut[0].as_py()!r:.40}. To drop "
                "them, add brackets = true to its [[lists]], and check its separator.",
            )
    if isinstance(rule, Lists) and 2 * len(joined := _joined(values)) > len(values):
        yield (
            f"separator:{name}",
            f"Most items of '{name}' look like whole lists, as {joined[0].as_py()!r:.40} "
            f"does. Check the separator of its [[lists]], which is {rule.separator!r}.",
        )
    if len(floats := values.filter(pc.ends_with(values, ".0"))) and not recipe.own_ids(name):
        whole = pc.utf8_slice_codeunits(floats, 0, -2)
        twins = whole.filter(pc.and_(pc.is_in(whole, values), pc.match_substring_regex(whole, r"^-?\d+$")))
        if len(twins):
            twin = pc.min(twins).as_py()
            yield (
                f"floats:{name}",
                f"'{name}' holds both {twin} and {twin}.0, which count as two values. pandas writes the second as "
                "soon as a column has an empty cell: save it with the type Int64, or as Parquet.",
            )
