"""DeepFM: first-order terms, second-order terms and hidden layers over the same vectors, joined in one output unit.

Guo et al., DeepFM: A Factorization-Machine based Neural Network for CTR Prediction, 2017.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.train.models.base import Mode, Tensors
from ctrmill.train.models.click import ClickModel, repeated
from ctrmill.train.models.layers import DeepSettings, Hidden, second_order
from ctrmill.train.shape import Shape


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

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        settings, numbers = self.settings, self.numbers(inputs)
        first = tf.concat([numbers * self.numeric_linear.value, tf.squeeze(self.vectors(inputs, "linear", 1), 2)], 1)
        scaled = numbers[:, :, None] * self.numeric_vectors.value
        vectors = tf.concat([scaled, self.vectors(inputs, "vectors", settings.width)], 1)
        first = mode.dropout(mode.note("first_order", first), settings.first_order_dropout)
        second = mode.dropout(mode.note("second_order", second_order(vectors)), settings.second_order_dropout)
        deep = self.deep(tf.reshape(vectors, [-1, len(self.shape.fields) * settings.width]), mode)
        return mode.note(
            "logits", first @ self.first.value + second @ self.second.value + deep @ self.last.value + self.bias.value
        )
