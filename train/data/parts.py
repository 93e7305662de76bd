"""Reads a split's rows from its parts, whether they are in a store or in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.store.versions import Version


@dataclass(frozen=True)
class PartReader:
    """One part's number of rows, and a function that reads them."""

    rows: int
    read: Callable[[], Iterator[Batch]]


def of_split(versions: Sequence[Version], split: str, part_count: int | None = None) -> list[PartReader]:
    """List a split's parts in each version, or the first `part_count` of them."""
    found = []
    for version in versions:
        parts = version.manifest.splits[split].parts
        if part_count is not None and part_count > len(parts):
            raise UsageError(f"--part-count is {part_count}, but {version.path} has {len(parts)} {split} parts.")
        found += [PartReader(part.rows, partial(version.read, part)) for part in parts[:part_count]]
    return found


def in_memory(batch: Batch) -> list[PartReader]:
    return [PartReader(len(batch), lambda: iter([batch]))]


def count_rows(parts: Iterable[PartReader]) -> int:
    return sum(part.rows for part in parts)


def read(parts: Iterable[PartReader], skip: int = 0) -> Iterator[Batch]:
    """Yield the parts' rows in order, but for the first `skip`. Parts that are skipped whole are not opened."""
    for part in parts:
        if skip >= part.rows:
            skip -= part.rows
            continue
        for batch in part.read():
            if skip < len(batch):
                yield batch.slice(skip, len(batch))
            skip = max(0, skip - len(batch))


def blank_rows(schema: Schema, rows: int = 0) -> Batch:
    """Make rows of zeros, with empty lists and keys."""
    return Batch(
        np.zeros((rows, len(schema.all_labels)), np.int32),
        np.zeros((rows, len(schema.dense)), np.float32),
        np.zeros((rows, len(schema.sparse)), np.int64),
        (pa.ListArray.from_arrays(np.zeros(rows + 1, np.int32), pa.array([], pa.int64())),) * len(schema.lists),
        (pa.repeat("", rows),) * len(schema.keys),
        np.zeros(rows, np.float32) if schema.weight else None,
        np.zeros((rows, len(schema.targets)), np.float32),
        tuple(np.zeros((rows, length), np.float32) for _, length in schema.vectors),
    )
