"""95% intervals of metrics, from sums that take bounded memory. Rows count as independent."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from ctrmill.train.tasks.metrics import Codes, Floats, added, sigmoid

Z = NormalDist().inv_cdf(0.975)
LEAST_TERMS = 5  # with fewer, the estimate of a variance is too rough to show


class Ratio:
    """Σ above / Σ below in each segment, such as a weighted mean. Its variance is the delta method's."""

    def __init__(self) -> None:
        self._sums = np.zeros((6, 0))

    def add(self, above: Floats, below: Floats, segments: Codes) -> None:
        terms = below > 0, above, below, above * above, above * below, below * below
        self._sums = added(self._sums, np.stack([np.bincount(segments, each) for each in terms]))

    @property
    def effective_rows(self) -> Floats:
        """How many terms of equal weight would be worth as much."""
        return np.asarray(np.square(self._sums[2]) / np.where(self._sums[5], self._sums[5], np.inf))

    def bounds(self) -> Floats:
        """[2, segments], and NaN where there are too few terms. A ratio is never negative."""
        count, above, below, aa, ab, bb = np.where(self._sums[0] >= LEAST_TERMS, self._sums, np.nan)
        ratio = above / below
        reach = Z * np.sqrt(np.maximum(aa - 2 * ratio * ab + ratio**2 * bb, 0) * count / (count - 1)) / below
        return np.stack([np.maximum(ratio - reach, 0), ratio + reach])


def auc_bounds(aucs: Floats, variances: ArrayLike, rows: ArrayLike) -> Floats:
    """DeLong's, on the logit scale so that it stays within 0 and 1.

    For each class, [2, segments]: the variance among its rows of the share of the other class beaten; and its rows.
    """
    rows = np.where(np.greater(rows, LEAST_TERMS - 1e-6), rows, np.nan)
    aucs = np.where((aucs > 1e-12) & (aucs < 1 - 1e-12), aucs, np.nan)
    reach = Z * np.sqrt(np.sum(np.maximum(variances, 0) / (rows - 1), 0)) / (aucs * (1 - aucs))
    with np.errstate(invalid="ignore"):
        return sigmoid(np.log(aucs / (1 - aucs)) + np.stack([-reach, reach]))
