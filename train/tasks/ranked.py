"""The kinds of task whose rows come in ranked lists: a 0/1 label or a graded target, where the recipe has a `group`.

Each keeps the outputs and metrics of its plain kind, and puts NDCG@10, MRR and MAP before them. Those are means over
the groups that have a relevant row, each weighted by the mean of its rows' weights. Rows of weight 0 are left out.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ctrmill.train.tasks import list_metrics, paired
from ctrmill.train.tasks.figures import Codes, Figures, Floats, Metric, TextTable
from ctrmill.train.tasks.gauc import Groups
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.label import FEW_GROUPS, Label, LabelMeter
from ctrmill.train.tasks.list_metrics import CHANCE, CUTOFFS, MAP, MRR, NDCG
from ctrmill.train.tasks.measures import Answers, Measures
from ctrmill.train.tasks.meter import Meter
from ctrmill.train.tasks.target import MAE, RMSE, Target

if TYPE_CHECKING:
    from tensorflow import Tensor

_LISTED = *CUTOFFS.values(), MRR, MAP
_COUNTS = "groups", "groups_skipped", "ungrouped_rows"


def _judged(truths: Floats, weights: Floats, groups: Codes) -> tuple[Codes, Codes, Codes, Floats]:
    """The rows of the groups that have a relevant one; their groups, from 0; and each group's first row and weight."""
    counted = (groups >= 0) & (weights > 0)
    rows = np.flatnonzero(counted & np.isin(groups, groups[counted & (truths > 0)]))
    _, firsts, numbers, sizes = np.unique(groups[rows], True, True, True)
    return rows, numbers, rows[firsts], np.bincount(numbers, weights[rows]) / sizes


class _ListMeter(Meter):
    """Adds the metrics of groups."""

    def add_groups(self, truths: Floats, scores: Floats, weights: Floats, segments: Codes, groups: Codes) -> None:
        groups = np.where(groups < 0, -1, segments << 32 | groups)  # one that spans several segments counts in each
        rows, numbers, firsts, group_weights = _judged(truths, weights, groups)
        for key, values in list_metrics.by_group(truths[rows], scores[rows], numbers).items():
            self.ratios[key].add(values * group_weights, group_weights, segments[firsts])
        skipped = np.setdiff1d(groups[groups >= 0], groups[firsts]) >> 32
        for key, own in zip(_COUNTS, (segments[firsts], skipped, segments[groups < 0]), strict=True):
            self.ratios[key].add(np.ones(len(own)), np.ones(len(own)), own)

    def values(self) -> dict[str, Floats]:
        for key in (*(metric.key for metric in _LISTED), CHANCE, *_COUNTS):
            self.ratios[key].widen(self.ratios["rows"])
        counts = {key: self.ratios[key].sums[0].astype(int) for key in _COUNTS}
        found = {key: self.ratios[key].values() for key in (*(metric.key for metric in _LISTED), CHANCE)}
        return super().values() | found | counts

    def bounds(self) -> dict[str, Floats]:
        return super().bounds() | {metric.key: self.ratios[metric.key].bounds().clip(max=1) for metric in _LISTED}


class _LabelListMeter(_ListMeter, LabelMeter):
    """Has both AUC and the metrics of groups."""


