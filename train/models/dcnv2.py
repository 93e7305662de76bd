"""DCNv2 in its parallel form: cross layers xₗ₊₁ = x₀ ⊙ (xₗ W + b) + xₗ beside hidden layers, joined in one unit.

Wang et al., DCN V2: Improved Deep & Cross Network, 2021.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers import context
from ctrmill.train.layers.dense import FieldDense, repeated
from ctrmill.train.layers.features import Features
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings


@dataclass(frozen=True, kw_only=True)
class DcnSettings(DeepSettings):
    cross_layers: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.cross_layers <= 64, "cross_layers", "from 1 to 64")


class DcnV2(Model):
    SETTINGS = DcnSettings
    settings: DcnSettings

    def __init__(self, settings: DcnSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        columns = fields.numeric + repeated(self.add_table("vectors"), settings.embedding_dim)
        self.deep = settings.mlp("deep", columns)
        self.crosses = [FieldDense(columns, columns, name=f"cross.{index}") for index in range(settings.cross_layers)]
        self.last = FieldDense(columns + self.deep.outputs, 1, self.prior_logit, "output")

    def call(self, features: Features) -> tf.Tensor:
        first = crossed = tf.concat([features.numbers, features.concatenated()], 1)
        for dense in self.crosses:
            product = tf.cast(dense([tf.cast(crossed, self.settings.product_type())]), tf.float32)
            crossed = context.note(f"{dense.name}.output", first * product + crossed)
        return self.last([crossed, self.deep([first])])
