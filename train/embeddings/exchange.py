"""Moves embedding rows from the devices that hold them to the towers, and their gradients back.

A holder is a device with a shard or a copy of a table, and serves one or more towers. Both go by number.
A step calls `fetch`, then `merge` with the gradients, `squares` if it clips them, and `update`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ctrmill.train.embeddings.lookups import Lookup
from ctrmill.train.embeddings.optimizers import averaged
from ctrmill.train.embeddings.tables import Tensors

Jit = Callable[[Callable[..., Any]], Callable[..., Any]]  # wraps work on one device, to compile it or not


def sum_by_row(gradient: tf.Tensor, places: tf.Tensor, rows: tf.Tensor, sparse: bool) -> tf.Tensor:
    """Add up `gradient` [..., K] by the row that `places` [...] names for each vector. Gives [`rows`, K].

    As a product with a `sparse` matrix of ones, it takes a CPU a fifth of the time. XLA and GPUs lack that kernel.
    """
    gradient, places = tf.reshape(gradient, [-1, gradient.shape[-1]]), tf.reshape(places, [-1])
    if not sparse:
        return tf.math.unsorted_segment_sum(gradient, places, rows)
    uses = tf.size(places, tf.int64)
    summed = tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.transpose([places, tf.range(uses)]),  # faster than stacking along the last axis
        a_values=tf.ones([uses]),
        a_shape=tf.stack([tf.cast(rows, tf.int64), uses]),
        b=gradient,
    )
    return tf.ensure_shape(summed, gradient.shape)


class Exchange:
    """Fetches and updates one lookup's rows in a traced step. `held` has `Lookup.resolve`'s arrays, by holder."""

    def __init__(self, lookup: Lookup, held: Mapping[int, Tensors], jit: Jit, sparse: bool) -> None:
        self.lookup, self.held, self._jit, self._sparse = lookup, held, jit, sparse
        self.stored: dict[int, dict[str, Tensors]] = {}  # by holder and table: what `Table.read` gave
        self.gradients: dict[int, Tensors] = {}  # by holder and table: on those rows, from the whole batch

    def _all_to_all(self, holder: int, blocks: Tensors) -> Tensors:
        """Exchange the blocks of all the tables at once, side by side."""
        widths = [each.shape[1] for each in blocks.values()]
        received = self.lookup.group.all_to_all(holder, tf.concat([*blocks.values()], 1))
        return dict(zip(blocks, tf.split(tf.ensure_shape(received, [None, sum(widths)]), widths, 1), strict=True))

    def _read(self, holder: int, training: bool, held: Tensors, now: tf.Tensor) -> tuple[dict[str, Tensors], Tensors]:
        stored, weights = {}, {}
        for table in self.lookup.tables:
            name = table.spec.name
            stored[name] = table.read(holder, held["rows"], now)
            # A model that is loaded for scoring holds its decayed weights in the table's type, so validation does too.
            own = stored[name]["weights"] if training else tf.cast(averaged(stored[name]), table.spec.dtype)
            own = tf.cast(own, tf.float32)
            weights[name] = tf.gather(own, held["send"]) if "send" in held else own
        return stored, weights

    def fetch(self, now: tf.Tensor, training: bool) -> dict[int, Tensors]:
        """Read the batch's distinct rows. Gives, by tower and table, the rows that the tower's places point into."""
        found = {}
        for holder, device in self.lookup.group.devices.items():
            with tf.device(device), tf.name_scope("lookup"):
                self.stored[holder], rows = self._jit(partial(self._read, holder, training))(self.held[holder], now)
                found[holder] = self._all_to_all(holder, rows) if self.lookup.shards > 1 else rows
        return {rank: found[holder] for rank, holder in self.lookup.holder_of.items()}

    def _by_row(self, blocks: Tensors, held: Tensors) -> Tensors:
        size = tf.size(held["rows"])
        return {name: sum_by_row(each, held["send"], size, self._sparse) for name, each in blocks.items()}

    def merge(self, gradients: Mapping[int, Tensors], trained: Sequence[str]) -> None:
        """Sum the towers' gradients on what `fetch` gave them into `self.gradients`, for the tables in `trained`."""
        lookup = self.lookup
        names = [table.spec.name for table in lookup.tables if table.spec.name in trained]
        for holder, device in lookup.group.devices.items() if names else ():
            with tf.device(device), tf.name_scope("merge"):
                served = [gradients[rank] for rank, own in lookup.holder_of.items() if own == holder]
                own = {name: tf.add_n([each[name] for each in served]) for name in names}
                if lookup.shards > 1:
                    self.gradients[holder] = self._jit(self._by_row)(self._all_to_all(holder, own), self.held[holder])
                else:
                    self.gradients[holder] = dict(
                        zip(own, lookup.group.all_reduce(holder, [*own.values()]), strict=True)
                    )

    def squares(self) -> dict[int, tf.Tensor]:
        """Give, by tower, the sum of the squares of the merged gradients over all shards, for clipping."""
        found = {}
        for holder, own in self.gradients.items():
            with tf.device(self.lookup.group.devices[holder]), tf.name_scope("update"):
                total = self._jit(sum_of_squares)([*own.values()])
                found[holder] = self.lookup.group.all_reduce(holder, [total])[0] if self.lookup.shards > 1 else total
        return {rank: found[holder] for rank, holder in self.lookup.holder_of.items() if found}

    def _update(
        self, holder: int, rows: tf.Tensor, stored: dict[str, Tensors], gradients: Tensors, scalars: Tensors
    ) -> None:
        for table in self.lookup.tables:
            if (name := table.spec.name) in gradients:
                gradient = gradients[name] * scalars["scale"] if "scale" in scalars else gradients[name]
                table.update(holder, rows, stored[name], gradient, scalars["table_rate"], scalars["now"])

    def update(self, scalars: Mapping[int, Tensors]) -> None:
        """Apply the merged gradients. `scalars` has, by tower, `now`, `table_rate` and, if clipping, `scale`."""
        tower_of = {holder: rank for rank, holder in self.lookup.holder_of.items()}
        for holder, gradients in self.gradients.items():
            with tf.device(self.lookup.group.devices[holder]), tf.name_scope("update"):
                arguments = self.held[holder]["rows"], self.stored[holder], gradients, scalars[tower_of[holder]]
                self._jit(partial(self._update, holder))(*arguments)


def sum_of_squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return 2 * tf.add_n([tf.zeros([]), *map(tf.nn.l2_loss, tensors)])
