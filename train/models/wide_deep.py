"""Wide & Deep: a weight for each cross, plus hidden layers over the numbers and the other fields' vectors.

Where the recipe has no crosses, the wide side takes every categorical field.
Cheng et al., Wide & Deep Learning for Recommender Systems, 2016.
"""

import tensorflow as tf

from ctrmill.train.data.shape import Shape
from ctrmill.train.models.base import Mode, Tensors
from ctrmill.train.models.click import ClickModel
from ctrmill.train.models.layers import DeepSettings, Hidden, Linear


class WideDeep(ClickModel):
    SETTINGS = DeepSettings
    settings: DeepSettings

    def __init__(self, settings: DeepSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        crosses = shape.schema.crosses
        self.table("wide", 1, settings.spread, shape.kept(crosses) if crosses else None)
        self.table(
            "vectors", settings.width, settings.spread, tuple(name for name in self.categorical if name not in crosses)
        )
        self.deep = Hidden(self, "deep", self.flat_owners("vectors", settings.width), settings)
        self.last = Linear(self, "output", self.deep.outputs, 1, self.prior)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        deep = self.last(self.deep(self.flat(inputs, "vectors", self.settings.width), mode))
        return mode.note("logits", tf.reduce_sum(self.vectors(inputs, "wide", 1), 1) + deep)
