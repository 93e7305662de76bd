"""DCNv2 in its parallel form: cross layers xₗ₊₁ = x₀ ⊙ (xₗ W + b) + xₗ beside hidden layers, joined in one unit.

Wang et al., DCN V2: Improved Deep & Cross Network, 2021.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.train.data.shape import Shape
from ctrmill.train.models.base import Mode, Tensors
from ctrmill.train.models.click import ClickModel
from ctrmill.train.models.layers import DeepSettings, Hidden, Linear


@dataclass(frozen=True, kw_only=True)
class DcnSettings(DeepSettings):
    cross_layers: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.cross_layers <= 64, "cross_layers", "from 1 to 64")


class DcnV2(ClickModel):
    SETTINGS = DcnSettings
    settings: DcnSettings

    def __init__(self, settings: DcnSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.table("vectors", settings.width, settings.spread)
        columns = self.flat_owners("vectors", settings.width)
        self.deep = Hidden(self, "deep", columns, settings)
        self.crosses = [Linear(self, f"cross.{index}", columns, columns) for index in range(settings.cross_layers)]
        self.last = Linear(self, "output", columns + self.deep.outputs, 1, self.prior)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        first = crossed = tf.concat(self.flat(inputs, "vectors", self.settings.width), 1)
        for index, linear in enumerate(self.crosses):
            product = tf.cast(linear(tf.cast(crossed, self.settings.precision)), tf.float32)
            crossed = mode.note(f"cross.{index}.output", first * product + crossed)
        return mode.note("logits", self.last(crossed, self.deep([first], mode)))
