"""Scores encoded rows with a model. Validation, `evaluate`, `compare`, `predict`, `rank` and `export` all use it.

Shapes: B rows, and W logits over all of a model's tasks.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.formats.core.errors import DataError
from ctrmill.train.data import whole_groups
from ctrmill.train.data.fields import Fields, Float32s
from ctrmill.train.data.order import Order, Position
from ctrmill.train.data.parts import PartReader, count_rows
from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.engine.network import Network
from ctrmill.train.models import registry
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.loaded import load_once
from ctrmill.train.runs.run import Run, checkpoint_name
from ctrmill.train.tasks.figures import Figures, Floats
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.meter import Meter

BATCH_ROWS = 8192  # on each host


def require_finite(logits: Float32s) -> Float32s:
    if not np.isfinite(logits).all():
        raise DataError(
            "The model gives scores that are not finite, and `ctrmill predict` shows for which rows. Rescale very "
            "large numeric fields in the recipe, or train again at a lower learning rate."
        )
    return logits


def row_weights(rows: Batch, negative_rate: float = 1.0) -> Floats:
    """Give each row's weight in metrics, [B]: its own, divided by `negative_rate` if its first label is 0."""
    return np.where(rows.labels[:, :1].all(1), 1, 1 / negative_rate) * (1 if rows.weight is None else rows.weight)


def blank(like: tf.Tensor) -> tf.Tensor:
    """What stands in an output for a row that has no score: NaN, or empty text."""
    return tf.constant("" if like.dtype == tf.string else np.nan, like.dtype)


class Scorer:
    """Gives a network's logits, outputs and metrics, with no dropout. They need no correction for sampled negatives."""

    def __init__(self, network: Network) -> None:
        self.network, self.model, self.kinds = network, network.model, network.model.task_kinds

    @staticmethod
    def load(run: Run, towers: Towers, fields: Fields | None = None, *, shared: bool = True) -> "Scorer":
        """Load the run's best checkpoint for scoring, sharded as in training. `fields` replaces the run's own.

        Other callers may get the same scorer. To change its weights, ask for one that is not `shared`.
        """
        fields = fields or run.record.fields

        def load() -> Scorer:
            stored = Stored(run, run.best)
            build = partial(registry.build, stored.settings, fields)
            stored.restore(network := Network(build, towers, shard=run.best.sharded, frozen=True))
            return Scorer(network)

        key = run.record, fields, towers.devices, registry.ARCHITECTURES.get(run.architecture)
        return load_once(run.at(checkpoint_name(run.best.state.step)), key, load) if shared else load()

    def logits(self, batch: Batch) -> Float32s:
        """Score any number of rows that are in memory: [B, W]. A row that overflows has logits that are not finite."""
        found = [self.network.logits(self.network.stage(rows)) for rows in rebatch([batch], BATCH_ROWS)]
        return np.concatenate(found) if found else np.empty((0, self.kinds[-1].place.stop), np.float32)

    def stream(self, parts: Sequence[PartReader]) -> Generator[tuple[Batch, Float32s], None, None]:
        """Yield this host's batches of the parts, each with its logits. Raises `DataError` if any is not finite."""
        hosts = self.network.towers.hosts
        order = Order(
            parts=parts,
            schema=self.model.fields.schema,
            batch_size=BATCH_ROWS * hosts.count,
            streams=hosts.count,
            shuffle_buffer=BATCH_ROWS * hosts.count,
            by_group=bool(self.model.fields.schema.group),
            host=hosts.index,
            hosts=hosts.count,
        )
        with closing(self.network.scoring.ahead(order.shares(Position(), 1))) as batches:
            for staged in batches:
                yield staged.share.batch, require_finite(self.network.logits(staged))
                hosts.note_progress()

    def outputs_by_task(self, logits: tf.Tensor) -> Iterator[tuple[Kind, Tensors]]:
        """Yield the main task's outputs, such as `score`; then, if there are several tasks, each `score_<task>`."""
        named = [(kind, f"_{kind.task.name}") for kind in self.kinds if self.kinds[1:]]
        return ((kind, kind.outputs(logits[:, kind.place], suffix)) for kind, suffix in [(self.kinds[0], ""), *named])

    def outputs(self, logits: Float32s | tf.Tensor) -> Tensors:
        """Turn logits [B, W] into the columns that users get, each [B]. They are `blank` in a row that overflows."""
        finite = tf.reduce_all(tf.abs(logits) <= tf.float32.max, 1)
        found = self.outputs_by_task(tf.convert_to_tensor(logits))
        return {name: tf.where(finite, each, blank(each)) for _, own in found for name, each in own.items()}

    @cached_property
    def output_types(self) -> dict[str, pa.DataType]:
        """The type of each of the `outputs`."""
        outputs = self.outputs(np.empty((0, self.kinds[-1].place.stop), np.float32))
        return {name: pa.float32() if each.dtype.is_floating else pa.string() for name, each in outputs.items()}

    def meters(self, parts: Sequence[PartReader], negative_rate: float = 1.0) -> list[Meter]:
        """Score the parts, and return a filled `Meter` for each task. All hosts must call it, and get equal ones."""
        meters, hosts = [kind.meter() for kind in self.kinds], self.network.towers.hosts
        for batch, logits in self.stream(parts):
            weights, grouped = row_weights(batch, negative_rate), bool(self.model.fields.schema.group and batch.keys)
            groups = np.where(pc.equal(batch.keys[0], ""), -1, whole_groups.numbers(batch)) if grouped else None
            for meter, kind in zip(meters, self.kinds, strict=True):
                rows = np.flatnonzero(~np.isnan(truths := kind.truths(batch)))
                meter.add(truths[rows], logits[rows, kind.place].astype(np.float64), weights[rows], 0 * rows, None)
                if groups is not None:
                    meter.add_groups(
                        truths[rows], logits[rows, kind.place.start], weights[rows], 0 * rows, groups[rows]
                    )
        for meter in meters if hosts.count > 1 else ():
            meter.merge_hosts(hosts.main)
        return meters

    def metrics(self, parts: Sequence[PartReader]) -> dict[str, Figures]:
        """Give each task's figures by its name, or nothing if there are no rows."""
        meters = self.meters(parts) if self.kinds and count_rows(parts) else []
        return {kind.task.name: meter.metrics()[0] for kind, meter in zip(self.kinds, meters, strict=False)}
