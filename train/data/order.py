"""The order of training rows, which follows from the seed, the epoch and the number of streams, and from no device.

The parts are dealt out to some streams. Each epoch, a stream reads its parts in a new order, cuts the rows into windows
and shuffles each window. A batch takes the next rows of every stream, in proportion to the streams' sizes. So a host
reads only its own streams, and a count of rows is enough to take the order up again on any number of hosts.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Semaphore

import numpy as np

from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.formats.core.compute.machine import available_cores
from ctrmill.formats.core.compute.threads import Prefetch
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data import whole_groups, windows
from ctrmill.train.data.fields import Ids
from ctrmill.train.data.parts import PartReader, blank_rows, count_rows, read

DEFAULT_STREAMS = 8

Expand = Callable[[Batch, np.random.Generator], Batch]  # from a window of stored rows to examples


@dataclass(frozen=True)
class Position(Document):
    """How far training has come through the rows. It is enough to resume their order."""

    epoch: int = 0
    rows: int = 0  # stored rows of this epoch that are used up
    examples: int = 0  # for word2vec and whole groups: examples used from the window that follows those rows
    progress: float = 0.0  # epochs done, with their fraction


@dataclass(frozen=True)
class Share:
    """One host's rows of a batch."""

    batch: Batch
    numbers: Ids  # the place of each in the whole batch
    rows: int  # in the whole batch
    after: Position


def deal(sizes: Sequence[int], streams: int) -> list[list[int]]:
    """Give each stream's indices of parts. The largest part goes first, each to the stream with the fewest rows."""
    dealt: list[list[int]] = [[] for _ in range(streams)]
    rows = np.zeros(streams, np.int64)
    for part in sorted(range(len(sizes)), key=lambda part: -sizes[part]):
        stream = int(rows.argmin())
        dealt[stream].append(part)
        rows[stream] += sizes[part]
    return [sorted(parts) for parts in dealt]


def interleave(sizes: Sequence[int], count: int) -> list[int]:
    """Split `count` rows among streams in proportion to their `sizes`. No share falls as `count` rises."""
    if len(sizes) == 1:
        return [count]
    half = len(sizes) // 2
    left = count * sum(sizes[:half]) // max(sum(sizes), 1)
    return interleave(sizes[:half], left) + interleave(sizes[half:], count - left)


class _Cursor:
    """Takes any number of rows at a time from a series of batches, after the first `skip`."""

    def __init__(self, batches: Iterable[Batch], skip: int = 0) -> None:
        self._batches, self._at = iter(batches), skip
        self._batch: Batch | None = None

    def take(self, count: int) -> Iterator[Batch]:
        while count:
            batch = self._batch or next(self._batches)
            piece = batch.slice(self._at, self._at + count)
            count, self._at = count - len(piece), (self._at + len(piece)) % len(batch)
            self._batch = batch if self._at else None
            yield piece


