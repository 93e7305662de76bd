"""The kind of task whose answer is a real number, such as the seconds watched."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks.figures import Figures, Floats, Metric
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.measures import Terms
from ctrmill.train.tasks.signals import Signal, of_numbers
from ctrmill.train.tasks.task import Task

if TYPE_CHECKING:
    from tensorflow import Tensor

    from ctrmill.train.models.settings import ClickSettings

RMSE = Metric("rmse", "RMSE", -1, "in its own units; lower is better", root=True)
MAE = Metric("mae", "MAE", -1, "the mean absolute error")


class Target(Kind):
    """One logit, in standard deviations from the target's mean, so that the same learning rates suit any units."""

    name, noun, plural = "target", "target", "targets"
    metrics: ClassVar[tuple[Metric, ...]] = RMSE, MAE
    watched, absurd_loss = RMSE, 3**2 / 2

    def __init__(self, task: Task, fields: Fields, first_logit: int) -> None:
        super().__init__(task, fields, first_logit)
        self._column = fields.targets.index(task.labels[0])
        if fields.target_means:
            self.mean, self.spread = fields.target_means[self._column], fields.target_spreads[self._column]

    @staticmethod
    def columns(fields: Fields) -> tuple[str, ...]:
        return fields.targets

    def read(self, rows: Batch) -> NDArray[np.floating]:
        return rows.targets[:, self._column]

    def loss(self, truths: "Tensor", logits: "Tensor", settings: "ClickSettings") -> "Tensor":
        """e² / 2 for an error e. Huber's loss is the same up to `huber_delta`, and a straight line beyond."""
        import tensorflow as tf

        setting, errors = settings.target_loss, tf.abs(logits - truths)
        loss = self.task.loss or (setting.get(self.task.labels[0]) if isinstance(setting, dict) else setting)
        within = tf.minimum(errors, settings.huber_delta if loss == "huber" else math.inf)
        return within * (errors - within / 2)

    def outputs(self, logits: "Tensor", suffix: str) -> dict[str, "Tensor"]:
        return {f"score{suffix}": logits[:, 0] * self.spread + self.mean}

    def terms(self, truths: Floats, logits: Floats) -> Terms:
        errors = logits[:, 0] * self.spread + self.mean - truths
        return {"rmse": (np.square(errors), 1), "mae": (np.abs(errors), 1)}

    def signals(self, truths: Floats) -> Iterator[Signal]:
        return of_numbers(self.task.name, "size", truths)

    def mean_loss(self, figures: Figures) -> float:
        return float(((figures.rmse or 0) / self.spread) ** 2 / 2)
