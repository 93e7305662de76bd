"""A transformer over a history, in which each item sees only itself and those before it.

Each block is x + attention(norm(x)), and then x + MLP(norm(x)). Order enters as a learned bias on the attention, by how
far back an item lies. So a history may have any length, and several may lie end to end in one row.

Kang and McAuley, Self-Attentive Sequential Recommendation, 2018. The bias is that of Raffel et al., T5, 2020.
"""

from functools import partial

import keras
import numpy as np
import tensorflow as tf

from ctrmill.train.layers import context

# The least distance of each bucket. Near items have one each, and far ones share them.
DISTANCES = np.unique(np.r_[0, np.geomspace(1, 512, 22).round()]).astype(np.int32)


def within_history(logits: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
    """Turn logits [B or 1, H, L, L] into weights over each place and the earlier ones with the same owner, [B, L]."""
    steps = tf.range(tf.shape(owners)[1])
    visible = tf.logical_and(owners[:, :, None] == owners[:, None], steps[:, None] >= steps)
    return tf.nn.softmax(logits + tf.where(visible, 0.0, -1e9)[:, None])


def by_distance(biases: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Spread each head's bias for each of the `DISTANCES`, [H, buckets], over pairs of places: [1, H, L, L]."""
    steps = tf.range(length)
    distances = (steps[:, None] - steps)[:, :, None]
    inside = tf.logical_and(distances >= DISTANCES, distances < np.append(DISTANCES[1:], 2**31 - 1).astype(np.int32))
    return tf.einsum("qkb,hb->hqk", tf.cast(inside, tf.float32), biases)[None]


def recency(layer: keras.layers.Layer, powers: list[float]) -> keras.Variable:
    """Add biases for `by_distance` to a layer. Each head starts with weights of (1 + distance) ** -power."""
    start = -np.outer(powers, np.log1p(DISTANCES)).astype(np.float32)
    return layer.add_weight(shape=start.shape, initializer=lambda *_, **__: tf.constant(start), name="recency")


def dense(inputs: int, units: int, name: str) -> keras.layers.Dense:
    """Make a dense layer whose weights exist at once."""
    layer = keras.layers.Dense(units, name=name)
    layer.build((None, inputs))
    return layer


def norm(dim: int, name: str) -> keras.layers.LayerNormalization:
    """Make a layer normalisation whose weights exist at once."""
    layer = keras.layers.LayerNormalization(epsilon=1e-4, name=name)
    layer.build((None, None, dim))
    return layer


def each_place(layer: keras.layers.Dense, values: tf.Tensor) -> tf.Tensor:
    """Apply a dense layer to the last axis, as one matrix product."""
    found = layer(tf.reshape(values, [-1, layer.kernel.shape[0]]))
    return tf.reshape(found, [*tf.unstack(tf.shape(values))[:-1], layer.units])


class _TransformerBlock(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, dim: int, heads: int, dropout: float, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.attention_norm, self.mlp_norm = norm(dim, "attention_norm"), norm(dim, "mlp_norm")
        self.projections, self.mix = dense(dim, 3 * dim, "projections"), dense(dim, dim, "mix")
        self.hidden, self.last = dense(dim, 2 * dim, "hidden"), dense(2 * dim, dim, "last")
        self.recency, self.dropout = recency(self, np.linspace(1, 0.5, heads).tolist()), keras.layers.Dropout(dropout)
        self.heads, self.width, self.built = heads, dim // heads, True

    def call(self, values: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        rows, length = tf.unstack(tf.shape(owners))
        dropped = partial(self.dropout, training=context.current().training)
        mixed = each_place(self.projections, self.attention_norm(values))
        by_head = tf.transpose(tf.reshape(mixed, [rows, length, 3, self.heads, self.width]), [2, 0, 3, 1, 4])
        queries, keys, contents = tf.unstack(by_head)
        logits = tf.matmul(queries * self.width**-0.5, keys, transpose_b=True) + by_distance(self.recency.value, length)
        attended = tf.transpose(within_history(logits, owners) @ contents, [0, 2, 1, 3])
        values += dropped(each_place(self.mix, tf.reshape(attended, [rows, length, self.heads * self.width])))
        return values + dropped(each_place(self.last, tf.nn.relu(each_place(self.hidden, self.mlp_norm(values)))))


class Transformer(keras.layers.Layer):  # type: ignore[misc]
    """Sums up a history in one vector of width `dim`, which must be a multiple of `heads`."""

    def __init__(
        self, dim: int, blocks: int = 1, heads: int = 2, dropout: float = 0.0, name: str = "transformer"
    ) -> None:
        super().__init__(name=name, autocast=False)
        if dim % heads:
            raise ValueError(f"a transformer's width must be a multiple of its heads, and {dim} is not one of {heads}")
        self.first_norm, self.last_norm = norm(dim, "first_norm"), norm(dim, "last_norm")
        self.blocks = [_TransformerBlock(dim, heads, dropout, str(index)) for index in range(blocks)]
        self.dropout, self.built = keras.layers.Dropout(dropout), True

    def call(self, items: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """From what `Features.sequence` gives, [B, L, K] and [B, L], to the output at the last item: [B, K].

        An empty history gives zeros.
        """
        marks = tf.cast(present, tf.float32)
        last = marks - tf.pad(marks[:, 1:], [[0, 0], [0, 1]])
        return tf.reduce_sum(self.each_item(items, present) * last[:, :, None], 1)

    def each_item(self, items: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        """The output at every item, [B, L, K]. Places with equal `owners`, [B, L], are one history."""
        values = self.dropout(self.first_norm(items), training=context.current().training)
        for block in self.blocks:
            values = block(values, owners)
        return self.last_norm(values)
