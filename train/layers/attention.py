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
        shape, first = tf.shape(present), self.hidden[0]
        values = first([tf.reshape(each, [-1, items.shape[2]]) for each in (items, items * candidate[:, None])])
        values = tf.reshape(values, [shape[0], shape[1], first.units]) + self.query([candidate])[:, None]
        return tf.matmul(self._weights(tf.nn.relu(values), shape, present)[:, None], items)[:, 0]

    def over_one_list(self, candidate: tf.Tensor, items: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """`call`, where all rows share the items [L, K] and the mask [L].

        The first layer is linear in q: [eⱼ, q ⊙ eⱼ, q] W = eⱼ W₁ + q (diag(eⱼ) W₂ + W₃). So it is one product of
        [B, K] by [K, L × U], and no array of [B, L, K] is made.
        """
        first, shape = self.hidden[0], tf.stack([tf.shape(candidate)[0], tf.shape(items)[0]])
        of_items, of_products = tf.split(first.kernel.value, 2)
        kernel = tf.transpose(items)[:, :, None] * of_products[:, None] + self.query.kernel.value[:, None]
        bias = tf.reshape(items @ of_items + first.bias.value, [-1])
        values = tf.nn.relu(tf.nn.bias_add(candidate @ tf.reshape(kernel, [items.shape[1], -1]), bias))
        return self._weights(values, shape, present[None]) @ items

    def _weights(self, values: tf.Tensor, shape: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """From the first layer's outputs to the aⱼ, whose `shape` is [B, L]."""
        values = tf.reshape(values, [-1, self.hidden[0].units])
        for dense in self.hidden[1:]:
            values = tf.nn.relu(dense([values]))
        weights = tf.reshape(self.last([values]), shape)
        if self.softmax:
            weights = tf.nn.softmax(tf.where(present, weights, tf.float32.min))
        return tf.where(present, weights, 0.0)
