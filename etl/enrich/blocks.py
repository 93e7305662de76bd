"""Keeps the events in blocks of consecutive rows, and moves batches of any columns through an engine.

A batch of events has `row`, a row's number in the logs; `time`, in microseconds since 1970; and each column's slot.
Rows stay in their block. Only keys and the few values that a step needs travel, and the answers come back by `row`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs
from ctrmill.etl.enrich.columns import EventColumn
from ctrmill.formats.core.columns.arrays import Ints, offsets_of
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.features.strings import unwrap

R = TypeVar("R")

BLOCK_ROWS, BLOCK_BYTES = 1 << 18, 64 << 20  # the most of each
ROWS = "rows"  # the tag of the fragments that hold a block's own columns
_END_BYTES = 8  # the mark that ends one of Arrow's streams

RowStep = Callable[[pa.RecordBatch], pa.RecordBatch]


def rows_for(width: int) -> int:
    """How many rows a block has, if each takes `width` bytes."""
    return min(max(BLOCK_BYTES // max(width, 1), 1), BLOCK_ROWS)


def grouped(codes: NDArray[np.integer], count: int = 0) -> tuple[Ints, Ints]:
    """Sort codes from 0 up, keeping the order of equals. Returns their places, and where each code's run starts."""
    bounds, order = offsets_of(np.bincount(codes, minlength=count)), np.empty(len(codes), np.int64)
    _place(codes.astype(np.int64), bounds.copy(), order)
    return order, bounds


@in_place_kernel
def _place(codes: Ints, free: Ints, order: Ints) -> None:
    for at in range(len(codes)):
        order[free[codes[at]]] = at
        free[codes[at]] += 1


def only(rows: pa.RecordBatch, mask: NDArray[np.bool_]) -> pa.RecordBatch:
    """Filter rows, with no copy if all are kept."""
    return rows if mask.all() else rows.filter(mask)


def with_columns(rows: pa.RecordBatch, names: Iterable[str], columns: Iterable[Any]) -> pa.RecordBatch:
    return pa.record_batch([*rows.columns, *columns], names=[*rows.schema.names, *names])


def send(tag: str, rows: pa.RecordBatch, targets: Ints) -> Iterator[pa.RecordBatch]:
    """Pack rows into fragments, each row for the key in `targets`. `tag` tells the receiver what they are."""
    if not len(rows):
        return
    order, bounds = grouped(targets - targets.min())
    rows = rows.take(order) if (targets[1:] < targets[:-1]).any() else rows
    edges, schema = np.unique(bounds), rows.schema.serialize()
    runs = [rows.slice(start, stop - start) for start, stop in pairwise(edges.tolist())]
    ends = offsets_of(np.array([len(schema) + pa.ipc.get_record_batch_size(run) + _END_BYTES for run in runs]))
    sink = pa.FixedSizeBufferWriter(content := pa.allocate_buffer(ends[-1]))  # one that grows would copy them again
    for run in runs:
        with pa.ipc.new_stream(sink, run.schema) as stream:
            stream.write_batch(run)
    cells = fragments.binary(ends, content), pa.repeat(tag.encode(), len(runs))
    yield pa.record_batch([pa.array(targets[order[edges[:-1]]]), *cells], schema=fragments.SCHEMA)


def to_blocks(tag: str, rows: pa.RecordBatch, size: int) -> Outputs[None]:
    """`send` rows to their blocks of `size` rows, as the only output of a task."""
    yield from ((0, each) for each in send(tag, rows, np.asarray(rows["row"]) // size))


def receive(batches: Batches) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Unpack each fragment that `send` made, and yield its tag and its rows."""
    for batch in batches:
        offsets, content = unwrap(batch["records"])
        for (start, stop), tag in zip(pairwise(offsets.tolist()), batch["strings"].to_pylist(), strict=True):
            yield tag.decode(), pa.ipc.open_stream(pa.py_buffer(content[start:stop])).read_next_batch()


def by_tag(found: Iterable[tuple[str, pa.RecordBatch]]) -> defaultdict[str, list[pa.RecordBatch]]:
    result = defaultdict(list)
    for tag, rows in found:
        result[tag].append(rows)
    return result


def _assembled(blanks: Mapping[str, pa.RecordBatch], steps: Sequence[RowStep], batches: Batches) -> Batches:
    """Put each block together, on an executor: its saved columns, then the answers, then the steps' columns."""
    for _, group in fragments.by_key(batches):
        found = by_tag(receive(group))
        rows = pa.concat_batches(sorted(found.pop(ROWS), key=lambda each: each["row"][0].as_py()))
        numbers = np.asarray(rows["row"])
        for tag, blank in blanks.items():
            answers = pa.concat_batches([*found.pop(tag, ()), blank])
            places = np.full(numbers[-1] - numbers[0] + 1, len(answers) - 1)
            places[np.asarray(answers["row"])[:-1] - numbers[0]] = np.arange(len(answers) - 1)
            answers = answers.drop_columns("row").take(places[numbers - numbers[0]])
            rows = with_columns(rows, answers.schema.names, answers.columns)
        for step in steps:
            rows = step(rows)
        yield rows


class Blocks:
    """The events, as the driver knows them: the columns that are `saved`, and those that are still to be added."""

    def __init__(self, engine: Engine, saved: Dataset, count: int, size: int) -> None:
        """`count` has the rejected rows too, and `size` is the rows of a block."""
        self.engine, self.saved, self.count, self.size = engine, saved, count, size
        self._answers: dict[str, tuple[Dataset, pa.RecordBatch]] = {}
        self._steps, self._unsaved = list[RowStep](), set[EventColumn]()

    def then(self, step: RowStep, made: Iterable[EventColumn] = ()) -> None:
        """Add columns by a function of each block. It runs when the blocks are next read."""
        self._steps.append(step)
        self._unsaved.update(made)

    def join(self, tag: str, answers: Dataset, blank: pa.RecordBatch, made: Iterable[EventColumn]) -> None:
        """Add columns that were sent `to_blocks` under this tag. The rows that are not among them get `blank`."""
        self._answers[tag] = answers, blank
        self._unsaved.update(made)

    def save(self, columns: Iterable[EventColumn]) -> None:
        """Make sure that these columns are in `saved`."""
        if self._unsaved.isdisjoint(columns):
            return
        (merged, assemble), size = self._merged(), self.size

        def saving(_: int, batches: Batches) -> Outputs[None]:
            for rows in assemble(batches):
                yield from to_blocks(ROWS, rows, size)

        _, (saved,) = self.engine.persist("Adding columns", merged, saving, 1)
        for dataset in (merged, self.saved, *(answers for answers, _ in self._answers.values())):
            self.engine.release(dataset)
        self.saved, self._answers, self._steps, self._unsaved = saved, {}, [], set()

    def run(self, title: str, work: Callable[[pa.RecordBatch], R]) -> list[R]:
        """Return `work(rows)` for each block that has rows, in order."""
        merged, assemble = self._merged()
        return list(chain(*self.engine.run(title, merged, lambda _, batches: list(map(work, assemble(batches))))))

    def _merged(self) -> tuple[Dataset, Callable[[Batches], Batches]]:
        """Bring each block's fragments together. Also gives the function that makes blocks of a partition of those."""
        count, sources = self.count // self.size + 1, [self.saved, *(found for found, _ in self._answers.values())]
        each = min(count // 64 + 1, 4)  # a task that has several blocks sends fewer and larger fragments
        merged = self.engine.shuffle("Merging", sources, -(-count // each), each, ordered=each > 1)
        return merged, partial(_assembled, {tag: blank for tag, (_, blank) in self._answers.items()}, self._steps)
