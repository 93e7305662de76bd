"""The encoded fields of one side of an event, the user's or the item's, in the form that a retrieval model takes.

A side's categories and lists are one bag of ids, each with a weight. Its numbers and vectors are one row of floats.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data.fields import Float32s, Ids

MAX_LIST_ITEMS = 64  # only the last so many of a list are read


def float_count(schema: Schema, names: Sequence[str]) -> int:
    """How many floats these fields have together."""
    return sum(dict(schema.vectors).get(name, name in schema.dense) for name in names)


def columns(batch: Batch, schema: Schema, names: Sequence[str], side: str) -> dict[str, pa.Array]:
    """Give the fields in `names` as the list columns `<side>_ids`, `_weights` and `_floats`, where there are any.

    The ids of categories come first, in the order of `names`. The weights of a list's ids add up to 1.
    """
    singles = batch.sparse[:, [schema.sparse.index(name) for name in names if name in schema.sparse]]
    ids, weights, rows = [singles.ravel()], [np.ones(singles.size)], [np.arange(len(batch)).repeat(singles.shape[1])]
    for lists in (batch.lists[schema.lists.index(name)] for name in names if name in schema.lists):
        items, offsets = arrays.split_lists(lists)
        sizes = np.diff(offsets).clip(max=MAX_LIST_ITEMS)
        ids.append(np.asarray(items)[arrays.ranges(offsets[1:] - sizes, sizes)[0]])
        weights.append(1 / sizes.repeat(sizes))
        rows.append(np.arange(len(batch)).repeat(sizes))
    found, owners = {}, np.concatenate(rows)
    if set(names) & {*schema.sparse, *schema.lists}:
        order, offsets = np.argsort(owners, kind="stable"), arrays.offsets_of(np.bincount(owners, minlength=len(batch)))
        found[f"{side}_ids"] = arrays.join_lists(pa.array(np.concatenate(ids)[order]), offsets)
        found[f"{side}_weights"] = arrays.join_lists(pa.array(np.concatenate(weights, dtype="f4")[order]), offsets)
    floats = dict(zip(schema.dense, batch.dense.T, strict=True)) | dict(
        zip(schema.vector_names, batch.vectors, strict=True)
    )
    if own := [floats[name] for name in names if name in floats]:
        found[f"{side}_floats"] = arrays.matrix_lists(np.column_stack(own))
    return found


class EventSide:
    """Reads the `columns` of one side back from a table, for any of its rows."""

    def __init__(self, table: pa.Table, side: str) -> None:
        self._table, self._side = table, side

    def _flat(self, name: str, dtype: type) -> tuple[NDArray[np.generic], Ids]:
        """A column's values end to end, with one spare 0 for padding to point to, and its offsets."""
        if (name := f"{self._side}_{name}") not in self._table.column_names:
            return np.zeros(1, dtype), np.zeros(len(self._table) + 1, np.int64)
        chunks = self._table[name].chunks
        values = np.concatenate([*(np.asarray(each.flatten()) for each in chunks), np.zeros(1, dtype)])
        return values, arrays.offsets_of(np.concatenate([np.zeros(0, int), *(each.value_lengths() for each in chunks)]))

    @cached_property
    def _arrays(self) -> list[tuple[NDArray[np.generic], Ids, Ids]]:
        found = (self._flat(*each) for each in (("ids", np.int64), ("weights", np.float32), ("floats", np.float32)))
        return [(values, offsets, np.arange(np.diff(offsets).max(initial=0))) for values, offsets in found]

    def take(self, rows: Ids) -> tuple[Ids, Float32s, Float32s]:
        """The ids, weights and floats of rows [...], each with one more axis. Padding has the weight 0."""
        found = []
        for values, offsets, steps in self._arrays:
            places = offsets[rows][..., None] + steps
            found.append(values[np.where(places < offsets[rows + 1][..., None], places, -1)])
        return tuple(found)  # type: ignore[return-value]
