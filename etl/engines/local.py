"""The engine for one machine: tasks run on threads, and fragments wait in scratch files.

Threads are enough, as tasks spend their time in compiled kernels, NumPy and Arrow, which all release the GIL.
Scratch files have no names, so the system frees them however the process ends.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import STOP, Batches, Engine, Outputs, R, T, drain
from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.arrays import Bytes, allocate
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.strings import unwrap

ROOM = "Scratch files take about as much as the unpacked logs: make room, or point TMPDIR at a larger disk"

_TASK_BYTES = 512 << 20  # of memory, at a task's peak
_MAPPED_BYTES = 4 << 20  # a read of this size is mapped, so that the columns which a task leaves aside cost nothing


def cores() -> int:
    """Count the tasks that this machine's processors and memory can run at once."""
    return max(1, min(machine.available_cores(), machine.available_bytes() // _TASK_BYTES))


@dataclass(frozen=True)
class _SavedBatch:
    """Where a batch of fragments lies in a scratch file."""

    file: IO[bytes]
    keys: NDArray[np.int64]
    columns: list[tuple[int, NDArray[np.int32]]]  # for records and strings: their place in the file, and their offsets

    def read(self, low: int, high: int) -> pa.RecordBatch:
        """Read the batch's fragments from number `low` up to `high`."""
        cells = []
        for start, offsets in self.columns:
            bounds = offsets[low : high + 1] - offsets[low]
            cells.append(fragments.binary(bounds, self._content(start + int(offsets[low]), int(bounds[-1]))))
        return pa.record_batch([pa.array(self.keys[low:high]), *cells], schema=fragments.SCHEMA)

    def _content(self, start: int, size: int) -> Bytes:
        if size >= _MAPPED_BYTES:
            skipped = start % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(self.file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=start - skipped)
            return np.frombuffer(mapped, np.uint8)[skipped:]
        content = allocate(size, np.uint8)
        if size and os.preadv(self.file.fileno(), [content.data], start) < size:
            raise OSError(f"A scratch file in {tempfile.gettempdir()} was cut short. Run the job again.")
        return content


class _Scratch:
    """Saves one dataset's batches. Each thread appends to a file of its own."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        self.users = 1  # how many datasets still read these files

    def save(self, batch: pa.RecordBatch) -> _SavedBatch:
        with files.writing(tempfile.gettempdir(), ROOM):
            if (thread := threading.get_ident()) not in self._files:
                self._files[thread] = tempfile.TemporaryFile()  # noqa: SIM115
            file, columns = self._files[thread], []
            for offsets, content in map(unwrap, batch.columns[1:]):
                columns.append((file.tell(), offsets))
                file.write(content.data)
            file.flush()
        return _SavedBatch(file, batch["key"].to_numpy(), columns)

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # on a full disk, closing tries the failed write again
                file.close()


@dataclass(frozen=True)
class _Dataset:
    partitions: Sequence[Callable[[], Batches]]
    scratches: Sequence[_Scratch] = ()
    saved: Sequence[_SavedBatch] | None = None  # all its batches, if it was persisted


def _whole(saved: Sequence[_SavedBatch]) -> Batches:
    return (each.read(0, len(each.keys)) for each in saved)


def _between(saved: Sequence[_SavedBatch], low: int, high: int, ordered: bool) -> Batches:
    """Read the fragments whose keys are from `low` up to `high`, sorted by key if `ordered`."""
    runs = [(each, int(each.keys.searchsorted(low)), int(each.keys.searchsorted(high))) for each in saved]
    if ordered:
        runs = [(each, at, at + 1) for each, start, stop in runs for at in range(start, stop)]
        runs.sort(key=lambda run: run[0].keys[run[1]])
    return (each.read(start, stop) for each, start, stop in runs if start < stop)


def _until_stopped(items: Iterable[T]) -> Iterator[T]:
    stop = STOP.get()
    for item in items:
        if stop and stop.is_set():
            raise CancelledError
        yield item


class LocalEngine(Engine):
    def __init__(self, stack: ExitStack, store: str, threads: int | None = None) -> None:
        super().__init__(stack, store)
        self._cores = threads or cores()
        self._closer = stack.enter_context(ThreadPoolExecutor(1))  # a disk may take seconds to free a large file

    def range(self, count: int, partitions: int) -> _Dataset:
        def run_of(low: int, high: int) -> Batches:
            return (pa.record_batch({"key": [key]}) for key in range(low, high))

        tasks = max(1, min(count, partitions))
        return _Dataset([partial(run_of, *ends) for ends in pairwise(count * at // tasks for at in range(tasks + 1))])

    def apply(self, dataset: _Dataset, task: Callable[[int, Batches], Batches]) -> _Dataset:
        def applied(index: int) -> Batches:
            return task(index, dataset.partitions[index]())

        return _Dataset([partial(applied, index) for index in range(len(dataset.partitions))])

    def shuffle(
        self, title: str, sources: Sequence[_Dataset], partitions: int, keys_each: int = 1, *, ordered: bool = False
    ) -> _Dataset:
        """Save the sources that are not on disk yet. Each new partition reads its range of keys from every batch."""
        scratch = self._new_files()
        pending = _Dataset([each for source in sources if source.saved is None for each in source.partitions])
        found = self.run(title, pending, lambda _, batches: [scratch.save(batch) for batch in batches])
        saved = [*chain(*found, *(source.saved or () for source in sources))]
        shared = [each for source in sources if source.saved for each in source.scratches]
        for each in shared:
            each.users += 1
        edges = pairwise(range(0, partitions * keys_each + 1, keys_each))
        return _Dataset([partial(_between, saved, *ends, ordered) for ends in edges], [scratch, *shared])

    def run(self, title: str, dataset: _Dataset, task: Callable[[int, Batches], R]) -> list[R]:
        stop, failed, count = threading.Event(), threading.Event(), len(dataset.partitions)

        def attempt(index: int) -> R:
            STOP.set(stop)
            if failed.is_set():  # each failure holds its input in memory, and all tasks may fail alike
                raise CancelledError
            try:
                result = task(index, _until_stopped(dataset.partitions[index]()))
            except BaseException:
                failed.set()
                raise
            advance(1)
            return result

        with terminal.progress(title, count) as advance, ThreadPoolExecutor(self._cores, "ctrmill") as pool:
            try:
                return list(pool.map(attempt, range(count)))  # raises the earliest partition's error
            finally:
                stop.set()

    def persist(
        self, title: str, dataset: _Dataset, task: Callable[[int, Batches], Outputs[R]], outputs: int
    ) -> tuple[list[R], list[_Dataset]]:
        scratches = [self._new_files() for _ in range(outputs)]

        def saving(index: int, batches: Batches) -> tuple[R, list[list[_SavedBatch]]]:
            reports: list[R] = []
            saved: list[list[_SavedBatch]] = [[] for _ in scratches]
            for output, batch in _until_stopped(drain(task(index, batches), reports)):
                saved[output].append(scratches[output].save(batch))
            return reports[0], saved

        found = self.run(title, dataset, saving)
        kept = [
            _Dataset([partial(_whole, saved) for saved in partitions], [scratch], [*chain(*partitions)])
            for scratch, *partitions in zip(scratches, *(saved for _, saved in found), strict=True)
        ]
        return [report for report, _ in found], kept

    def collect(self, dataset: _Dataset) -> Iterator[bytes]:
        return (cell for batch in _whole(dataset.saved or ()) for cell in batch["records"].to_pylist())

    def release(self, dataset: _Dataset) -> None:
        for scratch in dataset.scratches:
            scratch.users -= 1
            if not scratch.users:
                self._closer.submit(scratch.close)

    def scratch(self) -> str:
        """Name a scratch folder in the store, or under TMPDIR if the store is remote."""
        if files.is_uri(self._store):
            return self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrmill-"))
        return super().scratch()

    def _new_files(self) -> _Scratch:
        self._stack.callback((scratch := _Scratch()).close)
        return scratch
