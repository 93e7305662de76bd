"""What a model is given: a batch's numbers and embeddings, by the names of their fields."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import TableSpec, Tensors
from ctrmill.train.layers import context


class Features:
    """One batch. Where a method takes a `table`, it may be left out for the first table that was added."""

    def __init__(
        self, inputs: Tensors, fields: Fields, tables: Sequence[TableSpec], id_arrays: Mapping[str, tuple[str, ...]]
    ) -> None:
        self._inputs, self._fields, self._id_arrays = inputs, fields, id_arrays
        self._tables = {spec.name: spec for spec in tables}
        self._rows = tf.shape(inputs["dense"])[0]

    @property
    def numbers(self) -> tf.Tensor:
        """The numeric fields, as the recipe scaled them: [B, D]."""
        return self._gated(self._inputs["dense"], self._fields.numeric)

    def __getitem__(self, name: str) -> tf.Tensor:
        """A numeric field's value, [B, 1]; or a categorical field's `embedding`, [B, K]."""
        if name in self._fields.numeric:
            return self.numbers[:, self._fields.numeric.index(name), None]
        return self.embedding(name)

    def embedding(self, name: str, table: str | None = None) -> tf.Tensor:
        """A categorical field's embedding: [B, K]. A list gives the mean of its items', or zeros if it is empty."""
        spec, array = self._find(name, table)
        return self._gated(self._pooled(spec, array)[:, self._id_arrays[array].index(name), None], (name,))[:, 0]

    def stacked(self, table: str | None = None) -> tf.Tensor:
        """The embedding of every field that shares the table: [B, F, K]."""
        spec = self._table(table)
        pieces = [self._pooled(spec, array) for array in spec.inputs]
        return self._gated(tf.concat(pieces, 1), spec.fields) if pieces else tf.zeros([self._rows, 0, spec.dim])

    def concatenated(self, table: str | None = None) -> tf.Tensor:
        """The same embeddings side by side: [B, F × K]."""
        spec = self._table(table)
        return tf.reshape(self.stacked(table), [self._rows, len(spec.fields) * spec.dim])

    def sequence(self, name: str, table: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """The embeddings of a list's items in order, [B, L, K], and a mask, [B, L], that is True where there is one.

        A list may be empty. Padding comes last and is zeros. L varies from batch to batch, so the result must not
        depend on it; like B, it is `None` while the model is traced.
        """
        if name not in self._fields.lists:
            raise UsageError(f"'{name}' is not a list. The lists are: {', '.join(self._fields.lists) or 'none'}.")
        spec, array = self._find(name, table)
        index, items = self._inputs[f"{array}.index"], self._inputs[f"{spec.name}:{array}"]
        mask = index >= 0
        values = tf.gather(tf.pad(items, [[1, 0], [0, 0]]), index + 1)
        if "gates" in self._inputs:
            counted = tf.cast(mask, tf.float32)[:, :, None]
            values = counted * self._toward_mean(values, self._gates((name,))[:, :, None], counted, (0, 1))
        return values, mask

    def _table(self, name: str | None) -> TableSpec:
        if found := next((spec for spec in self._tables.values() if name in (None, spec.name)), None):
            return found
        raise UsageError(f"The model has no table{f' {name!r}' if name else ''}. Call `add_table` in its `__init__`.")

    def _find(self, name: str, table: str | None) -> tuple[TableSpec, str]:
        """The first table that has the field, and the array that holds the field's ids."""
        for spec in [self._table(table)] if table else self._tables.values():
            for array in spec.inputs:
                if name in self._id_arrays[array]:
                    return spec, array
        if name not in self._fields.names:
            raise UsageError(f"There is no field '{name}'. The fields are: {', '.join(self._fields.names)}.")
        raise UsageError(f"'{name}' is not in {f'table {table!r}' if table else 'any table'}. See `add_table`.")

    def _pooled(self, spec: TableSpec, array: str) -> tf.Tensor:
        """[B, the array's fields, K]."""
        found = self._inputs[f"{spec.name}:{array}"]
        if f"{array}.row" not in self._inputs:
            return found
        return tf.math.unsorted_segment_mean(found, self._inputs[f"{array}.row"], self._rows)[:, None]

    def _gates(self, names: tuple[str, ...]) -> tf.Tensor:
        places = tf.constant([self._fields.names.index(name) for name in names], tf.int64)
        return tf.gather(self._inputs["gates"], places, axis=1)

    def _gated(self, values: tf.Tensor, names: tuple[str, ...]) -> tf.Tensor:
        """Feature ranking adds `gates`, one for each row and field. At 0, a field gives only its batch mean."""
        if "gates" not in self._inputs:
            return values
        gates = self._gates(names)
        return self._toward_mean(values, gates if values.shape.rank == 2 else gates[:, :, None], 1.0, (0,))

    @staticmethod
    def _toward_mean(values: tf.Tensor, gates: tf.Tensor, counted: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
        this = context.current()
        counted = counted * this.weights_of_rows(values)
        count, sums = this.total([tf.reduce_sum(counted), tf.reduce_sum(counted * tf.stop_gradient(values), axes)])
        usual = sums / tf.maximum(count, 1)  # not zero: a constant serves the model as a bias
        return usual + (values - usual) * gates
