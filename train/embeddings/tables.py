"""Embedding tables, which are only ever touched by row.

Replicated, each tower holds every row. Sharded over N towers, tower r holds the rows r, r + N, r + 2N and so on.
Nothing here reads or builds a whole table: work on all rows goes through `chunks`.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.train.data.shape import Ids
from ctrmill.train.embeddings.optimizers import Gap, Rule
from ctrmill.train.engine.towers import Towers

CHUNK_ROWS = 1 << 16

Rows = dict[str, tf.Tensor]  # "weights", the rule's slots and, with L2, "clock": the `now` of the row's last write
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class TableSpec:
    name: str
    rows: int
    width: int
    inputs: tuple[str, ...]  # the model's arrays that hold its row numbers
    spread: float = 0.0  # weights start uniform within ± this


def chunks(rows: int) -> Iterator[Ids]:
    return (np.arange(start, min(start + CHUNK_ROWS, rows)) for start in range(0, rows, CHUNK_ROWS))


def row_layout(spec: TableSpec, rule: Rule | None, l2: float) -> dict[str, tuple[int, np.dtype[Any]]]:
    """The width and type of each array that a table keeps. A frozen one, with no rule, keeps only weights."""
    shapes = {"weights": (spec.width,), **(rule.slots((spec.width,)) if rule else {})}
    layout: dict[str, tuple[int, np.dtype[Any]]] = {name: (shape[0], np.dtype("f4")) for name, shape in shapes.items()}
    return layout | ({"clock": (2, np.dtype("f8"))} if rule and l2 else {})


def settle(rows: Mapping[str, tf.Tensor], rule: Rule | None, l2: float, now: tf.Tensor) -> Rows:
    """Stored rows as they stand `now`, which is the steps made and the sum of their table rates, in float64."""
    slots = dict(rows)
    if rule is None or "clock" not in slots:
        return slots
    weights, clock = slots.pop("weights"), slots.pop("clock")
    steps, rates = tf.split(tf.cast(now - clock, tf.float32), 2, axis=1)
    weights, slots = rule.catch_up(weights, slots, l2, Gap(tf.cast(clock[:, :1], tf.float32), steps, rates))
    return {"weights": weights, **slots}


def sum_by_row(gradient: tf.IndexedSlices) -> tf.Tensor:
    """A lookup's gradient has a row for each use of an id; this sums them by id.

    It is a product with a sparse matrix of ones, which on the CPU takes a fifth of the time of a segment sum.
    """
    uses = tf.size(gradient.indices, tf.int64)
    return tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.transpose([gradient.indices, tf.range(uses)]),  # faster than stacking along the last axis
        a_values=tf.ones([uses]),
        a_shape=tf.stack([tf.cast(gradient.dense_shape[0], tf.int64), uses]),
        b=gradient.values,
    )


class Table:
    def __init__(self, spec: TableSpec, towers: Towers, shards: int, rule: Rule | None, l2: float) -> None:
        """All zeros, until `fill`."""
        self.spec, self.shards, self.rule, self.l2 = spec, shards, rule, l2
        self.layout = row_layout(spec, rule, l2)
        self.variables: dict[int, dict[str, tf.Variable]] = {}
        for rank, device in towers.devices.items():
            with tf.device(device):
                self.variables[rank] = {
                    name: tf.Variable(tf.zeros((self.rows_on(rank), width), dtype), trainable=False)
                    for name, (width, dtype) in self.layout.items()
                }

    def rows_on(self, rank: int) -> int:
        return len(range(rank % self.shards, self.spec.rows, self.shards))

    def read(self, rank: int, places: tf.Tensor, now: tf.Tensor) -> Rows:
        """A tower's rows, by their places in its variables. Reading changes nothing."""
        stored = {name: variable.sparse_read(places) for name, variable in self.variables[rank].items()}
        return settle(stored, self.rule, self.l2, now)

    def update(
        self, rank: int, places: tf.Tensor, rows: Rows, gradient: tf.Tensor, rate: tf.Tensor, now: tf.Tensor
    ) -> None:
        """One step on the rows that `read` gave. `places` are distinct, so each gradient is already a sum."""
        assert self.rule is not None
        slots = dict(rows)
        weights = slots.pop("weights")
        after = now + tf.stack([tf.ones([], tf.float64), tf.cast(rate, tf.float64)])
        gradient = gradient + self.l2 * weights if self.l2 else gradient
        change, slots = self.rule.step(gradient, slots, rate, tf.cast(after[0], tf.float32))
        written = {"weights": weights - change, **slots}
        if self.l2:
            written["clock"] = tf.broadcast_to(after, [tf.size(places), 2])
        for name, values in written.items():
            self.variables[rank][name].scatter_update(tf.IndexedSlices(values, places))

    def write(self, rows: Ids, arrays: Arrays) -> None:
        """Set some rows, on whichever of this host's towers hold them."""
        for rank, variables in self.variables.items():
            own = slice(None) if self.shards == 1 else rows % self.shards == rank
            for name, values in arrays.items():
                variables[name].scatter_update(tf.IndexedSlices(values[own], rows[own] // self.shards))

    def fill(self, source: Callable[[Ids], Arrays]) -> None:
        with terminal.progress(f"Filling table '{self.spec.name}'", self.spec.rows) as advance:
            for rows in chunks(self.spec.rows):
                self.write(rows, source(rows))
                advance(len(rows))

    def randomise(self, seed: int) -> None:
        """The same starting weights, however the table is sharded."""

        def draw(rows: Ids) -> Arrays:
            random = np.random.default_rng([seed, zlib.crc32(self.spec.name.encode()), rows[0]])
            return {"weights": (random.random((len(rows), self.spec.width), np.float32) - 0.5) * (2 * self.spec.spread)}

        if self.spec.spread:
            self.fill(draw)

    def stream(self, rank: int, name: str) -> Iterator[NDArray[Any]]:
        """One of a tower's arrays, as stored, a chunk at a time."""
        return (self.variables[rank][name].sparse_read(places).numpy() for places in chunks(self.rows_on(rank)))
