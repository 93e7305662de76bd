"""Keeps a measure's facts so that a query reads only a few of them, however many there are.

A shelf is a short list of sorted segments, none of which ever changes. New facts make a small one. Segments are merged
as they grow, and large ones lie on disk. A query takes from each segment the facts that stand for all that it sees
there, and the measure answers from those. Keys are hashes of 64 bits. `timeline` defines facts and queries.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich import kernels
from ctrmill.etl.enrich.blocks import only
from ctrmill.etl.enrich.clocks import NEVER
from ctrmill.etl.enrich.live import spill
from ctrmill.etl.enrich.measures import Additive, Extreme, Measure, Recent, Total
from ctrmill.etl.enrich.timeline import Timeline, Visible
from ctrmill.formats.core.columns.arrays import Ints, ranges, read_only
from ctrmill.formats.core.compute.kernels import in_place_kernel

SEALED_ROWS = 1 << 14  # a segment with as many is merged only in the background, as that may take long
SLICE_ROWS = 1 << 17  # that a merge holds in memory
GROWTH = 4  # a segment is merged with the later ones unless it is so many times their size
UNSUMMED = 16  # of a key's latest facts. They serve queries from a little earlier, and can still be taken back

_COPIES = "copies"


@in_place_kernel
def _find_keys(known: Ints, keys: Ints, codes: Ints) -> None:
    """Find each key's place among sorted ones, or −1. All searches step together, so their cache misses overlap."""
    size = len(known)
    codes[:] = 0
    while size > 1:
        half = size >> 1
        for query in range(len(keys)):
            codes[query] += half * (known[codes[query] + half] <= keys[query])
        size -= half
    for query in range(len(keys)):
        if size == 0 or known[codes[query]] != keys[query]:
            codes[query] = -1


def _visible(known: Ints, bounds: Ints, known_at: Ints, keys: Ints, at: Ints) -> Visible:
    """`Timeline.find`, where the `known` keys are sorted hashes."""
    codes, starts, ends = np.empty((3, len(keys)), np.int64)
    _find_keys(known, keys, codes)
    kernels.find_visible(bounds, known_at, codes, at, starts, ends)
    return Visible(starts, ends, at)


def _by_key(facts: pa.RecordBatch) -> pa.RecordBatch:
    """Sort facts so that their `Timeline` has its keys in order."""
    keys = np.asarray(facts["key"])
    return facts.take(np.argsort(keys, kind="stable")) if (keys[1:] < keys[:-1]).any() else facts


def _seen(line: Timeline, keys: Ints, at: Ints) -> Visible:
    return _visible(read_only(np.asarray(line.keys, np.int64)), read_only(line.bounds), read_only(line.at), keys, at)


def _netted(facts: pa.RecordBatch) -> pa.RecordBatch:
    """Cancel the facts that were taken back, which have a negative number of copies, against their equals."""
    if np.asarray(facts[_COPIES]).min(initial=1) > 0:
        return facts
    names = facts.schema.names[:-1]
    sums = pa.table(facts).group_by(names, use_threads=False).aggregate([(_COPIES, "sum")])
    facts = pa.record_batch([column.combine_chunks() for column in sums.columns], schema=facts.schema)
    return only(facts, np.asarray(facts[_COPIES]) != 0)


@dataclass(frozen=True, eq=False)
class Segment:
    """Facts by key and then by `at`. Those of `keys[k]` lie from `bounds[k]` up to `bounds[k + 1]`."""

    keys: Ints
    bounds: Ints
    at: Ints
    facts: pa.RecordBatch
    running: pa.RecordBatch  # for an `Additive` measure, each fact's `at` and running totals
    schema: pa.Schema  # of the facts, as they are in memory
    newest: int  # the time of the newest event, when its last facts were added

    def __len__(self) -> int:
        return len(self.at)

    def find(self, keys: Ints, at: Ints) -> Visible:
        return _visible(self.keys, self.bounds, self.at, keys, at)

    @cached_property
    def counts(self) -> Ints:
        return np.asarray(self.running["count"])

    def place(self, key: int, at: int) -> int:
        """Count the facts that are sorted before this one."""
        start, stop = self.bounds[[self.keys.searchsorted(key), self.keys.searchsorted(key, "right")]]
        return int(start + self.at[start:stop].searchsorted(at))

    def plain(self, facts: pa.RecordBatch) -> pa.RecordBatch:
        """Cast facts that were read from disk back to the types of `schema`."""
        if facts.schema == self.schema:
            return facts
        pairs = zip(facts.columns, self.schema.types, strict=True)
        return pa.record_batch([own if own.type == kind else own.cast(kind) for own, kind in pairs], schema=self.schema)


