"""What wraps a task on Spark's executors, and the hash by which Spark partitions."""

import json
import pickle
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Outputs, R, drain
from ctrmill.formats.core.errors import CtrmillError, UsageError, explain

MARK = "ctrmill-task-error-"

# Kept outputs share one DataFrame. A key's high bits hold its output's number, and a report has a key of its own.
OUTPUT_BITS = 56
REPORT = -1


def run(task: Callable[[int, Batches], Batches], batches: Batches) -> Iterator[pa.RecordBatch]:
    """An expected failure is marked, for the driver to find in the Java trace."""
    pa.set_cpu_count(1)  # Spark gives a task one core
    context = TaskContext.get()
    assert context
    real = (batch.drop_null() if batch.columns[-1].null_count else batch for batch in batches)  # see `shuffle`
    try:
        yield from task(context.partitionId(), filter(len, real))
    except (CtrmillError, OSError) as error:
        report = json.dumps([getattr(error, "exit_code", UsageError.exit_code), explain(error)])
        raise RuntimeError(MARK + report.encode().hex()) from error


def reporting(task: Callable[[int, Batches], R], partition: int, batches: Batches) -> Batches:
    yield fragments.single(REPORT, pickle.dumps((partition, task(partition, batches))))


def keeping(task: Callable[[int, Batches], Outputs[R]], partition: int, batches: Batches) -> Batches:
    reports: list[R] = []
    for output, batch in drain(task(partition, batches), reports):
        yield batch.set_column(0, "key", pc.add(batch["key"], output << OUTPUT_BITS))
    yield from reporting(lambda *_: reports[0], partition, ())


def routes(partitions: int) -> list[int]:
    """For each partition, an int that `DataFrame.repartition` sends there. It takes Murmur3's hash with the seed 42."""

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
