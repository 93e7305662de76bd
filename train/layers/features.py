"""What a model is given: a batch's numbers, vectors and embeddings, by the names of their fields."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import TableSpec
from ctrmill.train.layers import context, knots


@dataclass(frozen=True)
class Section:
    """The fields of one width in a table. They are stored as a table of their own."""

    spec: TableSpec
    projection: Any = None  # a weight [its fields, its width, K], where every field must come out K wide
    ramps: Any = None  # a weight [its fields, ramps, K], where its fields are numbers and it has no stored rows

    @property
    def dim(self) -> int:
        """As the model sees it."""
        return self.spec.dim if self.projection is None else int(self.projection.shape[2])


Tables = Mapping[str, tuple[Section, ...]]  # by the name that `add_table` was given
Pooling = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # from a list's embeddings and its mask


def vector_columns(fields: Fields) -> tuple[str, ...]:
    """The field of each column of `Features.vectors`."""
    return tuple(name for name, length in fields.vectors.items() for _ in range(length))


class Features:
    """One batch. Where a method takes a `table`, it may be left out for the first table that was added."""

    def __init__(
        self, inputs: Mapping[str, tf.Tensor], fields: Fields, tables: Tables, id_arrays: Mapping[str, tuple[str, ...]]
    ) -> None:
        self._inputs, self._fields, self._tables, self._id_arrays = inputs, fields, tables, id_arrays
        self._rows = tf.shape(inputs["dense"])[0]

    @property
    def numbers(self) -> tf.Tensor:
        """The numeric fields, as the recipe scaled them: [B, D]."""
        return self._gated(self._inputs["dense"], self._fields.numeric)

    @property
    def vectors(self) -> tf.Tensor:
        """The float vectors side by side: [B, V]. One that a row lacks is zeros."""
        if not self._fields.vectors:
            return tf.zeros([self._rows, 0])
        return self._gated(self._inputs["vectors"], vector_columns(self._fields))

    @property
    def dense(self) -> tf.Tensor:
        """The numbers and then the vectors: [B, D + V]."""
        return tf.concat([self.numbers, self.vectors], 1) if self._fields.vectors else self.numbers

    def __getitem__(self, name: str) -> tf.Tensor:
        """A numeric field's value, [B, 1]; a vector, [B, its length]; or a categorical field's `embedding`, [B, K]."""
        if name in self._fields.vectors:
            start = vector_columns(self._fields).index(name)
            return self.vectors[:, start : start + self._fields.vectors[name]]
        if name in self._fields.numeric:
            return self.numbers[:, self._fields.numeric.index(name), None]
        return self.embedding(name)

    def embedding(self, name: str, table: str | None = None) -> tf.Tensor:
        """A categorical field's embedding: [B, K]. A list gives the mean of its items', or zeros if it is empty."""
        for section in self._sections(table):
            if section.ramps is not None and name in section.spec.fields:
                return self._stacked(section)[:, section.spec.fields.index(name)]
        section, array = self._find(name, table)
        values = self._pooled(section.spec, array)[:, self._id_arrays[array].index(name), None]
        return self._projected(self._gated(values, (name,)), section, name)[:, 0]

    def stacked(self, table: str | None = None) -> tf.Tensor:
        """The embedding of every field that shares the table: [B, F, K]."""
        sections = self._table(table)
        if len({section.dim for section in sections}) > 1:
            raise UsageError("Fields of different widths cannot be stacked. Add their table with `project=True`.")
        return tf.concat([*map(self._stacked, sections)], 1)

    def concatenated(self, table: str | None = None) -> tf.Tensor:
        """The same embeddings side by side: [B, F × K]."""
        sections = self._table(table)
        shapes = ([self._rows, len(section.spec.fields) * section.dim] for section in sections)
        return tf.concat([*map(tf.reshape, map(self._stacked, sections), shapes)], 1)

    def sequence(self, name: str, table: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """The embeddings of a list's items in order, [B, L, K], and a mask, [B, L], that is True where there is one.

        A list may be empty. Padding comes last and is zeros. L varies from batch to batch, so the result must not
        depend on it; like B, it is `None` while the model is traced.
        """
        if name not in self._fields.lists:
            raise UsageError(f"'{name}' is not a list. The lists are: {', '.join(self._fields.lists) or 'none'}.")
        section, array = self._find(name, table)
        index = self._inputs[f"{array}.index"]
        items = self._projected(self._inputs[f"{section.spec.name}:{array}"], section, name)
        mask = index >= 0
        values = tf.gather(tf.pad(items, [[1, 0], [0, 0]]), index + 1)
        if "gates" in self._inputs:
            counted = tf.cast(mask, tf.float32)[:, :, None]
            values = counted * self._toward_mean(values, self._gates((name,))[:, :, None], counted, (0, 1))
        return values, mask

    def pool(self, name: str, each: Pooling, shared: Pooling) -> tf.Tensor:
        """Pool a list by `each`, which takes what `sequence` gives.

        Where an export is sent one list for all rows, `shared` is called instead, with that one: [L, K] and [L].
        """
        section, array = self._find(name, None)
        if (mask := self._inputs.get(f"{array}.present")) is None:
            return each(*self.sequence(name))
        items = self._inputs[f"{section.spec.name}:{array}"]
        return tf.cond(
            tf.shape(mask)[0] == 1,
            lambda: shared(self._projected(items, section, name), mask[0]),
            lambda: each(*self.sequence(name)),
        )

    def _table(self, name: str | None) -> tuple[Section, ...]:
        if found := next((sections for own, sections in self._tables.items() if name in (None, own)), None):
            return found
        raise UsageError(f"The model has no table{f' {name!r}' if name else ''}. Call `add_table` in its `__init__`.")

    def _sections(self, table: str | None) -> Iterable[Section]:
        return self._table(table) if table else chain(*self._tables.values())

    def _find(self, name: str, table: str | None) -> tuple[Section, str]:
        """The first table that has the field, and the array that holds the field's ids."""
        for section in self._sections(table):
            for array in section.spec.inputs:
                if name in self._id_arrays[array]:
                    return section, array
        if name not in self._fields.names:
            raise UsageError(f"There is no field '{name}'. The fields are: {', '.join(self._fields.names)}.")
        raise UsageError(f"'{name}' is not in {f'table {table!r}' if table else 'any table'}. See `add_table`.")

    def _stacked(self, section: Section) -> tf.Tensor:
        spec = section.spec
        if section.ramps is not None:
            numbers = self._inputs["dense"]
            if spec.fields != self._fields.numeric:
                numbers = tf.gather(numbers, [*map(self._fields.numeric.index, spec.fields)], axis=1)
            ramps = knots.ramps(numbers, [self._fields.knots[name] for name in spec.fields], section.ramps.shape[1])
            return self._gated(tf.einsum("bfr,frk->bfk", ramps, section.ramps.value), spec.fields)
        if not spec.inputs:
            return tf.zeros([self._rows, 0, section.dim])
        values = self._gated(tf.concat([self._pooled(spec, array) for array in spec.inputs], 1), spec.fields)
        return values if section.projection is None else tf.einsum("bfw,fwk->bfk", values, section.projection.value)

    @staticmethod
    def _projected(values: tf.Tensor, section: Section, name: str) -> tf.Tensor:
        if section.projection is None:
            return values
        return values @ section.projection.value[section.spec.fields.index(name)]

    def _pooled(self, spec: TableSpec, array: str) -> tf.Tensor:
        """Give an array's embeddings as [B, its fields, K], with a list averaged over its items."""
        if (mean := f"{spec.name}:{array}.mean") in self._inputs:  # the export pools a list that all rows share once
            return self._inputs[mean][:, None]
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
