"""The base class of models of several tasks: it picks the tasks, and gives each a head of hidden layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.dense import layer_name
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings, OptionalUnits
from ctrmill.train.tasks.kinds import predictable
from ctrmill.train.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class MultiTaskSettings(DeepSettings):
    """The settings that `shared-bottom`, `mmoe` and `ple` share."""

    hidden_units: tuple[int, ...] = (128, 64)  # of an expert, or of the shared bottom
    head_units: OptionalUnits = (32,)  # of each task's own layers, which the papers call its tower
    tasks: tuple[str, ...] = ()  # none: every label and target. The first is the main one, unless `label` names it
    task_weights: dict[str, float] = field(default_factory=dict)  # multiply the tasks' losses; 1 where left out

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(all(0 <= weight <= 1e30 for weight in self.task_weights.values()), "task_weights", "0 or more")


class MultiTaskModel(Model):
    def __init__(self, settings: MultiTaskSettings, fields: Fields, more_inputs: int = 0) -> None:
        """Pick the tasks and make their heads. Each takes the last of `hidden_units`, and `more_inputs` besides."""
        super().__init__(settings, fields)
        names = settings.tasks or predictable(fields)
        if strays := [name for name in (settings.label, *settings.task_weights) if name not in (None, *names)]:
            raise UsageError(f"The settings name '{strays[0]}', which is no task. The tasks are: {', '.join(names)}.")
        names = tuple(sorted(names, key=lambda name: name != settings.label))
        self.tasks = [Task(name, weight=settings.task_weights.get(name, 1.0)) for name in names]
        if not any(task.weight for task in self.tasks):
            raise UsageError("Every task has a weight of 0, so nothing would be learned. Raise one in `task_weights`.")
        self.layer_names = [layer_name(name) for name in names]
        self.heads, inputs = [], ("",) * (settings.hidden_units[-1] + more_inputs)
        for task, name in enumerate(self.layer_names):
            hidden = settings.mlp(f"head.{name}", inputs, settings.head_units)
            self.heads.append((hidden, self.logits_layer(hidden.outputs, f"output.{name}", task)))

    def apply_heads(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Apply each task's head to its own input, and join their logits."""
        return tf.concat([last([hidden([own])]) for (hidden, last), own in zip(self.heads, inputs, strict=True)], 1)
