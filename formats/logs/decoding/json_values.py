"""Makes columns of the parsed JSON in a request. Single values become text, as those of a log in JSON Lines do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.logs.decoding.json_lines import MAX_DEPTH, as_text

MAX_TEXT_BYTES = 1 << 16
MAX_LIST_ITEMS = 10_000
MAX_CELLS = 2_000_000  # rows × fields; or rows × the items of the longest list
MAX_FIELDS = 2000
MAX_REPEATED_BYTES = 64 << 20


class LimitError(DataError):
    """A request is over a stated limit."""


def limit(what: str, size: int, most: int) -> None:
    """Raise a `LimitError` that starts with `what`, if `size` is over `most`."""
    if size > most:
        raise LimitError(f"{what}: {size:,} is over the limit of {most:,}.")


def limit_repeats(columns: Iterable[pa.Array], rows: int) -> None:
    """Refuse columns of one value that would grow too large if each of the `rows` got a copy."""
    size = sum(column.get_total_buffer_size() for column in columns if len(column) == 1)
    limit("The bytes of the shared values, times the number of rows", size * rows, MAX_REPEATED_BYTES)


def refuse(name: str, values: pa.Array, bad: np.ndarray, rule: str) -> None:
    """Raise a `DataError` for the first of the values that the mask `bad` marks. `rule` is such as "must be a time"."""
    if bad.any():
        raise DataError(f"'{name}' {rule}, and is {values[int(bad.argmax())].as_py()!r:.60}.")


@dataclass
class Size:
    """The fields and cells that one request has had so far, with those inside objects."""

    fields: int = 0
    cells: int = 0


def columns_of(
    rows: Sequence[Mapping[str, Any]], size: Size | None = None, prefix: str = "", depth: int = 0
) -> dict[str, pa.Array]:
    """A column for each key that any row has. Raises `DataError`, with `prefix` before the key that it names."""
    names, size = dict.fromkeys(chain.from_iterable(rows)), size or Size()
    size.fields, size.cells = size.fields + len(names), size.cells + len(names) * len(rows)
    limit("The number of fields", size.fields, MAX_FIELDS)
    limit("The rows, times their fields", size.cells, MAX_CELLS)
    return {name: column_of(f"{prefix}{name:.100}", [row.get(name) for row in rows], size, depth) for name in names}


def column_of(name: str, values: Sequence[Any], size: Size, depth: int = 0) -> pa.Array:
    """A column of text, or of lists or structs of it."""
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return pa.nulls(len(values))
    if kinds.isdisjoint((list, dict)):
        texts = pa.array(values if kinds == {str} else list(map(as_text, values)), pa.string())
        limit(f"The bytes of a value of '{name}'", np.diff(arrays.string_offsets(texts)).max(), MAX_TEXT_BYTES)
        return texts
    limit(f"The depth of '{name}'", depth + 1, MAX_DEPTH)
    absent = np.array([value is None for value in values])
    if kinds == {list}:
        sizes = np.array([len(value or ()) for value in values])
        limit(f"The items of a list in '{name}'", sizes.max(), MAX_LIST_ITEMS)
        items = column_of(name, [item for value in values for item in value or ()], size, depth + 1)
        return arrays.join_lists(items, arrays.offsets_of(sizes), absent)
    if kinds != {dict}:
        raise DataError(f"'{name}' must be a single value, a list or an object, and the same in every row.")
    members = columns_of([value or {} for value in values], size, f"{name}.", depth + 1)
    if not members:
        return pa.nulls(len(values))
    return pa.StructArray.from_arrays(list(members.values()), list(members), mask=pa.array(absent))
