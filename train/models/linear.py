"""Logistic regression, and the factorisation machine that adds every pair's dot product to it."""

import tensorflow as tf

from ctrmill.train.data.shape import Shape
from ctrmill.train.models.base import Mode, Tensors
from ctrmill.train.models.click import ClickModel, ClickSettings
from ctrmill.train.models.layers import VectorSettings, second_order


class LogisticRegression(ClickModel):
    SETTINGS = ClickSettings

    def __init__(self, settings: ClickSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.table("linear", 1, 0.0)
        self.numeric_linear = self.parameter("numeric.linear", (self.numeric,), 0.0)
        self.bias = self.parameter("output.bias", (1,), self.prior)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        numbers = tf.reduce_sum(self.numbers(inputs) * self.numeric_linear.value, 1, keepdims=True)
        return mode.note("logits", numbers + tf.reduce_sum(self.vectors(inputs, "linear", 1), 1) + self.bias.value)


class FactorisationMachine(LogisticRegression):
    SETTINGS = VectorSettings
    settings: VectorSettings

    def __init__(self, settings: VectorSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.table("vectors", settings.width, settings.spread)
        self.numeric_vectors = self.parameter("numeric.vectors", (self.numeric, settings.width), spread=settings.spread)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        vectors = self.side_by_side(inputs, "vectors", self.settings.width)
        pairs = second_order(self.numbers(inputs), self.numeric_vectors.value, vectors)
        return mode.note("logits", super().call(inputs, mode) + tf.reduce_sum(pairs, 1, keepdims=True))
