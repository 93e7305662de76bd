"""Values that a recipe reads as they stand, though their log meant something else: Hive's \\N, [3, 8], and 7.0."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe

HIVE_NULL = "\\N"

_JOINED = r"\x02|^\W?\d+([ ,;|^] ?\d+)+\W?$"


def doubts(recipe: Recipe, name: str, values: pa.StringArray) -> Iterator[tuple[str, str]]:
    """Warnings, each with its topic, about distinct values that the recipe has made of a column."""
    if pc.index(values, HIVE_NULL).as_py() >= 0:
        yield (
            f"missing:{name}",
            f"'{name}' holds \\N, which Hive and MySQL write for an empty cell, and it is read as a value. To read it "
            "as missing, put missing = ['\\N'] at the top of the recipe.",
        )
    rule = recipe.rules.get(name)
    if isinstance(rule, Lists) and not rule.brackets:
        cut = values.filter(cells.matches(values, r"^(\[[^\]]*|\([^)]*|\{[^}]*|\[\]|\[.*, .*\])$"))
        if len(cut) and cells.matches(values, r"[\])}]$").any():
            yield (
                f"brackets:{name}",
                f"The items of '{name}' keep the brackets around its lists, as in {cut[0].as_py()!r:.40}. To drop "
                "them, add brackets = true to its [[lists]], and check its separator.",
            )
    if isinstance(rule, Lists) and 2 * len(joined := values.filter(cells.matches(values, _JOINED))) > len(values):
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
