"""DeepFM: first-order terms, second-order terms and hidden layers over the same vectors, joined in one output unit.

Guo et al., DeepFM: A Factorization-Machine based Neural Network for CTR Prediction, 2017.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.train.data.shape import Shape
from ctrmill.train.models.base import Mode, Tensors
from ctrmill.train.models.click import ClickModel, repeated
from ctrmill.train.models.layers import DeepSettings, Hidden, second_order


@dataclass(frozen=True, kw_only=True)
class DeepFmSettings(DeepSettings):
    first_order_dropout: float = 0.0
    second_order_dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("first_order_dropout", "second_order_dropout"):
            self.require(0 <= getattr(self, key) < 1, key, "at least 0 and below 1")


class DeepFm(ClickModel):
    SETTINGS = DeepFmSettings
    settings: DeepFmSettings

    def __init__(self, settings: DeepFmSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.table("vectors", settings.width, settings.spread)
        self.table("linear", 1, 0.0)
        self.numeric_vectors = self.parameter("numeric.vectors", (self.numeric, settings.width), spread=settings.spread)
        self.numeric_linear = self.parameter("numeric.linear", (self.numeric,), 0.0)
        self.deep = Hidden(self, "deep", repeated(shape.fields, settings.width), settings)
        # The output unit's kernel, in three pieces. FM terms start with the weight of 1 that they have in an FM.
        self.first = self.parameter("output.first_order", (shape.fields, 1), 1.0)
        self.second = self.parameter("output.second_order", (settings.width, 1), 1.0)
        self.last = self.parameter("output.kernel", (self.deep.outputs, 1))
        self.bias = self.parameter("output.bias", (1,), self.prior)

    def _fold(self, kernel: tf.Tensor) -> tf.Tensor:
        """(x v) W = x (v W), so a numeric field needs one input to the hidden layers, and not K."""
        count, width = self.numeric_vectors.shape
        numeric, others = tf.split(kernel, [count * width, kernel.shape[0] - count * width])
        scaled = self.numeric_vectors.value[:, :, None] * tf.reshape(numeric, [count, width, kernel.shape[1]])
        return tf.concat([tf.reduce_sum(scaled, 1), others], 0)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        settings, numbers = self.settings, self.numbers(inputs)
        vectors = self.side_by_side(inputs, "vectors", settings.width)
        first = tf.concat([numbers * self.numeric_linear.value, self.side_by_side(inputs, "linear", 1)], 1)
        first = mode.dropout(mode.note("first_order", first), settings.first_order_dropout)
        second = second_order(numbers, self.numeric_vectors.value, vectors)
        second = mode.dropout(mode.note("second_order", second), settings.second_order_dropout)
        deep = self.deep([numbers, vectors], mode, self._fold)
        logits = first @ self.first.value + second @ self.second.value + deep @ self.last.value + self.bias.value
        return mode.note("logits", logits)
