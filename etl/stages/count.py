"""Counts each field's values, in bounded memory.

Each block's counts go to ranges of their values' hashes, so a value that is in most rows costs one entry a block, and
unique values spread evenly. A task merges some ranges with the same ranges of the parent's counts, and stores them
as counts/part-N.parquet, in the order of the hashes. The number of files is a power of two that follows the data and
never falls along a lineage, so a task needs just one of the parent's.

The ranges that make one task, and so one file, are a bucket. An entry is a field, a value and a number.
A child's files also have each value's `age`: how many versions in a row have not seen it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs, keys
from ctrmill.etl.stages.order import Numbers
from ctrmill.formats.core.columns.arrays import Bytes, allocate, read_only, string_offsets
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.strings import WHOLE, Offsets, hash_at, same_bytes, table_bits, unwrap
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.versions import VOCABULARY, Version

TASK_ENTRIES = 1 << 21
MAX_RANGES = 1 << 14
MAX_AGE = 30_000

# `number` is a count; or, for a value that has an id, -1 minus that id. `field` is an index of `Recipe.counted`.
FORMAT = fragments.RowFormat([("number", "<i8"), ("field", "<u2")], 1)

Fields = NDArray[np.uint16]
Hashes = NDArray[np.uint64]
Ages = NDArray[np.int16]
Entries = tuple[Fields, pa.Array, Numbers]  # each entry's field, value and number

_HASHED_BYTES = 1024


def hashes(fields: Fields, values: pa.Array) -> Hashes:
    """Hash each pair of field and value. Stored counts are laid out by this hash, so it can never change."""
    result = allocate(len(values), np.uint64)
    _hash(read_only(fields), *unwrap(values), result)
    return result


@in_place_kernel
def _hash(fields: Fields, offsets: Offsets, content: Bytes, result: Hashes) -> None:
    for at in range(len(result)):
        result[at] = hash_at(content, offsets[at], offsets[at + 1] - offsets[at], fields[at], _HASHED_BYTES)


def range_of(hashed: Hashes, ranges: int) -> Numbers:
    """Give each hash's range, which is its top bits. `ranges` is a power of two."""
    return (hashed >> np.uint64(65 - ranges.bit_length())).view(np.int64)  # NumPy's shift by 64 gives 0


def ranges_for(entries: int, parent: Version | None = None) -> int:
    """Choose how many ranges suit `entries` and the parent's counts: a power of two, no fewer than its files."""
    inherited = stored(parent)
    tasks = math.ceil((entries + sum(part.rows for part in inherited)) / TASK_ENTRIES)
    return max(len(inherited), min(1 << max(0, tasks - 1).bit_length(), MAX_RANGES))


def stored(version: Version | None) -> list[Part]:
    """List a version's files of counts."""
    return [part for part in (version.manifest.files if version else ()) if part.path.startswith("counts/")]


def distinct(fields: Fields, values: pa.Array, ranges: int) -> tuple[Numbers, Numbers]:
    """Find the distinct pairs of field and value. Returns each entry's index among them, and each pair's first entry.

    All the entries lie in the same one of so many `ranges` of hashes. It is fastest where close hashes lie together.
    """
    if len(fields) != len(values):
        raise IndexError("each value needs a field")
    bits, (owners, firsts) = table_bits(len(values)), allocate((2, len(values)), np.int64)
    slots, shifts = allocate(1 << bits, np.int32), (np.uint64(ranges.bit_length() - 1), np.uint64(64 - bits))
    slots.fill(-1)
    return owners, firsts[: _distinct(read_only(fields), *unwrap(values), slots, *shifts, owners, firsts)]


@in_place_kernel
def _distinct(
    fields: Fields,
    offsets: Offsets,
    content: Bytes,
    slots: NDArray[np.int32],
    skipped: np.uint64,
    shift: np.uint64,
    owners: Numbers,
    firsts: Numbers,
) -> int:
    """Fill `owners` and `firsts`, and count the distinct entries. A slot holds the first entry of its kind, or -1."""
    count = 0
    for at in range(len(owners)):
        start, size = offsets[at], offsets[at + 1] - offsets[at]
        slot = np.int64(hash_at(content, start, size, fields[at], WHOLE) << skipped >> shift)
        while slots[slot] >= 0:
            first = np.uint32(slots[slot])
            alike = fields[first] == fields[at] and offsets[first + 1] - offsets[first] == size
            if alike and same_bytes(content, start, content, offsets[first], size):
                owners[at] = owners[first]
                break
            slot = (slot + 1) & (len(slots) - 1)
        else:
            slots[slot], owners[at], firsts[count], count = at, count, at, count + 1
    return count


