"""Counts each field's values, in bounded memory.

Each block's counts go to ranges of their values' hashes, so a value that is in most rows costs one entry a block, and
unique values spread evenly. A task merges some ranges with the same ranges of the parent's counts, and stores them
as counts/part-N.parquet, in the order of the hashes. The number of files is a power of two that follows the data and
never falls along a lineage, so a task needs just one of the parent's.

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
from ctrmill.formats.core.columns.arrays import Bytes, allocate, read_only
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.strings import Offsets, hash_at, same_bytes, unwrap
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
Partial = Sequence[tuple[pa.Array, Numbers]]  # a block's values and their counts, for each counted field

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
    return (hashed >> np.uint64(65 - ranges.bit_length())).view(np.int64)  # NumPy's shift by 64 gives 0


def ranges_for(entries: int, parent: Version | None = None) -> int:
    """Choose how many ranges of hashes suit `entries` and the parent's counts: a power of two, at least its own."""
    inherited = stored(parent)
    tasks = math.ceil((entries + sum(part.rows for part in inherited)) / TASK_ENTRIES)
    return max(len(inherited), min(1 << max(0, tasks - 1).bit_length(), MAX_RANGES))


def stored(version: Version | None) -> list[Part]:
    """List a version's files of counts."""
    return [part for part in (version.manifest.files if version else ()) if part.path.startswith("counts/")]


