"""Statistics of a sampled column against a label, to find leaks and to tell measures from codes."""

import math

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.logs.draft.columns import SampledColumn

LEAKING_AUC = 0.95  # no honest field comes near it alone
LEAST_OF_A_CLASS = 10
_BINS = 8

Floats = NDArray[np.float64]


def _auc(scores: Floats, positive: NDArray[np.bool_]) -> float:
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive]) + np.searchsorted(negatives, scores[positive], "right")
    return float(below.mean()) / 2 / len(negatives)


def separation(column: SampledColumn, positive: NDArray[np.bool_], by_values: bool) -> float:
    """The AUC of the column alone: by its numbers either way up, or `by_values`' rates in the other half of the rows.

    Among numbers, text is told only from an empty cell, which is enough to catch the time of a purchase.
    """
    codes = np.asarray(column.texts.dictionary_encode().indices, np.int64)
    cells = 2 * codes + np.random.default_rng(0).integers(0, 2, len(codes))
    ones, rows = (np.bincount(cells, weights, 2 * codes.max() + 2)[cells ^ 1] for weights in (positive, None))
    by_rate = _auc((ones + 0.1 * positive.mean()) / (rows + 0.1), positive)
    by_number = _auc(np.where(np.isnan(column.numbers), -np.inf, column.numbers), positive)
    return max(by_rate * by_values, by_number, 1 - by_number)


def only_on_positives(column: SampledColumn, positive: NDArray[np.bool_]) -> bool:
    """Whether the column is blank wherever the label is 0, and filled too often for that to be chance.

    Blank is empty, 0, -1, or what most rows of label 0 hold, such as "none" or -999.
    """
    codes = np.asarray(column.texts.dictionary_encode().indices)
    usual = np.bincount(codes[~positive], minlength=1).argmax()
    empty = (np.asarray(column.texts) == "") | np.isin(column.numbers, (0, -1))
    filled = ~empty & ((codes != usual) | (np.mean(codes[~positive] == usual) < 0.5))
    rate, count = float(positive.mean()), int(filled.sum())
    strays = int((filled & ~positive).sum())
    return count >= LEAST_OF_A_CLASS and rate**count < 1e-6 and strays <= 0.02 * count * (1 - rate)


def _explained(groups: NDArray[np.intp], truths: Floats) -> float:
    """Chi-squared of standardised `truths` by group, less what chance gives."""
    sizes = np.bincount(groups)
    return float((np.bincount(groups, truths)[sizes > 0] ** 2 / sizes[sizes > 0]).sum()) - np.count_nonzero(sizes) + 1


def moves_with(numbers: Floats, target: Floats) -> bool:
    """Whether the two all but agree, in their values or in their order, as a target and its logarithm do."""
    known = np.isfinite(numbers) & np.isfinite(target)
    pair = np.stack([numbers[known], target[known]])
    if known.sum() < 20 or not pair.std(1).all():
        return False
    ranks = [np.searchsorted(np.sort(own), own) + np.searchsorted(np.sort(own), own, "right") for own in pair]
    return any(np.abs(np.corrcoef(each)).min() > 0.99 for each in (pair, np.stack(ranks)))


def has_order(numbers: Floats, truths: Floats) -> bool | None:
    """True if near numbers have alike outcomes, as a measure's do; False if they differ, as codes do; else None.

    The commonest number is left out, as it often stands for "none".
    """
    known = np.isfinite(numbers) & np.isfinite(truths)
    values, codes, counts = np.unique(numbers[known], return_inverse=True, return_counts=True)
    kept = codes != counts.argmax() if len(values) > _BINS else codes < 0
    codes, truths = codes[kept], truths[known][kept]
    if not (len(truths) and truths.std()):
        return None
    truths = (truths - truths.mean()) / truths.std()
    bins = min(_BINS, len(values) // 3)
    by_range = _explained(np.searchsorted(np.sort(codes), codes) * bins // len(codes), truths)
    by_value, noise = _explained(codes, truths), math.sqrt(2 * len(values))
    if by_range > 30 and by_range > 0.7 * (by_value - 2 * noise):
        return True
    return False if by_value - by_range > 5 * noise and by_range < 0.5 * by_value else None
