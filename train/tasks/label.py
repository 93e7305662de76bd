"""The kind of task whose answer is 0 or 1, such as a click."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks import paired
from ctrmill.train.tasks.auc import LogitCounts, sigmoid
from ctrmill.train.tasks.figures import Codes, Curve, Figures, Floats, Metric
from ctrmill.train.tasks.gauc import Groups
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.measures import Answers, Measures, Terms
from ctrmill.train.tasks.meter import FEW_ROWS, Meter, Ratio
from ctrmill.train.tasks.signals import Signal, rate_name, share
from ctrmill.train.tasks.task import Task

if TYPE_CHECKING:
    from tensorflow import Tensor

    from ctrmill.train.devices.hosts import Channel

FEW_GROUPS = 30  # with fewer, GAUC is marked as rough

AUC = Metric("auc", "AUC", 1, "0.5 is chance")
LOG_LOSS = Metric("logloss", "log loss", -1, "lower is better")
CALIBRATION = Metric("calibration", "calibration", 0, "mean score ÷ rate; 1 is right")
GAUC = Metric("gauc", "GAUC", 1, "the mean AUC within groups")


class LabelMeter(Meter):
    """Adds AUC, which is no ratio of sums, and GAUC if it is given `groups`."""

    def __init__(self, kind: Kind, groups: Callable[[], Groups] | None) -> None:
        super().__init__(kind)
        self._counts, self._groups = LogitCounts(), groups() if groups else None

    def add(self, truths: Floats, logits: Floats, weights: Floats, segments: Codes, groups: pa.Array | None) -> None:
        super().add(truths, logits, weights, segments, groups)
        self._counts.add(truths, logits[:, 0], weights, segments)
        for key, rows in (("ones", truths), ("zeros", 1 - truths)):
            self.ratios[key].add(rows, weights * rows, segments)
        if self._groups:
            self._groups.add(truths, logits[:, 0].astype(np.float32), weights, groups, segments)

    def merge_hosts(self, hosts: "Channel") -> None:
        super().merge_hosts(hosts)
        own, self._counts = self._counts, LogitCounts()
        for piece in own.pieces(hosts.count):  # all at once, they would take memory in proportion to the hosts
            for theirs in hosts.gather(piece):
                self._counts.add_piece(theirs)

    @cached_property
    def _by_group(self) -> tuple[Ratio, Ratio]:
        return self._groups.aucs() if self._groups else (Ratio(), Ratio())

    def values(self) -> dict[str, Floats]:
        return super().values() | dict(zip(("auc", "auc_error"), self._counts.aucs(), strict=True))

    def bounds(self) -> dict[str, Floats]:
        auc = self._counts.bounds([self.ratios[key].effective_rows() for key in ("ones", "zeros")])
        return super().bounds() | {"auc": auc, "gauc": self._by_group[0].bounds().clip(max=1)}

    def details(self) -> list[Figures]:
        found, (mean, skipped) = super().details(), self._by_group
        for figures, ones in zip(found, map(int, self.ratios["ones"].sums[1]), strict=True):
            figures.update(positives=ones, rough=min(ones, figures.rows - ones) < FEW_ROWS)
        for figures, gauc, used, others in zip(
            found, mean.values().tolist(), mean.sums[0], skipped.sums[1], strict=False
        ):
            figures.update(gauc=gauc if used else None, gauc_groups=int(used), gauc_skipped=int(others))
        return found

    def curves(self) -> Figures:
        return Figures(roc=self._counts.roc_points().round(5).tolist(), calibration=self._counts.calibration_bins())


class Label(Kind):
    """One logit, trained by binary cross-entropy. Its score is the probability of a 1."""

    name, noun, plural = "label", "0/1 label", "labels"
    metrics: ClassVar[tuple[Metric, ...]] = AUC, LOG_LOSS, CALIBRATION
    counts, watched = ("rows", "positives"), AUC

    def __init__(self, task: Task, fields: Fields, first_logit: int) -> None:
        super().__init__(task, fields, first_logit)
        self._columns = [fields.labels.index(name) for name in task.labels]
        rate = fields.label_rates[self._columns[0]] if fields.label_rates else 0.5
        self._prior = math.log(rate / (1 - rate)) - fields.sampling_offset
        self.entropy = math.log1p(odds := math.exp(self._prior)) - self._prior * odds / (1 + odds)

    @staticmethod
    def columns(fields: Fields) -> tuple[str, ...]:
        return fields.labels

    def read(self, rows: Batch) -> NDArray[np.floating]:
        """Give 1 if all of the task's labels are 1. One 0 gives 0, though another is missing."""
        labels = rows.labels[:, self._columns]
        return np.where((labels == 0).any(1), 0, np.where(labels.min(1) < 0, np.nan, 1))

    def prior(self) -> list[float]:
        return [self._prior]

    def loss(self, truths: "Tensor", logits: "Tensor", settings: object) -> "Tensor":
        import tensorflow as tf

        return tf.math.softplus(logits) - truths * logits

    def outputs(self, logits: "Tensor", suffix: str) -> dict[str, "Tensor"]:
        import tensorflow as tf

        return {f"score{suffix}": tf.sigmoid(logits[:, 0])}

    def terms(self, truths: Floats, logits: Floats) -> Terms:
        losses = np.logaddexp(0, logits[:, 0] * (1 - 2 * truths))
        return {"logloss": (losses, 1), "calibration": (sigmoid(logits[:, 0]), truths)}

    def signals(self, truths: Floats) -> Iterator[Signal]:
        return share(rate_name(self.task.name), "rate", int(truths.sum()), len(truths))

    def meter(self, groups: Callable[[], Groups] | None = None) -> Meter:
        return LabelMeter(self, groups)

    def compare(self, other: Measures, a: Answers, b: Answers, rows: paired.PairedRows) -> Figures:
        def in_order(truths: Floats, logits: Floats) -> Floats:
            """For each row, the share of its pairs with the other class that the model ranks rightly."""
            beaten = LogitCounts(math.inf).add(truths, logits[:, 0], rows.weights).shares_beaten(truths, logits[:, 0])
            return np.where(truths, beaten, 1 - beaten)

        auc = paired.difference(in_order(*a), in_order(*b), rows, [a[0] == 1, a[0] == 0])
        return Figures(super().compare(other, a, b, rows), auc=auc)

    @classmethod
    def beats(cls, figures: Figures, constant: Figures) -> bool:
        """Tell whether AUC is above a constant's 0.5: its whole interval, unless the rows are too few for one."""
        return figures.auc is not None and (figures.auc if figures.rough else figures.intervals["auc"][0]) > 0.5

    @classmethod
    def shown(cls, by_group: bool = False) -> tuple[Metric, ...]:
        return (*cls.metrics, GAUC) if by_group else cls.metrics

    @classmethod
    def is_rough(cls, figures: Figures, metric: Metric) -> bool:
        return bool(figures.gauc_groups < FEW_GROUPS if metric == GAUC else figures.rough)

    @classmethod
    def remarks(cls, name: str, figures: Figures) -> Iterator[str]:
        if figures.auc is None:
            yield f"AUC is undefined for {name}: it needs rows of both classes, with weights above 0."
        elif figures.rough:
            fewer = min(figures.positives, figures.rows - figures.positives)
            yield f"These figures are rough for {name}: its rarer class has only {fewer} rows."
        if 0 < (count := figures.gauc_groups) < FEW_GROUPS:
            groups = "one group has" if count == 1 else f"{count} groups have"
            yield f"GAUC is rough for {name}: only {groups} rows of both classes."
        if error := max(each.auc_error for each in (figures, *figures.segments)):
            yield f"AUC is within {error:.1g} of the exact one for {name}: there are too many scores to keep them all."

    @classmethod
    def footnotes(cls, name: str, figures: Figures, grouped_by: str | None) -> Iterator[str]:
        if grouped_by is not None:
            yield (
                f"GAUC of {name} is by {grouped_by}. Groups with both classes: {figures.gauc_groups:,}; "
                f"with one, and so skipped: {figures.gauc_skipped:,}."
            )

    @classmethod
    def charts(cls, curves: Figures) -> Iterator[Curve]:
        yield Curve("ROC", "false positive rate", "true positive rate", curves.roc, "chance", [(0, 0), (1, 1)])
        bins = [(each["score"], each["rate"]) for each in curves.calibration]
        top = max(map(max, bins), default=0)
        yield Curve("Calibration", "mean score, by decile", "observed rate", bins, "perfect", [(0, 0), (top, top)])
