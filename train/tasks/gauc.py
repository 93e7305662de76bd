"""GAUC: the mean of each group's AUC, such as each user's, weighted by its rows. Its memory is bounded."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ctrmill.formats.core.columns.batch import gathered
from ctrmill.formats.features.vocabulary import hash_values
from ctrmill.train.tasks.auc import LogitCounts
from ctrmill.train.tasks.figures import Codes
from ctrmill.train.tasks.meter import Ratio

PARTITION_ROWS = 1 << 21
LEAST_FILES = 256


class Numbering:
    """Numbers values from 0, in the order in which they first come."""

    def __init__(self, kind: pa.DataType) -> None:
        self.values = pa.array([], kind)

    def __call__(self, values: ArrayLike) -> Codes:
        encoded = pa.concat_arrays([self.values, pc.cast(values, self.values.type)]).dictionary_encode()
        known, self.values = len(self.values), encoded.dictionary
        return np.asarray(encoded.indices[known:], np.int64)


class Groups:
    """Holds one task's rows until all have come.

    Past `PARTITION_ROWS`, rows wait in temporary files, divided by a hash of their group, and are counted by file.
    """

    def __init__(self, rows: int, stack: ExitStack) -> None:
        """Expect about `rows` rows, or 0 if that is not known. The files are deleted when `stack` closes."""
        self._count, self._stack = max(LEAST_FILES, -(-rows // PARTITION_ROWS)), stack
        self._files: list[Path] = []
        self._held: list[pa.RecordBatch] = []

    def add(self, labels: ArrayLike, logits: ArrayLike, weights: ArrayLike, groups: pa.Array, segments: Codes) -> None:
        """Add rows, given as [N] arrays. Those whose group is "" are left out."""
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

    def partitions(self) -> Iterator[Iterator[pa.RecordBatch]]:
        """Yield the rows in partitions, each of which holds whole groups."""

        def read(path: Path) -> Iterator[pa.RecordBatch]:
            with open(path, "rb") as file:
                while file.peek(1):
                    yield from pa.ipc.open_stream(file)

        groups = (gathered(read(path), len, PARTITION_ROWS) for path in self._files if path.exists())
        return (map(pa.concat_batches, each) for each in groups) if self._files else iter([iter(self._held)])

    def aucs(self) -> tuple[Ratio, Ratio]:
        """By segment: the mean AUC of the groups that have both classes; and the share of groups that have only one.

        A group that spans several segments counts in each.
        """
        mean, skipped = Ratio(), Ratio()
        for partition in self.partitions():
            groups, pairs = Numbering(pa.large_string()), Numbering(pa.int64())
            counts = LogitCounts(2 * PARTITION_ROWS + 1)
            for rows in partition:
                labels, logits, weights, segments = (np.asarray(rows[at]) for at in (0, 1, 2, 4))
                counts.add(labels, logits, weights, pairs(segments << 32 | groups(rows["group"])))
            owners = np.asarray(pairs.values) >> 32
            aucs, sizes = counts.aucs()[0][: len(owners)], counts.totals()[0, : len(owners)]
            mean.add(np.nan_to_num(aucs) * sizes, ~np.isnan(aucs) * sizes, owners)
            skipped.add(1.0 * np.isnan(aucs), np.ones(len(owners)), owners)
        return mean, skipped
