"""DCNv2 in its parallel form: cross layers xₗ₊₁ = x₀ ⊙ (xₗ W + b) + xₗ beside hidden layers, joined in one unit.

Wang et al., DCN V2: Improved Deep & Cross Network, 2021.
"""

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.features import Features
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import CrossSettings


class DcnV2(Model):
    SETTINGS = CrossSettings

    def __init__(self, settings: CrossSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        columns = self.add_inputs()
        self.deep = settings.mlp("deep", columns)
        self.cross = settings.cross_network(columns)
        self.last = self.logits_layer(columns + self.deep.outputs)

    def call(self, features: Features) -> tf.Tensor:
        inputs = tf.concat([features.dense, features.concatenated()], 1)
        return self.last([self.cross(inputs), self.deep([inputs])])
