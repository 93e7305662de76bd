"""Brings the queries and the facts of each key together, in tasks of bounded size, and has `measures` answer them.

Both are rows with a `key` and a time `at`: a query sees the facts of its key from before its time (see `timeline`).
Keys are shared out by their hash. A share that is still too large, as one key has many rows, is cut into slices by
time. Its task takes them in order, and starts each from a summary of those before. No answer depends on the cuts.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs
from ctrmill.etl.enrich import blocks, kernels
from ctrmill.etl.enrich.blocks import Blocks, by_tag, only, receive, send
from ctrmill.etl.enrich.clocks import NEVER
from ctrmill.etl.enrich.columns import EventColumn, has_key
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.timeline import Timeline
from ctrmill.formats.core.columns.arrays import Bytes, Ints
from ctrmill.formats.core.columns.batch import gathered

QUERIES = "queries"  # the tag of queries. Facts are tagged with `Measure.place`, their measure's place in the spec
SHARE_BYTES = 48 << 20
STRIDE = 1009  # between sampled rows. It is a prime, so as not to fall in step with a pattern in the logs
SIEVE_FACTS = 16 << 20  # with more facts, there is no sieve: it takes a byte or two for each, and goes to every task

Entries = Iterable[tuple[str, pa.RecordBatch]]  # queries and facts, each batch with its tag
EntriesOf = Callable[[pa.RecordBatch], Entries]  # makes those of a batch of rows
R = TypeVar("R")


@dataclass(frozen=True)
class Source:
    """Saved rows, and the function that makes queries or facts of each batch of them."""

    dataset: Dataset
    rows: int
    bytes: int
    entries: EntriesOf


def _hashes(entries: pa.RecordBatch) -> Ints:
    return (kernels.hashed(entries["key"]).view(np.uint64) >> np.uint64(32)).view(np.int64)


def _made(entries: EntriesOf, batches: Batches, stride: int = 1) -> Entries:
    for _, rows in receive(batches):
        found = entries(rows if stride == 1 else rows.take(np.arange(0, len(rows), stride)))
        yield from ((tag, each) for tag, each in found if len(each))


def gather(
    engine: Engine, title: str, sources: Iterable[Source], work: Callable[[pa.RecordBatch], R], stride: int = 1
) -> list[R]:
    """Return `work(entries)` for each batch of the sources' entries; with a `stride`, of every so many rows."""

    def task(entries: EntriesOf, _: int, batches: Batches) -> list[R]:
        return [work(each) for _, each in _made(entries, batches, stride)]

    return [own for each in sources for own in chain(*engine.run(title, each.dataset, partial(task, each.entries)))]


def sieve_of(engine: Engine, sources: Sequence[Source]) -> Bytes | None:
    """Make a Bloom filter of the facts' keys, or None if they are too many. Queries that it rules out need not move."""
    if (count := sum(each.rows for each in sources)) > SIEVE_FACTS:
        return None
    marks = np.zeros(8 << count.bit_length(), bool)
    for hashes in gather(engine, "Reading keys", sources, lambda facts: _hashes(facts).astype(np.uint32)):
        marks[hashes & len(marks) - 1] = True
    return np.packbits(marks, bitorder="little")


def sifted(sieve: Bytes | None, queries_of: blocks.RowStep, rows: pa.RecordBatch) -> Entries:
    """Yield the queries of the rows that have a key, less most of those whose key is not in the `sieve`."""
    wanted = has_key((queries := queries_of(rows))["key"])
    if sieve is not None:
        places = _hashes(queries) & 8 * len(sieve) - 1
        wanted &= sieve[places >> 3] >> (places & 7) & 1 == 1
    yield QUERIES, only(queries, wanted)


def _sampled(stride: int, entries: pa.RecordBatch) -> Ints:
    """[3, entries]: each one's hash of its key, its time, and the bytes that it stands for in a sample."""
    sizes = np.full(len(entries), stride * entries.nbytes // len(entries))
    return np.stack([_hashes(entries), np.asarray(entries["at"]), sizes])


@dataclass(frozen=True)
class _Shares:
    """How keys are shared out among `count` tasks, as a sample of the entries suggests."""

    count: int
    cuts: Mapping[int, Ints]  # for each large share, the times at which its later slices start

    @staticmethod
    def of(engine: Engine, sources: Sequence[Source]) -> "_Shares":
        if sum(each.rows for each in sources) < 64 * STRIDE:
            return _Shares(1, {})
        samples = gather(engine, "Sampling", sources, partial(_sampled, STRIDE), STRIDE)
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

    def send(self, entries: EntriesOf, _: int, batches: Batches) -> Batches:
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
    """For each slice of a share, yield its entries by tag, and each measure's timeline of the facts so far.

    A timeline takes only the facts from before the time `end`. The later ones stay among the entries, with the queries.
    """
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
            yield from blocks.to_blocks(measures[0].place, rows, size)


def look_up(rows: Blocks, measures: Sequence[Measure], sources: Sequence[Source], made: Iterable[EventColumn]) -> None:
    """Answer the sources' queries, and add the answers to the rows, as the columns `made`."""
    engine, place = rows.engine, measures[0].place
    shared = by_key(engine, f"Sorting for {place}", sources)
    _, (found,) = engine.persist(f"Computing {place}", shared, partial(_answer, measures, rows.size), 1)
    engine.release(shared)
    blank = answers(measures, [each.timeline([]) for each in measures], pa.record_batch({"key": [""], "at": [0]}))
    rows.join(place, found, blank.append_column("row", pa.array([0])), made)


def in_place(engine: Engine, measure: Measure, sources: Sequence[Source], queries_of: blocks.RowStep) -> blocks.RowStep:
    """For few facts: fetch them, and make a step that takes them to each block, so that no event has to move."""
    line = measure.timeline(gather(engine, f"Reading {measure.place}", sources, lambda facts: facts))
    return lambda rows: blocks.with_columns(rows, measure.slots, measure.answer(line, line.find(queries_of(rows))))
