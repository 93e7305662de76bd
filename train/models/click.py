"""What all click models share: fields in, and a cross-entropy on one label out."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.shape import Shape
from ctrmill.train.embeddings.tables import Arrays, TableSpec
from ctrmill.train.engine.towers import Towers
from ctrmill.train.models.base import Mode, Model, Owners, Tensors
from ctrmill.train.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ClickSettings(Settings):
    label: str | None = None  # unset: the first


def repeated(fields: tuple[str, ...], width: int) -> Owners:
    return tuple(name for name in fields for _ in range(width))


class ClickModel(Model):
    """A subclass declares its tables with `table`, and reads its fields with `numbers` and `vectors`.

    Logits are on the scale of the unsampled logs. Where negatives were sampled, only the loss is shifted, so whatever
    scores with the model is right without knowing the rate.
    """

    settings: ClickSettings

    def __init__(self, settings: ClickSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        schema = shape.schema
        self.numeric = shape.kept(schema.dense)
        self.categorical = shape.kept(schema.sparse + schema.lists)
        self.table_fields: dict[str, tuple[str, ...]] = {}
        self.id_arrays: dict[str, tuple[str, ...]] = {}
        if not schema.labels:
            raise UsageError(f"{settings.architecture} needs a label, and this dataset has none.")
        if settings.label not in (None, *schema.labels):
            raise UsageError(f"There is no label '{settings.label}'. The labels are: {', '.join(schema.labels)}.")
        self.label = schema.labels.index(settings.label or schema.labels[0])
        if self.label and shape.negative_rate < 1:
            raise UsageError(
                f"Negatives of '{schema.labels[0]}' were sampled, so scores for '{settings.label}' could not be "
                "corrected. Prepare with that label first, or with no sampling."
            )
        self.tasks = (schema.labels[self.label],)

    @property
    def prior(self) -> float:
        """The logit of the label's rate: where an output's bias starts."""
        rate = self.shape.label_rates[self.label] if self.shape.label_rates else 0.5
        return math.log(rate / (1 - rate)) - self.shape.sampling_offset

    def table(self, name: str, width: int, spread: float, fields: tuple[str, ...] | None = None) -> None:
        """A table over some categorical fields, by default all. Two tables' fields are the same, or share none."""
        fields = self.table_fields[name] = self.categorical if fields is None else fields
        schema = self.shape.schema
        single = tuple(field for field in fields if field in schema.sparse)
        arrays = {f"ids_{schema.sparse.index(single[0])}": single} if single else {}
        arrays |= {f"list_{index}": (field,) for index, field in enumerate(schema.lists) if field in fields}
        self.id_arrays |= arrays
        if arrays:
            rows = self.shape.table_rows.get(name, self.shape.rows)
            self.tables = (*self.tables, TableSpec(name, rows, width, tuple(arrays), spread))
        self.owners[name] = {}

    def arrays(self, batch: Batch) -> Arrays:
        """`ids_*` is [B, fields]. `list_*` holds a list field's ids end to end, and `list_*.row` the row of each."""
        schema = self.shape.schema
        arrays: Arrays = {
            "labels": batch.labels.astype(np.float32),
            "dense": _columns(batch.dense, schema.dense, self.numeric),
        }
        for name, fields in self.id_arrays.items():
            if fields[0] in schema.lists:
                column = batch.lists[schema.lists.index(fields[0])]
                ids, arrays[f"{name}.row"] = column.flatten().to_numpy(), column.value_parent_indices().to_numpy()
            else:
                ids = _columns(batch.sparse, schema.sparse, fields)
            arrays[name] = self.shape.rows_of(ids)
        return arrays

    def _gated(self, values: tf.Tensor, inputs: Tensors, fields: tuple[str, ...]) -> tf.Tensor:
        """Feature ranking adds `gates`, [B, F] in the order of `shape.fields`. At 0, a field gives only its mean."""
        if "gates" not in inputs:
            return values
        places = np.array([self.shape.fields.index(name) for name in fields], np.int64)
        gates = tf.gather(inputs["gates"], places, axis=1)
        present = inputs["present"]
        rows, sums = Towers.total([tf.reduce_sum(present), tf.tensordot(present, tf.stop_gradient(values), 1)])
        usual = sums / rows  # not zero: a constant serves the model as a bias
        return usual + (values - usual) * (gates if values.shape.rank == 2 else gates[:, :, None])

    def numbers(self, inputs: Tensors) -> tf.Tensor:
        """[B, D]."""
        return self._gated(inputs["dense"], inputs, self.numeric)

    def vectors(self, inputs: Tensors, table: str, width: int) -> tf.Tensor:
        """[B, the table's fields, width]. A list gives the mean of its vectors, and an empty list zeros."""
        rows = tf.shape(inputs["dense"], tf.int64)[0]
        pieces = []
        for name in (name for spec in self.tables if spec.name == table for name in spec.inputs):
            found = inputs[f"{table}.{name}"]
            if f"{name}.row" in inputs:
                found = tf.math.unsorted_segment_mean(found, inputs[f"{name}.row"], rows)[:, None]
            pieces.append(found)
        joined = tf.concat(pieces, 1) if pieces else tf.zeros([rows, 0, width])
        return self._gated(joined, inputs, self.table_fields[table])

    def side_by_side(self, inputs: Tensors, table: str, width: int) -> tf.Tensor:
        """`vectors`, as [B, the table's fields × width]."""
        shape = [tf.shape(inputs["dense"])[0], len(self.table_fields[table]) * width]
        return tf.reshape(self.vectors(inputs, table, width), shape)

    def flat(self, inputs: Tensors, table: str, width: int) -> list[tf.Tensor]:
        """The numbers, and then the table's vectors. `flat_owners` says whose each column is."""
        return [self.numbers(inputs), self.side_by_side(inputs, table, width)]

    def flat_owners(self, table: str, width: int) -> Owners:
        return self.numeric + repeated(self.table_fields[table], width)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        raise NotImplementedError

    def losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        sampled = logits[:, 0] + self.shape.sampling_offset
        return tf.math.softplus(sampled) - inputs["labels"][:, self.label] * sampled

    def targets(self, labels: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        return labels[:, [self.label]], np.ones((len(labels), 1), bool)


def _columns(values: NDArray[Any], names: tuple[str, ...], wanted: tuple[str, ...]) -> NDArray[Any]:
    return values if wanted == names else values.take([names.index(name) for name in wanted], axis=1)
