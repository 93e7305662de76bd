"""How much one model beats another on the same rows, with a 95% interval.

Each metric is close to a sum of terms, one a row. The two models' terms are subtracted row by row, which cancels the
noise that they share. For AUC with equal weights and independent rows, that is the test of DeLong et al., 1988.

One user's rows are not independent, so where rows have a key, the terms are first summed for each of its values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ctrmill.train.tasks.figures import Codes, Floats, Metric

LEAST_GROUPS = 20  # a key with fewer values, such as a device, names fixed segments and not a sample of users
_POOLS = 512  # groups are pooled into this many, which bounds the work and keeps each group whole
_DRAWS = 8000  # enough for the level that 100 segments need


@dataclass(frozen=True)
class Difference:
    """One metric of models A and B. `None` stands for "undefined"."""

    a: float | None = None
    b: float | None = None
    difference: float | None = None  # b − a
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class PairedRows:
    """The weights and keys of the rows that both models scored. All arrays are [N]."""

    weights: Floats  # above 0
    keys: Sequence[Codes] = ()  # for each key, the number of each row's value, or -1 where it has none
    level: float = 0.95  # of the intervals
    groups: Codes | None = None  # the key that makes them ranked lists, if any

    @cached_property
    def groupings(self) -> list[Codes]:
        return [groups for groups in map(_groups, self.keys) if groups is not None]


def _groups(key: Codes) -> Codes | None:
    """Give each row's group, or None if the key has too few values, or none that repeats.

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


def _bounds(changes: Floats, rows: PairedRows, classes: Sequence[NDArray[np.bool_]]) -> tuple[float, float] | None:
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


def difference(a: Floats, b: Floats, rows: PairedRows, classes: Sequence[NDArray[np.bool_]]) -> Difference:
    """Compare the weighted means of two models' values, [N]. Every one of the `classes` of rows has the same means."""
    if not all(own.any() for own in classes):
        return Difference()
    first, second = (float(np.average(own[classes[0]], weights=rows.weights[classes[0]])) for own in (a, b))
    reaches = _bounds(b - a, rows, classes) or ()
    return Difference(first, second, second - first, *(second - first + reach for reach in reaches))


def of_terms(metric: Metric, a: Floats, b: Floats, below: Floats | float, rows: PairedRows) -> Difference:
    """Compare a metric from two models' `Kind.terms`. One that ranks no models gets no interval."""
    if not (total := np.sum(rows.weights * below)):
        return Difference()
    first, second = (float(rows.weights @ own / total) ** (0.5 if metric.root else 1) for own in (a, b))
    # √b − √a = (b − a) / (√a + √b), so the interval of two means, scaled, is that of their roots.
    scale = (first + second or 1) if metric.root else 1
    reaches = _bounds((b - a) / scale, rows, [np.ones(len(a), bool)]) if metric.sign else None
    return Difference(first, second, second - first, *(second - first + reach for reach in reaches or ()))
