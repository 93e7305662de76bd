"""The last stage of `prepare`: shuffles encoded rows to their positions, and writes the parts.

A task writes a run of parts. It receives their rows in chunks, each a range of positions that fits in memory, so a
huge part arrives as many chunks in order, and many tiny parts arrive as one.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise, starmap
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine
from ctrmill.etl.stages.order import Numbers, RowOrder
from ctrmill.formats.core.columns.arrays import allocate
from ctrmill.formats.core.columns.batch import Batch, gathered
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.features.strings import unwrap
from ctrmill.formats.records import parts
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.manifest import SPLITS, Split

CHUNK_BYTES = 96 << 20
_FRAGMENT_BYTES = 16 << 10
_BATCH_ROWS = 1 << 13  # their records stay in the processor's cache
_TASK_BITS = 32  # a chunk's key is its task's number, shifted by this, plus its own


def row_format(schema: Schema, ids: int) -> fragments.RowFormat:
    """Describe how an encoded row is shuffled. Its ids take the fewest bytes that hold `ids`."""
    return fragments.RowFormat(
        [
            ("position", "<i8"),
            ("sparse", np.min_scalar_type(max(ids, 1 << 8)), (len(schema.sparse),)),
            ("dense", "<f4", (len(schema.dense),)),
            ("labels", "<i4", (len(schema.all_labels),)),
            ("weight", "<f4", (int(schema.weight is not None),)),
            ("targets", "<f4", (len(schema.targets),)),
            *((f"vector {at}", "<f4", (length,)) for at, (_, length) in enumerate(schema.vectors)),
        ],
        len(schema.lists) + len(schema.keys),
    )


def _ascending(positions: Numbers) -> Numbers:
    """`np.argsort`. If the positions are distinct, with few gaps, each goes straight to its place."""
    least = positions.min()
    if (span := positions.max() - least + 1) <= 4 * len(positions):
        places = np.full(span, -1)
        places[positions - least] = np.arange(len(positions))
        if len(order := places[places >= 0]) == len(positions):
            return order
    return np.argsort(positions)


Tally = Counter[tuple[str, str]]  # keyed by "positives", "lacking" or "rare", and a label or a field


@dataclass(frozen=True)
class Written:
    splits: dict[str, Split]
    rare: dict[str, int]  # how often training rows hold each of `PartPlan.rare_ids`


@dataclass(frozen=True)
class PartPlan:
    """Which positions each part holds, and which task writes it."""

    folder: str
    schema: Schema
    format: Format
    row_format: fragments.RowFormat
    names: Sequence[tuple[int, str]]  # each part's split and path
    edges: Numbers  # each part's first position
    cuts: Numbers  # each chunk's first position
    keys: Numbers  # each chunk's key
    rare_ids: dict[str, int]  # of the fields whose rare values are counted as they are written

    @property
    def id_type(self) -> np.dtype[Any]:
        return self.row_format.record["sparse"].base

    def scatter(self, encoded: Iterable[tuple[Batch, Numbers]]) -> Batches:
        """Pack rows, given with their positions, into a fragment for each chunk. Rows wait, to keep fragments large."""
        least = min(len(self.keys) * _FRAGMENT_BYTES, CHUNK_BYTES)
        for held in gathered(starmap(self._rows, encoded), lambda rows: sum(each.nbytes for each in rows), least):
            fixed, *ragged = zip(*held, strict=True)
            records = np.concatenate(fixed) if fixed[1:] else fixed[0]
            chunks = np.searchsorted(self.cuts, records["position"], "right") - 1
            yield self.row_format.scatter(self.keys, chunks, records, [pa.concat_arrays(each) for each in ragged])

    def _rows(self, batch: Batch, positions: Numbers) -> Sequence[Any]:
        """Convert a batch to `row_format`: its records, and then a column of bytes for each list and key."""
        records = allocate(len(batch), self.row_format.record)
        records["position"], records["sparse"] = positions, batch.sparse
        records["dense"], records["labels"] = batch.dense, batch.labels
        records["targets"] = batch.targets
        for at, matrix in enumerate(batch.vectors):
            records[f"vector {at}"] = matrix
        if batch.weight is not None:
            records["weight"][:, 0] = batch.weight
        lists = (fragments.binary(8 * each.offsets.to_numpy(), each.values.to_numpy()) for each in batch.lists)
        return records, *lists, *batch.keys

    def _batches(self, shuffled: Batches) -> Iterator[tuple[int, Batch]]:
        """Yield a task's rows in order of position, each batch with the number of its part."""
        width = self.row_format.strings
        for _, chunk in fragments.by_key(shuffled):
            records, ragged = self.row_format.gather(chunk)
            positions = records["position"].copy()
            order = _ascending(positions)
            ends = np.append(np.searchsorted(positions, self.edges, sorter=order), len(order))
            for part in np.flatnonzero(np.diff(ends)).tolist():
                for first in range(ends[part], ends[part + 1], _BATCH_ROWS):
                    rows = order[first : min(first + _BATCH_ROWS, ends[part + 1])]
                    strings = [ragged.take(rows * width + at) for at in range(width)]
                    yield part, self._batch(records.take(rows), strings)
            del records, ragged  # before the next chunk is gathered

    def _batch(self, records: np.ndarray, ragged: Sequence[pa.BinaryArray]) -> Batch:
        lists = map(unwrap, ragged[: len(self.schema.lists)])
        layout: Literal["F", "C"] = "F" if self.format == "parquet" else "C"  # by columns or by rows, as it is written
        return Batch(
            records["labels"].copy(),
            records["dense"].copy(layout),
            records["sparse"].astype(np.int64, layout),
            tuple(pa.ListArray.from_arrays(offsets // 8, content.view(np.int64)) for offsets, content in lists),
            tuple(column.view(pa.string()) for column in ragged[len(self.schema.lists) :]),
            None if self.schema.weight is None else records["weight"][:, 0].copy(),
            records["targets"].copy(),
            tuple(records[f"vector {at}"].copy() for at in range(len(self.schema.vectors))),
        )

    def _tally(self, batch: Batch) -> Iterator[tuple[tuple[str, str], int]]:
        schema, lists = self.schema, dict(zip(self.schema.lists, batch.lists, strict=True))
        for name, labels in zip(schema.labels, batch.labels.T, strict=False):
            yield ("positives", name), int(np.count_nonzero(labels == 1))
            yield ("lacking", name), int(np.count_nonzero(labels < 0))
        for name, rare_id in self.rare_ids.items():
            ids = lists[name].flatten() if name in lists else batch.sparse[:, schema.sparse.index(name)]
            yield ("rare", name), int(np.count_nonzero(np.asarray(ids) == rare_id))

    def write_part(self, number: int, batches: Iterable[Batch]) -> tuple[Part, Tally]:
        tally: Tally = Counter()

        def counted() -> Iterator[Batch]:
            for batch in batches:
                tally.update(dict(self._tally(batch)))
                yield batch

        return parts.write_part(self.folder, self.names[number][1], counted(), self.schema, self.format), tally

    def write_parts(self, _: int, shuffled: Batches) -> dict[int, tuple[Part, Tally]]:
        groups = groupby(self._batches(shuffled), key=itemgetter(0))
        return {number: self.write_part(number, (batch for _, batch in group)) for number, group in groups}


def plan(
    folder: str,
    schema: Schema,
    format: Format,
    ids: int,
    order: RowOrder,
    counts: Sequence[int | None],
    ragged_bytes: int,
    rare_ids: dict[str, int],
) -> PartPlan:
    """Cut the splits into parts and chunks.

    `counts` are each split's parts, or None to go by size. `ragged_bytes` estimates a row's lists and keys.
    """
    rows = row_format(schema, ids)
    chunk_rows = max(1, CHUNK_BYTES // (rows.record.itemsize + ragged_bytes))
    usual = counts[0] or math.ceil((order.sizes[0] * order.negative_rate or max(order.sizes)) / chunk_rows)
    names: list[tuple[int, str]] = []
    edges: list[int] = []
    runs: list[range] = []  # for each task, its chunks' first positions
    for split, (size, span) in enumerate(zip(order.sizes, order.spans, strict=True)):
        if not size:
            continue
        start, count = sum(order.spans[:split]), counts[split] or usual
        bounds = [start - (-span * index // count) for index in range(count + 1)]  # the empty parts come late
        names += [(split, parts.part_name(SPLITS[split], index, schema, format)) for index in range(count)]
        edges += bounds[:-1]
        step = math.ceil(chunk_rows * span / size)
        together = max(1, step // math.ceil(span / count))
        runs += (range(a, b, step) for a, b in pairwise([*bounds[:-1:together], bounds[-1]]) if a < b)
    keys = [task << _TASK_BITS | chunk for task, run in enumerate(runs) for chunk in range(len(run))]
    starts, cuts = np.array(edges) * order.room, np.array([*chain(*runs)]) * order.room
    return PartPlan(folder, schema, format, rows, names, starts, cuts, np.array(keys), rare_ids)


def write_splits(engine: Engine, plan: PartPlan, encoded: Dataset, source: Dataset) -> Written:
    """Shuffle the fragments from `plan.scatter`, release the dataset `source` behind them, and write every part."""
    count = int(plan.keys[-1] >> _TASK_BITS) + 1
    moved = engine.shuffle("Encoding", [encoded], count, 1 << _TASK_BITS, ordered=count < len(plan.keys))
    engine.release(source)
    written = dict(item for found in engine.run("Writing", moved, plan.write_parts) for item in found.items())
    splits, tallies = {}, {}
    for split, name in enumerate(SPLITS):
        numbers = (number for number, (owner, _) in enumerate(plan.names) if owner == split)
        found = [written.get(number) or plan.write_part(number, ()) for number in numbers]
        tallies[name] = tally = sum((each for _, each in found), Tally())
        positives, lacking = (
            tuple(tally[kind, each] for each in plan.schema.labels) for kind in ("positives", "lacking")
        )
        splits[name] = Split(tuple(part for part, _ in found), positives, lacking if any(lacking) else ())
    return Written(splits, {name: tallies["train"]["rare", name] for name in plan.rare_ids})
