"""The one global order of training rows.

An epoch permutes the parts, reads them as one stream, cuts that into windows, and shuffles each window. All of it
follows from the seed and the epoch, and none of it from the towers, so a `Position` is enough to take it up again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.records.parts import rebatch
from ctrmill.formats.store.versions import Version
from ctrmill.train.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """A part, wherever it is kept."""

    rows: int
    read: Callable[[], Iterator[Batch]]


@dataclass(frozen=True)
class Position(Document):
    epoch: int = 0
    rows: int = 0  # stored rows before the window that is being used
    examples: int = 0  # of that window, already used
    progress: float = 0.0  # epochs done, with their fraction


def sources(versions: Sequence[Version], split: str, part_count: int | None = None) -> list[Source]:
    found = []
    for version in versions:
        parts = version.manifest.splits[split].parts
        if part_count is not None and part_count > len(parts):
            raise UsageError(f"--part-count is {part_count}, but {version.path} has {len(parts)} {split} parts.")
        found += [Source(part.rows, partial(version.read, part)) for part in parts[:part_count]]
    return found


def read(parts: Iterable[Source], skip: int = 0) -> Iterator[Batch]:
    """The parts' rows in order, but for the first `skip`. Parts that are skipped whole are not opened."""
    for part in parts:
        if skip >= part.rows:
            skip -= part.rows
            continue
        for batch in part.read():
            if skip < len(batch):
                yield batch.slice(skip, len(batch))
            skip = max(0, skip - len(batch))


def ahead(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """`items`, made by another thread up to `depth` before they are wanted."""
    iterator = iter(items)
    pool = ThreadPoolExecutor(1, "ctrmill-feed")

    def fetch() -> list[T]:
        return list(itertools.islice(iterator, 1))

    try:
        coming = deque(pool.submit(fetch) for _ in range(depth))
        while fetched := coming.popleft().result():
            coming.append(pool.submit(fetch))
            yield fetched[0]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Feed:
    parts: Sequence[Source]
    settings: Settings
    batch_size: int  # in examples
    examples: Callable[[Batch, np.random.Generator], Batch] = lambda window, _: window

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def batches(self, start: Position, epochs: int | None) -> Iterator[tuple[Batch, Position]]:
        """Global batches from `start` on, each with the position after it. An epoch's last may be short."""
        held: list[Batch] = []
        room = self.batch_size
        for window, epoch, first, last in ahead(self._windows(start, epochs), 1):
            used = start.examples if (epoch, first) == (start.epoch, start.rows) else 0
            while used < len(window):
                held.append(window.slice(used, used + room))
                used += len(held[-1])
                room -= len(held[-1])
                if not room and (used < len(window) or last < self.rows):
                    done = (first + (last - first) * used / len(window)) / self.rows
                    yield Batch.concat(held), Position(epoch, first, used, epoch + done)
                    held, room = [], self.batch_size
            if last == self.rows and held:
                yield Batch.concat(held), Position(epoch + 1, progress=epoch + 1.0)
                held, room = [], self.batch_size

    def _windows(self, start: Position, epochs: int | None) -> Iterator[tuple[Batch, int, int, int]]:
        """Each window's examples, with its epoch and the stored rows of that epoch that it spans."""
        seed, shuffle = self.settings.seed, self.settings.shuffle
        for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
            first = start.rows if epoch == start.epoch else 0
            order = np.arange(len(self.parts))
            if shuffle:
                np.random.default_rng([seed, epoch, 1]).shuffle(order)
            for stored in rebatch(
                read((self.parts[index] for index in order.tolist()), first), self.settings.shuffle_buffer
            ):
                random = np.random.default_rng([seed, epoch, 2, first])
                window = self.examples(stored, random)
                yield (
                    window.take(random.permutation(len(window))) if shuffle else window,
                    epoch,
                    first,
                    first + len(stored),
                )
                first += len(stored)
