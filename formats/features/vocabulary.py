"""Builds and reads vocabulary.parquet, which maps each categorical field's values to integer ids.

All fields share one sequence of ids, and each has its own ranges of it, laid out by the kind of field:

    counted values      missing id, rare id (or one for both), then the values, commonest first
    hashed, quantiles   missing id, then the buckets
    `ids = N`           the values 0 to N - 1, then the missing id

A field that shares another's ids has no rows of its own. A child version (--parent) keeps its parent's ids, and appends
new values after the last. If it forgets values (--forget-after), it renumbers the rest in their old order.

In the file, the value "" is the missing id, and a null value is the rare id or a bucket. A bucket's count is 0. A field
with more than `MAX_LISTED_BUCKETS` buckets has no rows for them.
"""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, string_content, string_offsets
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata.digests import canonical, digest
from ctrmill.formats.core.metadata.documents import Document, omit_default
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.groups import Vectors
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.strings import Offsets, unwrap
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.records.codecs import parquet
from ctrmill.formats.records.parts import Part

SCHEMA = pa.schema([("field", pa.string()), ("value", pa.string()), ("id", pa.int64()), ("count", pa.int64())])
GROUP_ROWS = 1 << 18
MAX_LISTED_BUCKETS = 1 << 24

# How each section of a recipe is named in an encoding's digest. Released runs depend on these words and their order.
_SECTION_TAGS = {"numbers": "Numbers", "categories": "Categories", "crosses": "Cross", "lists": "Lists"}
_SECTION_TAGS |= {"times": "Times", "vectors": "Vectors"}

HASH_PRIME = 2**31 - 1
HASH_WEIGHTS = np.array([pow(950_706_376, place + 1, HASH_PRIME) for place in range(256)])

# From a field's name to batches of `value` and `count`, by falling count and then by text. For a child, `count`
# includes its ancestors' rows and `fresh` does not; and the values that have an `id` already come first, sorted by it.
Ranked = Callable[[str], Iterable[pa.RecordBatch]]


def hash_values(values: pa.StringArray) -> NDArray[np.int64]:
    """Hash each string as Σ byte[i] × HASH_WEIGHTS[i mod 256] mod HASH_PRIME, which TensorFlow can repeat exactly."""
    hashes = np.empty(len(values), np.int64)
    _hash(*unwrap(values), hashes)
    return hashes


@in_place_kernel
def _hash(offsets: Offsets, content: Bytes, hashes: NDArray[np.int64]) -> None:
    for index in range(len(hashes)):
        total = 0
        for place in range(offsets[index + 1] - offsets[index]):
            total += HASH_WEIGHTS[place & 255] * content[offsets[index] + place]
        hashes[index] = total % HASH_PRIME


