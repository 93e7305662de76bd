"""A fitted recipe, applied to parsed rows. `prepare` and `predict` share it, and `export` repeats its steps."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.features.vocabulary import FieldSummary, hash_values


class _Lookup:
    """A field's values and their ids, in the order of the values' hashes."""

    def __init__(self, rows: pa.Table) -> None:
        values = cells.whole(rows["value"].cast(pa.string()))
        hashes = hash_values(values)
        order = np.argsort(hashes)
        self._hashes, self._values = hashes[order], values.take(order)
        self._ids = np.asarray(rows["id"], np.int64)[order]

    def ids(self, values: pa.StringArray) -> NDArray[np.int64]:
        """-1 where a value has none."""
        known, ids = self._values, self._ids
        if len(known) > 8 * len(values):  # index_in builds its table anew at each call, so give it only likely matches
            hashes = np.unique(hash_values(values))
            starts = np.searchsorted(self._hashes, hashes)
            sizes = np.searchsorted(self._hashes, hashes, "right") - starts
            places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
            known, ids = known.take(places), ids[places]
        return np.append(ids, -1).take(np.asarray(pc.index_in(values, known).fill_null(-1)))


class Encoder:
    def __init__(
        self, recipe: Recipe, statistics: Statistics, fields: Sequence[FieldSummary], vocabulary: pa.Table
    ) -> None:
        """`vocabulary` has the columns `field`, `value` and `id`. It need hold only the values that will be met."""
        self.recipe, self.statistics = recipe, statistics
        self.fields = {summary.name: summary for summary in fields}
        known = vocabulary.filter(vocabulary["value"].is_valid())
        self._known = {name: _Lookup(known.filter(pc.equal(known["field"], name))) for name in recipe.counted}

    def encode(self, block: Block) -> Batch:
        """The block's kept rows. Labels, keys and the weight are those that it was read with."""
        schema = self.recipe.schema
        dense = np.empty((len(schema.dense), len(block)), np.float32)
        for column, name in zip(dense, schema.dense, strict=True):
            column[:] = self.recipe.transforms[name].apply(block.numbers(name), self.statistics.get(name, {}))
        sparse = np.empty((len(schema.sparse), len(block)), np.int64)
        for ids, name in zip(sparse, schema.sparse, strict=True):
            ids[:] = self._ids(block, name)
        lists = tuple(pa.ListArray.from_arrays(block.offsets(name), self._ids(block, name)) for name in schema.lists)
        return Batch(block.labels, dense.T.copy(), sparse.T.copy(), lists, block.keys, block.weight)

    def unseen(self, block: Block, name: str) -> int:
        """How many of a counted field's values in the block are rare or new: present, but with no id of their own."""
        values, counts = block.counts(name)
        return int(counts[self._known[name].ids(values) < 0].sum())

    def _ids(self, block: Block, name: str) -> NDArray[np.int64]:
        summary = self.fields[name]
        missing_id = summary.ranges[0][0]
        if name not in self.recipe.coded:
            bucket = self.recipe.transforms[name].apply(block.numbers(name), self.statistics[name])
            return np.asarray(bucket + missing_id + 1)
        values = block.values(name)
        if buckets := self.recipe.rules[name].buckets:
            ids = hash_values(values) % buckets + missing_id + 1
        else:
            ids = self._known[name].ids(values)
            ids[ids < 0] = summary.rare_id or missing_id
        ids[np.asarray(pc.binary_length(values)) == 0] = missing_id
        return ids.take(block.codes(name))
