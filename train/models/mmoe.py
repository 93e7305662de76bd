"""MMoE: tasks share the experts fᵢ, and each mixes them by a gate of its own. yₖ = headₖ(Σᵢ softmax(x Wₖ)ᵢ fᵢ(x)).

Ma et al., Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts, 2018.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.experts import ExpertGate
from ctrmill.train.layers.features import Features
from ctrmill.train.models.multitask import MultiTaskModel, MultiTaskSettings
from ctrmill.train.models.settings import Layers


@dataclass(frozen=True, kw_only=True)
class MmoeSettings(MultiTaskSettings):
    experts: Layers = 4  # how many the tasks share


class Mmoe(MultiTaskModel):
    SETTINGS = MmoeSettings

    def __init__(self, settings: MmoeSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        columns = self.add_inputs()
        self.experts = [settings.mlp(f"expert.{index}", columns) for index in range(settings.experts)]
        self.gates = [ExpertGate(columns, settings.experts, f"gate.{name}") for name in self.layer_names]

    def call(self, features: Features) -> tf.Tensor:
        inputs = [tf.concat([features.dense, features.concatenated()], 1)]
        outputs = [expert(inputs) for expert in self.experts]
        return self.apply_heads([gate(inputs, outputs) for gate in self.gates])
