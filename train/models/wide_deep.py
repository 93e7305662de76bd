"""Wide & Deep: a weight for each cross, plus hidden layers over the numbers and the other fields' embeddings.

Where the recipe has no crosses, the wide side takes every categorical field.
Cheng et al., Wide & Deep Learning for Recommender Systems, 2016.
"""

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.features import Features
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings


class WideDeep(Model):
    SETTINGS = DeepSettings

    def __init__(self, settings: DeepSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        crosses = fields.schema.crosses
        self.add_table("wide", self.logits_count, fields.kept(crosses) if crosses else None)
        deep = self.add_inputs([name for name in fields.embedded if name not in crosses])
        self.deep = settings.mlp("deep", deep)
        self.last = self.logits_layer(self.deep.outputs)

    def call(self, features: Features) -> tf.Tensor:
        deep = self.deep([features.dense, features.concatenated("vectors")])
        return tf.reduce_sum(features.stacked("wide"), 1) + self.last([deep])
