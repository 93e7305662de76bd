"""AUC, log loss and calibration of a 0/1 label, and the errors of a target, over any number of rows in bounded memory.

Rows are ranked by their float32 logit, because the sigmoid rounds different logits to one score. Only the weight of
each class at each distinct logit is kept. Past `EXACT_SCORES` of those, neighbouring logits are merged, and AUC comes
with a bound on its error. Log loss and calibration are sums, and always exact. `None` stands for "undefined".
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from ctrmill.formats.core.errors import DataError

EXACT_SCORES = 1 << 22

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]


@dataclass(frozen=True)
class Metrics:
    rows: int
    auc: float | None
    logloss: float | None
    calibration: float | None  # mean score / click rate, both weighted
    auc_error: float = 0.0  # the most by which `auc` can differ from the exact one
    rmse: float | None = None  # these two are a target's, in its own units, and it has none of the others
    mae: float | None = None


UNDEFINED = Metrics(0, None, None, None)


@dataclass(frozen=True)
class CalibrationBin:
    rows: int
    score: float  # weighted mean
    rate: float  # weighted share of positives


def sigmoid(logits: ArrayLike) -> Floats:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))


def _keys(logits: ArrayLike) -> Codes:
    """Whole numbers below 2³² that are in the order of the logits."""
    bits = (np.asarray(logits, np.float32) + np.float32(0)).view(np.int32).astype(np.int64)  # −0 + 0 is 0
    return np.where(bits < 0, ~bits, bits + 2**31)


def _logits(keys: Codes) -> NDArray[np.float32]:
    return np.where(keys < 2**31, ~keys, keys - 2**31).astype(np.int32).view(np.float32)


def _starts(ordered: Codes) -> NDArray[np.intp]:
    """Where each run of equal values starts."""
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def _defined(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def ratios(above: ArrayLike, below: ArrayLike) -> list[float | None]:
    return _defined(np.divide(above, np.where(below, below, np.nan)))


def _columns(truths: ArrayLike, outputs: ArrayLike, weights: ArrayLike | None) -> tuple[Floats, Floats, Floats]:
    y, z = np.asarray(truths, np.float64), np.asarray(outputs, np.float64)
    w = np.ones_like(z) if weights is None else np.asarray(weights, np.float64)
    if not (z.ndim == 1 and y.shape == z.shape == w.shape):
        raise ValueError(f"labels, logits and weights must be 1-D and alike, not {y.shape}, {z.shape}, {w.shape}")
    if bad := np.count_nonzero(~np.isfinite(z)):
        raise DataError(
            f"{bad:,} of {len(z):,} scores are not finite: the model has diverged. Lower its learning rate."
        )
    return y, z, w


def added(sums: Floats, more: Floats) -> Floats:
    """Two arrays of sums by segment, of which either may know more segments."""
    if more.shape[1] > sums.shape[1]:
        sums = np.pad(sums, ((0, 0), (0, more.shape[1] - sums.shape[1])))
    sums[:, : more.shape[1]] += more
    return sums


class ErrorSums:
    """What `ScoreCounts` is for a label, for a target."""

    def __init__(self) -> None:
        self._sums = np.zeros((4, 0))  # by segment: rows, weight, and the weighted squared and absolute errors

    def add(
        self, targets: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None, segments: Codes | None = None
    ) -> "ErrorSums":
        y, z, w = _columns(targets, scores, weights)
        segments = np.zeros(len(z), np.int64) if segments is None else segments
        columns = np.ones_like(w), w, w * np.square(z - y), w * np.abs(z - y)
        self._sums = added(self._sums, np.stack([np.bincount(segments, each) for each in columns]))
        return self

    def pieces(self, count: int) -> Iterator[list[NDArray[Any]]]:
        yield [self._sums.ravel()]

    def add_piece(self, piece: Sequence[NDArray[Any]]) -> None:
        self._sums = added(self._sums, piece[0].reshape(4, -1))

    @property
    def weight(self) -> float:
        return float(self._sums[1].sum())

    def by_segment(self) -> list[Metrics]:
        rows, weights, squares, errors = self._sums
        columns = zip(rows, ratios(np.sqrt(squares), np.sqrt(weights)), ratios(errors, weights), strict=True)
        return [Metrics(int(count), None, None, None, rmse=rmse, mae=mae) for count, rmse, mae in columns]

    def metrics(self) -> Metrics:
        return next(iter(self.by_segment()), UNDEFINED)


class ScoreCounts:
    """The rows that have been added, by segment and logit. Segments are numbered from 0; by default there is one."""

    def __init__(self, limit: float | None = None) -> None:
        self._limit = limit or EXACT_SCORES
        self._dropped_bits = 0  # of each logit
        self._keys = [np.zeros(0, np.int64)]  # each is a segment above a logit's 32 bits
        self._counts = [np.zeros((3, 0))]  # for each key: rows, positive weight and negative weight
        self._sums = np.zeros((6, 0))  # by segment: those three, then positive rows, loss, and weighted scores

    def add(
        self, labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None = None, segments: Codes | None = None
    ) -> "ScoreCounts":
        """All are 1-D, and labels are 0 or 1."""
        y, z, w = _columns(labels, logits, weights)
        segments = np.zeros(len(z), np.int64) if segments is None else segments
        counts = np.stack([np.ones_like(w), w * y, w * (1 - y)])
        columns = (*counts, y, w * np.logaddexp(0, z * (1 - 2 * y)), w * sigmoid(z))
        self._include(segments << 32 | _keys(z), counts, np.stack([np.bincount(segments, each) for each in columns]))
        return self

    def _include(self, keys: Codes, counts: Floats, sums: Floats) -> None:
        self._sums = added(self._sums, sums)
        self._keys.append(keys)
        self._counts.append(counts)
        if sum(map(len, self._keys[1:])) > self._limit / 2:
            self._merged()

    def _merged(self) -> tuple[Codes, Floats]:
        """The distinct keys in order, and their counts."""
        if self._keys[1:]:
            keys = np.concatenate([self._keys[0], np.concatenate(self._keys[1:])]) >> self._dropped_bits
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            while len(starts := _starts(keys)) > self._limit and self._dropped_bits < 32:
                keys, self._dropped_bits = keys >> 1, self._dropped_bits + 1
            rows = (np.concatenate([counts[row] for counts in self._counts])[order] for row in range(3))
            self._counts = [np.stack([np.add.reduceat(row, starts) for row in rows])]
            self._keys = [keys[starts] << self._dropped_bits]
        return self._keys[0], self._counts[0]

    def pieces(self, count: int) -> Iterator[list[NDArray[Any]]]:
        """All that it holds, in pieces that another host can `add_piece`. Each is flat arrays of 8-byte numbers."""
        keys, counts = self._merged()
        pieces = zip(np.array_split(keys, count), np.array_split(counts, count, 1), strict=True)
        for index, (own, rows) in enumerate(pieces):
            yield [np.array([self._dropped_bits]), own, rows.ravel(), self._sums.ravel() * (index == 0)]

    def add_piece(self, piece: Sequence[NDArray[Any]]) -> None:
        dropped_bits, keys, counts, sums = piece
        self._dropped_bits = max(self._dropped_bits, int(dropped_bits[0]))
        self._include(keys, counts.reshape(3, -1), sums.reshape(6, -1))

    def _shares(self) -> tuple[Codes, Floats, Floats]:
        """For each key: its segment; its share of that segment's positives and negatives; and the shares below it.

        A tie counts as half below. As shares, heavy segments cannot swamp light ones in the running sum.
        """
        keys, counts = self._merged()
        segments, totals = keys >> 32, self._sums[1:3]
        shares = counts[1:] / np.where(totals, totals, np.inf)[:, segments]
        below, starts = shares.cumsum(1) - shares, _starts(segments)
        below -= np.repeat(below[:, starts], np.diff(starts, append=len(keys)), axis=1)
        return segments, shares, below + shares / 2

    def aucs(self) -> tuple[Floats, Floats]:
        """Each segment's AUC, or NaN where it lacks a class; and the bound on its error.

        Merging logits can only turn a right or wrong pair of rows into a tie, which is worth a half.
        """
        segments, (positive, negative), below = self._shares()
        count = self._sums.shape[1]
        aucs = np.bincount(segments, positive * below[1], count).clip(0, 1)
        errors = np.bincount(segments, positive * negative / 2, count) * bool(self._dropped_bits)
        return np.where(self._sums[1:3].all(0), aucs, np.nan), np.asarray(errors, np.float64)

    def share_variances(self) -> Floats:
        """[2, segments]: among positives, and among negatives, the variance of the share of the other class beaten."""
        (segments, shares, below), count = self._shares(), self._sums.shape[1]
        moments = [
            [np.bincount(segments, own * other**power, count) for power in (1, 2)]
            for own, other in zip(shares, below[::-1], strict=True)
        ]
        return np.array([squares - means**2 for means, squares in moments])

    def shares_beaten(self, labels: NDArray[np.bool_], logits: ArrayLike) -> Floats:
        """For each of these rows, which have been added: the share of the other class that scores lower."""
        places = np.searchsorted(self._merged()[0], _keys(logits), side="right") - 1
        return np.asarray(self._shares()[2][labels.astype(np.intp), places])

    @property
    def rows(self) -> Codes:
        """By segment, as is `positives`."""
        return np.asarray(self._sums[0], np.int64)

    @property
    def positives(self) -> Codes:
        return np.asarray(self._sums[3], np.int64)

    @property
    def weight(self) -> float:
        """Of all rows."""
        return float(self._sums[1:3].sum())

    def by_segment(self) -> list[Metrics]:
        _, clicks, others, _, losses, scores = self._sums
        aucs, errors = self.aucs()
        columns = self.rows.tolist(), _defined(aucs), ratios(losses, clicks + others), ratios(scores, clicks)
        return list(map(Metrics, *columns, errors.tolist()))

    def metrics(self) -> Metrics:
        """Of the one segment, as are the curves."""
        return next(iter(self.by_segment()), UNDEFINED)

    def roc_points(self, points: int = 200) -> tuple[Floats, Floats]:
        """False and true positive rates at up to `points` thresholds, spread along the curve. Empty for one class."""
        if self.metrics().auc is None:
            return np.empty(0), np.empty(0)
        true, false = (np.concatenate([[0], np.cumsum(side[::-1])]) for side in self._merged()[1][1:])
        true, false = true / true[-1], false / false[-1]
        kept = np.unique(np.searchsorted(true + false, np.linspace(0, 2, points)))
        return false[kept], true[kept]

    def calibration_bins(self, bins: int = 10) -> list[CalibrationBin]:
        """Up to `bins` bins of about equal rows, by rising score. Rows that tie share a bin."""
        keys, (rows, positive, negative) = self._merged()
        index = ((rows.cumsum() - rows) * bins // max(rows.sum(), 1)).astype(np.int64)
        weight = positive + negative
        sums = (np.bincount(index, column) for column in (rows, weight, weight * sigmoid(_logits(keys)), positive))
        return [
            CalibrationBin(int(count), float(score / total), float(clicks / total))
            for count, total, score, clicks in zip(*sums, strict=True)
            if total
        ]


def measure(labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
    """Of rows that are all in memory, and so exact."""
    return ScoreCounts(math.inf).add(labels, logits, weights).metrics()


def spearman(first: ArrayLike, second: ArrayLike) -> float | None:
    """The correlation of their ranks, where ties share their mean rank. It is undefined if either is constant."""
    x, y = (np.asarray(pc.rank_quantile(np.asarray(own, np.float64)), np.float64) for own in (first, second))
    return float(np.corrcoef(x, y)[0, 1]) if min(len(np.unique(x)), len(np.unique(y))) > 1 else None
