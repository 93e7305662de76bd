"""Interactions between fields."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from ctrmill.train.layers import context
from ctrmill.train.layers.dense import FieldDense, Owners

MAX_PRODUCT_DIM = 16  # a sum by a product takes F × K² constants, in the graph of an export too


def _sum_of_fields(embeddings: tf.Tensor, dim: int) -> tf.Tensor:
    """Sum [B, F × K] over fields, to [B, K]. Until K is large, a product's gradient costs less than a sum's."""
    count = embeddings.shape[1] // dim
    if dim > MAX_PRODUCT_DIM:
        return tf.reduce_sum(tf.reshape(embeddings, [tf.shape(embeddings)[0], count, dim]), 1)
    return embeddings @ np.tile(np.eye(dim, dtype=np.float32), (count, 1))


def second_order(numbers: tf.Tensor, numeric: tf.Tensor, embeddings: tf.Tensor) -> tf.Tensor:
    """Σ over pairs of fields i < j of vᵢ ⊙ vⱼ, as ½((Σv)² − Σv²): [B, K]. Rendle, Factorization Machines, 2010.

    A numeric field's v is its number ([B, D]) times its row of `numeric` ([D, K]). The others' are side by side in
    `embeddings` ([B, F × K]).
    """
    dim = numeric.shape[1]
    sums = numbers @ numeric + _sum_of_fields(embeddings, dim)
    squares = _sum_of_fields(tf.square(embeddings), dim)
    return 0.5 * (tf.square(sums) - tf.square(numbers) @ tf.square(numeric) - squares)


def dot_products(embeddings: tf.Tensor) -> tf.Tensor:
    """vᵢ · vⱼ for each pair of fields, in the order of `itertools.combinations`: [B, F, K] to [B, F (F − 1) / 2]."""
    count = embeddings.shape[1]
    products = tf.reshape(tf.matmul(embeddings, embeddings, transpose_b=True), [-1, count * count])
    return tf.gather(products, np.flatnonzero(np.triu(np.ones((count, count)), 1)), axis=1)


class CrossNetwork(keras.layers.Layer):  # type: ignore[misc]
    """Layers of xₗ₊₁ = x₀ ⊙ (xₗ W + b) + xₗ. With a `rank`, W is the product of two matrices of that rank.

    Wang et al., DCN V2: Improved Deep & Cross Network, 2021.
    """

    def __init__(self, columns: Owners, layers: int, rank: int | None, product_type: Callable[[], str]) -> None:
        super().__init__(name="cross", autocast=False)
        self.factors = [
            [FieldDense(columns, rank, None, str(index)), FieldDense(("",) * rank, columns, name=f"{index}.up")]
            if rank
            else [FieldDense(columns, columns, name=str(index))]
            for index in range(layers)
        ]
        self.product_type, self.built = product_type, True

    def call(self, first: tf.Tensor) -> tf.Tensor:
        crossed = first
        for index, factors in enumerate(self.factors):
            product = tf.cast(crossed, self.product_type())
            for dense in factors:
                product = dense([product])
            crossed = context.note(f"cross.{index}.output", first * tf.cast(product, tf.float32) + crossed)
        return crossed


class BilinearFusion(keras.layers.Layer):  # type: ignore[misc]
    """Σₕ xₕᵀ Wₕ yₕ, where x and y are each cut into `heads` equal pieces: [B, `units`], with a W for each unit."""

    def __init__(self, first: int, second: int, heads: int, units: int = 1) -> None:
        super().__init__(name="fusion", autocast=False)
        start = keras.initializers.RandomNormal(0, (2 * heads / (first * second)) ** 0.5)
        self.kernel = self.add_weight((heads, first // heads, second // heads * units), start, name="kernel")
        self.built = True

    def call(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        kernels = tf.unstack(self.kernel.value)
        mapped = tf.concat(list(map(tf.matmul, tf.split(first, len(kernels), 1), kernels)), 1)
        by_unit = tf.reshape(mapped, [-1, second.shape[1], mapped.shape[1] // second.shape[1]])
        return tf.reduce_sum(by_unit * second[:, :, None], 1)