@dataclass(frozen=True, kw_only=True)
class Order:
    """Makes one host's share of every batch from the parts, in an order that is the same on any hosts."""

    parts: Sequence[PartReader]
    schema: Schema
    batch_size: int  # in examples
    streams: int = 1
    shuffle_buffer: int  # rows, over all streams
    seed: int | None = None  # None: rows come as they are stored
    expand: Expand | None = None  # for a model whose examples are not rows. It needs a single stream
    by_group: bool = False  # every batch, and each host's share of it, holds whole groups. There is one stream
    host: int = 0
    hosts: int = 1

    @cached_property
    def _parts(self) -> list[list[PartReader]]:
        """Each stream's parts. There are no more streams than parts that have rows."""
        sizes = [part.rows for part in self.parts]
        dealt = deal(sizes, 1 if self.by_group else max(1, min(self.streams, sum(map(bool, sizes)))))
        return [[self.parts[index] for index in own] for own in dealt]

    @cached_property
    def _window_rows(self) -> int:
        return -(-self.shuffle_buffer // len(self._parts))

    @property
    def largest_share(self) -> float:
        """The fraction of all rows that the busiest host reads."""
        sizes, groups = [count_rows(own) for own in self._parts], min(self.hosts, len(self._parts))
        return max(sum(sizes[group::groups]) for group in range(groups)) / max(sum(sizes), 1)

    def shares(self, start: Position, epochs: int | None) -> Iterator[Share]:
        """Yield this host's share of each batch from `start` on. An epoch's last batch may be short."""
        by_window = self._of_groups if self.by_group else self._of_examples if self.expand else None
        cursors = {} if by_window else self._cursors(start, epochs)
        for at in _starts(start, epochs):
            yield from by_window(at) if by_window else self._of_rows(at, cursors)

    def _cursors(self, start: Position, epochs: int | None) -> dict[int, _Cursor]:
        """Open this host's streams. Each reads on into the next epoch, so that there is no wait between two."""

        def of_stream(stream: int, first: int) -> Iterator[Batch]:
            for at in _starts(start, epochs):
                yield from self._windows(stream, at.epoch, first if at is start else 0)

        taken = interleave([count_rows(own) for own in self._parts], start.rows + start.examples)
        cursors, groups = {}, min(self.hosts, len(self._parts))
        # All streams need a new window at the same batch. If all read at once, no core would be left to stage batches.
        turns = Semaphore(max(1, available_cores() - 1))
        for stream in range(self.host % groups, len(taken), groups):
            skip = taken[stream] % self._window_rows
            cursors[stream] = _Cursor(Prefetch(of_stream(stream, taken[stream] - skip), 1, turns), skip)
        return cursors

    def _windows(self, stream: int, epoch: int, first: int) -> Iterator[Batch]:
        """Yield a stream's shuffled windows, from the one that starts at row `first`."""
        parts, order = self._parts[stream], np.arange(len(self._parts[stream]))
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch, 1 + 2 * stream]).shuffle(order)
        chunks, size = read((parts[index] for index in order.tolist()), first), self._window_rows

        def random_at(row: int) -> np.random.Generator:
            return np.random.default_rng([self.seed or 0, epoch, 2 + 2 * stream, row])

        if self.seed is not None and not (self.expand or self.by_group):  # each window's size is known ahead
            cursor, total = _Cursor(chunks), count_rows(parts)
            for start in range(first, total, size):
                rows = min(size, total - start)
                yield windows.shuffled(cursor.take(rows), random_at(start).permutation(rows))
            deque(chunks, 0)  # ends the reading of the last part, with its checks
            return
        for stored in whole_groups.rebatch(rebatch(chunks, size), size) if self.by_group else rebatch(chunks, size):
            random = random_at(first)
            window = self.expand(stored, random) if self.expand else stored
            if self.seed is None:
                yield window
            elif self.by_group:
                yield whole_groups.shuffled(window, random)
            else:
                yield window.take(random.permutation(len(window)))
            first += len(stored)

    def _share(self, pieces: Sequence[Batch], numbers: Ids, rows: int, after: Position) -> Share:
        """Join the pieces into this host's share. Hosts that read the same stream divide its rows."""
        groups = min(self.hosts, len(self._parts))
        place, peers = self.host // groups, len(range(self.host % groups, self.hosts, groups))
        start, stop = (len(numbers) * each // peers for each in (place, place + 1))
        batch = Batch.concat(pieces) if pieces else blank_rows(self.schema)
        return Share(batch.slice(start, stop) if peers > 1 else batch, numbers[start:stop], rows, after)

    def _of_rows(self, start: Position, cursors: dict[int, _Cursor]) -> Iterator[Share]:
        sizes, groups = [count_rows(own) for own in self._parts], min(self.hosts, len(self._parts))
        total, done, epoch = sum(sizes), start.rows + start.examples, start.epoch
        taken = interleave(sizes, done)
        while done < total:
            rows = min(self.batch_size, total - done)
            done += rows
            before, taken = taken, interleave(sizes, done)
            ends = [0, *itertools.accumulate(now - then for now, then in zip(taken, before, strict=True))]
            pieces = [piece for at, cursor in cursors.items() for piece in cursor.take(ends[at + 1] - ends[at])]
            spans = [(0, rows)] if groups == 1 else [(ends[at], ends[at + 1]) for at in cursors]
            after = Position(epoch, done, 0, epoch + done / total) if done < total else _end(epoch)
            yield self._share(pieces, np.concatenate([np.arange(*span) for span in spans]), rows, after)

    def _of_groups(self, start: Position) -> Iterator[Share]:
        """Yield an epoch's batches of whole groups. A window's last batch may be short."""
        total, first, used, epoch = count_rows(self.parts), start.rows, start.examples, start.epoch
        for window in Prefetch(self._windows(0, epoch, first), 1):
            for batch in whole_groups.rebatch([window.slice(used, len(window))], self.batch_size):
                done = first + (used := used + len(batch))
                after = Position(epoch, first, used, epoch + done / total) if done < total else _end(epoch)
                low, high = whole_groups.share_out(batch, self.hosts)[self.host : self.host + 2]
                yield Share(batch.slice(low, high), np.arange(low, high), len(batch), after)
            first, used = first + len(window), 0

    def _of_examples(self, start: Position) -> Iterator[Share]:
        """Yield an epoch's batches of examples. A position names a window, whose examples are not known ahead."""
        total, first, used, epoch = count_rows(self.parts), start.rows, start.examples, start.epoch
        held: list[Batch] = []
        rows = 0
        for window in Prefetch(self._windows(0, epoch, first), 1):
            last = min(first + self._window_rows, total)
            while used < len(window):
                held.append(window.slice(used, used + self.batch_size - rows))
                used, rows = used + len(held[-1]), rows + len(held[-1])
                if rows == self.batch_size and (used < len(window) or last < total):
                    done = (first + (last - first) * used / len(window)) / total
                    yield self._share(held, np.arange(rows), rows, Position(epoch, first, used, epoch + done))
                    held, rows = [], 0
            first, used = last, 0
        if held:
            yield self._share(held, np.arange(rows), rows, _end(epoch))


def _starts(start: Position, epochs: int | None) -> Iterator[Position]:
    """Yield the position at which each remaining epoch begins."""
    for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
        yield start if epoch == start.epoch else Position(epoch)


def _end(epoch: int) -> Position:
    return Position(epoch + 1, progress=epoch + 1.0)