def read_vocabulary(path: str, wanted: pc.Expression | None = None, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    """Read a vocabulary file's rows, in `SCHEMA`: all of them, or those that pass the filter `wanted`."""
    # A remote file is a Python object. If one of Arrow's threads lets go of it while Python exits, the process aborts.
    local = not files.is_uri(path)
    with files.open_input(path) as file, parquet.explaining_errors(path):
        return pq.read_table(file, columns=columns, filters=wanted, use_threads=local, pre_buffer=local)


def known_values(vocabulary: pa.Table, name: str) -> pa.Table:
    """Keep the rows of one field's values that have an id of their own."""
    return vocabulary.filter((pc.field("field") == name) & (pc.field("value") != ""))


def counted_values(path: str, name: str) -> pa.Table:
    """Read one field's `known_values` from a file, commonest first."""
    own = known_values(read_vocabulary(path, pc.field("field") == name), name)
    return own.sort_by([("count", "descending"), ("id", "ascending")]).combine_chunks()


@dataclass(frozen=True)
class FieldSummary(Document):
    """A field's ids, and what became of its values in this version's training rows."""

    name: str
    ranges: tuple[tuple[int, int], ...] = ()  # its ids, as [start, stop). Each child that adds ids adds a range
    missing_id: int | None = None
    rare_id: int | None = None  # also the id of unseen values
    values: int = 0  # cells seen, or a list's items and its empty cells; the next three count among them
    missing: int = 0
    unreadable: int = 0
    rare: int = 0
    distinct: int = 0  # different values counted, rare ones included
    shares: str | None = omit_default(None)  # the field whose ids it uses

    @property
    def owner(self) -> str:
        """The field under whose name the vocabulary lists this one's values."""
        return self.shares or self.name

    @property
    def ids(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def coverage(self) -> float | None:
        """The share of values that were neither missing, unreadable nor rare."""
        return 1 - (self.missing + self.unreadable + self.rare) / self.values if self.values else None


@dataclass(frozen=True)
class Forgotten:
    """What a child version dropped from one field of its parent's vocabulary, under --forget-after."""

    ids: int = 0  # how many values that had an id
    rare: int = 0  # the total count of the values that had none


@dataclass(frozen=True)
class ParentVocabulary:
    """The vocabulary that a child version grows from."""

    path: str
    ids: int
    fields: tuple[FieldSummary, ...]
    forgotten: Mapping[str, Forgotten] = field(default_factory=dict)


@dataclass(frozen=True)
class WrittenVocabulary:
    """What the manifest records of a vocabulary: its number of ids, its digest, its fields and its file."""

    ids: int  # every id is below this
    encoding: str  # a digest of all that turns raw values into stored ones: see `Manifest.encoding`
    fields: tuple[FieldSummary, ...]
    file: Part


def write_vocabulary(
    path: str,
    recipe: Recipe,
    statistics: Statistics,
    totals: Totals,
    ranked: Ranked,
    parent: ParentVocabulary | None = None,
    whole: Collection[str] = (),
) -> WrittenVocabulary:
    """Assign ids to the `ranked` values that pass `min_count` and `max_values`, and write the file, in bounded memory.

    The fields in `whole` have no `min_count`. Raises `DataError` if `ranked` lacks a value that has an id in `parent`.
    """
    builder = _Builder(recipe, totals, parent, whole)
    rows = (batch for name in recipe.schema.fields if name not in recipe.shares for batch in builder.rows(name, ranked))
    count = 0
    with files.atomic_output(path) as stream, pq.ParquetWriter(stream, SCHEMA, use_dictionary=["field"]) as writer:
        for group in _regrouped(rows):
            writer.write_table(group)
            count += len(group)
    part = Part.of(*posixpath.split(path), count)
    rules = [
        (tag, canonical(replace(group, min_count=None, max_values=None), section))
        for section, tag in _SECTION_TAGS.items()
        for group in getattr(recipe, section)
    ]
    fields = tuple(builder.fields[name] for name in recipe.schema.fields)
    layout = [(summary.name, summary.ranges, summary.missing_id, summary.rare_id) for summary in fields]
    hashes = [running.hexdigest() for running in builder.digests]
    encoding = digest([rules, statistics, layout, hashes, *([recipe.missing] if recipe.missing else [])])
    return WrittenVocabulary(builder.ids, encoding, fields, part)


def _regrouped(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Cut rows into groups of `GROUP_ROWS`, so that the file's bytes do not depend on how they arrived."""
    held = SCHEMA.empty_table()
    for batch in batches:
        held = pa.concat_tables([held, pa.table(batch)])
        while len(held) >= GROUP_ROWS:
            yield held[:GROUP_ROWS].combine_chunks()
            held = held[GROUP_ROWS:]
    if len(held):
        yield held.combine_chunks()


def _batch(name: str, values: pa.Array, ids: object, counts: object) -> pa.RecordBatch:
    return pa.record_batch([pa.repeat(name, len(values)), values, ids, counts], schema=SCHEMA)


class _Builder:
    """Hands out ids, field by field."""

    def __init__(self, recipe: Recipe, totals: Totals, parent: ParentVocabulary | None, whole: Collection[str]) -> None:
        self.recipe, self.totals, self.whole = recipe, totals, whole
        self.forgotten = defaultdict(Forgotten, parent.forgotten if parent else {})
        self.renumbers = not parent or any(each.ids for each in self.forgotten.values())  # all ids are given anew
        self.ids = parent.ids if parent and not self.renumbers else recipe.first_id
        self.fields: dict[str, FieldSummary] = {}
        self.digests = hashlib.sha256(), hashlib.sha256()  # of the values' lengths, and of their bytes
        self.before = {summary.name: summary for summary in parent.fields} if parent else {}
        self.earlier: dict[int, int] = {}  # the parent's counts of missing and rare values
        if parent:
            reserved = [id for old in self.before.values() for id in (old.missing_id, old.rare_id) if id is not None]
            found = read_vocabulary(parent.path, pc.field("id").isin(pa.array(reserved, pa.int64())))
            self.earlier = dict(zip(found["id"].to_pylist(), found["count"].to_pylist(), strict=True))

    def _summary(self, name: str) -> FieldSummary:
        totals = self.totals
        counts = totals.values[name], totals.missing[name], totals.unreadable[name]
        return FieldSummary(name, (), None, None, *counts, shares=self.recipe.shares.get(name))

    def rows(self, name: str, ranked: Ranked) -> Iterator[pa.RecordBatch]:
        """Give a field its ids, and yield its rows of the file, counting the fields that share its ids too."""
        rule, start, number = self.recipe.rules[name], self.ids, self.recipe.transforms.get(name)
        members = [self._summary(each) for each in self.recipe.sharing(name)]
        if isinstance(rule, Vectors) or (number and number.makes == "number"):
            self.fields[name] = members[0]
            return
        buckets, own = rule.buckets or 0, self.recipe.own_ids(name) or 0
        old = self.before.get(name)
        kept = old.ranges if old and not self.renumbers else ()
        first = kept[0][0] if kept else start
        missing_id, rare_id = first + own, None if buckets else first + (not self.recipe.rare_is_missing)
        if not kept:
            self.ids = (rare_id or first + buckets) + 1
        absent = 0 if number and number.default is not None else sum(m.missing + m.unreadable for m in members)
        reserved, rare = {missing_id: absent}, 0
        if rare_id is None:
            for low in range(0, buckets if buckets <= MAX_LISTED_BUCKETS else 0, GROUP_ROWS):
                places = np.arange(low, min(low + GROUP_ROWS, buckets))
                values = pa.array(places).cast(pa.string()) if own else pa.nulls(len(places), pa.string())
                yield _batch(name, values, places + first + (not own), np.zeros_like(places))
        else:
            rare, promoted = sum(each.values for each in members) - absent, 0
            for batch, fresh, earlier in self._admitted(name, ranked(name), old):
                rare, promoted = rare - fresh, promoted + earlier
                yield batch
            reserved[rare_id] = reserved.get(rare_id, 0) + rare - promoted - self.forgotten[name].rare
        inherited = [self.earlier.get(id or 0, 0) for id in (old.missing_id, old.rare_id)] if old else [0, 0]
        counts = [count + before for count, before in zip(reserved.values(), inherited, strict=False)]
        yield _batch(name, pa.array(["", None][: len(counts)], pa.string()), list(reserved), counts)
        ranges = kept + (((start, self.ids),) if self.ids > start else ())
        for each in members:  # where several share the ids, `rare` is right only once their rows have been written
            self.fields[each.name] = replace(each, ranges=ranges, missing_id=missing_id, rare_id=rare_id, rare=rare)

    def _admitted(
        self, name: str, batches: Iterable[pa.RecordBatch], old: FieldSummary | None
    ) -> Iterator[tuple[pa.RecordBatch, int, int]]:
        """Yield rows for the values that get ids, their count in these logs, and their count while they were rare."""
        room = self.recipe.rules[name].max_values or self.recipe.max_values or 2**62
        expected = old.ids - len({old.missing_id, old.rare_id}) - self.forgotten[name].ids if old else 0
        least = 0 if name in self.whole else self.recipe.threshold(name)
        for batch in batches:
            known = len(batch) - batch["id"].null_count if old else 0
            frequent = int(np.count_nonzero(np.asarray(batch["count"])[known:] >= least))
            new = max(min(frequent, room - known), 0)
            room, expected, batch = room - known - new, expected - known, batch[: known + new]
            if not len(batch):
                continue
            self.ids += len(batch) if self.renumbers else new
            ids = np.arange(self.ids - len(batch), self.ids)
            if known and not self.renumbers:
                ids[:known] = np.asarray(batch["id"][:known])
            values, counts = batch["value"].cast(pa.string()), np.asarray(batch["count"])
            fresh = np.asarray(batch["fresh"]) if old else counts
            self.digests[0].update(np.diff(string_offsets(values)).tobytes())
            self.digests[1].update(string_content(values))
            yield _batch(name, values, ids, counts), int(fresh.sum()), int((counts - fresh)[known:].sum())
        if expected:
            raise DataError(f"The parent's counts and vocabulary disagree on '{name}'. Run `ctrmill versions verify`.")
