"""AUC and its curves, over any number of rows in bounded memory.

Rows are ranked by their float32 logit, because the sigmoid rounds different logits to one score. Only the weight of
each class at each distinct logit is kept. Past `EXACT_SCORES` of those, neighbouring logits are merged, and AUC comes
with a bound on its error.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctrmill.train.tasks.figures import Codes, Floats
from ctrmill.train.tasks.meter import LEAST_TERMS, Z

EXACT_SCORES = 1 << 22


def sigmoid(logits: ArrayLike) -> Floats:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))


def _keys(logits: ArrayLike) -> Codes:
    """Map logits to whole numbers below 2³² that have the same order."""
    bits = (np.asarray(logits, np.float32) + np.float32(0)).view(np.int32).astype(np.int64)  # −0 + 0 is 0
    return np.where(bits < 0, ~bits, bits + 2**31)


def _logits(keys: Codes) -> NDArray[np.float32]:
    return np.where(keys < 2**31, ~keys, keys - 2**31).astype(np.int32).view(np.float32)


def _starts(ordered: Codes) -> NDArray[np.intp]:
    """Find where each run of equal values starts."""
    return np.flatnonzero(np.diff(ordered, prepend=-1))


class LogitCounts:
    """Counts the rows of a 0/1 label by segment and logit, in at most about `limit` entries."""

    def __init__(self, limit: float | None = None) -> None:
        self._limit = limit or EXACT_SCORES
        self._dropped_bits = 0  # of each logit
        self._keys = [np.zeros(0, np.int64)]  # each is a segment above a logit's 32 bits
        self._counts = [np.zeros((3, 0))]  # for each key: rows, positive weight and negative weight

    def add(self, labels: Floats, logits: Floats, weights: Floats, segments: Codes | int = 0) -> "LogitCounts":
        """Count some rows. All arrays are [N]."""
        counts = np.stack([np.ones(len(weights)), weights * labels, weights * (1 - labels)])
        self.add_piece([np.zeros(1), segments << 32 | _keys(logits), counts])
        return self

    def pieces(self, count: int) -> Iterator[list[NDArray[Any]]]:
        """Split the counts into messages for other hosts to `add_piece`. Each is flat arrays of 8-byte numbers."""
        keys, counts = self._merged()
        for own, rows in zip(np.array_split(keys, count), np.array_split(counts, count, 1), strict=True):
            yield [np.array([self._dropped_bits]), own, rows.ravel()]

    def add_piece(self, piece: Sequence[NDArray[Any]]) -> None:
        dropped_bits, keys, counts = piece
        self._dropped_bits = max(self._dropped_bits, int(dropped_bits[0]))
        self._keys.append(keys)
        self._counts.append(counts.reshape(3, -1))
        if sum(map(len, self._keys[1:])) > self._limit / 2:
            self._merged()

    def _merged(self) -> tuple[Codes, Floats]:
        """Merge what was added, and give the distinct keys in order with their counts."""
        if self._keys[1:]:
            keys = np.concatenate(self._keys) >> self._dropped_bits
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            while len(starts := _starts(keys)) > self._limit and self._dropped_bits < 32:
                keys, self._dropped_bits = keys >> 1, self._dropped_bits + 1
            rows = (np.concatenate([counts[row] for counts in self._counts])[order] for row in range(3))
            self._counts = [np.stack([np.add.reduceat(row, starts) for row in rows])]
            self._keys = [keys[starts] << self._dropped_bits]
        return self._keys[0], self._counts[0]

    def totals(self) -> Floats:
        """Each segment's rows, positive weight and negative weight: [3, segments]."""
        keys, counts = self._merged()
        return np.stack([np.bincount(keys >> 32, each, 1) for each in counts])

    def _shares(self) -> tuple[Codes, Floats, Floats]:
        """For each key: its segment; its share of that segment's positives and negatives; and the shares below it.

        A tie counts as half below. As shares, heavy segments cannot swamp light ones in the running sum.
        """
        keys, counts = self._merged()
        segments, totals = keys >> 32, self.totals()[1:]
        shares = counts[1:] / np.where(totals, totals, np.inf)[:, segments]
        below, starts = shares.cumsum(1) - shares, _starts(segments)
        below -= np.repeat(below[:, starts], np.diff(starts, append=len(keys)), axis=1)
        return segments, shares, below + shares / 2

    def aucs(self) -> tuple[Floats, Floats]:
        """Each segment's AUC, or NaN where it lacks a class; and the most by which that can be off.

        Merging logits can only turn a right or wrong pair of rows into a tie, which is worth a half.
        """
        segments, (positive, negative), below = self._shares()
        aucs = np.bincount(segments, positive * below[1], 1).clip(0, 1)
        errors = np.bincount(segments, positive * negative / 2, 1) * float(bool(self._dropped_bits))
        return np.where(self.totals()[1:].all(0), aucs, np.nan), np.asarray(errors)

    def bounds(self, rows: ArrayLike) -> Floats:
        """DeLong's 95% intervals, [2, segments], on the logit scale so that they stay within 0 and 1.

        `rows` is [2, segments]: the effective numbers of positive and of negative rows.
        """
        segments, shares, below = self._shares()
        means, squares = (
            np.stack([np.bincount(segments, each, 1) for each in shares * below[::-1] ** n]) for n in (1, 2)
        )
        rows = np.where(np.greater(rows, LEAST_TERMS - 1e-6), rows, np.nan)
        aucs = np.where((means[0] > 1e-12) & (means[0] < 1 - 1e-12), means[0], np.nan)
        reach = Z * np.sqrt(np.sum(np.maximum(squares - means**2, 0) / (rows - 1), 0)) / (aucs * (1 - aucs))
        with np.errstate(invalid="ignore"):
            return sigmoid(np.log(aucs / (1 - aucs)) + np.stack([-reach, reach]))

    def shares_beaten(self, labels: Floats, logits: Floats) -> Floats:
        """For each of these rows, which must have been added, give the share of the other class that scores lower."""
        places = np.searchsorted(self._merged()[0], _keys(logits), side="right") - 1
        return np.asarray(self._shares()[2][labels.astype(np.intp), places])

    def roc_points(self, points: int = 200) -> Floats:
        """False and true positive rates, [up to `points`, 2], spread along the curve. Empty for one class."""
        if not self.totals().all():
            return np.empty((0, 2))
        true, false = (np.concatenate([[0], np.cumsum(side[::-1])]) for side in self._merged()[1][1:])
        true, false = true / true[-1], false / false[-1]
        return np.stack([false, true], 1)[np.unique(np.searchsorted(true + false, np.linspace(0, 2, points)))]

    def calibration_bins(self, bins: int = 10) -> list[dict[str, float]]:
        """Up to `bins` bins of about equal rows, each with its mean score and its rate. Rows that tie share a bin."""
        keys, (rows, positive, negative) = self._merged()
        index = ((rows.cumsum() - rows) * bins // max(rows.sum(), 1)).astype(np.int64)
        weight = positive + negative
        sums = (np.bincount(index, each).tolist() for each in (rows, weight, weight * sigmoid(_logits(keys)), positive))
        return [
            {"rows": int(count), "score": score / total, "rate": clicks / total}
            for count, total, score, clicks in zip(*sums, strict=True)
            if total
        ]
