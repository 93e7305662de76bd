"""DeepFM: first-order terms, second-order terms and hidden layers over the same embeddings, joined in one output unit.

Guo et al., DeepFM: A Factorization-Machine based Neural Network for CTR Prediction, 2017.
"""

from dataclasses import dataclass

import keras
import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers import context
from ctrmill.train.layers.dense import add_field_weight, repeated
from ctrmill.train.layers.features import Features
from ctrmill.train.layers.interaction import second_order
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings
from ctrmill.train.settings import Chance


@dataclass(frozen=True, kw_only=True)
class DeepFmSettings(DeepSettings):
    first_order_dropout: Chance = 0.0  # on the FM's first-order terms
    second_order_dropout: Chance = 0.0  # on its second-order terms


class DeepFm(Model):
    SETTINGS = DeepFmSettings

    def __init__(self, settings: DeepFmSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        dim = settings.embedding_dim
        uniform = keras.initializers.RandomUniform(-settings.init_range, settings.init_range)
        dense, embedded = self.input_layout.dense_columns, self.add_table("vectors")
        first_order = dense + self.add_table("linear", 1, init_range=0)
        self.numeric = add_field_weight(self, "numeric.vectors", [dense, dim], uniform)
        self.numeric_linear = add_field_weight(self, "numeric.linear", [dense], "zeros")
        self.first_dropout = keras.layers.Dropout(settings.first_order_dropout)
        self.second_dropout = keras.layers.Dropout(settings.second_order_dropout)
        vectors = dense[len(fields.numeric) :]  # go to the hidden layers as they are
        self.deep = settings.mlp("deep", repeated(fields.numeric, dim) + vectors + repeated(embedded, dim))
        # The output unit's kernel, in three pieces. FM terms start with the weight of 1 that they have in an FM.
        # A term that is the same for all classes would cancel out, so for several, those weights start at random.
        count = self.logits_count
        start = "ones" if count == 1 else keras.initializers.RandomNormal(0, 1)
        self.first = add_field_weight(self, "output.first_order", [first_order, count], start)
        self.second = add_field_weight(self, "output.second_order", [dim, count], start)
        self.last = add_field_weight(self, "output.kernel", [self.deep.outputs, count], "glorot_uniform")
        self.bias = add_field_weight(self, "output.bias", [count], keras.initializers.Constant(self.prior_logits))

    def _fold(self, kernel: tf.Tensor) -> tf.Tensor:
        """Multiply the numbers' vectors into the first kernel: (x v) W = x (v W), so a number is one input, not K."""
        count, dim = len(self.fields.numeric), self.numeric.shape[1]
        numeric, others = tf.split(kernel, [count * dim, kernel.shape[0] - count * dim])
        scaled = self.numeric.value[:count, :, None] * tf.reshape(numeric, [count, dim, kernel.shape[1]])
        return tf.concat([tf.reduce_sum(scaled, 1), others], 0)

    def call(self, features: Features) -> tf.Tensor:
        numbers, embeddings = features.dense, features.concatenated("vectors")
        first = tf.concat([numbers * self.numeric_linear.value, features.concatenated("linear")], 1)
        first = self.first_dropout(context.note("first_order", first))
        second = second_order(numbers, self.numeric.value, embeddings)
        second = self.second_dropout(context.note("second_order", second))
        deep = self.deep([numbers, embeddings], fold=self._fold)
        return first @ self.first.value + second @ self.second.value + deep @ self.last.value + self.bias.value
