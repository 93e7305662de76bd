"""`Batch`: encoded rows, as parts store them and models read them.

Shapes: B rows, L labels, T targets, D dense fields, F sparse fields.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Encoded rows, with columns in the order of their `Schema`. Nothing in it is null."""

    labels: NDArray[np.int32]  # [B, L], each 0 or 1 or a class number, or -1 where the row lacks it
    dense: NDArray[np.float32]  # [B, D], finite
    sparse: NDArray[np.int64]  # [B, F]
    lists: tuple[pa.ListArray, ...] = ()  # each list<int64>
    keys: tuple[pa.StringArray, ...] = ()  # "" where missing
    weight: NDArray[np.float32] | None = None  # [B]
    targets: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 0), np.float32))  # [B, T], NaN if lacking
    vectors: tuple[NDArray[np.float32], ...] = ()  # each [B, its length], finite

    def __post_init__(self) -> None:
        if not self.targets.shape[1] and len(self.targets) != len(self.labels):
            object.__setattr__(self, "targets", np.empty((len(self), 0), np.float32))

    def __len__(self) -> int:
        return len(self.labels)

    def slice(self, start: int, stop: int) -> "Batch":
        """Rows `start` to `stop`, without a copy."""
        return Batch(
            self.labels[start:stop],
            self.dense[start:stop],
            self.sparse[start:stop],
            tuple(column[start:stop] for column in self.lists),
            tuple(column[start:stop] for column in self.keys),
            None if self.weight is None else self.weight[start:stop],
            self.targets[start:stop],
            tuple(matrix[start:stop] for matrix in self.vectors),
        )

    def take(self, rows: NDArray[np.integer]) -> "Batch":
        """The rows at those indices, in that order, as a copy."""
        return Batch(
            self.labels.take(rows, axis=0),
            self.dense.take(rows, axis=0),
            self.sparse.take(rows, axis=0),
            tuple(column.take(rows) for column in self.lists),
            tuple(column.take(rows) for column in self.keys),
            None if self.weight is None else self.weight.take(rows),
            self.targets.take(rows, axis=0) if self.targets.shape[1] else self.targets,
            tuple(matrix.take(rows, axis=0) for matrix in self.vectors),
        )

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        """Join one or more batches, in order. Narrower ids become int64."""
        if len(batches) == 1 and batches[0].sparse.dtype == np.int64:
            return batches[0]
        weights = [batch.weight for batch in batches if batch.weight is not None]
        return Batch(
            np.concatenate([batch.labels for batch in batches]),
            np.concatenate([batch.dense for batch in batches]),
            np.concatenate([batch.sparse for batch in batches], dtype=np.int64),
            tuple(map(pa.concat_arrays, zip(*(batch.lists for batch in batches), strict=True))),
            tuple(map(pa.concat_arrays, zip(*(batch.keys for batch in batches), strict=True))),
            np.concatenate(weights) if weights else None,
            np.concatenate([batch.targets for batch in batches]),
            tuple(map(np.concatenate, zip(*(batch.vectors for batch in batches), strict=True))),
        )


def rebatch(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Regroup the rows into batches of `size`. The last may be smaller."""
    held, rows = [], 0
    for batch in batches:
        start = 0
        while start < len(batch):
            held.append(batch.slice(start, start + size - rows))
            start, rows = start + len(held[-1]), rows + len(held[-1])
            if rows == size:
                yield Batch.concat(held)
                held, rows = [], 0
    if held:
        yield Batch.concat(held)


def gathered(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Group consecutive items until their sizes add up to `least`. The last group may be smaller."""
    held, size = [], 0
    for item in items:
        held.append(item)
        if (size := size + size_of(item)) >= least:
            yield held
            held, size = [], 0
    if held:
        yield held
