"""What a model is built from: the fields that it takes, and the table rows that their ids have."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.schema import Schema
from ctrmill.formats.store.manifest import Manifest

Ids = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Shape(Document):
    """An id is its own table row, unless fields were dropped: then the ids of those kept close ranks."""

    schema: Schema  # of the stored rows
    dropped: tuple[str, ...] = ()
    ranges: tuple[tuple[int, int], ...]  # the ids that have rows, ascending
    table_rows: dict[str, int] = field(default_factory=dict)  # tables of another size than `rows`
    label_rates: tuple[float, ...] = ()  # each label's share of 1s among the stored training rows
    negative_rate: float = 1.0

    @staticmethod
    def of(manifest: Manifest, dropped: Collection[str] = ()) -> "Shape":
        kept = sorted(span for summary in manifest.fields if summary.name not in dropped for span in summary.ranges)
        train = manifest.splits["train"]
        return Shape(
            schema=manifest.schema,
            dropped=tuple(name for name in manifest.schema.fields if name in dropped),
            ranges=tuple(kept) if dropped else ((0, manifest.ids),),
            label_rates=tuple((positives + 0.5) / (train.rows + 1) for positives in train.positives),
            negative_rate=manifest.negative_rate,
        )

    def kept(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if name not in self.dropped)

    @property
    def fields(self) -> tuple[str, ...]:
        return self.kept(self.schema.fields)

    @property
    def rows(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def sampling_offset(self) -> float:
        """What dropping negatives adds to the first label's logit in the training rows."""
        return -math.log(self.negative_rate)

    @cached_property
    def spans(self) -> tuple[Ids, Ids, Ids]:
        """Each range's first id, its end, and its first row."""
        starts, stops = np.array(self.ranges, np.int64).reshape(-1, 2).T
        return starts, stops, np.cumsum(stops - starts) - (stops - starts)

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        starts, stops, _ = self.spans
        return np.searchsorted(starts, ids, side="right") > np.searchsorted(stops, ids, side="right")

    @cached_property
    def _rows_by_id(self) -> NDArray[np.signedinteger]:
        """Each id's row or -1, one place on, so that both ends are -1. It is 3 times as fast as searching `spans`."""
        rows = np.full(max((stop for _, stop in self.ranges), default=0) + 2, -1, np.min_scalar_type(-self.rows - 1))
        for start, stop, first in zip(*self.spans, strict=True):
            rows[start + 1 : stop + 1] = np.arange(first, first + stop - start)
        return rows

    def rows_of(self, ids: Ids) -> Ids:
        if not self.dropped:
            return ids
        rows = self._rows_by_id.take(ids + 1, mode="clip")
        if (strays := rows < 0).any():
            raise DataError(f"Id {ids[strays][0]} belongs to none of the model's fields. Verify the dataset version.")
        return rows.astype(np.int64)

    def ids_of(self, rows: Ids) -> Ids:
        starts, _, firsts = self.spans
        return rows + (starts - firsts)[np.searchsorted(firsts, rows, side="right") - 1]
