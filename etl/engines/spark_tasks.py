"""Runs tasks on Spark's executors, and works out the hash by which Spark partitions.

Fragments are compressed before they leave Python. The JVM copies each byte several times, which costs more than that.
"""

import json
import pickle
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from pyspark import TaskContext

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, R
from ctrmill.formats.core.errors import CtrmillError, UsageError, explain

MARK = "ctrmill-task-error-"

_CODEC = pa.Codec("zstd", 1)
_SIZE_BYTES = 4  # a compressed buffer starts with its plain size


def compress(content: pa.Buffer) -> bytes:
    return len(content).to_bytes(_SIZE_BYTES) + bytes(_CODEC.compress(content, asbytes=True))


def decompress(content: bytes | pa.Buffer) -> bytes:
    view = memoryview(content)
    return bytes(_CODEC.decompress(view[_SIZE_BYTES:], int.from_bytes(view[:_SIZE_BYTES]), asbytes=True))


def _recoded(code: Callable[[pa.Buffer], bytes], batch: pa.RecordBatch) -> pa.RecordBatch:
    """Apply `code` to both buffers of each fragment. A batch with other columns is returned as it is."""
    if batch.schema.names != fragments.SCHEMA.names:
        return batch
    if batch["records"].null_count:  # the row that `shuffle` adds
        batch = batch.drop_null()
    cells = ([code(cell.as_buffer()) for cell in column] for column in batch.columns[1:])
    return pa.record_batch([batch["key"], *cells], schema=fragments.SCHEMA)


def run(task: Callable[[int, Batches], Batches], batches: Batches) -> Iterator[pa.RecordBatch]:
    """Run `task` on one partition. An expected error is spelled after `MARK`, for the driver to find in the trace."""
    pa.set_cpu_count(1)  # Spark gives a task one core
    context = TaskContext.get()
    assert context
    try:
        for batch in task(context.partitionId(), filter(len, (_recoded(decompress, batch) for batch in batches))):
            yield _recoded(compress, batch)
    except (CtrmillError, OSError) as error:
        report = json.dumps([getattr(error, "exit_code", UsageError.exit_code), explain(error)])
        raise RuntimeError(MARK + report.encode().hex()) from error


def reporting(task: Callable[[int, Batches], R], partition: int, batches: Batches) -> Batches:
    """Yield the result of `task` as one fragment, for the driver to collect."""
    yield fragments.single(0, pickle.dumps((partition, task(partition, batches))))


def routes(partitions: int) -> list[int]:
    """Find, for each partition, an int that `DataFrame.repartition` sends there. Spark hashes by Murmur3, seed 42."""

    def rotated(words: np.ndarray, bits: int) -> np.ndarray:
        return np.asarray(words << bits | words >> 32 - bits)

    tries = 16 * partitions
    while True:
        mixed = rotated(np.arange(tries, dtype=np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        mixed = (rotated(mixed ^ 42, 13) * 5 + 0xE6546B64) ^ 4
        mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B
        mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35
        reached, firsts = np.unique((mixed ^ mixed >> 16).view(np.int32) % partitions, return_index=True)
        if len(reached) == partitions:
            return list(firsts.tolist())
        tries *= 2
