"""Adds up rows into a task's metrics and their 95% intervals, in memory that does not grow with the rows.

Rows may be divided into segments, which are numbered from 0. The intervals take rows as independent.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ctrmill.train.tasks.figures import NO_DETAILS, UNDEFINED, Codes, Figures, Floats

if TYPE_CHECKING:
    from ctrmill.train.devices.hosts import Channel
    from ctrmill.train.tasks.measures import Measures

Z = NormalDist().inv_cdf(0.975)
LEAST_TERMS = 5  # with fewer, there is no interval: the estimate of the variance is too rough
FEW_ROWS = 100  # with fewer, figures are marked as rough. With 100 of a class, an AUC's standard error is about 0.03


class Ratio:
    """Σ above / Σ below in each segment, such as a weighted mean."""

    def __init__(self) -> None:
        self.sums = np.zeros((6, 1))  # by segment: the terms with below > 0, Σ above, Σ below, and their products

    def add(self, above: Floats, below: Floats, segments: Codes) -> None:
        terms = below > 0, above, below, above * above, above * below, below * below
        sums = np.stack([np.bincount(segments, each, self.sums.shape[1]) for each in terms], dtype=np.float64)
        sums[:, : self.sums.shape[1]] += self.sums
        self.sums = sums

    def widen(self, other: "Ratio") -> None:
        """Add empty segments, up to as many as `other` has."""
        self.sums = np.pad(self.sums, [(0, 0), (0, other.sums.shape[1] - self.sums.shape[1])])

    def values(self) -> Floats:
        """Each segment's ratio, or NaN where Σ below is 0."""
        return np.asarray(self.sums[1] / np.where(self.sums[2], self.sums[2], np.nan))

    def effective_rows(self) -> Floats:
        """For each segment, the number of equally weighted terms that would give a mean as precise."""
        return np.asarray(np.square(self.sums[2]) / np.where(self.sums[5], self.sums[5], np.inf))

    def bounds(self) -> Floats:
        """The intervals by the delta method, [2, segments]. NaN where there are too few terms, and never below 0."""
        count, above, below, aa, ab, bb = np.where(self.sums[0] >= LEAST_TERMS, self.sums, np.nan)
        ratio = above / below
        reach = Z * np.sqrt(np.maximum(aa - 2 * ratio * ab + ratio**2 * bb, 0) * count / (count - 1)) / below
        return np.stack([np.maximum(ratio - reach, 0), ratio + reach])


class Meter:
    """Measures the metrics that are ratios of a kind's `terms`. A kind with other metrics subclasses it."""

    def __init__(self, kind: "Measures") -> None:
        self.kind, self.ratios = kind, defaultdict[str, Ratio](Ratio)

    def add(self, truths: Floats, logits: Floats, weights: Floats, segments: Codes, groups: pa.Array | None) -> None:
        """Count N rows, none of whose truths is NaN. `logits` is [N, width], and `groups` the key given as --gauc."""
        self.ratios["rows"].add(weights, np.ones_like(weights), segments)
        for key, (above, below) in self.kind.terms(truths, logits).items():
            self.ratios[key].add(weights * above, weights * below, segments)

    def add_groups(self, truths: Floats, scores: Floats, weights: Floats, segments: Codes, groups: Codes) -> None:
        """For a ranked list, count the same rows again, as whole groups. `groups` numbers them, or is -1 for none."""

    def merge_hosts(self, hosts: "Channel") -> None:
        """Add the rows that the other hosts have counted. All must call it, and have one segment."""
        for ratio in self.ratios.values():
            ratio.sums = np.sum([theirs[0] for theirs in hosts.gather([ratio.sums.ravel()])], 0)[:, None]

    @property
    def weight(self) -> float:
        """The total weight of the rows."""
        return float(self.ratios["rows"].sums[1].sum())

    def _of_metrics(self, find: Callable[[Ratio], Floats]) -> dict[str, Floats]:
        return {own.key: find(self.ratios[own.key]) ** (0.5 if own.root else 1) for own in self.kind.metrics}

    def values(self) -> dict[str, Floats]:
        """By key, each segment's value, or NaN."""
        return self._of_metrics(Ratio.values) | {"rows": self.ratios["rows"].sums[0].astype(int)}

    def bounds(self) -> dict[str, Floats]:
        """By metric, the intervals: [2, segments], or NaN."""
        return self._of_metrics(Ratio.bounds)

    def metrics(self) -> list[Figures]:
        """Each segment's rows and metrics. There is always one segment at least."""
        values = self.values()
        found = [Figures(UNDEFINED, kind=self.kind.name) for _ in values["rows"]]
        for key, column in values.items():
            for figures, value in zip(found, column.tolist(), strict=False):
                figures[key] = None if math.isnan(value) else value
        return found

    def details(self) -> list[Figures]:
        """Like `metrics`, with their intervals and whatever else `evaluate` reports."""
        found = [Figures(NO_DETAILS | own, intervals={}, rough=own.rows < FEW_ROWS) for own in self.metrics()]
        for key, bounds in self.bounds().items():
            for figures, (low, high) in zip(found, bounds.T.tolist(), strict=False):
                figures.intervals.update({} if math.isnan(low) else {key: (low, high)})
        return found

    def curves(self) -> Figures:
        """What `Kind.charts` draws, for a meter of one segment."""
        return Figures()
