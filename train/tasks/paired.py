"""How much one model beats another on the same rows, with a 95% interval.

Each metric is close to a sum of terms, one a row. The two models' terms are subtracted row by row, which cancels the
noise that they share. For AUC with equal weights and independent rows, that is the test of DeLong et al., 1988.

One user's rows are not independent, so where rows have a key, the terms are first summed for each of its values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.metadata.documents import Document
from ctrmill.train.tasks.metrics import Codes, Floats, ScoreCounts, sigmoid

LEAST_GROUPS = 20  # a key with fewer values, such as a device, names fixed segments and not a sample of users
_POOLS = 512  # groups are pooled into this many, which bounds the work and keeps each group whole
_DRAWS = 8000  # enough for the level that 100 segments need


@dataclass(frozen=True)
class Difference(Document):
    """One metric of models A and B. `None` stands for "undefined"."""

    a: float | None = None
    b: float | None = None
    difference: float | None = None  # b − a
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class TaskChange(Document):
    rows: int
    auc: Difference
    logloss: Difference
    rmse: Difference | None = None  # these two are a target's, whose others are undefined
    mae: Difference | None = None
    calibration: Difference | None = None  # a label's mean score over its rate, with no interval

    @property
    def shown(self) -> list[tuple[str, Difference]]:
        """The metrics that this kind of task has, by title."""
        if self.rmse and self.mae:
            return [("RMSE", self.rmse), ("MAE", self.mae)]
        return [("AUC", self.auc), ("log loss", self.logloss)]

    @property
    def gain(self) -> float | None:
        """By how much B's AUC is higher, or its RMSE lower."""
        change = self.shown[0][1].difference
        return change and (-change if self.rmse else change)

    def decided(self, better: bool) -> list[str]:
        """The metrics whose whole interval is on the side where B is better, or worse."""
        return [
            title
            for title, own in self.shown
            if ((own.low or 0) > 0 if (title == "AUC") == better else (own.high or 0) < 0)
        ]


@dataclass(frozen=True)
class Rows:
    """What both models were measured on. All arrays are [N]."""

    truths: Floats  # 0 or 1, or a target's value
    weights: Floats  # above 0
    keys: Sequence[Codes] = ()  # for each key, the number of each row's value, or -1 where it has none
    level: float = 0.95  # of the intervals

    @cached_property
    def groupings(self) -> list[Codes]:
        return [groups for groups in map(_groups, self.keys) if groups is not None]


def _groups(key: Codes) -> Codes | None:
    """Each row's group, or None if the key has too few values, or none that repeats.

    A row goes by itself if it has no value, or one that most rows have: that is a filler such as "guest".
    """
    sizes = np.bincount(key + 1)
    if np.count_nonzero(sizes[1:]) < LEAST_GROUPS or sizes[1:].max() == 1:
        return None
    alone = (key < 0) | (sizes[key + 1] > len(key) / 2)
    return np.where(alone, alone.cumsum(), key) % _POOLS


@cache
def _halves() -> NDArray[np.float32]:
    """[draws, pools]: 1 for the pools that are in a draw, each with a chance of one half."""
    return np.random.default_rng(0).integers(0, 2, (_DRAWS, _POOLS), np.int8).astype(np.float32)


def _grouped_bounds(terms: Floats, shares: Floats, groups: Codes, level: float) -> tuple[float, float]:
    """Quantiles of the change in the estimate when only a random half of the groups is kept (Hartigan, 1969).

    A normal or Student's interval misses its level when a few groups hold many of the rows, and this one does not.
    """
    sums = np.stack([np.bincount(groups, each, _POOLS) for each in (terms, shares)], 1, dtype=np.float32)
    changes, kept = (_halves() @ sums).T
    low, high = np.quantile(changes[kept > 0] / kept[kept > 0], [(1 - level) / 2, (1 + level) / 2])
    return float(low), float(high)


def _bounds(changes: Floats, rows: Rows, classes: Sequence[NDArray[np.bool_]]) -> tuple[float, float] | None:
    """How far the interval reaches below and above a mean of `changes`. Each class of rows adds an error of its own.

    Of several keys, the one that gives the widest interval counts. There is none if a class has only one row.
    """
    terms, shares, variance = np.zeros(len(changes)), np.zeros(len(changes)), 0.0
    for own in classes:
        if (count := np.count_nonzero(own)) < 2:
            return None
        shares[own] = rows.weights[own] / rows.weights[own].sum()
        terms[own] = (changes[own] - shares[own] @ changes[own]) * shares[own]
        variance += np.square(terms[own]).sum() * count / (count - 1)
    reach = NormalDist().inv_cdf((1 + rows.level) / 2) * math.sqrt(variance)
    found = (_grouped_bounds(terms, shares / len(classes), groups, rows.level) for groups in rows.groupings)
    return max(found, key=lambda bounds: bounds[1] - bounds[0], default=(-reach, reach))


def _difference(a: float, b: float, bounds: tuple[float, float] | None) -> Difference:
    return Difference(a, b, b - a, *(b - a + reach for reach in bounds or ()))


def _mean(a: Floats, b: Floats, rows: Rows) -> Difference:
    """Of a metric that is the weighted mean of a value for each row."""
    if not len(a):
        return Difference()
    first, second = (float(np.average(values, weights=rows.weights)) for values in (a, b))
    return _difference(first, second, _bounds(b - a, rows, [np.ones(len(a), bool)]))


def _auc(a: Floats, b: Floats, rows: Rows) -> Difference:
    clicked = rows.truths == 1
    if clicked.all() or not clicked.any():
        return Difference()
    beaten = (ScoreCounts(math.inf).add(clicked, own, rows.weights).shares_beaten(clicked, own) for own in (a, b))
    a, b = (np.where(clicked, own, 1 - own) for own in beaten)  # the share of each row's pairs that are in order
    first, second = (float(np.average(own[clicked], weights=rows.weights[clicked])) for own in (a, b))
    return _difference(first, second, _bounds(b - a, rows, [clicked, ~clicked]))


def _calibration(a: Floats, b: Floats, rows: Rows) -> Difference:
    if not rows.truths.any():
        return Difference()
    first, second = (float(rows.weights @ sigmoid(logits) / (rows.weights @ rows.truths)) for logits in (a, b))
    return Difference(first, second, second - first)


def task(a: Floats, b: Floats, rows: Rows) -> TaskChange:
    """Compare two models' logits for a 0/1 label."""
    losses = [np.logaddexp(0, logits * (1 - 2 * rows.truths)) for logits in (a, b)]
    return TaskChange(len(a), _auc(a, b, rows), _mean(losses[0], losses[1], rows), calibration=_calibration(a, b, rows))


def target_task(a: Floats, b: Floats, rows: Rows) -> TaskChange:
    """Compare two models' scores for a real-valued target."""
    rmse = Difference()
    if len(a):
        squares = np.square(a - rows.truths), np.square(b - rows.truths)
        # √b − √a = (b − a) / (√a + √b), so the interval of the mean squares, scaled, is that of their roots.
        roots = [math.sqrt(np.average(own, weights=rows.weights)) for own in squares]
        first, second = (own / (sum(roots) or 1) for own in squares)
        rmse = replace(_mean(first, second, rows), a=roots[0], b=roots[1])
    mae = _mean(np.abs(a - rows.truths), np.abs(b - rows.truths), rows)
    return TaskChange(len(a), Difference(), Difference(), rmse, mae)
