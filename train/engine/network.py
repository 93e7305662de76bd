"""A model on its towers: the training step and the scoring pass.

A step has four phases, which name their ops for the profiler. `lookup` reads the batch's distinct table rows. `dense`
runs the model on the tower's slice, forward and back. `merge` sums all gradients over the towers. `update` applies the
same sums on every tower, so that copies stay equal and the result does not depend on how many there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core.batch import Batch
from ctrmill.train.embeddings.optimizers import RULES
from ctrmill.train.embeddings.slicing import Sliced, lookup_key, slice_batch
from ctrmill.train.embeddings.tables import Rows, Table, sum_by_row
from ctrmill.train.engine import memory
from ctrmill.train.engine.towers import Towers
from ctrmill.train.engine.watching import statistics
from ctrmill.train.models.base import Mode, Model, Tensors
from ctrmill.train.settings import matching


@dataclass(frozen=True)
class Outcome:
    loss: float
    votes: NDArray[np.bool_]  # for each vote passed to the step, whether any host cast it
    watched: dict[str, NDArray[np.float32]]


class Network:
    """`build` is called once for each tower of this host, and must give equal models. Tables start at zero."""

    def __init__(
        self,
        build: Callable[[], Model],
        towers: Towers,
        *,
        shard: bool = False,
        frozen: bool = False,
        announce: bool = False,
    ) -> None:
        self.towers, self.shards = towers, towers.count if shard else 1
        self.models: dict[int, Model] = {}
        for rank, device in towers.devices.items():
            with tf.device(device):
                self.models[rank] = build()
        self.model = self.models[towers.ranks[0]]
        self.settings = settings = self.model.settings
        names = [spec.name for spec in self.model.tables] + [weight.name for weight in self.model.trainable_weights]
        self.trained = [] if frozen else matching(settings.trainable or "", names)
        self.rule = RULES[settings.optimizer]
        table_rule = RULES[settings.table_optimizer or settings.optimizer]
        rules = {spec.name: table_rule if spec.name in self.trained else None for spec in self.model.tables}
        slots = {
            name: self.rule.slots(tuple(weight.shape))
            for name, weight in self.model.parameters.items()
            if name in self.trained
        }
        memory.require(memory.tower_bytes(self.model, rules, slots, self.shards), towers, announce=announce)

        self.tables = {
            spec.name: Table(spec, towers, self.shards, rules[spec.name], settings.table_l2)
            for spec in self.model.tables
        }
        self.slots: dict[int, dict[str, dict[str, tf.Variable]]] = {}
        for rank, device in towers.devices.items():
            with tf.device(device):
                self.slots[rank] = {
                    name: {slot: tf.Variable(tf.zeros(shape), trainable=False) for slot, shape in shapes.items()}
                    for name, shapes in slots.items()
                }
        self.now = np.zeros(2)  # steps made on this optimiser state, and the sum of their table rates
        self._traced: dict[object, Any] = {}

    def randomise(self) -> None:
        for table in self.tables.values():
            table.randomise(self.settings.seed)

    def dense(self, rank: int) -> dict[str, tf.Variable]:
        """All of a tower's variables but the tables', as `name.weights` and `name.slot`."""
        weights = {f"{name}.weights": weight.value for name, weight in self.models[rank].parameters.items()}
        return weights | {
            f"{name}.{slot}": value for name, own in self.slots[rank].items() for slot, value in own.items()
        }

    def assign(self, name: str, value: NDArray[Any]) -> None:
        for rank in self.towers.ranks:
            self.dense(rank)[name].assign(value)

    def slice(self, batch: Batch) -> Sliced:
        return slice_batch(batch, self.model, self.towers, self.shards)

    def step(self, batch: Sliced, pace: float = 1.0, votes: Sequence[bool] = (), watch: str | None = None) -> Outcome:
        """Train on one batch, at `pace` times the rates in the settings."""
        settings = self.settings
        rates = np.array([settings.rate, settings.table_rate or settings.rate]) * pace
        scalars = np.array([*rates, 1 / batch.weight if batch.weight else 0, *votes], np.float32)
        totals, watched = self._call(self._step, (batch.towers, self.now, scalars), watch)
        self.now = self.now + np.array([1, scalars[1]], np.float64)
        totals = totals.numpy()
        return Outcome(float(totals[0]), totals[1:] > 0, {name: value.numpy() for name, value in watched.items()})

    def logits(self, batch: Sliced) -> NDArray[np.float32]:
        """[B, T], with no dropout. Every host gets all rows."""
        return np.asarray(self._call(self._logits, (batch.towers, self.now)))[: batch.rows]

    def gradients(self, batch: Sliced) -> dict[str, NDArray[np.float32]]:
        """Of the mean loss on each dense weight and each table's distinct rows, with no dropout and no update."""
        found = self._call(self._gradients, (batch.towers, self.now))
        return {name: gradient.numpy() / (batch.weight or 1) for name, gradient in found.items()}

    def _call(self, work: Callable[..., Any], arrays: tuple[Any, ...], *constants: object) -> Any:
        """`work(rank, *arrays, *constants)` on the towers. It is traced once, for arrays of any length."""
        key, flat = (work.__name__, constants), tf.nest.flatten(arrays)
        if key not in self._traced:

            def graph(*tensors: tf.Tensor) -> Any:
                return self.towers.run(lambda rank: work(rank, *tf.nest.pack_sequence_as(arrays, tensors), *constants))

            signature = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in flat]
            self._traced[key] = tf.function(graph, autograph=False).get_concrete_function(*signature)
        traced = self._traced[key]  # calling it as usual checks the signature again, for 5% of a small step
        return traced.inference_fn.call_preflattened([*map(tf.convert_to_tensor, flat), *traced.captured_inputs])

    def _lookup(self, rank: int, arrays: Tensors, now: tf.Tensor) -> tuple[dict[str, Rows], Tensors]:
        """By table: the rows that this tower holds, and the weights of all the batch's distinct rows."""
        with tf.name_scope("lookup"):
            held = {name: table.read(rank, arrays[lookup_key(table.spec)], now) for name, table in self.tables.items()}
            share = self.towers.gather if self.shards > 1 else tf.identity
            return held, {name: share(rows["weights"]) for name, rows in held.items()}

    def _forward(self, rank: int, arrays: Tensors, rows: Tensors, mode: Mode) -> tuple[Tensors, tf.Tensor]:
        model = self.models[rank]
        with tf.name_scope("lookup"):
            inputs = arrays | {
                f"{spec.name}.{name}": tf.gather(rows[spec.name], arrays[name])
                for spec in model.tables
                for name in spec.inputs
            }
        with tf.name_scope("dense"):
            return inputs, model(inputs, mode=mode)

    def _backward(
        self, rank: int, arrays: Tensors, rows: Tensors, mode: Mode, scale: tf.Tensor, names: list[str]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """This tower's share of the loss, and of its gradient on each named table and weight."""
        model = self.models[rank]
        sources = [rows[name] if name in rows else model.parameters[name].value for name in names]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            inputs, logits = self._forward(rank, arrays, rows, mode)
            with tf.name_scope("dense"):
                loss = tf.reduce_sum(model.losses(inputs, logits) * (arrays["weight"] * scale))
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        with tf.name_scope("merge"):
            return loss, [sum_by_row(each) if isinstance(each, tf.IndexedSlices) else each for each in gradients]

    def _logits(self, rank: int, slices: dict[int, Tensors], now: tf.Tensor) -> tf.Tensor:
        _, rows = self._lookup(rank, slices[rank], now)
        return self.towers.gather(self._forward(rank, slices[rank], rows, Mode())[1])

    def _gradients(self, rank: int, slices: dict[int, Tensors], now: tf.Tensor) -> Tensors:
        names = [*self.tables, *(weight.name for weight in self.model.trainable_weights)]
        _, rows = self._lookup(rank, slices[rank], now)
        _, gradients = self._backward(rank, slices[rank], rows, Mode(), 1.0, names)
        return dict(zip(names, self.towers.total(gradients), strict=True))

    def _step(
        self, rank: int, slices: dict[int, Tensors], now: tf.Tensor, scalars: tf.Tensor, watch: str | None
    ) -> tuple[tf.Tensor, Tensors]:
        arrays = slices[rank]
        key = tf.stack([tf.constant(self.settings.seed << 32 | rank << 16, tf.int64), tf.cast(now[0], tf.int64)])
        mode = Mode(True, frozenset(self.trained), key, arrays["present"], self.towers.total)
        held, rows = self._lookup(rank, arrays, now)
        loss, gradients = self._backward(rank, arrays, rows, mode, scalars[2], self.trained)
        with tf.name_scope("merge"):
            totals, *gradients = self.towers.total([tf.concat([[loss], scalars[3:]], 0), *gradients])
        watched = {}
        if watch is not None:
            weights = rows | {name: weight.value for name, weight in self.models[rank].parameters.items()}
            named = (
                mode.noted
                | weights
                | {f"{name}.gradient": found for name, found in zip(self.trained, gradients, strict=True)}
            )
            watched = {name: statistics(named[name]) for name in matching(watch, named)}
        with tf.name_scope("update"):
            if self.settings.clip_norm:
                gradients, _ = tf.clip_by_global_norm(gradients, self.settings.clip_norm)
            count = tf.cast(now[0] + 1, tf.float32)
            for name, gradient in zip(self.trained, gradients, strict=True):
                if table := self.tables.get(name):
                    places, span = arrays[lookup_key(table.spec)], arrays[f"{lookup_key(table.spec)}.span"]
                    table.update(rank, places, held[name], gradient[span[0] : span[1]], scalars[1], now)
                else:
                    weight = self.models[rank].parameters[name].value
                    self.rule.apply(weight, gradient, self.slots[rank][name], scalars[0], count)
        return totals, watched
