"""A model of your own, from stock Keras layers.

ctrmill fit DATASET --plugin examples/own_model.py --model example --set units=64 --out RUN
"""

from dataclasses import dataclass

import keras
import tensorflow as tf

from ctrmill.models import Features, Fields, Model, ModelSettings, register


@dataclass(frozen=True, kw_only=True)
class ExampleSettings(ModelSettings):
    units: int = 32
    dropout: float = 0.1


@register("example")
class Example(Model):
    SETTINGS = ExampleSettings

    def __init__(self, settings: ExampleSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.add_table()  # embeddings for every categorical field
        self.hidden = keras.layers.Dense(settings.units, use_bias=False)  # batch normalisation has its own
        self.norm = keras.layers.BatchNormalization(momentum=0.9)
        self.dropout = keras.layers.Dropout(settings.dropout)
        self.head = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(self.prior_logit))

    def call(self, features: Features) -> tf.Tensor:
        inputs = tf.concat([features.dense, features.concatenated()], axis=1)  # [B, D + V + F × K]
        return self.head(self.dropout(tf.nn.relu(self.norm(self.hidden(inputs)))))  # logits, [B, 1]
