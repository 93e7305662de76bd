"""The engine for one machine: tasks run on threads, and fragments wait in scratch files.

Tasks spend most of their time in compiled kernels, NumPy and Arrow, which release the GIL. On many cores, the Python
in between limits the speed, so a large job's threads hand their tasks to processes (`workers`).
Scratch files have no names, so the system frees them however the job ends.
"""

import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import STOP, Batches, Engine, Outputs, R, T, as_one_output, drain
from ctrmill.etl.engines.workers import Workers
from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.arrays import Bytes, allocate, of_numbers
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.strings import unwrap

ROOM = "Scratch files take about as much as the unpacked logs: make room, or point TMPDIR at a larger disk"

# Workers take half a second to start. They pay with over `MAX_THREADS` cores, once a stage has `MANY_TASKS` tasks.
MAX_THREADS = 4
MANY_TASKS = 64  # about 0.5 GB of logs

_TASK_BYTES = 512 << 20  # of memory, at a task's peak
_WORKER_BYTES = 1 << 30  # a worker's memory, with the libraries and a copy of the vocabulary
_MAPPED_BYTES = 4 << 20  # a read of this size is mapped, so that the columns which a task leaves aside cost nothing


def cores() -> int:
    """Count the tasks that this machine's processors and memory can run at once."""
    return max(1, min(machine.available_cores(), machine.available_bytes() // _TASK_BYTES))


@dataclass(frozen=True)
class _ScratchFile:
    """A scratch file that the job's own process holds open. Its workers reach it through /proc."""

    process: int
    descriptor: int

    def open(self, mode: str, buffering: int = -1) -> IO[bytes]:
        if self.process == os.getpid():
            return open(self.descriptor, mode, buffering, closefd=False)
        return open(f"/proc/{self.process}/fd/{self.descriptor}", mode, buffering)

    def save(self, batch: pa.RecordBatch) -> "_SavedBatch":
        columns = []
        with files.writing(tempfile.gettempdir(), ROOM), self.open("ab") as file:
            for offsets, content in map(unwrap, batch.columns[1:]):
                columns.append((file.tell(), offsets.copy()))  # a view could hold on to the whole batch
                file.write(content.data)
        return _SavedBatch(self, batch["key"].to_numpy(), columns)

    def read(self, start: int, size: int) -> Bytes:
        if not size:
            return np.empty(0, np.uint8)
        with self.open("rb", 0) as file:
            if size >= _MAPPED_BYTES:
                skipped = start % mmap.ALLOCATIONGRANULARITY
                mapped = mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=start - skipped)
                return np.frombuffer(mapped, np.uint8)[skipped:]
            content = allocate(size, np.uint8)
            if os.preadv(file.fileno(), [content.data], start) < size:
                raise OSError(f"A scratch file in {tempfile.gettempdir()} was cut short. Run the job again.")
            return content


@dataclass(frozen=True)
class _SavedBatch:
    """Where a batch of fragments lies in a scratch file."""

    file: _ScratchFile
    keys: NDArray[np.int64]
    columns: list[tuple[int, NDArray[np.int32]]]  # for records and strings: their place in the file, and their offsets

    def read(self, low: int, high: int) -> pa.RecordBatch:
        """Read the batch's fragments from number `low` up to `high`."""
        cells = []
        for start, offsets in self.columns:
            bounds = offsets[low : high + 1] - offsets[low]
            cells.append(fragments.binary(bounds, self.file.read(start + int(offsets[low]), int(bounds[-1]))))
        return pa.record_batch([of_numbers(self.keys[low:high]), *cells], schema=fragments.SCHEMA)


class _Scratch:
    """The files of one dataset. Each thread has one, to which its tasks append."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        self.users = 1  # how many datasets still read these files

    def own_file(self) -> _ScratchFile:
        if (thread := threading.get_ident()) not in self._files:
            with files.writing(tempfile.gettempdir(), ROOM):
                self._files[thread] = tempfile.TemporaryFile()  # noqa: SIM115
        return _ScratchFile(os.getpid(), self._files[thread].fileno())

    def close(self) -> None:
        for file in self._files.values():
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


def _run_task(
    partitions: Sequence[Callable[[], Batches]],
    task: Callable[[int, Batches], Outputs[R]],
    index: int,
    outputs: Sequence[_ScratchFile],
) -> tuple[R, list[list[_SavedBatch]]]:
    """Run `task` on one partition. Returns its report, and where each of its outputs was saved."""
    reports: list[R] = []
    saved: list[list[_SavedBatch]] = [[] for _ in outputs]
    for output, batch in _until_stopped(drain(task(index, _until_stopped(partitions[index]())), reports)):
        saved[output].append(outputs[output].save(batch))
    return reports[0], saved


class LocalEngine(Engine):
    """Runs `threads` tasks at once, by default `cores()`. `Engine` says what each method does."""

    def __init__(self, stack: ExitStack, store: str, threads: int | None = None) -> None:
        super().__init__(stack, store)
        self._cores = threads or cores()
        self._workers: Workers | None = None
        self._closer = stack.enter_context(ThreadPoolExecutor(1))  # a disk may take seconds to free a large file

    def range(self, count: int, partitions: int) -> _Dataset:
        def run_of(low: int, high: int) -> Batches:
            return (pa.record_batch({"key": [key]}) for key in range(low, high))

        tasks = max(1, min(count, partitions))
        return _Dataset([partial(run_of, *ends) for ends in pairwise(count * at // tasks for at in range(tasks + 1))])

    def apply(self, dataset: _Dataset, task: Callable[[int, Batches], Batches]) -> _Dataset:
        def applied(index: int, read: Callable[[], Batches]) -> Batches:
            return task(index, read())

        return _Dataset([partial(applied, *each) for each in enumerate(dataset.partitions)])

    def shuffle(
        self, title: str, sources: Sequence[_Dataset], partitions: int, keys_each: int = 1, *, ordered: bool = False
    ) -> _Dataset:
        """Save the sources that are not on disk yet. Each new partition reads its range of keys from every batch."""
        pending = _Dataset([each for source in sources if source.saved is None for each in source.partitions])
        (new,) = self.persist(title, pending, as_one_output, 1)[1]
        saved = [*chain(*(source.saved or () for source in (new, *sources)))]
        shared = [each for source in sources if source.saved for each in source.scratches]
        for each in shared:
            each.users += 1
        edges = pairwise(range(0, partitions * keys_each + 1, keys_each))
        return _Dataset([partial(_between, saved, *ends, ordered) for ends in edges], [*new.scratches, *shared])

    def run(self, title: str, dataset: _Dataset, task: Callable[[int, Batches], R]) -> list[R]:
        def with_no_output(index: int, batches: Batches) -> Outputs[R]:
            yield from ()
            return task(index, batches)

        return self.persist(title, dataset, with_no_output, 0)[0]

    def persist(
        self, title: str, dataset: _Dataset, task: Callable[[int, Batches], Outputs[R]], outputs: int
    ) -> tuple[list[R], list[_Dataset]]:
        scratches, count = [self._new_files() for _ in range(outputs)], len(dataset.partitions)
        stop, failed = threading.Event(), threading.Event()
        work = self._placed(partial(_run_task, dataset.partitions, task), count)

        def attempt(index: int) -> tuple[R, list[list[_SavedBatch]]]:
            STOP.set(stop)
            if failed.is_set():  # each failure holds its input in memory, and all tasks may fail alike
                raise CancelledError
            try:
                result = work(index, [scratch.own_file() for scratch in scratches])
            except BaseException:
                failed.set()
                raise
            advance(1)
            return result

        with terminal.progress(title, count) as advance, ThreadPoolExecutor(self._cores, "ctrmill") as pool:
            try:
                found = list(pool.map(attempt, range(count)))  # raises the earliest partition's error
            except BaseException:
                stop.set()
                self._end_workers()
                raise
        kept = [
            _Dataset([partial(_whole, saved) for saved in partitions], [scratch], [*chain(*partitions)])
            for scratch, *partitions in zip(scratches, *(saved for _, saved in found), strict=True)
        ]
        return [report for report, _ in found], kept

    def _placed(self, work: Callable[..., T], tasks: int) -> Callable[..., T]:
        """Return `work`, or a function that has a worker do it. The first stage of a large job starts the workers."""
        large = self._cores > MAX_THREADS and tasks >= MANY_TASKS and sys.platform == "linux"
        if large and not self._workers and machine.available_bytes() >= self._cores * _WORKER_BYTES:
            self._workers = Workers(self._cores)
            self._stack.callback(self._end_workers)
        return self._workers.sharing(work) if self._workers else work

    def _end_workers(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.kill()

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
