"""How a kind of task is measured, compared and shown. `kind.Kind` adds how a click model learns it.

Shapes: N rows, and W logits of one task.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from ctrmill.train.tasks import paired
from ctrmill.train.tasks.figures import UNDEFINED, Curve, Figures, Floats, Metric, TextTable

Terms = dict[str, tuple[Floats, Floats | float]]  # by metric: numerators [N], and denominators [N] or one for all
Answers = tuple[Floats, Floats]  # truths [N], and one model's logits for them [N, W]


class Measures(ABC):
    """A kind of task's metrics. Class methods work on stored `Figures` alone."""

    name: ClassVar[str]  # the `kind` of its figures
    metrics: ClassVar[tuple[Metric, ...]]  # the first picks the best model, unless `monitor` names another
    counts: ClassVar[tuple[str, ...]] = ("rows",)  # the figures that tables show before the metrics
    watched: ClassVar[Metric]  # the metric by which `daily` notices broken logs: see `day_fault`
    enough = "two rows or more of each class"  # what a paired test needs, for the gate's message
    baseline = "Always guessing the training rows' average"  # what a model must beat, for the report

    @abstractmethod
    def terms(self, truths: Floats, logits: Floats) -> Terms:
        """Give each row's numerator and denominator, for each metric that is Σ weight × one / Σ weight × the other."""

    def compare(self, other: "Measures", a: Answers, b: Answers, rows: paired.PairedRows) -> Figures:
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
    def day_limit(cls, usual: float, drop: float, factor: float) -> tuple[float, str]:
        """The worst that the `watched` metric may be on a day, and the key of the nightly job that sets that."""
        return (usual - drop, "max_auc_drop") if cls.watched.sign > 0 else (usual * factor, "max_rate_change")

    @classmethod
    def day_fault(cls, now: Figures, usual: float, noise: Figures, drop: float, factor: float) -> str | None:
        """Return a reason if the served model's `watched` metric in `now` is far worse than `usual`, or else None.

        To allow for chance, it must miss its `day_limit` by over half the width of its 95% interval in `noise`.
        """
        metric = cls.watched
        value, interval = now.get(metric.key), noise.intervals.get(metric.key)
        if value is None or interval is None:
            return None
        limit, setting = cls.day_limit(usual, drop, factor)
        if metric.sign * (limit - value) <= (interval[1] - interval[0]) / 2:
            return None
        return f"{metric.title} is {value:.4f}, and is usually {usual:.4f} at worst ({setting})"
