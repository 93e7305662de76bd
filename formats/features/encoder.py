"""A fitted recipe, applied to parsed rows. `prepare` and `predict` share it, and `export` repeats its steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import allocate
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.features import cells, classes
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.strings import StringIndex
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.features.vocabulary import FieldSummary, hash_values

Coded = tuple[NDArray[Any], NDArray[np.integer]]  # a dictionary-encoded column: values, and each row's index in them


def _matrix(columns: Sequence[Coded], rows: int, dtype: Any) -> NDArray[Any]:
    """The columns side by side: [rows, columns], laid out column by column."""
    result = allocate((len(columns), rows), dtype)
    for target, (values, codes) in zip(result, columns, strict=True):
        values.astype(dtype).take(codes, out=target, mode="clip")  # checking would take a copy
    return result.T


def _lookup(rows: pa.Table) -> StringIndex:
    return StringIndex(cells.unchunked(rows["value"]), np.asarray(rows["id"], np.int64))


class Encoder:
    """Turns a `Block` into a `Batch`: it scales the numbers, and looks up or hashes the other values."""

    def __init__(
        self, recipe: Recipe, statistics: Statistics, fields: Sequence[FieldSummary], vocabulary: pa.Table
    ) -> None:
        """`vocabulary` has the columns `field`, `value` and `id`. It need hold only the values that will be met."""
        self.recipe, self.statistics = recipe, statistics
        self.fields = {summary.name: summary for summary in fields}
        known = vocabulary.filter(vocabulary["value"].is_valid())
        owners = {name: self.fields[name].owner for name in recipe.looked_up}
        lookups = {owner: _lookup(known.filter(pc.equal(known["field"], owner))) for owner in set(owners.values())}
        self._known = {name: lookups[owner] for name, owner in owners.items()}

    def encode(self, block: Block) -> Batch:
        """Encode the block's kept rows. 0/1 labels, targets, keys and the weight pass through."""
        batch = self.encode_by_columns(block, np.int64)
        return replace(batch, dense=np.ascontiguousarray(batch.dense), sparse=np.ascontiguousarray(batch.sparse))

    def encode_by_columns(self, block: Block, id_type: Any) -> Batch:
        """`encode`, for a caller that copies it anyway: matrices are column-major, and `sparse` has `id_type`."""
        schema = self.recipe.schema
        dense = _matrix([self._transformed(block, name) for name in schema.dense], len(block), np.float32)
        sparse = _matrix([self._ids(block, name) for name in schema.sparse], len(block), id_type)
        items = {name: np.take(*self._ids(block, name)) for name in schema.lists}
        lists = tuple(pa.ListArray.from_arrays(block.offsets(name), ids) for name, ids in items.items())
        vectors = tuple(np.nan_to_num(block.vectors(*each), False, 0, 0, 0) for each in schema.vectors)
        numbered = [classes.numbers(column, self.statistics[name]["classes"]) for name, column in block.classes.items()]
        labels = np.column_stack([block.labels, *numbered]) if numbered else block.labels
        return Batch(labels, dense, sparse, lists, block.keys, block.weight, block.targets, vectors)

    def _transformed(self, block: Block, name: str) -> Coded:
        numbers, codes = block.coded_numbers(name)
        return self.recipe.transforms[name].apply(numbers, self.statistics.get(name, {})), codes

    def _ids(self, block: Block, name: str) -> Coded:
        summary = self.fields[name]
        missing_id = summary.ranges[0][0]
        if name not in self.recipe.coded:
            bucket, codes = self._transformed(block, name)
            return bucket + missing_id + 1, codes
        values = block.values(name)
        if count := self.recipe.own_ids(name):  # here the missing id comes last
            return cells.parse_ids(values, count) + summary.ranges[0][0], block.codes(name)
        if buckets := self.recipe.rules[name].buckets:
            ids = hash_values(values) % buckets + missing_id + 1
        else:
            ids = self._known[name].find(values)
            ids[ids < 0] = summary.rare_id or missing_id
        ids[np.asarray(pc.binary_length(values)) == 0] = missing_id
        return ids, block.codes(name)
