"""Saves Arrow batches to scratch files, for later Spark tasks to read.

The files replace Spark's cache, which some platforms refuse, and which is computed anew when an executor is lost,
perhaps with its rows in another order. Each attempt of a task writes files of its own, and only those that Spark
reports are read.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa

from ctrmill.etl.engines.base import Batches, Outputs, R, drain, keys
from ctrmill.formats.core.storage import files


@dataclass(frozen=True)
class Spill:
    """The file that holds one output of one task. It does not exist if the output is empty."""

    path: str
    sizes: list[int]  # each batch's rows

    def read(self, low: int = 0, high: int | None = None) -> Iterator[pa.RecordBatch]:
        """Read the rows from number `low` up to `high`. Either number may lie outside the file."""
        high = sum(self.sizes) if high is None else min(high, sum(self.sizes))
        if max(low, 0) >= high:
            return
        with files.open_input(self.path) as file:
            reader, first = pa.ipc.open_file(file), 0
            for index, size in enumerate(self.sizes):
                if low < first + size and first < high:
                    yield reader.get_batch(index)[max(low - first, 0) : high - first]
                first += size


def write(
    task: Callable[[int, Batches], Outputs[R]], folder: str, outputs: int, partition: int, batches: Batches
) -> tuple[R, list[Spill]]:
    """Run `task` on one partition, and save each output to a new file in `folder`. Returns its report and the files."""
    spills = [Spill(files.join(folder, f"{uuid.uuid4().hex}.arrow"), []) for _ in range(outputs)]
    options, writers = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1)), {}
    reports: list[R] = []
    with ExitStack() as stack:
        for output, batch in drain(task(partition, batches), reports):
            if output not in writers:
                stream = stack.enter_context(files.atomic_output(spills[output].path))
                writers[output] = stack.enter_context(pa.ipc.new_file(stream, batch.schema, options=options))
            writers[output].write_batch(batch)
            spills[output].sizes.append(len(batch))
    return reports[0], spills


def feed(task: Callable[[int, Batches], Batches], spills: Sequence[Spill], _: int, numbers: Batches) -> Batches:
    """Run `task` on the spills that `numbers` name. Spark's own partition number is wrong within a union."""
    return (batch for number in keys(numbers) for batch in task(number, spills[number].read()))


def unchanged(_: int, batches: Batches) -> Batches:
    return batches
