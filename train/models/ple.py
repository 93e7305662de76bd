"""PLE: levels of experts, in which each task has experts of its own besides the shared ones.

At each level, task k's gate mixes its own experts over xₖ and the shared experts over xₛ, which gives the next xₖ. The
shared gate mixes all experts, which gives the next xₛ. All start as the input, and at the end yₖ = headₖ(xₖ).
With one level, this is the paper's CGC. Tang et al., Progressive Layered Extraction (PLE), 2020.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Annotated

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.experts import ExpertGate
from ctrmill.train.layers.features import Features
from ctrmill.train.models.multitask import MultiTaskModel, MultiTaskSettings
from ctrmill.train.models.settings import Layers
from ctrmill.train.settings import within


@dataclass(frozen=True, kw_only=True)
class PleSettings(MultiTaskSettings):
    levels: Annotated[int, within(1, 8)] = 2  # of experts and gates
    shared_experts: Layers = 2  # in each level
    task_experts: Layers = 1  # of each task, in each level


class Ple(MultiTaskModel):
    SETTINGS = PleSettings

    def __init__(self, settings: PleSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        columns, own, shared = self.add_inputs(), settings.task_experts, settings.shared_experts
        self.levels = []  # each has its experts and its gates, by task and then the shared ones
        for level in range(settings.levels):
            counts = {f"level.{level}.task.{name}": own for name in self.layer_names}
            gates = [ExpertGate(columns, own + shared, f"{name}.gate") for name in counts]
            counts[f"level.{level}.shared"] = shared
            if level + 1 < settings.levels:
                gates.append(ExpertGate(columns, sum(counts.values()), f"level.{level}.shared.gate"))
            experts = [[settings.mlp(f"{name}.{at}", columns) for at in range(count)] for name, count in counts.items()]
            self.levels.append((experts, gates))
            columns = experts[0][0].outputs

    def call(self, features: Features) -> tf.Tensor:
        inputs = [tf.concat([features.dense, features.concatenated()], 1)] * (len(self.tasks) + 1)
        for experts, gates in self.levels:
            *owns, shared = ([expert([x]) for expert in group] for group, x in zip(experts, inputs, strict=True))
            mixes = [*(own + shared for own in owns), [*chain(*owns), *shared]]
            inputs = [gate([x], outputs) for gate, x, outputs in zip(gates, inputs, mixes, strict=False)]
        return self.apply_heads(inputs)