class RankedKind(Kind):
    """What a ranked list adds to the `plain` kind, which follows it among a class's bases."""

    plain: ClassVar[type[Kind]]
    counts, enough = ("rows", "groups"), "two groups or more with a relevant row"

    def strengths(self, logits: "Tensor") -> "Tensor":
        """The logarithm of each row's share of its group's softmax, less a constant. [N], from logits [N]."""
        return logits

    def list_gains(self, truths: Floats, groups: Codes) -> Floats:
        """How much each row's place in its group matters to `list_loss`, [N]. A truth may be NaN."""
        return list_metrics.gains(np.nan_to_num(truths), groups)

    def list_loss(self, gains: "Tensor", logits: "Tensor", weights: "Tensor", groups: "Tensor") -> "Tensor":
        """Each row's gain × −log of its share of a softmax over its group. All are [N], and `groups` are below N.

        A row's share is multiplied by its weight, so one of weight 0, such as padding, has no effect on the others.
        """
        import tensorflow as tf

        count, own = tf.shape(groups)[0], self.strengths(logits) + tf.math.log(tf.maximum(weights, 1e-30))
        own = tf.where(weights > 0, own, -1e30)
        own -= tf.gather(tf.stop_gradient(tf.math.unsorted_segment_max(own, groups, count)), groups)
        totals = tf.gather(tf.math.unsorted_segment_sum(tf.exp(own), groups, count), groups)
        return tf.where(weights > 0, gains * (tf.math.log(totals) - own), 0.0)

    def meter(self, groups: Callable[[], Groups] | None = None) -> Meter:
        return _LabelListMeter(self, groups) if self.plain is Label else _ListMeter(self)

    def compare(self, other: Measures, a: Answers, b: Answers, rows: paired.PairedRows) -> Figures:
        """Compare the two models' figures group by group, so that the intervals are over groups."""
        assert rows.groups is not None
        own, numbers, firsts, weights = _judged(a[0], rows.weights, rows.groups)
        first, second = (list_metrics.by_group(truths[own], logits[own, 0], numbers) for truths, logits in (a, b))
        groups = paired.PairedRows(weights, [key[firsts] for key in rows.keys], rows.level)
        changes = {each.key: paired.of_terms(each, first[each.key], second[each.key], 1, groups) for each in _LISTED}
        return Figures(super().compare(other, a, b, rows) | changes, groups=len(firsts))

    @classmethod
    def shown(cls, by_group: bool = False) -> tuple[Metric, ...]:
        return NDCG, *cls.plain.shown(by_group)

    @classmethod
    def is_rough(cls, figures: Figures, metric: Metric) -> bool:
        return bool(figures.groups < FEW_GROUPS) if metric in _LISTED else super().is_rough(figures, metric)

    @classmethod
    def remarks(cls, name: str, figures: Figures) -> Iterator[str]:
        if not figures.groups:
            yield f"NDCG is undefined for {name}: no group has a row above 0."
        yield from super().remarks(name, figures)

    @classmethod
    def footnotes(cls, name: str, figures: Figures, grouped_by: str | None) -> Iterator[str]:
        alone = f" Rows with no group, and so left out: {figures.ungrouped_rows:,}." * bool(figures.ungrouped_rows)
        skipped = f"with none, and so skipped: {figures.groups_skipped:,}"
        yield f"Groups with a relevant row for {name}: {figures.groups:,}; {skipped}.{alone}"
        yield from super().footnotes(name, figures, grouped_by)

    @classmethod
    def tables(cls, name: str, figures: Figures) -> Iterator[TextTable]:
        header = ["within groups", *(metric.title for metric in _LISTED)]
        chance = ["by chance", *(figures[CHANCE] if metric == NDCG else "" for metric in _LISTED)]
        yield header, [[name, *(figures[metric.key] for metric in _LISTED)], chance]

    @classmethod
    def beats(cls, figures: Figures, constant: Figures) -> bool:
        """Tell whether NDCG@10 beats a random order. If no order can, the plain kind decides."""
        if not figures.groups or np.isclose(figures[CHANCE], 1):
            return cls.plain.beats(figures, constant)
        sure = figures.intervals.get(NDCG.key) if figures.groups >= FEW_GROUPS and not figures.rough else None
        return bool((sure[0] if sure else figures[NDCG.key]) > figures[CHANCE])


class RankedLabel(RankedKind, Label):
    """A 0/1 label in ranked lists. Its score stays the probability of a 1."""

    name, plain, metrics = "ranked label", Label, (NDCG, MRR, MAP, *Label.metrics)

    def strengths(self, logits: "Tensor") -> "Tensor":
        """Shares follow the probabilities, so the true ones minimise both losses, and scores stay calibrated.

        Bai et al., Regression Compatible Listwise Objectives for Calibrated Ranking with Binary Relevance, 2023.
        """
        import tensorflow as tf

        return tf.math.log_sigmoid(logits)

    def list_gains(self, truths: Floats, groups: Codes) -> Floats:
        return np.nan_to_num(truths)


class RankedTarget(RankedKind, Target):
    """A grade, such as 0 to 4, in ranked lists. Its score stays in the grade's units."""

    name, plain, watched = "ranked target", Target, NDCG
    # Most grades are 0, so MAE rewards any shift towards 0, and would hold sound models at the gate.
    metrics = NDCG, MRR, MAP, RMSE, replace(MAE, sign=0)


RANKED: dict[type[Kind], type[RankedKind]] = {kind.plain: kind for kind in (RankedLabel, RankedTarget)}
