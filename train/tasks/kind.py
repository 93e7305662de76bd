"""The base class of the kinds of task (0/1 label, real target, several classes): each one's loss and outputs.

A new kind is a subclass in a file of its own, listed in `kinds.KINDS`. A truth is a row's true label or target.
Shapes: N rows, and W logits of one task.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks.figures import Figures, Floats
from ctrmill.train.tasks.gauc import Groups
from ctrmill.train.tasks.measures import Measures
from ctrmill.train.tasks.meter import Meter
from ctrmill.train.tasks.signals import Signal
from ctrmill.train.tasks.task import Task

if TYPE_CHECKING:
    import tensorflow as tf

    from ctrmill.train.models.settings import ClickSettings


class Kind(Measures):
    """One task of a model, bound to its label columns and logits."""

    noun: ClassVar[str]  # for messages
    plural: ClassVar[str]

    width = 1  # W
    mean, spread = 0.0, 1.0  # the loss is given (truth − mean) / spread
    entropy = math.log(2)  # the loss of the best constant guess, or about that
    absurd_loss = 2 * math.log(2)  # a model whose mean loss is higher has diverged

    def __init__(self, task: Task, fields: Fields, first_logit: int) -> None:
        self.task, self.fields, self._first_logit = task, fields, first_logit

    @property
    def place(self) -> slice:
        """The task's columns among the model's logits."""
        return slice(self._first_logit, self._first_logit + self.width)

    @staticmethod
    @abstractmethod
    def columns(fields: Fields) -> tuple[str, ...]:
        """The names of the data's columns that are of this kind."""

    @abstractmethod
    def read(self, rows: Batch) -> NDArray[np.floating]:
        """What the task should predict for each row, [N], or NaN where the row lacks it."""

    def truths(self, rows: Batch) -> Floats:
        """Like `read`, and also NaN where the task's condition `given`, such as a click before a conversion, fails."""
        given = self.task.given
        counts = rows.labels[:, self.fields.labels.index(given)] > 0 if given else True
        return np.where(counts, self.read(rows), np.nan).astype(np.float64)

    def prior(self) -> list[float]:
        """The W logits of the best constant guess, for an output's bias to start at."""
        return [0.0] * self.width

    @abstractmethod
    def loss(self, truths: "tf.Tensor", logits: "tf.Tensor", settings: "ClickSettings") -> "tf.Tensor":
        """Each row's training loss, [N, 1], from truths [N, 1] and logits [N, W]."""

    @abstractmethod
    def outputs(self, logits: "tf.Tensor", suffix: str) -> dict[str, "tf.Tensor"]:
        """The columns of `predict` and of an export, each [N]. `suffix` goes in their names, to tell tasks apart."""

    @abstractmethod
    def signals(self, truths: Floats) -> Iterator[Signal]:
        """Yield statistics of a day's truths (no NaN), such as the click rate, for `daily` to compare across days."""

    def mean_loss(self, figures: Figures) -> float:
        """Derive the mean training loss from the task's metrics. It is 0 if they are undefined."""
        return figures.logloss or 0.0

    def meter(self, groups: Callable[[], Groups] | None = None) -> Meter:
        """Make an empty meter for the task. `groups` is given where metrics by group are asked for."""
        return Meter(self)

    def shared_rows(self, other: "Kind", truths: Floats, theirs: Floats) -> NDArray[np.bool_] | None:
        """Mask [N] the rows that count for both this task and another run's. None if their truths differ."""
        return ~np.isnan(truths) if np.array_equal(truths, theirs, equal_nan=True) else None
