"""Numbers as embeddings: a number's embedding runs in straight lines between learned vectors at its quantiles.

    e(x) = Σₖ (rₖ(x) − ½) wₖ, where the ramp rₖ rises from 0 to 1 between knots k and k + 1

Only the order of the numbers matters much, so no transform need be chosen, and an outlier counts as the last knot.
Gorishniy et al., On Embeddings for Numerical Features in Tabular Deep Learning, 2022.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

STORED_STEP = 1e-6  # stored numbers have six decimals
LEAST_ZEROS = 10


def fit_knots(values: NDArray[np.float32], count: int) -> tuple[float, ...]:
    """At most `count` rising knots for a sample of one field's stored numbers.

    A missing number is stored as 0. So if there are zeros, knots just beside 0 give them an embedding of their own.
    """
    distinct, times = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return ()
    around = [-STORED_STEP, 0, STORED_STEP] if np.count_nonzero(values == 0) >= LEAST_ZEROS else []
    for _ in range(20):  # a common value takes one knot, and leaves the others to the rest
        times = np.minimum(times, times.sum() / min(count - len(around), len(distinct)))
    ends = np.cumsum(times)
    places = np.searchsorted(ends, np.linspace(ends[0] / 2, ends[-1] - times[-1] / 2, count - len(around)))
    knots = np.unique(
        np.array([*distinct[places[:-1]], distinct[-1], *around], np.float32).clip(distinct[0], distinct[-1])
    )
    return tuple(knots.tolist())


def ramps(numbers: tf.Tensor, knots: Sequence[Sequence[float]], count: int) -> tf.Tensor:
    """From [B, D] and each field's knots to [B, D, count]: each ramp less ½, and zeros where a field has fewer."""
    starts, slopes, halves = np.zeros((3, len(knots), count), np.float32)
    for field, own in enumerate(knots):
        used = slice(max(len(own) - 1, 0))
        starts[field, used], slopes[field, used], halves[field, used] = own[:-1], 1 / np.diff(own), 0.5
    return tf.clip_by_value((numbers[:, :, None] - starts) * slopes, 0, 1) - halves
