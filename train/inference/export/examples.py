"""Reads serialised `tf.train.Example`s, whose features may be of any kind that suits their columns.

`tf.io.parse_example` wants one kind for each feature, and fails a whole batch for an id that is sent as an integer. So
the messages are taken apart level by level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import tensorflow as tf
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from ctrmill.formats.features.recipe import Recipe
from ctrmill.train.inference.export.inputs import PackedColumns, Raw, columns, of_kind, read_numbers

_TYPES = {
    tf.string: FieldDescriptorProto.TYPE_BYTES,
    tf.float32: FieldDescriptorProto.TYPE_FLOAT,
    tf.int64: FieldDescriptorProto.TYPE_INT64,
}


@cache
def _descriptors() -> bytes:
    """Define for each type a message with repeated fields 1 to 3, which can decode any level of an Example."""
    found = FileDescriptorSet()
    file = found.file.add(name="levels.proto")
    for dtype, code in _TYPES.items():
        message = file.message_type.add(name=f"Of_{dtype.name}")
        for number in (1, 2, 3):
            message.field.add(name=f"f{number}", number=number, type=code, label=FieldDescriptorProto.LABEL_REPEATED)
    return b"bytes://" + bytes(found.SerializeToString())


def _fields(messages: tf.Tensor, count: int, dtype: tf.DType = tf.string) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Decode the first `count` fields: how often each message has them, [messages, count], and their padded values."""
    names = [f"f{number + 1}" for number in range(count)]
    padded = tf.concat([messages, [""]], 0)  # the op refuses a batch of none
    sizes, values = tf.io.decode_proto(padded, f"Of_{dtype.name}", names, [dtype] * count, _descriptors())
    return tf.cast(sizes[:-1], tf.int64), [each[:-1] for each in values]


def _features(examples: tf.Tensor, names: tf.lookup.experimental.MutableHashTable, count: int) -> tf.Tensor:
    """Find each column's serialised `Feature` in each Example: [columns, B], and empty where it is absent."""
    merged = tf.strings.reduce_join(_fields(examples, 1)[1][0], 1)  # Examples that were joined end to end are one
    sizes, (entries,) = _fields(merged, 1)
    present = tf.where(tf.sequence_mask(sizes[:, 0], tf.shape(entries)[1]))
    _, (keys, features) = _fields(tf.gather_nd(entries, present), 2)
    column, rows = tf.ensure_shape(names.lookup(keys[:, 0]), [None]), tf.size(examples, tf.int64)
    cell = tf.where(column < 0, column, column * rows + present[:, 0])
    last = tf.math.unsorted_segment_max(tf.range(tf.size(cell, tf.int64)), cell, count * rows)
    return tf.reshape(tf.gather(tf.concat([[""], features[:, 0]], 0), tf.maximum(last, -1) + 1), [count, rows])


def candidates(lists: tf.Tensor) -> tf.RaggedTensor:
    """Turn serialised `ExampleListWithContext`s into Examples, [requests, candidates]. A candidate's value wins."""
    sizes, (examples, contexts) = _fields(lists, 2)
    return tf.RaggedTensor.from_tensor(tf.strings.reduce_join(contexts, 1, keepdims=True) + examples, sizes[:, 0])