def group(fields: Fields, values: pa.Array, hashed: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Sort entries by hash. Returns the order, in which equal entries adjoin, and where each new entry starts in it."""
    order, new = np.argsort(hashed), np.empty(len(hashed), bool)
    entries = hashed, read_only(fields), *unwrap(values)
    if _mark_changes(order, *entries, new):
        table = pa.table({"hash": hashed, "field": fields, "value": values})
        order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy().astype(np.intp)
        _mark_changes(order, *entries, new)
    return order, np.flatnonzero(new)


@in_place_kernel
def _mark_changes(
    order: NDArray[np.intp], hashed: Hashes, fields: Fields, offsets: Offsets, content: Bytes, new: NDArray[np.bool_]
) -> bool:
    """Mark in `new` the entries that differ from the one before in `order`. Returns whether two hashes collided."""
    collided = False
    for at in range(len(order)):
        new[at] = at == 0 or hashed[order[at]] != hashed[order[at - 1]]
    for at in range(len(order)):
        if not new[at]:
            this, last = order[at], order[at - 1]
            size = offsets[this + 1] - offsets[this]
            alike = fields[this] == fields[last] and size == offsets[last + 1] - offsets[last]
            if not (alike and same_bytes(content, offsets[this], content, offsets[last], size)):
                new[at] = collided = True
    return collided


def send(rows: fragments.RowFormat, records: NDArray[np.void], values: pa.Array, ranges: int) -> pa.RecordBatch:
    return rows.scatter(np.arange(ranges), range_of(hashes(records["field"], values), ranges), records, [values])


def flatten(values: Sequence[pa.Array]) -> tuple[Fields, pa.Array]:
    """Join all counted fields' values into one array. Returns each value's field index, and that array."""
    return np.repeat(np.arange(len(values), dtype=np.uint16), [len(each) for each in values]), pa.concat_arrays(values)


def scatter(blocks: Sequence[Partial], ranges: int) -> pa.RecordBatch:
    records, start = allocate(sum(len(values) for block in blocks for values, _ in block), FORMAT.record), 0
    for block in blocks:
        for field, (_, counts) in enumerate(block):
            own, start = records[start : start + len(counts)], start + len(counts)
            own["number"], own["field"] = counts, field
    return send(FORMAT, records, pa.concat_arrays([values for block in blocks for values, _ in block]), ranges)


def _columns(table: pa.Table, recipe: Recipe, number: str) -> tuple[Fields, pa.Array, Numbers]:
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
            records = np.zeros(len(ids), rows.record)
            records["number"], records["field"] = -1 - ids, fields
            yield send(rows, records, values, ranges)

    return engine.apply(engine.range(groups.num_row_groups, math.ceil(groups.num_rows / TASK_ENTRIES)), read)


@dataclass(frozen=True)
class MergeReport:
    """The outcome of merging one bucket's counts. Candidates are values that have an id, or have earned one."""

    file: Part | None
    distinct: Numbers  # for each counted field
    candidate_bytes: int
    forgotten: Numbers  # [2, counted fields]: the values that lose an id, and the counts of those that had none


@dataclass(frozen=True)
class Merge:
    """Adds blocks' counts to the parent's, and stores the sums in `buckets` files, unless the vocabulary is frozen."""

    recipe: Recipe
    folder: str
    buckets: int
    parent: Version | None
    frozen: bool
    forget_after: int
    calendars: Mapping[str, range]  # the fields whose values get ids, and keep them, whether they are seen or not

    def run(self, engine: Engine, partials: Dataset, ranges: int) -> tuple[list[MergeReport], Dataset]:
        """Merge all counts. Returns each bucket's report, and a dataset of its candidates as packed tables."""
        inherited = [read_ids(engine, self.parent.path, self.recipe, FORMAT, ranges)] if self.parent else []
        moved = engine.shuffle("Sharing out counts", [partials, *inherited], self.buckets, ranges // self.buckets)
        engine.release(partials)
        reports, (candidates,) = engine.persist("Counting", moved, self._task, 1)
        engine.release(moved)
        return reports, candidates

    def _inherited(self, bucket: int) -> Iterator[tuple[Fields, pa.Array, Numbers, Hashes, Ages]]:
        if self.parent and (parts := stored(self.parent)):
            content = files.open_input(parts[bucket * len(parts) // self.buckets].check(self.parent.path))
            table = pq.ParquetFile(content, read_dictionary=["field"]).read(use_threads=False)
            fields, values, numbers = _columns(table, self.recipe, "count")
            hashed = hashes(fields, values)
            mine = slice(*np.searchsorted(range_of(hashed, self.buckets), [bucket, bucket + 1]))
            ages = table["age"].to_numpy() if "age" in table.column_names else np.zeros(len(table), np.int16)
            yield fields[mine], values[mine], numbers[mine], hashed[mine], ages[mine]

    def _calendar_values(self, bucket: int) -> Iterator[tuple[Fields, pa.Array, Numbers, Hashes, Ages]]:
        for name, numbers in self.calendars.items():
            values = pa.array([b"%d" % number for number in numbers])
            fields, zeros = np.full(len(values), self.recipe.counted.index(name), np.uint16), np.zeros(len(values), int)
            hashed = hashes(fields, values)
            mine = range_of(hashed, self.buckets) == bucket
            yield fields[mine], values.filter(mine), zeros[mine], hashed[mine], zeros[mine].astype(np.int16)

    def _task(self, bucket: int, batches: Batches) -> Outputs[MergeReport]:
        # With each range's entries together, sorting them stays within the processor's cache.
        records, values = FORMAT.gather(fragments.sorted_by_key(batches))
        fields = records["field"].copy()
        sides = [
            (fields, values, records["number"], hashes(fields, values), np.zeros(len(fields), np.int16)),
            *self._inherited(bucket),
            *self._calendar_values(bucket),
        ]
        all_fields, all_values, all_numbers, all_hashes, all_ages = zip(*sides, strict=True)
        fields, values = np.concatenate(all_fields), pa.concat_arrays(all_values)
        order, starts = group(fields, values, np.concatenate(all_hashes))
        numbers, firsts = np.concatenate(all_numbers).take(order), order.take(starts)
        fields, values = fields.take(firsts), values.take(firsts).view(pa.string())
        counted, ages = len(self.recipe.counted), None
        forgotten = np.zeros((2, counted), np.int64)
        thresholds = np.array(
            [(name not in self.calendars) * self.recipe.threshold(name) for name in self.recipe.counted]
        )
        if self.parent:
            ids = -1 - np.minimum(np.minimum.reduceat(numbers, starts), 0)
            numbers = np.maximum(numbers, 0)
            fresh = np.add.reduceat(numbers * (order < len(records)), starts)
            total: Numbers = np.asarray(np.add.reduceat(numbers, starts) - (fresh if self.frozen else 0), np.int64)
            before = np.maximum.reduceat(np.concatenate(all_ages).take(order), starts)
            ages = (before + 1).clip(max=MAX_AGE) * (fresh == 0)
            if self.forget_after:
                gone = (ages >= self.forget_after) & (thresholds[fields] > 0)
                np.add.at(forgotten[0], fields[gone], ids[gone] >= 0)
                np.add.at(forgotten[1], fields[gone], total[gone] * (ids[gone] < 0))
                fields, ids, fresh, total, ages = (each[~gone] for each in (fields, ids, fresh, total, ages))
                values = values.filter(~gone)
        else:
            ids = np.full(len(starts), -1)
            fresh = total = np.add.reduceat(numbers, starts)
        chosen = ids >= 0 if self.frozen else (ids >= 0) | (total >= thresholds[fields])
        columns = {"value": values, "count": total, "fresh": fresh, "id": pa.array(ids, mask=ids < 0)}
        candidates = pa.table({"field": fields.astype(np.int32), **columns}).filter(chosen)
        file = None if self.frozen else self._store(bucket, fields, values, total, ages)
        distinct = np.bincount(fields[total > 0], minlength=counted)
        yield 0, fragments.single(bucket, fragments.pack(candidates))
        return MergeReport(file, distinct, candidates.nbytes, forgotten)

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
