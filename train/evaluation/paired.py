"""How much one model beats another on the same rows, with a 95% interval.

Each metric is close to a sum of independent terms, one a row. The two models' terms are subtracted row by row, which
cancels the noise that they share. For AUC with equal weights, that is the test of DeLong et al., 1988.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ctrmill.train.tasks.metrics import Floats, ScoreCounts

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Difference:
    """One metric of models A and B. `None` stands for "undefined"."""

    a: float | None = None
    b: float | None = None
    difference: float | None = None  # b − a
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Task:
    rows: int
    auc: Difference
    logloss: Difference
    rmse: Difference | None = None  # these two are a target's, whose others are undefined
    mae: Difference | None = None

    @property
    def shown(self) -> list[tuple[str, Difference]]:
        """The metrics that this kind of task has, by title."""
        if self.rmse and self.mae:
            return [("RMSE", self.rmse), ("MAE", self.mae)]
        return [("AUC", self.auc), ("log loss", self.logloss)]

    @property
    def worse(self) -> list[str]:
        """The metrics whose whole interval is on the side where B is worse."""
        return [title for title, own in self.shown if ((own.high or 0) < 0 if title == "AUC" else (own.low or 0) > 0)]


def _variance(values: Floats, weights: Floats) -> float:
    """Of the weighted mean of `values`. Not a number if there is only one."""
    terms = (values - np.average(values, weights=weights)) * weights / weights.sum()
    return float(np.square(terms).sum()) * len(terms) / (len(terms) - 1) if len(terms) > 1 else math.nan


def _difference(a: Floats, b: Floats, weights: Floats, more_variance: float = 0.0) -> Difference:
    first, second = (float(np.average(values, weights=weights)) for values in (a, b))
    change, reach = second - first, _Z * math.sqrt(_variance(b - a, weights) + more_variance)
    return Difference(first, second, change, *(() if math.isnan(reach) else (change - reach, change + reach)))


def _auc(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats) -> Difference:
    if clicked.all() or not clicked.any():
        return Difference()
    a, b = (ScoreCounts(math.inf).add(clicked, logits, weights).shares_beaten(clicked, logits) for logits in (a, b))
    return _difference(a[clicked], b[clicked], weights[clicked], _variance((b - a)[~clicked], weights[~clicked]))


def _logloss(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats) -> Difference:
    if not len(clicked):
        return Difference()
    a, b = (np.logaddexp(0, np.where(clicked, -logits, logits)) for logits in (a, b))
    return _difference(a, b, weights)


def task(clicked: NDArray[np.bool_], a: Floats, b: Floats, weights: Floats) -> Task:
    """From each model's logits, which are finite, and weights above 0."""
    return Task(len(clicked), _auc(clicked, a, b, weights), _logloss(clicked, a, b, weights))


def target_task(values: Floats, a: Floats, b: Floats, weights: Floats) -> Task:
    """From a target's values, and each model's scores in its units."""
    rmse = mae = Difference()
    if len(values):
        squares = np.square(a - values), np.square(b - values)
        # √b − √a = (b − a) / (√a + √b), so the interval of the mean squares, scaled, is that of their roots.
        roots = [math.sqrt(np.average(own, weights=weights)) for own in squares]
        first, second = (own / (sum(roots) or 1) for own in squares)
        rmse = replace(_difference(first, second, weights), a=roots[0], b=roots[1])
        mae = _difference(np.abs(a - values), np.abs(b - values), weights)
    return Task(len(values), Difference(), Difference(), rmse, mae)
