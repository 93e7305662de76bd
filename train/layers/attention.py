"""Attention of one embedding over the items of a list."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from ctrmill.train.layers.dense import FieldDense

FIRST_WEIGHT = 0.3  # of every item. Near 0, the items' embeddings would get almost no gradient at the start


class TargetAttention(keras.layers.Layer):  # type: ignore[misc]
    """Σⱼ aⱼ eⱼ over a list's items eⱼ, where aⱼ is a small network's output for [eⱼ, q ⊙ eⱼ, q], and q the candidate.

    With `softmax`, the aⱼ of a list sum to 1. Padding has no part in it, and an empty list gives zeros.
    """

    def __init__(self, dim: int, units: Sequence[int], softmax: bool, name: str) -> None:
        super().__init__(name=name, autocast=False)
        sizes = (2 * dim, *units)
        self.hidden = [FieldDense(("",) * sizes[index], size, name=str(index)) for index, size in enumerate(units)]
        self.query = FieldDense(("",) * dim, units[0], None, "query")  # the first layer's part that a row's items share
        self.last = FieldDense(("",) * units[-1], 1, None if softmax else FIRST_WEIGHT, "output")
        self.softmax, self.built = softmax, True

    def call(self, candidate: tf.Tensor, items: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """From [B, K], [B, L, K] and the mask [B, L], to [B, K]."""
        shape, (first, *others) = tf.shape(present), self.hidden
        values = first([tf.reshape(each, [-1, items.shape[2]]) for each in (items, items * candidate[:, None])])
        values = tf.reshape(values, [shape[0], shape[1], first.units]) + self.query([candidate])[:, None]
        values = tf.nn.relu(tf.reshape(values, [-1, first.units]))
        for dense in others:
            values = tf.nn.relu(dense([values]))
        weights = tf.reshape(self.last([values]), shape)
        if self.softmax:
            weights = tf.nn.softmax(tf.where(present, weights, tf.float32.min))
        return tf.matmul(tf.where(present, weights, 0.0)[:, None], items)[:, 0]