def stored_order(fields: Fields, values: pa.Array) -> NDArray[np.intp]:
    """Return the indices that sort distinct entries as a file of counts does: by hash, then by field and value."""
    order = np.argsort(hashed := hashes(fields, values))
    if np.diff(hashed.take(order)).all():
        return order
    table = pa.table({"hash": hashed, "field": fields, "value": values})
    return np.asarray(pc.sort_indices(table, [(name, "ascending") for name in table.column_names]), np.intp)


def send(
    rows: fragments.RowFormat, fields: Fields, values: pa.Array, ranges: int, **columns: Numbers | int
) -> pa.RecordBatch:
    """Pack entries into a fragment for each range of hashes. `columns` fill the rest of their records."""
    records = allocate(len(values), rows.record)
    records.view(np.uint8).fill(0)
    for name, column in {"field": fields, **columns}.items():
        records[name] = column
    return rows.scatter(np.arange(ranges), range_of(hashes(fields, values), ranges), records, [values])


def of_block(block: Block, recipe: Recipe, mask: NDArray[np.bool_]) -> Entries:
    """Count the values of a block's counted fields in the rows of `mask`. Missing ones are left out."""
    members = [(at, each) for at, name in enumerate(recipe.counted) for each in recipe.sharing(name)]
    counts = [block.all_counts(name, mask) for _, name in members]
    fields = np.repeat(np.array([at for at, _ in members], np.uint16), [*map(len, counts)])
    values, numbers = pa.concat_arrays([block.values(name) for _, name in members]), np.concatenate(counts)
    wanted = np.flatnonzero((numbers > 0) & (np.diff(string_offsets(values)) > 0))
    return fields.take(wanted), values.take(wanted), numbers.take(wanted)


def joined(entries: Sequence[Entries]) -> Entries:
    fields, values, numbers = zip(*entries, strict=True)
    return (np.concatenate(fields), pa.concat_arrays(values), np.concatenate(numbers)) if entries[1:] else entries[0]


def _columns(table: pa.Table, recipe: Recipe, number: str) -> Entries:
    """Split stored rows into their field indices, their values, and the column `number`."""
    names = table["field"].combine_chunks()
    fields = pc.index_in(names.dictionary, pa.array(recipe.counted)).take(names.indices).to_numpy().astype(np.uint16)
    return fields, table["value"].combine_chunks().view(pa.binary()), table[number].to_numpy()


def read_ids(engine: Engine, folder: str, recipe: Recipe, rows: fragments.RowFormat, ranges: int) -> Dataset:
    """Read a stored vocabulary as fragments, keyed by range of hashes. A record's `number` is -1 minus its id."""
    path = files.join(folder, VOCABULARY)
    groups = pq.read_metadata(files.open_input(path))

    def read(_: int, batches: Batches) -> Batches:
        file = pq.ParquetFile(files.open_input(path), read_dictionary=["field"])
        for batch in file.iter_batches(1 << 18, [*keys(batches)], ["field", "value", "id"], use_threads=False):
            counted = pc.is_in(batch["field"], pa.array(recipe.counted))
            valued = pc.and_(counted, pc.not_equal(batch["value"], ""))  # the other rows are reserved ids and buckets
            fields, values, ids = _columns(pa.table(batch.filter(valued)), recipe, "id")
            yield send(rows, fields, values, ranges, number=-1 - ids)

    return engine.apply(engine.range(groups.num_row_groups, math.ceil(groups.num_rows / TASK_ENTRIES)), read)


@dataclass(frozen=True)
class MergeReport:
    """The outcome of merging one bucket's counts. Candidates are values that have an id, or have earned one."""

    file: Part | None
    distinct: Numbers  # for each counted field
    candidate_bytes: int
    forgotten: Numbers  # [2, counted fields]: how many values lose an id, and the summed counts of the others dropped


