"""Spearman's rank correlation."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import ArrayLike


def spearman(first: ArrayLike, second: ArrayLike) -> float | None:
    """Correlate the ranks of two sets of values, where ties share their mean rank. None if either is constant."""
    x, y = (np.asarray(pc.rank_quantile(np.asarray(own, np.float64)), np.float64) for own in (first, second))
    return float(np.corrcoef(x, y)[0, 1]) if min(len(np.unique(x)), len(np.unique(y))) > 1 else None
