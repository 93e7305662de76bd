"""How a model declares one thing that it predicts."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

TargetLoss = Literal["squared", "huber"]


@dataclass(frozen=True)
class Task:
    """One thing that a model predicts. Its metrics go under `name`, and its scores under `score_<name>`.

    `label` is one of the data's labels or targets; of several labels, the task is that all are 1. By default it is
    `name`. `weight` multiplies the task's loss. With `given`, only the rows where that label is 1 count for the task.
    A label's loss is cross-entropy. A target's is `loss`, or else the setting `target_loss`.
    """

    name: str
    label: str | tuple[str, ...] | None = None
    _: KW_ONLY
    weight: float = 1.0
    given: str | None = None
    loss: TargetLoss | None = None

    def __post_init__(self) -> None:
        if isinstance(self.label, list):  # a task must be hashable
            object.__setattr__(self, "label", tuple(self.label))
        if not 0 <= self.weight < math.inf:
            raise ValueError(f"the weight of task '{self.name}' must be 0 or more, not {self.weight}")
        if self.loss not in (None, *get_args(TargetLoss)):
            raise ValueError(f"the loss of task '{self.name}' must be 'squared' or 'huber', not {self.loss!r}")

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else tuple(self.label or (self.name,))
