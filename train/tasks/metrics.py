"""Exact metrics of a binary task, in float64.

Every function takes 1-D arrays: labels of 0 or 1, logits, and optional weights. Rows are ranked by logit, because
the sigmoid rounds different logits to one score. `None` stands for "undefined".
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctrmill.formats.core.errors import DataError

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]


@dataclass(frozen=True)
class Metrics:
    rows: int
    auc: float | None
    logloss: float | None
    calibration: float | None  # mean score / click rate, both weighted


@dataclass(frozen=True)
class GroupedAuc:
    auc: float | None
    groups: int  # those that have both classes
    skipped: int


@dataclass(frozen=True)
class CalibrationBin:
    rows: int
    score: float  # weighted mean
    rate: float  # weighted share of positives


def sigmoid(logits: ArrayLike) -> Floats:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))


def measure(labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
    z, positive, negative = _rows(labels, logits, weights)
    clicks, others = float(positive.sum()), float(negative.sum())
    loss = float(_losses(z, positive, negative).sum())
    auc = None
    if clicks and others:
        up, down = _by_logit(z, positive, negative)
        auc = float((up * (np.cumsum(down) - down / 2)).sum()) / (clicks * others)
    return Metrics(
        rows=len(z),
        auc=auc,
        logloss=loss / (clicks + others) if clicks + others else None,
        calibration=float(((positive + negative) * sigmoid(z)).sum()) / clicks if clicks else None,
    )


def measure_segments(
    labels: ArrayLike, logits: ArrayLike, segments: Codes, weights: ArrayLike | None = None
) -> list[Metrics]:
    """`measure` for each segment at once. Every code from 0 to the largest must occur."""
    z, positive, negative = _rows(labels, logits, weights)
    weight = positive + negative
    columns = (
        np.bincount(segments).tolist(),
        _defined(_aucs(z, positive, negative, segments)),
        _ratios(np.bincount(segments, _losses(z, positive, negative)), np.bincount(segments, weight)),
        _ratios(np.bincount(segments, weight * sigmoid(z)), np.bincount(segments, positive)),
    )
    return list(map(Metrics, *columns))


def grouped_auc_segments(
    labels: ArrayLike,
    logits: ArrayLike,
    groups: ArrayLike,
    segments: Codes,
    count: int,
    weights: ArrayLike | None = None,
) -> list[GroupedAuc]:
    """GAUC within each of `count` segments: the mean of each group's AUC, weighted by its rows there.

    `groups` are integer codes, in any order. A group that spans several segments counts in each.
    """
    codes = np.unique(np.asarray(groups), return_inverse=True)[1]
    pairs, group, rows = np.unique(codes * count + segments, return_inverse=True, return_counts=True)
    aucs = _aucs(*_rows(labels, logits, weights), group)
    used = ~np.isnan(aucs)
    total, counted, kept, skipped = (
        np.bincount(pairs % count, column, count) for column in (np.nan_to_num(aucs) * rows, used * rows, used, ~used)
    )
    return list(map(GroupedAuc, _ratios(total, counted), map(int, kept), map(int, skipped)))


def roc_points(
    labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None = None, points: int = 200
) -> tuple[Floats, Floats]:
    """False and true positive rates at up to `points` thresholds, spread along the curve. Empty for one class."""
    z, positive, negative = _rows(labels, logits, weights)
    if not (positive.any() and negative.any()):
        return np.empty(0), np.empty(0)
    true, false = (np.concatenate([[0], np.cumsum(side[::-1])]) for side in _by_logit(z, positive, negative))
    true, false = true / true[-1], false / false[-1]
    kept = np.unique(np.searchsorted(true + false, np.linspace(0, 2, points)))
    return false[kept], true[kept]


def calibration_bins(
    labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None = None, bins: int = 10
) -> list[CalibrationBin]:
    """Up to `bins` bins of about equal rows, by rising score. Rows that tie share a bin."""
    z, positive, negative = _rows(labels, logits, weights)
    index = np.searchsorted(np.sort(z), z) * bins // max(len(z), 1)
    weight = positive + negative
    sums = (np.bincount(index, column) for column in (None, weight, weight * sigmoid(z), positive))
    return [
        CalibrationBin(int(rows), float(score / total), float(clicks / total))
        for rows, total, score, clicks in zip(*sums, strict=True)
        if total
    ]


def _rows(labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None) -> tuple[Floats, Floats, Floats]:
    """Each row's logit, its weight as a positive, and its weight as a negative."""
    y, z = np.asarray(labels, np.float64), np.asarray(logits, np.float64)
    w = np.ones_like(z) if weights is None else np.asarray(weights, np.float64)
    if not (z.ndim == 1 and y.shape == z.shape == w.shape):
        raise ValueError(f"labels, logits and weights must be 1-D and alike, not {y.shape}, {z.shape} and {w.shape}")
    if bad := np.count_nonzero(~np.isfinite(z)):
        raise DataError(
            f"{bad:,} of {len(z):,} scores are not finite: the model has diverged. Lower its learning rate."
        )
    return z, w * y, w * (1 - y)


def _losses(z: Floats, positive: Floats, negative: Floats) -> Floats:
    return positive * np.logaddexp(0, -z) + negative * np.logaddexp(0, z)


def _defined(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _ratios(above: ArrayLike, below: ArrayLike) -> list[float | None]:
    return _defined(np.divide(above, np.where(below, below, np.nan)))


def _aucs(z: Floats, positive: Floats, negative: Floats, group: Codes) -> Floats:
    """Each group's AUC, or NaN where it lacks a class."""
    clicks, others = np.bincount(group, positive), np.bincount(group, negative)
    used = (clicks > 0) & (others > 0)
    if not used.any():
        return np.full(len(used), np.nan)
    # As shares of their group's weight, so that heavy groups cannot swamp light ones in the running sum.
    positive = positive / np.where(used, clicks, np.inf)[group]
    negative = negative / np.where(used, others, np.inf)[group]
    order = np.lexsort((z, group))
    ties = np.flatnonzero(_changes(z[order]) | _changes(group[order]))
    up, down = np.add.reduceat(positive[order], ties), np.add.reduceat(negative[order], ties)
    owner = group[order[ties]]
    below = np.cumsum(down) - down
    below -= below[_changes(owner)][owner]
    return np.where(used, np.bincount(owner, up * (below + down / 2)).clip(0, 1), np.nan)


def _changes(ordered: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Where each run of equal values starts."""
    return np.concatenate([[True], ordered[1:] != ordered[:-1]])


def _by_logit(z: Floats, positive: Floats, negative: Floats) -> tuple[Floats, Floats]:
    """Positive and negative weight at each distinct logit, in rising order."""
    order = np.argsort(z)
    ties = np.flatnonzero(_changes(z[order]))
    return np.add.reduceat(positive[order], ties), np.add.reduceat(negative[order], ties)