@dataclass(frozen=True)
class _FeatureValues:
    """Some features' values, by kind: each is [features, the most that one holds]."""

    texts: tf.Tensor
    floats: tf.Tensor
    integers: tf.Tensor
    counts: tf.Tensor  # [features, 3]

    @staticmethod
    def of(features: tf.Tensor) -> "_FeatureValues":
        lists = _fields(tf.reshape(features, [-1]), 3)[1]
        found = [_fields(each[:, 0], 1, dtype) for each, dtype in zip(lists, _TYPES, strict=True)]
        width = tf.reduce_max([tf.shape(values)[1] for _, (values,) in found])
        padded = [
            tf.pad(values, [[0, 0], [0, width - tf.shape(values)[1]]], constant_values=tf.zeros([], values.dtype))
            for _, (values,) in found
        ]
        return _FeatureValues(*padded, tf.concat([sizes for sizes, _ in found], 1))  # type: ignore[call-arg]

    @property
    def sizes(self) -> tf.Tensor:
        return tf.reduce_sum(self.counts, 1)

    def as_text(self) -> tf.Tensor:
        """Spell the values as a log would. A float that is not whole fails the request, as its digits are not known."""
        whole = tf.cast(self.floats, tf.int64)
        exact = tf.reduce_all((tf.cast(whole, tf.float32) == self.floats) & (tf.abs(self.floats) <= 2**24))
        with tf.control_dependencies([tf.Assert(exact, ["Send a category as bytes or as a whole number."])]):
            numeric = tf.where(tf.reduce_sum(self.counts[:, 1:], 1) > 0)
        spelled = tf.strings.as_string(tf.gather_nd(self.integers + whole, numeric))
        return tf.tensor_scatter_nd_update(self.texts, numeric, spelled)

    def as_numbers(self) -> tf.Tensor:
        """Give each feature's first value as a float64, or NaN if it has none."""
        spelled = tf.where(self.counts[:, 0] > 0)
        numbers = _widened(self.floats[:, 0]) + tf.cast(self.integers[:, 0], tf.float64)
        numbers = tf.tensor_scatter_nd_update(numbers, spelled, read_numbers(tf.gather_nd(self.texts[:, 0], spelled)))
        return tf.where(self.sizes > 0, numbers, np.float64("nan"))

    def sized(self, size: int, rule: str) -> "_FeatureValues":
        """Fail the request with the message `rule`, unless each feature has `size` values or none."""
        fits = tf.reduce_all((self.sizes == size) | (self.sizes == 0))
        with tf.control_dependencies([tf.Assert(fits, [rule])]):
            return _FeatureValues(*map(tf.identity, (self.texts, self.floats, self.integers, self.counts)))


def _widened(numbers: tf.Tensor) -> tf.Tensor:
    """Widen float32 by its shortest decimal, as logs spell it: 0.7 must not fall below a bucket's edge at 0.7."""
    places = tf.where(tf.math.is_finite(numbers) & (numbers != tf.floor(numbers)))
    fractions = tf.gather_nd(numbers, places)
    wide = tf.cast(fractions, tf.float64)
    for digits in (9, 8, 7, 6):
        decimal = tf.strings.to_number(tf.strings.as_string(fractions, precision=digits, shortest=True), tf.float64)
        wide = tf.where(tf.cast(decimal, tf.float32) == fractions, decimal, wide)
    return tf.tensor_scatter_nd_update(tf.cast(numbers, tf.float64), places, wide)


class ExampleReader:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._places = recipe, {name: at for at, name in enumerate(columns(recipe))}
        self.names = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        self.names.insert(list(self._places), np.arange(len(self._places)))

    def read(self, examples: tf.Tensor) -> Raw:
        recipe, rows = self._recipe, tf.size(examples, tf.int64)
        features = _features(examples, self.names, len(self._places))

        def values(names: Sequence[str]) -> _FeatureValues:
            return _FeatureValues.of(tf.gather(features, np.array([self._places[name] for name in names], np.int64)))

        def listed(found: _FeatureValues) -> tf.RaggedTensor:
            return tf.RaggedTensor.from_tensor(found.as_text(), found.sizes)

        def vector(name: str, length: int) -> tf.Tensor:
            found = values([name]).sized(length, f"'{name}' must hold {length} numbers, or none.")
            with tf.control_dependencies([tf.Assert(tf.reduce_all(found.counts[:, 0] == 0), [f"'{name}' is text."])]):
                floats = found.floats + tf.cast(found.integers, tf.float32)
            return tf.ensure_shape(tf.pad(floats, [[0, 0], [0, length - tf.shape(floats)[1]]]), [None, length])

        numbers, texts = of_kind(recipe, "number"), of_kind(recipe, "text")
        single = "A number, a category or a time must hold one value, or none."
        return Raw(
            rows,
            PackedColumns(numbers, values(numbers).sized(1, single).as_numbers(), tf.fill([len(numbers)], rows)),
            PackedColumns(texts, values(texts).sized(1, single).as_text()[:, 0], tf.fill([len(texts)], rows)),
            {name: listed(values([name])) for name in of_kind(recipe, "list")},
            {name: vector(name, length) for name, length in recipe.schema.vectors},
        )
