"""What the towers compute from a staged batch: a training step, logits, or gradients. This code only traces graphs.

A step has four phases, which name their ops for the profiler. `lookup` reads the batch's distinct table rows. `dense`
runs the model on each tower's rows, forward and back. `merge` sums all gradients over the towers. `update` applies the
same sums to every copy of a weight, so copies stay equal, and the result does not depend on how many towers there are.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings import hashing
from ctrmill.train.embeddings.exchange import Exchange, sum_by_row, sum_of_squares
from ctrmill.train.embeddings.lookups import Lookup
from ctrmill.train.embeddings.optimizers import LAG, rule_of
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.layers import context
from ctrmill.train.models.base import BaseModel
from ctrmill.train.settings import matching

Inputs = tuple[dict[int, Tensors], dict[str, dict[int, Tensors]]]  # as `Staged.arrays`


@dataclass(frozen=True)
class Replica:
    """One tower's copy of the model, with its weights and their optimiser state by name."""

    model: BaseModel
    weights: dict[str, Any]
    slots: dict[str, dict[str, tf.Variable]]  # of the weights that are trained

    def averaged(self) -> AbstractContextManager[object]:
        """A scope in which the model reads its weights' averages, if it keeps any."""
        lags = [(self.weights[name], slots[LAG]) for name, slots in self.slots.items() if LAG in slots]
        return keras.StatelessScope([(weight, weight.value + lag) for weight, lag in lags]) if lags else nullcontext()


def _named(scalars: tf.Tensor) -> Tensors:
    """Unpack a step's scalars, which arrive as one float64 vector so as to cost one copy."""
    rate, table_rate, share = tf.unstack(tf.cast(scalars[2:], tf.float32), 3)
    return {"now": scalars[:2], "rate": rate, "table_rate": table_rate, "row_share": share}


def _statistics(tensor: tf.Tensor) -> Tensors:
    """Compute what --watch logs of a tensor."""
    values = tf.cast(tensor, tf.float32)
    rms, zeros = tf.sqrt(tf.reduce_mean(tf.square(values))), tf.reduce_mean(tf.cast(values == 0, tf.float32))
    ends = {"min": tf.reduce_min(values), "max": tf.reduce_max(values)}
    return {"mean": tf.reduce_mean(values), "rms": rms, **ends, "zeros": zeros}


