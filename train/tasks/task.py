"""A task: one thing that a model predicts, which is a 0/1 label or a real-valued target."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields

TargetLoss = Literal["squared", "huber"]


@dataclass(frozen=True)
class Task:
    """One column of a model's logits. Its metrics go under `name`, and its scores under `score_<name>`.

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
        if not 0 <= self.weight < math.inf:
            raise ValueError(f"the weight of task '{self.name}' must be 0 or more, not {self.weight}")
        if self.loss not in (None, *get_args(TargetLoss)):
            raise ValueError(f"the loss of task '{self.name}' must be 'squared' or 'huber', not {self.loss!r}")

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else tuple(self.label or (self.name,))

    def is_target(self, fields: Fields) -> bool:
        return self.labels[0] in fields.targets


class Labelled(Protocol):
    """Stored rows, or a block of a log."""

    @property
    def labels(self) -> NDArray[np.int32]: ...

    @property
    def targets(self) -> NDArray[np.float32]: ...


def require_labels(tasks: Sequence[Task], fields: Fields) -> None:
    """Refuse tasks that the data cannot serve."""
    names = [task.name for task in tasks]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"A model needs at least one task, each with a name of its own, not {names}.")
    for task in tasks:
        named = task.labels if task.labels[1:] or not task.is_target(fields) else ()
        if strays := {*named, task.given} - {*fields.labels, None}:
            raise UsageError(f"Task '{task.name}' names the label '{strays.pop()}'. {choices(fields)}")
        if task.loss and named:
            raise UsageError(f"Task '{task.name}' is of a 0/1 label, so its loss cannot be {task.loss}.")


def choices(fields: Fields) -> str:
    """What a task may be of, for an error."""
    kinds = {"labels": fields.labels, "targets": fields.targets}
    return " ".join(f"The {kind} are: {', '.join(names)}." for kind, names in kinds.items() if names)


def outcomes(tasks: Sequence[Task], fields: Fields, rows: Labelled) -> NDArray[np.float32]:
    """What each task should have predicted, [B, T]: 0 or 1, or a target's value. NaN where a row does not count."""
    found = np.empty((len(rows.labels), len(tasks)), np.float32)
    for index, task in enumerate(tasks):
        if task.is_target(fields):
            found[:, index] = rows.targets[:, fields.targets.index(task.labels[0])]
        else:
            labels = rows.labels[:, [fields.labels.index(name) for name in task.labels]]
            # One 0 settles that not all are 1, though another is missing.
            found[:, index] = np.where((labels == 0).any(1), 0, np.where(labels.min(1) < 0, np.nan, 1))
        if task.given:
            found[rows.labels[:, fields.labels.index(task.given)] <= 0, index] = np.nan
    return found


def scales(tasks: Sequence[Task], fields: Fields) -> NDArray[np.float64]:
    """[2, T]: each target's mean and spread, and 0 and 1 for a label.

    A model's output for a target is in spreads from the mean, so that the same learning rates suit any units.
    """
    fitted = dict(zip(fields.targets, zip(fields.target_means, fields.target_spreads, strict=True), strict=False))
    return np.array([fitted.get(task.labels[0], (0.0, 1.0)) for task in tasks]).T
