"""Logistic regression, and the factorisation machine that adds every pair's dot product to it."""

import keras
import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.dense import add_field_weight
from ctrmill.train.layers.features import Features
from ctrmill.train.layers.interaction import second_order
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import ClickSettings, ModelSettings


class LogisticRegression(Model):
    SETTINGS = ClickSettings

    def __init__(self, settings: ClickSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.add_table("linear", 1, init_range=0)
        self.numeric_linear = add_field_weight(self, "numeric.linear", [self.input_layout.dense_columns], "zeros")
        self.bias = add_field_weight(self, "output.bias", [1], keras.initializers.Constant(self.prior_logit))

    def call(self, features: Features) -> tf.Tensor:
        numbers = tf.reduce_sum(features.dense * self.numeric_linear.value, 1, keepdims=True)
        return numbers + tf.reduce_sum(features.stacked("linear"), 1) + self.bias.value


class FactorisationMachine(LogisticRegression):
    SETTINGS = ModelSettings

    def __init__(self, settings: ModelSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.add_table("vectors")
        uniform = keras.initializers.RandomUniform(-settings.init_range, settings.init_range)
        axes = self.input_layout.dense_columns, settings.embedding_dim
        self.numeric = add_field_weight(self, "numeric.vectors", axes, uniform)

    def call(self, features: Features) -> tf.Tensor:
        pairs = second_order(features.dense, self.numeric.value, features.concatenated("vectors"))
        return super().call(features) + tf.reduce_sum(pairs, 1, keepdims=True)
