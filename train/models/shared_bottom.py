"""A shared bottom: all tasks read the same hidden layers f, each through its own head. yₖ = headₖ(f(x)).

Caruana, Multitask Learning, 1997.
"""

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.features import Features
from ctrmill.train.models.multitask import MultiTaskModel, MultiTaskSettings


class SharedBottom(MultiTaskModel):
    SETTINGS = MultiTaskSettings

    def __init__(self, settings: MultiTaskSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.bottom = settings.mlp("bottom", self.add_inputs())

    def call(self, features: Features) -> tf.Tensor:
        return self.apply_heads([self.bottom([features.dense, features.concatenated()])] * len(self.tasks))
