"""The base class of the kinds of task (0/1 label, real target, several classes): each one's loss, outputs and metrics.

A new kind is a subclass in a file of its own, listed in `kinds.KINDS`. A truth is a row's true label or target.
Shapes: N rows, and W logits of one task.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks import paired
from ctrmill.train.tasks.figures import UNDEFINED, Curve, Figures, Floats, Metric, TextTable
from ctrmill.train.tasks.gauc import Groups
from ctrmill.train.tasks.meter import Meter
from ctrmill.train.tasks.signals import Signal
from ctrmill.train.tasks.task import Task

if TYPE_CHECKING:
    import tensorflow as tf

    from ctrmill.train.models.settings import ClickSettings

Terms = dict[str, tuple[Floats, Floats | float]]  # by metric: numerators [N], and denominators [N] or one for all
Answers = tuple[Floats, Floats]  # truths [N], and one model's logits for them [N, W]


class Kind(ABC):
    """One task of a model, bound to its label columns and logits. Class methods work on stored `Figures` alone."""

    name: ClassVar[str]  # the `kind` of its figures
    noun: ClassVar[str]  # for messages
    plural: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]  # the first picks the best model, unless `monitor` names another
    counts: ClassVar[tuple[str, ...]] = ("rows",)  # the figures that tables show before the metrics
    watched: ClassVar[Metric]  # the metric by which `daily` notices broken logs: see `day_fault`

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
    def terms(self, truths: Floats, logits: Floats) -> Terms:
        """Give each row's numerator and denominator, for each metric that is Σ weight × one / Σ weight × the other."""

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

    def compare(self, other: "Kind", a: Answers, b: Answers, rows: paired.PairedRows) -> Figures:
        """Give each metric's paired `Difference`, from this model's answers `a` to the other's, `b`."""
        first, second = self.terms(*a), other.terms(*b)
        found = Figures(UNDEFINED, kind=self.name, rows=len(a[0]), auc=paired.Difference(), logloss=paired.Difference())
        for metric in (metric for metric in self.metrics if metric.key in first):
            found[metric.key] = paired.of_terms(metric, first[metric.key][0], *second[metric.key], rows)
        return found

    @classmethod
    def shown(cls, by_group: bool = False) -> tuple[Metric, ...]:
        """The metrics that `evaluate` prints."""
        return cls.metrics

    @classmethod
    def is_rough(cls, figures: Figures, metric: Metric) -> bool:
        """Whether a figure rests on too few rows to be trusted."""
        return bool(figures.rough)

    @classmethod
    def remarks(cls, name: str, figures: Figures) -> Iterator[str]:
        """Sentences that warn of weak or undefined figures of the task `name`."""
        if figures.rough:
            yield f"These figures are rough for {name}: only {figures.rows} rows have it."

    @classmethod
    def footnotes(cls, name: str, figures: Figures, grouped_by: str | None) -> Iterator[str]:
        """Sentences that explain the task's tables."""
        yield from ()

    @classmethod
    def tables(cls, name: str, figures: Figures) -> Iterator[TextTable]:
        """Tables for the terminal and the report, besides that of the metrics."""
        yield from ()

    @classmethod
    def charts(cls, curves: Figures) -> Iterator[Curve]:
        """Charts for the report, from `Meter.curves`."""
        yield from ()

    @classmethod
    def beats(cls, figures: Figures, constant: Figures) -> bool:
        """Whether a model's figures are better than those of a `constant` guess on the same rows."""
        own, theirs = (each[cls.metrics[0].key] for each in (figures, constant))
        return own is not None and theirs is not None and cls.metrics[0].sign * (own - theirs) > 0

    @classmethod
    def day_fault(cls, now: Figures, usual: float, noise: Figures, drop: float, factor: float) -> str | None:
        """Return a reason if the served model's `watched` metric in `now` is far worse than `usual`, or else None.

        The limit is `usual` − `drop` where higher is better, and otherwise `usual` × `factor`. To allow for chance, the
        metric must miss it by over half the width of its 95% interval in `noise`.
        """
        metric = cls.watched
        value, interval = now.get(metric.key), noise.intervals.get(metric.key)
        if value is None or interval is None:
            return None
        limit, setting = (usual - drop, "max_auc_drop") if metric.sign > 0 else (usual * factor, "max_rate_change")
        if metric.sign * (limit - value) <= (interval[1] - interval[0]) / 2:
            return None
        return f"{metric.title} is {value:.4f}, and is usually {usual:.4f} at worst ({setting})"
