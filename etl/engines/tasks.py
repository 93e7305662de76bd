"""What every task is wrapped in, and the shuffle between tasks."""

import json
import math
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame

from ctrmill.etl.engines import spool
from ctrmill.formats.core.errors import CtrmillError, UsageError, explain

Batches = Iterable[pa.RecordBatch]

MARK = "ctrmill-task-error-"

_PIECES = 64  # small logs are cut finely, so that all cores have work
_PIECE_BYTES = 8 << 20, 128 << 20
_LEAST_TASKS = 16  # small logs may be many, or compressed


def piece_bytes(size: int) -> int:
    """How to cut logs of this many bytes in all. It does not depend on the machine, so neither does any file."""
    return min(max(math.ceil(size / _PIECES), _PIECE_BYTES[0]), _PIECE_BYTES[1])


def partitions(size: int) -> int:
    """How many tasks should share them, if they have as many pieces."""
    return max(_LEAST_TASKS, math.ceil(size / piece_bytes(size)))


def run(work: Callable[[Batches], Batches], folder: str | None, batches: Batches) -> Iterator[pa.RecordBatch]:
    """A task, with its spool `folder` if any. An expected failure is marked, for the driver to find in the trace."""
    pa.set_cpu_count(1)  # Spark gives a task one core
    try:
        yield from spool.deposit(folder, work(spool.withdraw(folder, batches))) if folder else work(batches)
    except (CtrmillError, OSError) as error:
        report = json.dumps([getattr(error, "exit_code", UsageError.exit_code), explain(error)])
        raise RuntimeError(MARK + report.encode().hex()) from error


def shuffle(frame: DataFrame, partitions: int, partition: Column, *, ordered: bool) -> DataFrame:
    """Each row to its `partition`; there, if `ordered`, in the order of `key`."""
    moved = frame.repartitionById(partitions, partition.cast("int"))
    return moved.sortWithinPartitions("key") if ordered else moved


def numbers(batches: Batches) -> Iterator[int]:
    return (number for batch in batches for number in batch["id"].to_pylist())


def partition() -> int:
    """The number of the running task's partition."""
    context = TaskContext.get()
    assert context
    return context.partitionId()
