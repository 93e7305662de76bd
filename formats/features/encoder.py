"""A fitted recipe, applied to parsed rows. `prepare` and `predict` share it, and `export` repeats its steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.kernels import in_place_kernel
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.strings import Lookup
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.features.vocabulary import FieldSummary, hash_values

Coded = tuple[NDArray[Any], NDArray[np.integer]]  # a column as values, and the place among them of each row's


def _matrix(columns: Sequence[Coded], rows: int, dtype: type[np.generic]) -> NDArray[Any]:
    """The columns side by side: [rows, columns]."""
    codes, start = np.empty((len(columns), rows // 32 * 32 + 48), np.int32), 0  # an odd number of cache lines apart
    for target, (values, own) in zip(codes, columns, strict=True):
        np.add(own, np.int32(start), out=target[:rows])
        start += len(values)
    result = np.empty((rows, len(columns)), dtype)
    if result.size and not _take(np.concatenate([values for values, _ in columns], dtype=dtype), codes, result):
        raise IndexError("a code is beyond its dictionary")
    return result


@in_place_kernel
def _take(values: NDArray[Any], codes: NDArray[np.int32], result: NDArray[Any]) -> bool:
    for row in range(result.shape[0]):
        for column in range(result.shape[1]):
            code = codes[column, row]
            if not 0 <= code < len(values):
                return False
            result[row, column] = values[code]
    return True


def _lookup(rows: pa.Table) -> Lookup:
    return Lookup(cells.whole(rows["value"]), np.asarray(rows["id"], np.int64))


class Encoder:
    def __init__(
        self, recipe: Recipe, statistics: Statistics, fields: Sequence[FieldSummary], vocabulary: pa.Table
    ) -> None:
        """`vocabulary` has the columns `field`, `value` and `id`. It need hold only the values that will be met."""
        self.recipe, self.statistics = recipe, statistics
        self.fields = {summary.name: summary for summary in fields}
        known = vocabulary.filter(vocabulary["value"].is_valid())
        self._known = {name: _lookup(known.filter(pc.equal(known["field"], name))) for name in recipe.counted}

    def encode(self, block: Block) -> Batch:
        """The block's kept rows. Labels, keys and the weight are those that it was read with."""
        schema = self.recipe.schema
        dense = _matrix([self._transformed(block, name) for name in schema.dense], len(block), np.float32)
        sparse = _matrix([self._ids(block, name) for name in schema.sparse], len(block), np.int64)
        lists = (
            pa.ListArray.from_arrays(block.offsets(name), np.take(*self._ids(block, name))) for name in schema.lists
        )
        return Batch(block.labels, dense, sparse, tuple(lists), block.keys, block.weight)

    def unseen(self, block: Block, name: str) -> int:
        """How many of a counted field's values in the block are rare or new: present, but with no id of their own."""
        values, counts = block.counts(name)
        return int(counts[self._known[name].find(values) < 0].sum())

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
        if buckets := self.recipe.rules[name].buckets:
            ids = hash_values(values) % buckets + missing_id + 1
        else:
            ids = self._known[name].find(values)
            ids[ids < 0] = summary.rare_id or missing_id
        ids[np.asarray(pc.binary_length(values)) == 0] = missing_id
        return ids, block.codes(name)