def _slices(segments: Sequence[Segment]) -> Iterator[pa.RecordBatch]:
    """The segments' facts in batches of about `SLICE_ROWS`, each of which is sorted wholly before the next."""
    step = max(SLICE_ROWS // 64, 1)
    keys, at = (np.concatenate([np.asarray(each.facts[name])[::step] for each in segments]) for name in ("key", "at"))
    cuts = np.lexsort((at, keys))[64::64]
    edges = [[0, *(each.place(keys[cut], at[cut]) for cut in cuts), len(each)] for each in segments]
    for starts, stops in pairwise(zip(*edges, strict=True)):
        if starts != stops:
            spans = zip(segments, starts, stops, strict=True)
            yield pa.concat_batches([own.plain(pa.concat_batches([own.facts[low:high]])) for own, low, high in spans])


def _sorted(measure: Measure | None, slices: Iterable[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
    """For each slice: the keys that begin in it, where they begin, its facts, and their running totals."""
    done = 0  # facts so far
    last: list[pa.RecordBatch] = []  # one fact that stands for those of the last key
    for facts in filter(len, slices):
        facts, skip = pa.concat_batches([*last, facts]) if last else facts, len(last)
        line = Timeline(_by_key(facts))
        own = line.facts.take(line.rows()).columns
        totals = measure.running(line) if isinstance(measure, Additive) else []
        starts = pa.array(line.bounds[skip:-1] + done - skip)
        yield [line.keys[skip:], starts, *(column[skip:] for column in (*own, *totals))]
        last = [pa.record_batch([*own[:2], *(totals or own[2:])], schema=facts.schema)[-1:]]
        done += len(facts) - skip


def _ended(pieces: Iterable[list[pa.Array]]) -> Iterator[list[pa.Array]]:
    """Follow the pieces of `_sorted` by one that has only the place where the last key ends."""
    count = 0
    for piece in pieces:
        count += len(piece[2])
        yield piece
    if count:
        yield [piece[0][:0], pa.array([count]), *(column[:0] for column in piece[2:])]


@dataclass(frozen=True)
class Shelf:
    """The facts of one measure. Each change gives a new shelf."""

    measure: Measure | None = None  # with none, the facts are only kept
    segments: tuple[Segment, ...] = ()  # oldest first

    @property
    def _picks(self) -> bool:
        """Whether its measure picks among facts, and does not add them up. Each then has a number of `_COPIES`."""
        return isinstance(self.measure, Recent | Extreme)

    def _built(self, slices: Iterable[pa.RecordBatch], schema: pa.Schema, newest: int, large: bool) -> list[Segment]:
        pieces = _sorted(self.measure, slices)
        if not (columns := spill.on_disk(_ended(pieces)) if large else next(pieces, [])):
            return []
        keys, bounds, *rest = columns
        facts, totals = pa.record_batch(rest[: len(schema)], schema.names), rest[len(schema) :]
        running = pa.record_batch([facts["at"], *totals], schema.names[1 : 2 + len(totals)])
        bounds = np.asarray(bounds) if large else read_only(np.append(bounds, len(facts)))
        return [Segment(np.asarray(keys), bounds, np.asarray(facts["at"]), facts, running, schema, newest)]

    def added(self, facts: pa.RecordBatch, newest: int, sign: int = 1) -> "Shelf":
        """Add facts, or with a `sign` of −1 take them back. Their keys are text, or `hashed`."""
        if not len(facts):
            return self
        if facts["key"].type != pa.int64():
            facts = facts.set_column(0, "key", pa.array(kernels.hashed(facts["key"])))
        if self._picks:
            facts = facts.append_column(_COPIES, pa.array(np.full(len(facts), sign)))
        elif sign < 0:
            facts = pa.record_batch([*facts.columns[:2], *map(pc.negate, facts.columns[2:])], schema=facts.schema)
        made = self._built([facts], facts.schema, newest, len(facts) >= 4 * SEALED_ROWS)
        return Shelf(self.measure, (*self.segments, *made))

    def due(self, sealed: bool) -> Sequence[Segment]:
        """Choose segments to merge: if `sealed`, up to the last one with `SEALED_ROWS`; if not, from those after it."""
        sizes = list(map(len, self.segments))
        edge = max((at + 1 for at, size in enumerate(sizes) if size >= SEALED_ROWS), default=0)
        first, stop = (0, edge) if sealed else (edge, len(sizes))
        first = next((at for at in range(first, stop) if sizes[at] < GROWTH * sum(sizes[at + 1 : stop])), stop)
        return self.segments[first:stop]

    def merged(self, segments: Sequence[Segment]) -> list[Segment]:
        """One segment that stands for these consecutive ones; or none, if all their facts were taken back."""
        large, newest = sum(map(len, segments)) > 2 * SEALED_ROWS, segments[-1].newest
        slices = _slices(segments) if large else [pa.concat_batches([each.plain(each.facts) for each in segments])]
        slices = (self._summed(facts, newest) for facts in slices) if self._picks else slices
        return self._built(slices, segments[0].schema, newest, large)

    def replaced(self, old: Sequence[Segment], new: Sequence[Segment]) -> "Shelf":
        """Put what `merged` has made in the place of its sources, if this shelf has them."""
        if old[0] not in self.segments:
            return self
        at = self.segments.index(old[0])
        return replace(self, segments=(*self.segments[:at], *new, *self.segments[at + len(old) :]))

    def tidied(self, sealed: bool = False) -> "Shelf":
        """Return a shelf in which the segments that are `due` are merged."""
        return self.replaced(due, self.merged(due)) if (due := self.due(sealed)) else self

    def _summed(self, facts: pa.RecordBatch, newest: int) -> pa.RecordBatch:
        """Replace by a summary each key's facts from before `newest`, but for the last few."""
        assert self.measure
        line = Timeline(facts := _by_key(_netted(facts)))
        ends = _seen(line, np.array(line.keys), np.full(len(line.keys), newest)).ends
        old = (np.arange(len(facts)) < np.repeat(ends - UNSUMMED, np.diff(line.bounds))) & (line[_COPIES] > 0)
        if not old.any():
            return facts
        summary = self.measure.summary(self.measure.timeline([facts.take(line.rows(np.flatnonzero(old)))]), -NEVER)
        return pa.concat_batches([summary, facts.take(line.rows(np.flatnonzero(~old)))])

    def has(self, keys: Ints, at: Ints) -> np.ndarray:
        """Whether each query sees any fact."""
        return sum((each.find(keys, at).ends for each in self.segments), np.zeros(len(keys), np.int64)) > 0

    def before(self, keys: Ints, end: int) -> list[pa.RecordBatch]:
        """All the facts of these keys that are known before the time `end`."""
        keys, found = np.unique(keys) if len(keys) > 1 else keys, []
        for each in self.segments:
            starts, ends, _ = each.find(keys, np.full(len(keys), end))
            if ends.any():
                found.append(each.plain(each.facts.take(ranges(starts, ends - starts)[0])))
        return found

    def answer(self, keys: Ints, at: Ints) -> list[pa.Array]:
        """The measure's columns, for queries of `hashed` keys."""
        measure, found = self.measure, []
        assert measure
        if isinstance(measure, Total) and not measure.is_exact:  # the commonest, which needs no timeline
            total = np.zeros(len(keys), np.int64)
            for each in self.segments:
                total += each.counts[(ends := each.find(keys, at).ends) - 1] * (ends > 0)
            return measure.of_totals(pa.array(total))
        if isinstance(measure, Additive):  # each query is a key of its own, with one fact from each segment
            for each in self.segments:
                if len(hits := np.flatnonzero(ends := each.find(keys, at).ends)):
                    found.append(each.running.take(ends[hits] - 1).add_column(0, "key", pa.array(hits)))
            keys = np.arange(len(keys))
        else:
            found = self.before(keys, int(at.max()))
        if found[1:]:
            found = [pa.concat_batches(found)]
        if found and self._picks and np.asarray(found[0][_COPIES]).min() < 0:
            found = [only(facts := _netted(found[0]), np.asarray(facts[_COPIES]) > 0)]
        line = measure.timeline([_by_key(facts) for facts in found])
        return measure.answer(line, _seen(line, keys, at))