@dataclass(frozen=True)
class Step:
    replicas: Mapping[int, Replica]  # by rank
    lookups: Sequence[Lookup]
    towers: Towers
    trained: Sequence[str]  # the names of tables and weights
    compiled: bool
    fused: bool  # compiled as a whole, on one device. Otherwise XLA gets what lies between the exchanges

    @cached_property
    def _first(self) -> Replica:
        return self.replicas[self.towers.ranks[0]]

    @property
    def _sparse(self) -> bool:
        return not (self.compiled or self.towers.on_gpu)

    def _jit(self, work: Callable[..., Any]) -> Callable[..., Any]:
        if self.compiled and not self.fused:
            return tf.function(work, jit_compile=True, autograph=False)  # type: ignore[no-any-return]
        return work

    def _fetch(self, inputs: Inputs, now: tf.Tensor, training: bool) -> tuple[list[Exchange], dict[int, Tensors]]:
        """Each lookup's exchange; and by tower and table, the rows that the tower needs."""
        exchanges = [Exchange(lookup, inputs[1][lookup.name], self._jit, self._sparse) for lookup in self.lookups]
        fetched = [exchange.fetch(now, training) for exchange in exchanges]
        return exchanges, {rank: {k: v for own in fetched for k, v in own[rank].items()} for rank in self.replicas}

    def _places(self, arrays: Tensors) -> dict[str, Tensors]:
        """By table and `table:array`: where each id's row is among those that were fetched."""
        return {
            table.spec.name: {
                f"{table.spec.name}:{name}": arrays[f"{lookup.name}@{name}"] for name in table.spec.inputs
            }
            for lookup in self.lookups
            for table in lookup.tables
        }

    def _embed(self, arrays: Tensors, rows: Tensors) -> Tensors:
        with tf.name_scope("lookup"):
            uses = self._places(arrays).items()
            return {key: tf.gather(rows[table], places) for table, own in uses for key, places in own.items()}

    def _total(self, rank: int, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sums over the towers. Every tower's loss depends on them, so their gradients are summed too."""

        def summed(*values: tf.Tensor) -> list[tf.Tensor]:
            return self.towers.group.all_reduce(rank, values)

        if self.towers.count == 1:
            return list(tensors)
        return list(tf.custom_gradient(lambda *values: (summed(*values), summed))(*tensors))

    def _pass(self, rank: int, arrays: Tensors, now: tf.Tensor, training: bool) -> context.Pass:
        replica = self.replicas[rank]
        return context.Pass(
            training=training,
            trained=frozenset(id(replica.weights[name]) for name in replica.slots),
            keys=hashing.row_keys(arrays["number"], now[0], replica.model.settings.seed) if training else None,
            present=arrays["present"],
            total=partial(self._total, rank),
        )

    def _backward(
        self, rank: int, training: bool, noted: Tensors, arrays: Tensors, rows: Tensors, scalars: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        """The tower's share of the loss, and of its gradient on the trained weights and on the fetched rows."""
        replica, embeddings = self.replicas[rank], self._embed(arrays, rows)
        weights = {name: weight for name, weight in replica.weights.items() if name in self.trained}
        places = {table: own for table, own in self._places(arrays).items() if table in self.trained}
        sources = {name: weight.value for name, weight in weights.items()}
        sources |= {key: embeddings[key] for own in places.values() for key in own}
        with tf.name_scope("dense"), context.using(self._pass(rank, arrays, scalars["now"], training)) as this:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                inputs = arrays | embeddings
                losses = replica.model.row_losses(inputs, replica.model.forward(inputs))
                loss = tf.reduce_sum(losses * (arrays["weight"] * scalars["row_share"]))
                for weight in (weight for weight in weights.values() if weight.regularizer):
                    loss += weight.regularizer(weight) / self.towers.count
            found = tape.gradient(loss, sources, unconnected_gradients="zero")
            found = {name: tf.convert_to_tensor(gradient) for name, gradient in found.items()}
        noted |= this.noted
        gradients = {name: found[name] for name in weights}
        with tf.name_scope("merge"):
            for table, own in places.items():
                size = tf.shape(rows[table])[0]
                gradients[table] = tf.add_n([sum_by_row(found[key], at, size, self._sparse) for key, at in own.items()])
        return loss, gradients

    def _merged(
        self, inputs: Inputs, scalars: Mapping[int, Tensors], training: bool, noted: Tensors
    ) -> tuple[list[Exchange], tf.Tensor, dict[int, Tensors]]:
        """The exchanges, which hold the tables' gradients; the loss; and by tower, the other weights' gradients."""
        first = self.towers.ranks[0]
        exchanges, rows = self._fetch(inputs, scalars[first]["now"], training)
        # XLA cannot hold a collective, so where the model has some, TensorFlow compiles what lies between them.
        split = self.compiled and self.towers.count > 1 and self._first.model.sums_over_batch
        losses, gradients, dense = {}, {}, {}
        for rank, device in self.towers.devices.items():
            work = partial(self._backward, rank, training, noted if rank == first else {})
            with tf.device(device), _compiled_around_collectives() if split else nullcontext():
                arguments = inputs[0][rank], rows[rank], scalars[rank]
                losses[rank], gradients[rank] = (work if split else self._jit(work))(*arguments)
        for exchange in exchanges:
            exchange.merge(gradients, self.trained)
        names = [name for name in self.trained if name in self._first.weights]
        for rank in self.replicas:
            with tf.name_scope("merge"):
                own = [losses[rank], *(gradients[rank][name] for name in names)]
                losses[rank], *summed = self.towers.group.all_reduce(rank, own)
            dense[rank] = dict(zip(names, summed, strict=True))
        return exchanges, losses[first], dense

    def _scalars(self, vector: tf.Tensor) -> dict[int, Tensors]:
        found = {}
        for rank, device in self.towers.devices.items():
            with tf.device(device):
                found[rank] = self._jit(_named)(vector)
        return found

    def _clip_factor(self, gradients: Tensors, squares: list[tf.Tensor]) -> tf.Tensor:
        limit = self._first.model.settings.clip_norm
        norm = tf.sqrt(tf.add_n([sum_of_squares([*gradients.values()]), *squares]))
        return limit / tf.maximum(norm, limit) + (norm - norm)  # an infinite norm must not pass for a zero step

    def _update(self, rank: int, gradients: Tensors, scalars: Tensors) -> None:
        replica = self.replicas[rank]
        rule, count = rule_of(replica.model.settings, tables=False), tf.cast(scalars["now"][0] + 1, tf.float32)
        scaled = {name: own * scalars["scale"] for name, own in gradients.items()} if "scale" in scalars else gradients
        weights = [(replica.weights[name].value, own, replica.slots[name]) for name, own in scaled.items()]
        rule.apply(weights, scalars["rate"], count)
        for weight in (replica.weights[name] for name in gradients if replica.weights[name].constraint):
            weight.value.assign(weight.constraint(weight.value), read_value=False)

    def train(self, inputs: Inputs, vector: tf.Tensor, watch: str | None) -> tuple[tf.Tensor, dict[str, Tensors]]:
        """One step. Gives its loss, and statistics of the first tower's tensors whose names `watch` finds."""
        scalars, noted = self._scalars(vector), Tensors()
        exchanges, loss, dense = self._merged(inputs, scalars, True, noted)
        watched = {} if watch is None else self._watched(watch, inputs, noted, exchanges, dense)
        clips = self._first.model.settings.clip_norm
        squares = [exchange.squares() for exchange in exchanges if clips and exchange.gradients]
        for rank, device in self.towers.devices.items():
            with tf.device(device), tf.name_scope("update"):
                if clips:
                    scalars[rank]["scale"] = self._jit(self._clip_factor)(dense[rank], [own[rank] for own in squares])
                self._jit(partial(self._update, rank))(dense[rank], scalars[rank])
        for exchange in exchanges:
            exchange.update(scalars)
        return loss, watched

    def _watched(
        self, watch: str, inputs: Inputs, noted: Tensors, exchanges: Sequence[Exchange], dense: Mapping[int, Tensors]
    ) -> dict[str, Tensors]:
        rank = self.towers.ranks[0]
        named = {name: values[inputs[0][rank]["present"] > 0] for name, values in noted.items()}
        for exchange in exchanges:
            holder = exchange.lookup.holder_of[rank]
            real = exchange.held[holder]["rows"] < exchange.lookup.tables[0].rows_on(holder)
            named |= {name: stored["weights"][real] for name, stored in exchange.stored[holder].items()}
            named |= {f"{name}.gradient": own[real] for name, own in exchange.gradients.get(holder, {}).items()}
        named |= {name: weight.value for name, weight in self._first.weights.items()}
        named |= {f"{name}.gradient": gradient for name, gradient in dense[rank].items()}
        return {name: _statistics(named[name]) for name in matching(watch, named)}

    def logits(self, inputs: Inputs, vector: tf.Tensor, method: str) -> dict[int, tf.Tensor]:
        """Compute each tower's logits, with no dropout, and with the weights' averages if they are kept."""
        _, rows = self._fetch(inputs, vector[:2], False)
        found = {}
        for rank, device in self.towers.devices.items():
            arrays, replica = inputs[0][rank], self.replicas[rank]
            with tf.device(device), context.using(self._pass(rank, arrays, vector, False)), replica.averaged():
                found[rank] = getattr(replica.model, method)(arrays | self._embed(arrays, rows[rank]))
        return found

    def gradients(self, inputs: Inputs, vector: tf.Tensor) -> tuple[Tensors, dict[str, dict[int, Tensors]]]:
        """Compute gradients with no dropout or update: on the weights; and on the rows, by lookup, holder and table."""
        exchanges, _, dense = self._merged(inputs, self._scalars(vector), False, {})
        return dense[self.towers.ranks[0]], {exchange.lookup.name: exchange.gradients for exchange in exchanges}


def _compiled_around_collectives() -> AbstractContextManager[None]:
    scope: AbstractContextManager[None] = tf.xla.experimental.jit_scope(lambda node: "Collective" not in node.op)
    return scope
