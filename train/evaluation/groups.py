"""Metrics by the values of a key: segments, and GAUC over groups such as users. Memory does not follow the rows."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ctrmill.formats.features.vocabulary import hash_values
from ctrmill.train.tasks.intervals import Ratio
from ctrmill.train.tasks.metrics import Codes, Floats, ScoreCounts, ratios

PARTITION_ROWS = 1 << 21
LEAST_FILES = 256


@dataclass(frozen=True)
class GroupedAuc:
    gauc: float | None
    gauc_groups: int  # those that have both classes
    gauc_skipped: int


class Numbering:
    """Numbers values from 0, in the order in which they first come."""

    def __init__(self, kind: pa.DataType) -> None:
        self.values = pa.array([], kind)

    def __call__(self, values: ArrayLike) -> Codes:
        encoded = pa.concat_arrays([self.values, pc.cast(values, self.values.type)]).dictionary_encode()
        known, self.values = len(self.values), encoded.dictionary
        return np.asarray(encoded.indices[known:], np.int64)


class Groups:
    """The rows of one task, for GAUC: the mean of each group's AUC, weighted by its rows.

    Past `PARTITION_ROWS`, rows wait in temporary files, divided by a hash of their group, and are counted by file.
    """

    def __init__(self, rows: int, stack: ExitStack) -> None:
        """For about `rows` rows, or 0 if that is not known. The files last as long as `stack`."""
        self._count, self._stack = max(LEAST_FILES, math.ceil(rows / PARTITION_ROWS)), stack
        self._files: list[Path] = []
        self._held: list[pa.RecordBatch] = []

    def add(self, labels: ArrayLike, logits: ArrayLike, weights: ArrayLike, groups: pa.Array, segments: Codes) -> None:
        """Rows that lack the key are not one group, so they are left out."""
        rows = pa.record_batch(
            [labels, logits, weights, groups, segments], ["label", "logit", "weight", "group", "segment"]
        )
        self._held.append(rows.filter(pc.not_equal(groups, "")))
        if not self._files and sum(map(len, self._held)) > PARTITION_ROWS:
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrmill-gauc-")))
            self._files = [folder / f"{index}.arrows" for index in range(self._count)]
        while self._files and self._held:
            self._spill(self._held.pop())

    def _spill(self, rows: pa.RecordBatch) -> None:
        places = hash_values(rows["group"]) % len(self._files)
        rows, ends = rows.take(np.argsort(places, kind="stable")), np.bincount(places).cumsum()
        for path, start, stop in zip(self._files, (0, *ends), ends, strict=False):
            with open(path, "ab") as file, pa.ipc.new_stream(file, rows.schema) as writer:
                writer.write_batch(rows[start:stop])

    def _partitions(self) -> Iterator[Iterator[pa.RecordBatch]]:
        def read(path: Path) -> Iterator[pa.RecordBatch]:
            with open(path, "rb") as file:
                held: list[pa.RecordBatch] = []
                while file.peek(1):
                    held += pa.ipc.open_stream(file)
                    if sum(map(len, held)) >= PARTITION_ROWS or not file.peek(1):
                        yield pa.concat_batches(held)
                        held = []

        return (read(path) for path in self._files if path.exists()) if self._files else iter([iter(self._held)])

    def aucs(self, count: int) -> tuple[list[GroupedAuc], Floats]:
        """In each of `count` segments, with the bounds of its interval. A group that spans several counts in each."""
        sums, mean = np.zeros((4, count)), Ratio()
        mean.add(np.zeros(count), np.zeros(count), np.arange(count))
        for partition in self._partitions():
            groups, pairs = Numbering(pa.large_string()), Numbering(pa.int64())
            counts = ScoreCounts(2 * PARTITION_ROWS + 1)
            for rows in partition:
                pair = groups(rows["group"]) * count + np.asarray(rows["segment"])
                counts.add(rows["label"], rows["logit"], rows["weight"], pairs(pair))
            aucs, sizes, owners = counts.aucs()[0], counts.rows, np.asarray(pairs.values) % count
            used = ~np.isnan(aucs)
            mean.add(above := np.nan_to_num(aucs) * sizes, below := 1.0 * used * sizes, owners)
            sums += [np.bincount(owners, each, count) for each in (above, below, used, ~used)]
        found = map(GroupedAuc, ratios(sums[0], sums[1]), map(int, sums[2]), map(int, sums[3]))
        return list(found), mean.bounds().clip(max=1)
