"""An embedding table with its optimiser's state, which is only ever read and written by row.

A device that keeps a table's rows is a holder: each tower, or else each host's CPU. Replicated, every holder has every
row. Sharded over N holders, holder r has the rows r, r + N, r + 2N and so on. Work on all rows goes through `chunks`,
so there is never a second copy.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.train.data.fields import IdRanges, Ids
from ctrmill.train.embeddings import hashing
from ctrmill.train.embeddings.optimizers import LAG, Gap, Rule
from ctrmill.train.settings import Precision, TableDevice

CHUNK_ROWS = 1 << 16

Tensors = dict[str, tf.Tensor]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class TableSpec:
    name: str
    ids: IdRanges  # that have a row
    dim: int
    inputs: tuple[str, ...]  # the model's arrays that hold ids to look up
    init_range: float = 0.0  # weights start uniform within ± this
    dtype: Precision = "float32"
    device: TableDevice = "tower"
    fields: tuple[str, ...] = ()  # that share it

    @property
    def rows(self) -> int:
        return len(self.ids)


def chunks(rows: int) -> Iterator[Ids]:
    return (np.arange(start, min(start + CHUNK_ROWS, rows)) for start in range(0, rows, CHUNK_ROWS))


def row_layout(spec: TableSpec, rule: Rule | None, l2: float) -> dict[str, tuple[int, tf.DType]]:
    """Give the width and type of each array that a table keeps. A frozen table, with no rule, has only weights.

    With L2 or averages, there is a `clock` too: the value of `now` when the row was last written.
    """
    dtype = tf.as_dtype(spec.dtype)
    slots = rule.slots((spec.dim,)) if rule else {}
    layout = {name: (width, dtype if width > 1 else tf.float32) for name, (width,) in slots.items()}
    return (
        {"weights": (spec.dim, dtype)} | layout | ({"clock": (2, tf.float64)} if rule and (l2 or LAG in slots) else {})
    )


def up_to_date(rows: Mapping[str, tf.Tensor], rule: Rule | None, l2: float, now: tf.Tensor) -> Tensors:
    """Convert stored rows to float32, and apply the L2 decay that they have missed since they were written.

    `now` is the number of steps made and the sum of their learning rates, in float64.
    """
    slots = {name: tf.cast(values, tf.float32) for name, values in rows.items() if name != "clock"}
    if rule is None or "clock" not in rows:
        return slots
    steps, rates = tf.split(tf.cast(now - rows["clock"], tf.float32), 2, axis=1)
    gap = Gap(tf.cast(rows["clock"][:, :1], tf.float32), steps, rates)
    weights, slots = rule.catch_up(slots.pop("weights"), slots, l2, gap)
    return {"weights": weights, **slots}


class Table:
    """A table's variables on this host's holders, by rank. Each has a spare last row, which padding points to."""

    def __init__(self, spec: TableSpec, holders: Mapping[int, str], shards: int, rule: Rule | None, l2: float) -> None:
        """Allocate the table as zeros. `fill` or `randomise` gives it values."""
        self.spec, self.holders, self.shards, self.rule, self.l2 = spec, holders, shards, rule, l2
        self.layout = row_layout(spec, rule, l2)
        self.variables: dict[int, dict[str, tf.Variable]] = {}
        for holder, device in holders.items():
            with tf.device(device):
                self.variables[holder] = {
                    name: tf.Variable(tf.zeros((self.rows_on(holder) + 1, width), dtype), trainable=False)
                    for name, (width, dtype) in self.layout.items()
                }

    def rows_on(self, holder: int) -> int:
        return len(range(holder % self.shards, self.spec.rows, self.shards))

    def read(self, holder: int, places: tf.Tensor, now: tf.Tensor) -> Tensors:
        """Read rows of the weights and of the optimiser's state, by their places in the holder's variables."""
        stored = {name: variable.sparse_read(places) for name, variable in self.variables[holder].items()}
        return up_to_date(stored, self.rule, self.l2, now)

    def update(
        self, holder: int, places: tf.Tensor, rows: Tensors, gradient: tf.Tensor, rate: tf.Tensor, now: tf.Tensor
    ) -> None:
        """Apply one optimiser step to the rows that `read` gave. `places` must be distinct, with gradients summed."""
        assert self.rule is not None
        slots = dict(rows)
        weights = slots.pop("weights")
        after = now + tf.stack([tf.ones([], tf.float64), tf.cast(rate, tf.float64)])
        gradient = gradient + self.l2 * weights if self.l2 else gradient
        change, slots = self.rule.step(rate, tf.cast(after[0], tf.float32))(gradient, slots)
        written = {"weights": weights - change, **slots}
        if "clock" in self.layout:
            written["clock"] = tf.broadcast_to(after, [tf.size(places), 2])
        for name, values in written.items():
            variable = self.variables[holder][name]
            if variable.dtype == tf.bfloat16:
                numbers = places * self.shards + holder % self.shards
                seed = zlib.crc32(f"{self.spec.name}.{name}".encode())
                values = hashing.to_bfloat16(values, hashing.row_keys(numbers, now[0], seed))
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=places, updates=values)

    def write(self, rows: Ids, arrays: Arrays) -> None:
        """Set some rows, on whichever of this host's holders have them."""
        for holder, variables in self.variables.items():
            own = slice(None) if self.shards == 1 else rows % self.shards == holder
            with tf.device(self.holders[holder]):
                for name, values in arrays.items():
                    updates = tf.cast(values[own], variables[name].dtype)
                    variables[name].scatter_update(tf.IndexedSlices(updates, rows[own] // self.shards))

    def fill(self, source: Callable[[Ids], Arrays]) -> None:
        """Set every row to what `source` gives for it, a chunk at a time."""
        with terminal.progress(f"Filling table '{self.spec.name}'", self.spec.rows) as advance:
            for rows in chunks(self.spec.rows):
                self.write(rows, source(rows))
                advance(len(rows))

    def random_rows(self, seed: int, rows: Ids) -> Arrays:
        """Draw the starting weights of one of the `chunks`. They are the same however the table is sharded."""
        random = np.random.default_rng([seed, zlib.crc32(self.spec.name.encode()), rows[0]])
        return {"weights": (random.random((len(rows), self.spec.dim), np.float32) - 0.5) * (2 * self.spec.init_range)}

    def randomise(self, seed: int) -> None:
        if self.spec.init_range:
            self.fill(partial(self.random_rows, seed))

    def stream(self, holder: int, name: str) -> Iterator[NDArray[Any]]:
        """Yield one of a holder's arrays, as stored, a chunk at a time."""
        for places in chunks(self.rows_on(holder)):
            with tf.device(self.holders[holder]):
                values = self.variables[holder][name].sparse_read(places).numpy()
            yield values
