"""The order in which values get their ids: sorted in the driver's memory if they fit, and by Spark if not."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ctrmill.etl.engines import exchange, tasks
from ctrmill.etl.engines.cluster import Cluster
from ctrmill.etl.stages import counts
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import Ranked

MEMORY_BYTES = 256 << 20  # of candidates; a larger vocabulary is never held by one process

_SORT_ROWS = 1 << 20


def fits_memory(buckets: Sequence[counts.Bucket]) -> bool:
    return sum(bucket.candidate_bytes for bucket in buckets) <= MEMORY_BYTES


def ranked(cluster: Cluster, recipe: Recipe, buckets: Sequence[counts.Bucket], candidates: DataFrame) -> Ranked:
    """Gives a field's candidates: those with an id by that id, then the others by falling count and by text.

    Fields must be asked for in the recipe's order.
    """
    if fits_memory(buckets):
        table = pa.concat_tables(map(exchange.unpack, cluster.collect("Ranking", candidates)))
        keys = [("field", "ascending"), ("id", "ascending"), ("count", "descending"), ("value", "ascending")]
        batches = iter(table.sort_by(keys).to_batches())
    else:
        batches = _sorted_by_spark(cluster, candidates, sum(bucket.candidates for bucket in buckets))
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


def _sorted_by_spark(cluster: Cluster, candidates: DataFrame, count: int) -> Iterator[pa.RecordBatch]:
    def unpacked(batches: tasks.Batches) -> tasks.Batches:
        for batch in batches:
            for content in batch["candidates"]:
                yield from exchange.unpack(content.as_buffer()).to_batches(1 << 16)

    def packed(batches: tasks.Batches) -> tasks.Batches:
        return (pa.record_batch({"rows": [bytes(exchange.pack(pa.table(batch)))]}) for batch in batches)

    rows = cluster.apply(candidates, unpacked, "field int, value string, count long, fresh long, id long")
    keys = sql.asc("field"), sql.asc_nulls_last("id"), sql.desc("count"), sql.asc("value")
    ordered = rows.repartitionByRange(math.ceil(count / _SORT_ROWS) or 1, *keys).sortWithinPartitions(*keys)
    for (content,) in cluster.apply(ordered, packed, "rows binary").toLocalIterator():
        yield from exchange.unpack(content).to_batches()
