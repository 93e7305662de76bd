"""The interface of an engine: it runs tasks on partitions, saves what they yield, and shuffles that by key.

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

Batches = Iterable[pa.RecordBatch]  # each with the columns of `fragments.SCHEMA`
Dataset: TypeAlias = Any  # partitions of fragments, in the engine's own form
Outputs = Generator[tuple[int, pa.RecordBatch], None, R]  # yields (output's number, fragments), and returns a report

# Threads cannot be killed, so a long task on the local engine should give up once this event is set.
STOP: ContextVar[Event | None] = ContextVar("stop", default=None)


class Engine(ABC):
    """Runs one job's tasks. A task is a function of its partition's number and that partition's batches."""

    def __init__(self, stack: ExitStack, store: str) -> None:
        self._stack, self._store = stack, store

    def will_read(self, paths: Sequence[str]) -> None:  # noqa: B027
        """Name the job's logs before the first task, so that a cluster can check that its machines see them."""

    @abstractmethod
    def range(self, count: int, partitions: int) -> Dataset:
        """Make a dataset whose keys are 0 to `count` - 1, in at most `partitions` consecutive runs."""

    @abstractmethod
    def apply(self, dataset: Dataset, task: Callable[[int, Batches], Batches]) -> Dataset:
        """Make a dataset of what `task` yields for each partition. The task runs only when that dataset is used."""

    @abstractmethod
    def shuffle(
        self, title: str, sources: Sequence[Dataset], partitions: int, keys_each: int = 1, *, ordered: bool = False
    ) -> Dataset:
        """Move each fragment to partition `key // keys_each`, and sort each partition by key if `ordered`."""

    @abstractmethod
    def run(self, title: str, dataset: Dataset, task: Callable[[int, Batches], R]) -> list[R]:
        """Run `task` now, and return each partition's result, in order. Results must be small."""

    @abstractmethod
    def persist(
        self, title: str, dataset: Dataset, task: Callable[[int, Batches], Outputs[R]], outputs: int
    ) -> tuple[list[R], list[Dataset]]:
        """Run `task` now, and save what it yields. Returns each partition's report, and a dataset for each output."""

    @abstractmethod
    def collect(self, dataset: Dataset) -> Iterator[bytes]:
        """Stream the `records` of a persisted dataset's fragments to the driver."""

    def release(self, dataset: Dataset) -> None:  # noqa: B027
        """Free the disk that a persisted or shuffled dataset takes, if the engine can. Do not use it again."""

    def map(self, title: str, work: Callable[[T], R], items: Sequence[T], partitions: int) -> list[R]:
        """Return `work(item)` for each item, in order, computed in at most `partitions` tasks."""
        if not items:
            return []
        numbers = self.range(len(items), partitions)
        found = self.run(title, numbers, lambda _, batches: [work(items[key]) for key in keys(batches)])
        return [result for results in found for result in results]

    def scratch(self) -> str:
        """Name a new hidden folder in the store, which every task can reach. It is removed when the job ends."""
        folder = files.join(self._store, f".scratch-{uuid.uuid4().hex}")
        self._stack.callback(files.remove_folder, folder)
        return folder


def keys(batches: Batches) -> Iterator[int]:
    """Yield the key of each row. In a dataset from `Engine.range`, those are the numbers of the task's items."""
    return (key for batch in batches for key in batch["key"].to_pylist())


def as_one_output(_: int, batches: Batches) -> Outputs[None]:
    """A task for `Engine.persist` that saves its partition as it is."""
    for batch in batches:
        yield 0, batch


def drain(outputs: Outputs[R], reports: list[R]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield a task's outputs, and then append the report that it returns to `reports`."""
    reports.append((yield from outputs))
