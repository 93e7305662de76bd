"""Interactions between fields."""

import numpy as np
import tensorflow as tf


def second_order(numbers: tf.Tensor, numeric: tf.Tensor, embeddings: tf.Tensor) -> tf.Tensor:
    """Σ over pairs of fields i < j of vᵢ ⊙ vⱼ, as ½((Σv)² − Σv²): [B, K]. Rendle, Factorization Machines, 2010.

    A numeric field's v is its number ([B, D]) times its row of `numeric` ([D, K]). The others' are side by side in
    `embeddings` ([B, F × K]). The sums are matrix products, whose gradients cost far less than those of a reduction.
    """
    dim = numeric.shape[1]
    adder = np.tile(np.eye(dim, dtype=np.float32), (embeddings.shape[1] // dim, 1))
    sums = numbers @ numeric + embeddings @ adder
    return 0.5 * (tf.square(sums) - tf.square(numbers) @ tf.square(numeric) - tf.square(embeddings) @ adder)