@dataclass(frozen=True)
class Merge:
    """Adds blocks' counts to the parent's, and stores the sums in `buckets` files, unless the vocabulary is frozen."""

    recipe: Recipe
    folder: str
    buckets: int
    parent: Version | None
    frozen: bool  # no value gets a new id, and no count is added or stored
    forget_after: int  # the age at which a value is dropped; 0 for never
    calendars: Mapping[str, range]  # the fields whose values get ids, and keep them, whether they are seen or not

    def run(self, engine: Engine, partials: Dataset, ranges: int) -> tuple[list[MergeReport], Dataset]:
        """Merge all counts. Returns each bucket's report, and a dataset of its candidates as packed tables."""
        inherited = [read_ids(engine, self.parent.path, self.recipe, FORMAT, ranges)] if self.parent else []
        moved = engine.shuffle("Sharing out counts", [partials, *inherited], self.buckets, ranges // self.buckets)
        engine.release(partials)
        reports, (candidates,) = engine.persist("Counting", moved, self._task, 1)
        engine.release(moved)
        return reports, candidates

    def _inherited(self, bucket: int) -> tuple[Entries, Ages]:
        """The parent's counts that fall in this bucket, and their ages."""
        if not (self.parent and (parts := stored(self.parent))):
            return (np.empty(0, np.uint16), pa.array([], pa.binary()), np.empty(0, np.int64)), np.empty(0, np.int16)
        content = files.open_input(parts[bucket * len(parts) // self.buckets].check(self.parent.path))
        table = pq.ParquetFile(content, read_dictionary=["field"]).read(use_threads=False)
        fields, values, numbers = _columns(table, self.recipe, "count")
        mine = slice(*np.searchsorted(range_of(hashes(fields, values), self.buckets), [bucket, bucket + 1]))
        ages = table["age"].to_numpy() if "age" in table.column_names else np.zeros(len(table), np.int16)
        return (fields[mine], values[mine], numbers[mine]), ages[mine]

    def _calendar_values(self, bucket: int) -> Iterator[Entries]:
        for name, numbers in self.calendars.items():
            values = pa.array([b"%d" % number for number in numbers])
            fields = np.full(len(values), self.recipe.counted.index(name), np.uint16)
            mine = range_of(hashes(fields, values), self.buckets) == bucket
            yield fields[mine], values.filter(mine), np.zeros(np.count_nonzero(mine), np.int64)

    def _task(self, bucket: int, batches: Batches) -> Outputs[MergeReport]:
        # With each range's entries together, merging them stays within the processor's cache.
        records, values = FORMAT.gather(fragments.sorted_by_key(batches))
        new, (old, old_ages) = records["number"], self._inherited(bucket)
        sides = [(records["field"], values, new), *self._calendar_values(bucket)]
        fields, values, _ = joined([*sides, old] if self.parent else sides)
        owners, firsts = distinct(fields, values, self.buckets)
        ids, total, before = np.full(len(firsts), -1), np.zeros(len(firsts), np.int64), np.zeros(len(firsts), np.int16)
        if self.parent:
            known, inherited = np.flatnonzero(new < 0), owners[len(owners) - len(old_ages) :]
            ids[owners[known]], total[inherited], before[inherited] = -1 - new[known], old[2], old_ages
            new[known] = 0
        fresh = np.bincount(owners[: len(new)], new, len(firsts)).astype(np.int64)  # floats are exact up to 2^53
        total += 0 if self.frozen else fresh
        ages = (before + 1).clip(max=MAX_AGE) * (fresh == 0)

        fields, values, counted = fields[firsts], values.take(firsts), len(self.recipe.counted)
        order, forgotten = stored_order(fields, values), np.zeros((2, counted), np.int64)
        thresholds = np.array(
            [(name not in self.calendars) * self.recipe.threshold(name) for name in self.recipe.counted]
        )
        if self.forget_after:
            gone = (ages >= self.forget_after) & (thresholds[fields] > 0)
            np.add.at(forgotten[0], fields[gone], ids[gone] >= 0)
            np.add.at(forgotten[1], fields[gone], total[gone] * (ids[gone] < 0))
            order = order[~gone[order]]
        fields, ids, fresh, total, ages = fields[order], ids[order], fresh[order], total[order], ages[order]
        values = values.take(order).view(pa.string())
        chosen = ids >= 0 if self.frozen else (ids >= 0) | (total >= thresholds[fields])
        columns = {"value": values, "count": total, "fresh": fresh, "id": pa.array(ids, mask=ids < 0)}
        candidates = pa.table({"field": fields.astype(np.int32), **columns}).filter(chosen)
        file = None if self.frozen else self._store(bucket, fields, values, total, ages if self.parent else None)
        seen = np.bincount(fields[total > 0], minlength=counted)
        yield 0, fragments.single(bucket, fragments.pack(candidates))
        return MergeReport(file, seen, candidates.nbytes, forgotten)

    def _store(self, bucket: int, fields: Fields, values: pa.Array, counts: Numbers, ages: Ages | None) -> Part:
        names = pa.DictionaryArray.from_arrays(fields.astype(np.int32), self.recipe.counted)
        table, name = pa.table({"field": names, "value": values, "count": counts}), f"counts/part-{bucket:05d}.parquet"
        table = table if ages is None else table.append_column("age", pa.array(ages, pa.int16()))
        with files.atomic_output(files.join(self.folder, name)) as stream:
            pq.write_table(
                table,
                stream,
                use_dictionary=["field", "count", "age"],
                compression="none",
                write_statistics=False,
                store_schema=False,
            )
        return Part.of(self.folder, name, len(table))
