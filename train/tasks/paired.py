"""How much one model beats another on the same rows, with a 95% interval.

Each metric is close to a sum of independent terms, one a row. The two models' terms are subtracted row by row, which
cancels the noise that they share. For AUC with equal weights, that is the test of DeLong et al., 1988.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.documents import Document
from ctrmill.train.tasks.intervals import Z
from ctrmill.train.tasks.metrics import Floats, ScoreCounts, sigmoid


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


def _variance(values: Floats, weights: Floats) -> float:
    """Of the weighted mean of `values`. Not a number if there is only one."""
    terms = (values - np.average(values, weights=weights)) * weights / weights.sum()
    return float(np.square(terms).sum()) * len(terms) / (len(terms) - 1) if len(terms) > 1 else math.nan


def _difference(a: Floats, b: Floats, weights: Floats, z: float, more_variance: float = 0.0) -> Difference:
    first, second = (float(np.average(values, weights=weights)) for values in (a, b))
    change, reach = second - first, z * math.sqrt(_variance(b - a, weights) + more_variance)
    return Difference(first, second, change, *(() if math.isnan(reach) else (change - reach, change + reach)))


def _auc(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats, z: float) -> Difference:
    if clicked.all() or not clicked.any():
        return Difference()
    a, b = (ScoreCounts(math.inf).add(clicked, logits, weights).shares_beaten(clicked, logits) for logits in (a, b))
    return _difference(a[clicked], b[clicked], weights[clicked], z, _variance((b - a)[~clicked], weights[~clicked]))


def _logloss(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats, z: float) -> Difference:
    if not len(clicked):
        return Difference()
    a, b = (np.logaddexp(0, np.where(clicked, -logits, logits)) for logits in (a, b))
    return _difference(a, b, weights, z)


def _calibration(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats) -> Difference:
    if not clicked.any():
        return Difference()
    first, second = (float(weights @ sigmoid(logits) / weights[clicked].sum()) for logits in (a, b))
    return Difference(first, second, second - first)


def task(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats, z: float = Z) -> TaskChange:
    """From each model's logits, which are finite, and weights above 0. Intervals reach `z` standard errors."""
    rows = clicked, a, b, weights
    return TaskChange(len(clicked), _auc(*rows, z), _logloss(*rows, z), calibration=_calibration(*rows))


def target_task(values: Floats, a: Floats, b: Floats, weights: Floats, z: float = Z) -> TaskChange:
    """From a target's values, and each model's scores in its units."""
    rmse = mae = Difference()
    if len(values):
        squares = np.square(a - values), np.square(b - values)
        # √b − √a = (b − a) / (√a + √b), so the interval of the mean squares, scaled, is that of their roots.
        roots = [math.sqrt(np.average(own, weights=weights)) for own in squares]
        first, second = (own / (sum(roots) or 1) for own in squares)
        rmse = replace(_difference(first, second, weights, z), a=roots[0], b=roots[1])
        mae = _difference(np.abs(a - values), np.abs(b - values), weights, z)
    return TaskChange(len(values), Difference(), Difference(), rmse, mae)
