"""Sorts the values that get ids into the order of their ids. It runs on the driver, and on disk if need be."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Dataset, Engine
from ctrmill.etl.stages import count, sorting
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import Ranked

MEMORY_BYTES = 256 << 20  # of candidates; a larger vocabulary is never held by one process

_ORDER = [("field", "ascending"), ("id", "ascending"), ("count", "descending"), ("value", "ascending")]


def fits_memory(buckets: Sequence[count.MergeReport]) -> bool:
    return sum(bucket.candidate_bytes for bucket in buckets) <= MEMORY_BYTES


def ranked(engine: Engine, recipe: Recipe, candidates: Dataset) -> Ranked:
    """Return a function from a field to its candidates: those with an id first, then by falling count and by text.

    Fields must be asked for in the recipe's order.
    """
    tables = map(fragments.unpack, engine.collect(candidates))
    batches = (batch for table in sorting.sort(tables, _ORDER) for batch in table.to_batches())
    ahead = next(batches, None)

    def of_field(name: str) -> Iterator[pa.RecordBatch]:
        nonlocal ahead
        index = recipe.counted.index(name)
        while ahead is not None:
            start, stop = np.searchsorted(ahead["field"].to_numpy(), [index, index + 1])
            if start < stop:
                yield ahead[start:stop].drop_columns("field")
            if stop < len(ahead):
                return
            ahead = next(batches, None)

    return of_field
