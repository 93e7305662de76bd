"""A model on its towers: its weights, tables and optimiser state, and the calls that train and score with them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Ids
from ctrmill.train.data.order import Position, Share
from ctrmill.train.devices.towers import Towers, tensor_float_32
from ctrmill.train.embeddings.lookups import Lookup
from ctrmill.train.embeddings.optimizers import rule_of
from ctrmill.train.embeddings.tables import Arrays, Table, Tensors
from ctrmill.train.engine import memory
from ctrmill.train.engine.batches import MakeArrays, Staged, Stager
from ctrmill.train.engine.step import Replica, Step
from ctrmill.train.models import probe, registry
from ctrmill.train.models.base import BaseModel
from ctrmill.train.settings import TableDevice, matching

# On a CPU, XLA saves the overhead of many small ops, but its large matrix products are slower than TensorFlow's own.
# An epoch must also be long enough to repay compiling. benchmarks/trainer.py measures both ways.
CPU_COMPILE_MAX_WEIGHTS, CPU_COMPILE_MIN_STEPS = 250_000, 500


@dataclass(frozen=True)
class StepResult:
    """The result of a step. The tensors are still on their device, and reading one waits for the step."""

    loss: tf.Tensor
    watched: dict[str, Tensors]  # by name: the statistics of each tensor that --watch finds


def _compiles(model: BaseModel, towers: Towers, epoch_rows: int) -> bool:
    if model.settings.compile is not None:
        return model.settings.compile
    known = model.settings.architecture in registry.BUILT_IN  # another's time may not follow its weights
    small = known and sum(math.prod(weight.shape) for weight in model.weights) <= CPU_COMPILE_MAX_WEIGHTS
    return towers.on_gpu or (
        small and towers.count == 1 and epoch_rows >= CPU_COMPILE_MIN_STEPS * model.settings.batch_size
    )


def _lookups(tables: Iterable[Table], towers: Towers) -> Iterator[Lookup]:
    """Make one lookup for each group of tables that take the same ids on the same devices."""
    alike: dict[tuple[object, TableDevice], list[Table]] = {}
    for table in tables:
        alike.setdefault(((table.spec.inputs, table.spec.ids), table.spec.device), []).append(table)
    for (_, device), own in alike.items():
        holder_of = {rank: towers.hosts.index if device == "cpu" else rank for rank in towers.ranks}
        yield Lookup(own, towers.holders(device), holder_of)


class Network:
    """Allocates a model on each tower. `stage` a batch, and then pass it to `step`, `logits` or `gradients`."""

    def __init__(
        self,
        build: Callable[[], BaseModel],
        towers: Towers,
        *,
        shard: bool = False,
        frozen: bool = False,
        announce: bool = False,
        epoch_rows: int = 0,
    ) -> None:
        """`build` is called once for each tower of this host. Tables start at zero, until `randomise` or a load."""
        self.towers, self.shard = towers, shard
        models = {}
        for rank, device in towers.devices.items():
            with tf.device(device):
                models[rank] = build()
        self.model = model = models[towers.ranks[0]]
        self.settings = settings = model.settings
        self.trained = [] if frozen else matching(settings.trainable or "", model.trainable_names)
        self.rule, of_tables = rule_of(settings, tables=False), rule_of(settings, tables=True)
        rules = {spec.name: of_tables for spec in model.table_specs if spec.name in self.trained}
        self.weights = model.named_weights
        slots = {name: self.rule.slots(tuple(own.shape)) for name, own in self.weights.items() if name in self.trained}
        memory.require(model, towers, shard, rules, slots, announce)

        self.tables: dict[str, Table] = {}
        for spec in model.table_specs:
            group, rule = towers.holders(spec.device), rules.get(spec.name)  # a table with no rule is frozen
            self.tables[spec.name] = Table(spec, group.devices, group.size if shard else 1, rule, settings.table_l2)
        self.lookups = list(_lookups(self.tables.values(), towers))
        self.replicas = {}
        for rank, device in towers.devices.items():
            with tf.device(device):
                state = {
                    name: {slot: tf.Variable(tf.zeros(shape), trainable=False) for slot, shape in shapes.items()}
                    for name, shapes in slots.items()
                }
            self.replicas[rank] = Replica(models[rank], models[rank].named_weights, state)
        for name, weight in self.weights.items() if towers.ranks[1:] else ():
            self.assign(f"{name}.weights", weight.numpy())  # a user's initialiser may not follow the seed

        self.compiled = not frozen and _compiles(model, towers, epoch_rows)
        if announce:
            terminal.log.info("Training on %s, %s.", towers, "compiled with XLA" if self.compiled else "not compiled")
        self.whole_step = True  # compile the step as one program, where it is all on one device
        self.training = Stager(model, self.lookups, towers, towers.hosts.training, self.compiled)
        self.scoring = Stager(model, self.lookups, towers, towers.hosts.scoring, False)
        self.now = np.zeros(2)  # steps made on this optimiser state, and the sum of their table learning rates
        self.traced: dict[str, Any] = {}

    def randomise(self) -> None:
        for table in self.tables.values():
            table.randomise(self.settings.seed)

    def dense(self, rank: int | None = None) -> dict[str, tf.Variable]:
        """All of a tower's variables but the tables', as `name.weights` and `name.slot`. By default, the first's."""
        replica = self.replicas[self.towers.ranks[0] if rank is None else rank]
        slots = {f"{name}.{slot}": value for name, own in replica.slots.items() for slot, value in own.items()}
        return {f"{name}.weights": weight.value for name, weight in replica.weights.items()} | slots

    def assign(self, name: str, value: NDArray[Any]) -> None:
        for rank, device in self.towers.devices.items():
            with tf.device(device):
                self.dense(rank)[name].assign(value)

    def copy_weights_from_chief(self) -> None:
        """Broadcast the first host's dense variables, as other processors may round an initialiser differently."""
        hosts = self.towers.hosts
        for name, variable in self.dense().items() if hosts.count > 1 else ():
            with hosts.group.scope("weights"), tf.device(hosts.cpu):
                own = tf.cast(variable, tf.float64) * float(hosts.chief)
                (chiefs,) = hosts.group.all_reduce(hosts.index, [own]) if variable.shape.num_elements() else (own,)
            self.assign(name, chiefs.numpy().astype(variable.dtype.as_numpy_dtype))

    def stage(self, batch: Batch, training: bool = False, arrays: MakeArrays | None = None) -> Staged:
        """Put a whole batch on this host's towers, for `step`, `logits` or `gradients`."""
        share = Share(batch, np.arange(len(batch)), len(batch), Position())
        return (self.training if training else self.scoring).stage(share, arrays)

    def step(self, batch: Staged, pace: float = 1.0, watch: str | None = None) -> StepResult:
        """Train on one batch, at `pace` times the learning rates in the settings."""
        settings = self.settings
        rates = settings.learning_rate * pace, (settings.table_learning_rate or settings.learning_rate) * pace
        with tensor_float_32(settings.allow_tf32):
            outcome = StepResult(*self._call("train", batch, rates, watch))
        self.now = self.now + np.array([1, np.float32(rates[1])])
        return outcome

    def logits(self, batch: Staged, method: str = "forward") -> NDArray[np.float32]:
        """Apply a method of the model to this host's rows, with no dropout, and in full float32 on any GPU."""
        with tensor_float_32(False):
            found = self._call("logits", batch, (0, 0), method)
        return np.concatenate([found[rank].numpy()[:count] for rank, count in batch.counts.items()])

    def gradients(self, batch: Staged) -> tuple[Arrays, dict[str, tuple[Ids, NDArray[np.float32]]]]:
        """Give the mean loss's gradients, with no dropout or update: by weight; and by table, its rows and theirs."""
        with tensor_float_32(False):
            dense, held = self._call("gradients", batch, (0, 0))
        tables = {}
        for lookup in self.lookups:
            holders = list(lookup.group.devices)[: lookup.shards]
            rows = np.concatenate([batch.arrays[1][lookup.name][at]["rows"] * lookup.shards + at for at in holders])
            for table in lookup.tables:
                found = np.concatenate([held[lookup.name][holder][table.spec.name] for holder in holders])
                tables[table.spec.name] = rows[rows < table.spec.rows], found[rows < table.spec.rows]
        return {name: gradient.numpy() for name, gradient in dense.items()}, tables

    def _trace(self, name: str, key: str, batch: Staged, constants: tuple[object, ...]) -> Any:
        """Trace a method of `Step` for batches of any length. Scoring is never compiled, nor is a watched step."""
        compiled = self.compiled and name == "train" and constants == (None,)
        devices = {*self.towers.devices.values(), *(at for each in self.lookups for at in each.group.devices.values())}
        fused = compiled and self.whole_step and len(devices) == 1 and self.towers.count == 1
        trained = self.model.trainable_names if name == "gradients" else self.trained
        work = getattr(Step(self.replicas, self.lookups, self.towers, trained, compiled, fused), name)

        def graph(vector: tf.Tensor, *tensors: tf.Tensor) -> Any:
            with self.towers.group.scope(key), self.towers.hosts.group.scope(key):
                return work(tf.nest.pack_sequence_as(batch.arrays, tensors), vector, *constants)

        towers, held = batch.arrays
        specs = [*map(probe.signature, (towers[rank] for rank in sorted(towers)))]
        specs += [probe.signature(held[name][holder]) for name in sorted(held) for holder in sorted(held[name])]
        function = tf.function(graph, autograph=False, jit_compile=fused or None)
        return function.get_concrete_function(tf.TensorSpec([5], tf.float64), *tf.nest.flatten(specs))

    def _call(self, name: str, batch: Staged, rates: tuple[float, float], *constants: object) -> Any:
        key = " ".join([name, *map(repr, constants)])
        if key not in self.traced:
            self.traced[key] = self._trace(name, key, batch, constants)
        traced = self.traced[key]  # calling it as usual checks the signature again, for 5% of a small step
        with tf.device(self.towers.devices[self.towers.ranks[0]]):
            vector = tf.constant(np.array([*self.now, *rates, 1 / batch.weight if batch.weight else 0]))
            return traced.inference_fn.call_preflattened([vector, *batch.tensors, *traced.captured_inputs])
