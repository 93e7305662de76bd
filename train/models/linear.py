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
        columns, count = self.input_layout.dense_columns, self.logits_count
        self.add_table("linear", count, init_range=0)
        self.numeric_linear = add_field_weight(
            self, "numeric.linear", [columns, count] if count > 1 else [columns], "zeros"
        )
        self.bias = add_field_weight(self, "output.bias", [count], keras.initializers.Constant(self.prior_logits))

    def call(self, features: Features) -> tf.Tensor:
        weights = tf.reshape(self.numeric_linear.value, [len(self.input_layout.dense_columns), self.bias.shape[0]])
        numbers = tf.reduce_sum(features.dense[:, :, None] * weights, 1)
        return numbers + tf.reduce_sum(features.stacked("linear"), 1) + self.bias.value


class FactorisationMachine(LogisticRegression):
    """For a label of several classes, each class weighs the K terms of a dot product by weights of its own."""

    SETTINGS = ModelSettings

    def __init__(self, settings: ModelSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.add_table("vectors")
        uniform = keras.initializers.RandomUniform(-settings.init_range, settings.init_range)
        dim, count = settings.embedding_dim, self.logits_count
        self.numeric = add_field_weight(self, "numeric.vectors", [self.input_layout.dense_columns, dim], uniform)
        self.by_class = add_field_weight(self, "output.pairs", [dim, count], "glorot_uniform") if count > 1 else None

    def call(self, features: Features) -> tf.Tensor:
        pairs = second_order(features.dense, self.numeric.value, features.concatenated("vectors"))
        summed = tf.reduce_sum(pairs, 1, keepdims=True) if self.by_class is None else pairs @ self.by_class.value
        return super().call(features) + summed
