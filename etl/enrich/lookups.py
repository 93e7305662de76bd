"""Brings the queries and the facts of each key together, in tasks of bounded size, and has `measures` answer them.

Keys are shared out by their hash. A share that is still too large, as one key has many rows, is cut into slices by
time. Its task takes them in order, and starts each from a summary of those before. No answer depends on the cuts.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs
from ctrmill.etl.enrich import blocks, kernels
from ctrmill.etl.enrich.blocks import by_tag, only, receive, send
from ctrmill.etl.enrich.clocks import NEVER
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.timeline import Timeline
from ctrmill.formats.core.columns.arrays import Bytes, Ints
from ctrmill.formats.core.columns.batch import gathered

QUERIES = "queries"  # their tag. That of facts is their measure's place
SHARE_BYTES = 48 << 20
STRIDE = 1009  # between sampled rows. It is a prime, so as not to fall in step with a pattern in the logs
SIEVE_FACTS = 16 << 20  # the most that a `Sieve` is made of. It takes a byte for each, and goes to every task

Entries = Iterable[tuple[str, pa.RecordBatch]]  # queries and facts, each batch with its tag


@dataclass(frozen=True)
class Source:
    """Saved rows, and the function that makes queries or facts of each batch of them."""

    dataset: Dataset
    rows: int
    bytes: int
    entries: Callable[[pa.RecordBatch], Entries]


def _hashes(entries: pa.RecordBatch) -> Ints:
    return (kernels.hashed(entries["key"]).view(np.uint64) >> np.uint64(32)).view(np.int64)


def _made(entries: Callable[[pa.RecordBatch], Entries], batches: Batches, stride: int = 1) -> Entries:
    for _, rows in receive(batches):
        found = entries(rows if stride == 1 else rows.take(np.arange(0, len(rows), stride)))
        yield from ((tag, each) for tag, each in found if len(each))


def _sample(entries: Callable[[pa.RecordBatch], Entries], stride: int, _: int, batches: Batches) -> list[Ints]:
    """For some of the entries: the key's hash, the time, and the bytes that it stands for."""
    return [
        np.stack([_hashes(each), np.asarray(each["at"]), np.full(len(each), stride * each.nbytes // len(each))])
        for _, each in _made(entries, batches, stride)
    ]


def _all_hashes(entries: Callable[[pa.RecordBatch], Entries], _: int, batches: Batches) -> list[NDArray[np.uint32]]:
    return [_hashes(facts).astype(np.uint32) for _, facts in _made(entries, batches)]


@dataclass(frozen=True)
class Sieve:
    """A Bloom filter of the facts' keys. Most events have no outcome, and it keeps their queries from being moved."""

    bits: Bytes

    @staticmethod
    def of(engine: Engine, sources: Sequence[Source]) -> "Sieve":
        if (count := sum(each.rows for each in sources)) > SIEVE_FACTS:
            return Sieve(np.array([255], np.uint8))
        marks = np.zeros(8 << count.bit_length(), bool)
        for source in sources:
            for hashes in chain(*engine.run("Reading keys", source.dataset, partial(_all_hashes, source.entries))):
                marks[hashes & len(marks) - 1] = True
        return Sieve(np.packbits(marks, bitorder="little"))

    def sift(self, entries: Callable[[pa.RecordBatch], Entries], rows: pa.RecordBatch) -> Entries:
        """Yield the entries of these rows, less most of those whose key has no fact."""
        for tag, queries in entries(rows):
            places = _hashes(queries) & 8 * len(self.bits) - 1
            yield tag, only(queries, self.bits[places >> 3] >> (places & 7) & 1 == 1)


@dataclass(frozen=True)
class _Shares:
    count: int
    cuts: Mapping[int, Ints]  # for each large share, the times at which its later slices start

    @staticmethod
    def of(engine: Engine, sources: Sequence[Source]) -> "_Shares":
        if sum(each.rows for each in sources) < 64 * STRIDE:
            return _Shares(1, {})
        found = (engine.run("Sampling", each.dataset, partial(_sample, each.entries, STRIDE)) for each in sources)
        samples = [sample for tasks in found for own in tasks for sample in own]
        hashes, known, sizes = np.concatenate([np.empty((3, 0), np.int64), *samples], 1)
        count, cuts = max(math.ceil(sizes.sum() / SHARE_BYTES), 1), {}
        for share in np.flatnonzero(np.bincount(hashes % count, sizes) > 1.5 * SHARE_BYTES).tolist():
            own = np.flatnonzero(hashes % count == share)
            own = own[np.argsort(known[own])]
            cuts[share] = np.unique(known[own][1:][np.diff(np.cumsum(sizes[own]) // SHARE_BYTES) > 0])
        return _Shares(count, cuts)

    @property
    def slices(self) -> int:
        return max(map(len, self.cuts.values()), default=0) + 1

    def send(self, entries: Callable[[pa.RecordBatch], Entries], _: int, batches: Batches) -> Batches:
        for some in gathered(_made(entries, batches), lambda each: each[1].nbytes, SHARE_BYTES):
            for tag, parts in by_tag(some).items():
                rows = pa.concat_batches(parts)
                shares = _hashes(rows) % self.count
                targets = shares * self.slices
                for share, cuts in self.cuts.items():
                    own = np.flatnonzero(shares == share)
                    targets[own] += np.searchsorted(cuts, np.asarray(rows["at"])[own], "right")
                yield from send(tag, rows, targets)


def by_key(engine: Engine, title: str, sources: Sequence[Source]) -> Dataset:
    """Move the sources' entries to a partition for each share of the keys. Read one with `timelines`."""
    shares = _Shares.of(engine, sources)
    sent = [engine.apply(each.dataset, partial(shares.send, each.entries)) for each in sources]
    return engine.shuffle(title, sent, shares.count, shares.slices, ordered=bool(shares.cuts))


def before(facts: pa.RecordBatch, end: int) -> pa.RecordBatch:
    return only(facts, np.asarray(facts["at"]) < end)


def timelines(
    measures: Sequence[Measure], batches: Batches, end: int = NEVER
) -> Iterator[tuple[Mapping[str, list[pa.RecordBatch]], list[Timeline]]]:
    """For each slice of a share, yield its other entries by tag, and each measure's facts so far from before `end`."""
    lines = [measure.timeline([]) for measure in measures]
    for _, group in fragments.by_key(batches):
        found = by_tag(receive(group))
        for at, measure in enumerate(measures):
            carried = measure.summary(lines[at], int(lines[at].at.max(initial=-NEVER)))
            new = pa.concat_batches([carried, *found[measure.place]])
            found[measure.place] = [only(new, np.asarray(new["at"]) >= end)]
            lines[at] = measure.timeline([before(new, end)])
        yield found, lines


def answers(measures: Sequence[Measure], lines: Sequence[Timeline], queries: pa.RecordBatch) -> pa.RecordBatch:
    """The columns that the measures give for these queries."""
    found = (measure.answer(line, line.find(queries)) for measure, line in zip(measures, lines, strict=True))
    return pa.record_batch([*(each for own in found for each in own)], [slot for own in measures for slot in own.slots])


def in_steps(measures: Sequence[Measure], queries: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut queries into batches whose answers fit in memory."""
    step = max(blocks.BLOCK_BYTES // max(sum(measure.width for measure in measures), 1), 1)
    return (queries.slice(start, step) for start in range(0, len(queries), step))


def _answer(measures: Sequence[Measure], size: int, _: int, batches: Batches) -> Outputs[None]:
    for found, lines in timelines(measures, batches):
        for queries in in_steps(measures, pa.concat_batches(found[QUERIES])) if found[QUERIES] else ():
            rows = answers(measures, lines, queries).append_column("row", queries["row"])
            yield from ((0, each) for each in send(measures[0].place, rows, np.asarray(rows["row"]) // size))


def look_up(
    engine: Engine, measures: Sequence[Measure], sources: Sequence[Source], size: int
) -> tuple[str, Dataset, pa.RecordBatch]:
    """Answer the sources' queries, for blocks of `size` rows. Returns the first arguments of `Blocks.joined`."""
    place = measures[0].place
    shared = by_key(engine, f"Sorting for {place}", sources)
    _, (found,) = engine.persist(f"Computing {place}", shared, partial(_answer, measures, size), 1)
    engine.release(shared)
    blank = answers(measures, [each.timeline([]) for each in measures], pa.record_batch({"key": [""], "at": [0]}))
    return place, found, blank.append_column("row", pa.array([0]))


def _collect(entries: Callable[[pa.RecordBatch], Entries], _: int, batches: Batches) -> list[pa.RecordBatch]:
    return [facts for _, facts in _made(entries, batches)]


def _answer_here(
    measure: Measure, line: Timeline, queries: Callable[[pa.RecordBatch], pa.RecordBatch], rows: pa.RecordBatch
) -> pa.RecordBatch:
    return blocks.with_columns(rows, measure.slots, answers([measure], [line], queries(rows)).columns)


def in_place(
    engine: Engine, measure: Measure, sources: Sequence[Source], queries: Callable[[pa.RecordBatch], pa.RecordBatch]
) -> blocks.RowStep:
    """For few facts: fetch them, and make a step that takes them to each block, so that no event has to move."""
    found = (engine.run(f"Reading {measure.place}", each.dataset, partial(_collect, each.entries)) for each in sources)
    line = measure.timeline([facts for tasks in found for own in tasks for facts in own])
    return partial(_answer_here, measure, line, queries)
