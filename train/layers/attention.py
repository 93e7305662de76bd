"""Attention of one embedding over the items of a list."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from ctrmill.train.layers.dense import FieldDense

FIRST_WEIGHT = 0.3  # of every item. Near 0, the items' embeddings would get almost no gradient at the start
PIECES = 4  # of a request's rows, so that their hidden values stay in the processor's cache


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
        """Pool items [B, L, K] with the mask [B, L], for candidates [B, K]. Gives [B, K]."""
        shape, first = tf.shape(present), self.hidden[0]
        values = first([tf.reshape(each, [-1, items.shape[2]]) for each in (items, items * candidate[:, None])])
        values = tf.reshape(values, [shape[0], shape[1], first.units]) + self.query([candidate])[:, None]
        weights = self._masked(tf.reshape(self._outputs(tf.nn.relu(values)), shape), present)
        return tf.matmul(weights[:, None], items)[:, 0]

    def over_one_list(self, candidate: tf.Tensor, items: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """Like `call`, but faster, where all rows share the items [L, K] and the mask [L].

        The first layer is linear in q: [eⱼ, q ⊙ eⱼ, q] W = eⱼ W₁ + q (diag(eⱼ) W₂ + W₃). So it is one product of
        [B, K] by [K, L × U], and no array of [B, L, K] is made.
        """
        first, rows = self.hidden[0], tf.shape(candidate)[0]
        of_items, of_products = tf.split(first.kernel.value, 2)
        kernel = tf.transpose(items)[:, :, None] * of_products[:, None] + self.query.kernel.value[:, None]
        kernel, bias = tf.reshape(kernel, [items.shape[1], -1]), tf.reshape(items @ of_items + first.bias.value, [-1])
        pieces = tf.split(candidate, (rows + tf.range(PIECES)) // PIECES, num=PIECES)
        outputs = tf.concat([self._outputs(tf.nn.relu(tf.nn.bias_add(each @ kernel, bias))) for each in pieces], 0)
        return self._masked(tf.reshape(outputs, [rows, tf.shape(items)[0]]), present[None]) @ items

    def _outputs(self, values: tf.Tensor) -> tf.Tensor:
        """Apply the layers after the first to its outputs. Gives [B × L, 1]."""
        values = tf.reshape(values, [-1, self.hidden[0].units])
        for dense in self.hidden[1:]:
            values = tf.nn.relu(dense([values]))
        return self.last([values])

    def _masked(self, weights: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        if self.softmax:
            weights = tf.nn.softmax(tf.where(present, weights, tf.float32.min))
        return tf.where(present, weights, 0.0)
