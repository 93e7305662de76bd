"""A task: one thing that a model predicts."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields


@dataclass(frozen=True)
class Task:
    """One column of a model's logits. Its metrics go under `name`, and its scores under `score_<name>`.

    `label` is one of the data's 0/1 labels; of several, the task is that all are 1. By default it is `name`.
    `weight` multiplies the task's loss. With `given`, only the rows where that label is 1 count for the task.
    """

    name: str
    label: str | tuple[str, ...] | None = None
    _: KW_ONLY
    weight: float = 1.0
    given: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise ValueError(f"the weight of task '{self.name}' must be 0 or more, not {self.weight}")

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else tuple(self.label or (self.name,))


def require_labels(tasks: Sequence[Task], fields: Fields) -> None:
    """Refuse tasks that the data cannot serve."""
    names = [task.name for task in tasks]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"A model needs at least one task, each with a name of its own, not {names}.")
    for task in tasks:
        if strays := {*task.labels, task.given} - {*fields.labels, None}:
            raise UsageError(
                f"Task '{task.name}' names the label '{strays.pop()}'. The labels are: {', '.join(fields.labels)}."
            )


def targets(
    tasks: Sequence[Task], names: Sequence[str], labels: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """From stored labels with these `names`: each task's 0 or 1, and whether the row counts for it. Both [B, T]."""
    wanted = [labels[:, [names.index(name) for name in task.labels]].min(1) for task in tasks]
    counted = [labels[:, names.index(task.given)] > 0 if task.given else np.ones(len(labels), bool) for task in tasks]
    return np.stack(wanted, 1), np.stack(counted, 1)
