"""What stages ask of an engine: to run tasks on partitions, to persist what they yield, and to shuffle it by key.

All that passes between tasks is fragments (see `fragments`), which an engine never looks into. A task may run more than
once, so what it yields and writes must follow from its input alone. Executors import this module, and lack rich.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from threading import Event
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from ctrmill.formats.core.storage import files

T = TypeVar("T")
R = TypeVar("R")

Batches = Iterable[pa.RecordBatch]  # of fragments
Dataset: TypeAlias = Any  # partitions of fragments, in the engine's own form
Outputs = Generator[tuple[int, pa.RecordBatch], None, R]  # yields (output's number, fragments), and returns a report

# In a task on a thread, which cannot be killed: the event that tells a long task to give up.
STOP: ContextVar[Event | None] = ContextVar("stop", default=None)


class Engine(ABC):
    """The engine of one job. A task is called with the number of its partition, and that partition's fragments."""

    def __init__(self, stack: ExitStack, store: str) -> None:
        self._stack, self._store = stack, store

    def will_read(self, paths: Sequence[str]) -> None:  # noqa: B027
        """Names the job's logs before the first task, so that an engine can check that its machines see them."""

    @abstractmethod
    def range(self, count: int, partitions: int) -> Dataset:
        """The numbers below `count`, as keys, shared in runs among at most so many partitions. See `keys`."""

    @abstractmethod
    def apply(self, dataset: Dataset, task: Callable[[int, Batches], Batches]) -> Dataset:
        """What `task` yields for each partition. It runs when the result is used."""

    @abstractmethod
    def shuffle(
        self, title: str, sources: Sequence[Dataset], partitions: int, keys_each: int = 1, *, ordered: bool = False
    ) -> Dataset:
        """Moves each fragment to partition `key // keys_each`. There they come by key if `ordered`, else anyhow."""

    @abstractmethod
    def run(self, title: str, dataset: Dataset, task: Callable[[int, Batches], R]) -> list[R]:
        """Runs `task` now, and gives its small result for each partition, in order."""

    @abstractmethod
    def persist(
        self, title: str, dataset: Dataset, task: Callable[[int, Batches], Outputs[R]], outputs: int
    ) -> tuple[list[R], list[Dataset]]:
        """Runs `task` now, and gives each partition's report, and the outputs, which wait on disk."""

    @abstractmethod
    def collect(self, dataset: Dataset) -> Iterator[bytes]:
        """Brings the `records` of persisted fragments to the driver, a batch at a time."""

    def release(self, dataset: Dataset) -> None:  # noqa: B027
        """Says that a persisted or shuffled dataset will not be named again. Its room is freed when the engine can."""

    def map(self, title: str, work: Callable[[T], R], items: Sequence[T], partitions: int) -> list[R]:
        """`work` on each item, in at most so many tasks."""
        if not items:
            return []
        numbers = self.range(len(items), partitions)
        found = self.run(title, numbers, lambda _, batches: [work(items[key]) for key in keys(batches)])
        return [result for results in found for result in results]

    def scratch(self) -> str:
        """A new hidden folder in the store, where every task can reach it. It is removed when the job ends."""
        folder = files.join(self._store, f".scratch-{uuid.uuid4().hex}")
        self._stack.callback(files.remove_folder, folder)
        return folder


def keys(batches: Batches) -> Iterator[int]:
    return (key for batch in batches for key in batch["key"].to_pylist())


def drain(outputs: Outputs[R], reports: list[R]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields a task's outputs, and then appends its report to `reports`."""
    reports.append((yield from outputs))
