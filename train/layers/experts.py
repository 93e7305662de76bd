"""The gate of a mixture of experts."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from ctrmill.train.layers import context
from ctrmill.train.layers.dense import FieldDense, Owners


class ExpertGate(keras.layers.Layer):  # type: ignore[misc]
    """Σᵢ softmax(x W)ᵢ fᵢ: a mix of some experts' outputs fᵢ, whose shares follow from the input x."""

    def __init__(self, inputs: Owners, experts: int, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.shares, self.built = FieldDense(inputs, experts, None, "shares"), True

    def call(self, pieces: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Mix the experts' `outputs`, each [B, U], by shares from x, which is `pieces` side by side."""
        shares = context.note(f"{self.name}.shares", tf.nn.softmax(self.shares(pieces)))
        return tf.add_n(list(map(tf.multiply, tf.split(shares, len(outputs), 1), outputs)))
