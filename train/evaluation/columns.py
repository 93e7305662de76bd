"""Turns a key or a field into text, to divide rows into segments. "" is missing, and a list gives each item."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import join_lists, split_lists
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.features.transforms import DECIMALS
from ctrmill.formats.features.vocabulary import known_values, read_vocabulary
from ctrmill.formats.store.versions import Version
from ctrmill.train.tasks.figures import Codes, Floats

FEW_NUMBERS = 20  # a field with no more distinct numbers has a segment for each
SAMPLE = 1 << 18  # numbers. The deciles of more are those of a random sample, of half as many or more
RARE = "(rare)"


def _number(value: float) -> str:
    return f"{value:.12g}"


def _ranges(edges: Floats) -> pa.StringArray:
    """Name the ranges below, between and above the edges."""
    ends = list(map(_number, edges))
    between = (f"{low} to under {high}" for low, high in pairwise(ends))
    return pa.array([f"under {ends[0]}", *between, f"{ends[-1]} or more"] if ends else ["any"])


def _named(values: Floats | Codes, name: Callable[[float], str]) -> pa.StringArray:
    distinct, places = np.unique(values, return_inverse=True)
    return pa.array(map(name, distinct.tolist()), pa.string()).take(places)


def _sample(column: Iterable[Floats]) -> Floats:
    """Draw at most `SAMPLE` of a column's numbers that are not missing, in one pass."""
    random, kept, share = np.random.default_rng(0), np.empty(0), 1.0
    for numbers in column:
        kept = np.concatenate([kept, numbers[np.isfinite(numbers) & (random.random(len(numbers)) < share)]])
        while len(kept) > SAMPLE:
            kept, share = kept[random.random(len(kept)) < 0.5], share / 2
    return kept


class NumberRanges:
    """Names numbers by the deciles of their whole column; or by themselves, if it has few distinct ones."""

    def __init__(self, column: Iterable[Floats]) -> None:
        numbers = _sample(column)
        self._edges, self.names = np.empty(0), pa.array([], pa.string())  # in rising order
        if len(np.unique(numbers)) > FEW_NUMBERS:
            self._edges = np.unique(np.quantile(numbers, np.arange(1, 10) / 10, method="lower"))
            self.names = _ranges(self._edges)

    def __call__(self, numbers: Floats) -> pa.StringArray:
        if not len(self._edges):
            return pc.if_else(np.isfinite(numbers), _named(numbers + 0.0, _number), "")
        return pc.if_else(np.isfinite(numbers), self.names.take(np.searchsorted(self._edges, numbers, "right")), "")


class StoredNumber:
    """Turns a numeric field of encoded rows back into its own units, and names their ranges. It reads `rows` once."""

    def __init__(self, encoding: Version, name: str, rows: Iterable[Batch]) -> None:
        manifest = encoding.manifest
        summary = next(field for field in manifest.fields if field.name == name)
        self._place, self._transform = manifest.schema.dense.index(name), encoding.recipe.transforms[name]
        self._fitted = manifest.statistics.get(name, {})
        self._zero_may_be_missing = self._transform.default is None and summary.missing + summary.unreadable > 0
        stored = (batch.dense[:, self._place] for batch in rows)
        self.ranges = NumberRanges(self._decoded(own[own != 0] if self._zero_may_be_missing else own) for own in stored)

    def __call__(self, batch: Batch) -> pa.StringArray:
        stored = batch.dense[:, self._place]
        values = self._decoded(stored)
        if stored.all() or not self._zero_may_be_missing:
            return self.ranges(values)
        return pc.if_else(stored == 0, f"{_number(values[stored == 0][0])} or missing", self.ranges(values))

    def _decoded(self, stored: NDArray[np.float32]) -> Floats:
        """Undo the field's transform, and round to the digits that have survived it."""
        scale = self._fitted.get("scale", 1.0)
        values = stored.astype(np.float64) * scale + self._fitted.get("shift", 0.0)
        error = scale * np.maximum(10.0**-DECIMALS, np.spacing(np.abs(stored)), dtype=np.float64)
        if self._transform.log:
            values, error = np.copysign(np.expm1(np.abs(values)), values), error * np.exp(np.abs(values))
        unit = 10.0 ** np.floor(-np.log10(2 * error))
        return np.asarray((values * unit).round() / unit + 0.0)


class StoredCategory:
    """Turns a field's ids back into text, as far as the encoding allows."""

    def __init__(self, encoding: Version, name: str) -> None:
        self._name, self._schema = name, encoding.manifest.schema
        self._summary = next(field for field in encoding.manifest.fields if field.name == name)
        self._fitted, self._recipe = encoding.manifest.statistics.get(name, {}), encoding.recipe
        if self._summary.rare_id is not None:
            owner = self._summary.owner
            known = known_values(read_vocabulary(encoding.vocabulary, pc.field("field") == owner), owner).sort_by("id")
            self._ids = np.asarray(known["id"])
            self._values = pa.concat_arrays([*known["value"].chunks, pa.array([RARE])])

    def __call__(self, batch: Batch) -> pa.Array:
        schema, name = self._schema, self._name
        if name in schema.sparse:
            return self._categories(batch.sparse[:, schema.sparse.index(name)])
        items, offsets = split_lists(batch.lists[schema.lists.index(name)])
        return join_lists(self._categories(np.asarray(items)), offsets)

    def _categories(self, ids: Codes) -> pa.StringArray:
        field, first = self._summary, self._summary.ranges[0][0]
        if field.rare_id is not None:
            places = np.searchsorted(self._ids, ids)
            names = self._values.take(np.where(np.append(self._ids, -1)[places] == ids, places, len(self._ids)))
        elif self._recipe.own_ids(self._name):
            names = pa.array(ids - first).cast(pa.string())
        elif "edges" in self._fitted:
            names = _ranges(np.array(self._fitted["edges"])).take((ids - first - 1).clip(0))
        else:
            names = _named(ids - first - 1, "(hash bucket {})".format)
        return pc.if_else(
            ids == field.missing_id, "(rare or missing)" if field.rare_id == field.missing_id else "", names
        )


def memberships(column: pa.Array) -> tuple[Codes, pa.StringArray]:
    """Give pairs of a row's place and one of its values. A repeated item counts once, and an empty list is ""."""
    if not pa.types.is_list(column.type):
        return np.arange(len(column)), column
    filled = pc.if_else(pc.equal(pc.list_value_length(column), 0), pa.scalar([""], column.type), column)
    pairs = pa.table({"row": pc.list_parent_indices(filled), "value": pc.list_flatten(filled)})
    pairs = pairs.group_by(["row", "value"], use_threads=False).aggregate([])
    return np.asarray(pairs["row"], np.int64), pairs["value"].combine_chunks()
