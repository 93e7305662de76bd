"""The one batch type. Shapes: B rows, L labels, D dense fields, F sparse fields."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batch:
    """Encoded rows, with columns in the order of their `Schema`. Nothing in it is null."""

    labels: NDArray[np.int32]  # [B, L], each 0 or 1
    dense: NDArray[np.float32]  # [B, D], finite
    sparse: NDArray[np.int64]  # [B, F]
    lists: tuple[pa.ListArray, ...] = ()  # each list<int64>
    keys: tuple[pa.StringArray, ...] = ()  # "" where missing
    weight: NDArray[np.float32] | None = None  # [B]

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
        )

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        """One or more batches, end to end."""
        if len(batches) == 1:
            return batches[0]
        weights = [batch.weight for batch in batches if batch.weight is not None]
        return Batch(
            np.concatenate([batch.labels for batch in batches]),
            np.concatenate([batch.dense for batch in batches]),
            np.concatenate([batch.sparse for batch in batches]),
            tuple(map(pa.concat_arrays, zip(*(batch.lists for batch in batches), strict=True))),
            tuple(map(pa.concat_arrays, zip(*(batch.keys for batch in batches), strict=True))),
            np.concatenate(weights) if weights else None,
        )
