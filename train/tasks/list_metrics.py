"""NDCG, MRR and MAP of each group's rows, when they are ranked by score.

A row is relevant if its grade (its label or target) is above 0. Rows with equal scores have no order, so each figure is
the mean over all their orders. McSherry and Najork, Computing Information Retrieval Performance Measures Efficiently
in the Presence of Tied Scores, 2008.
"""

import numpy as np

from ctrmill.train.tasks.figures import Codes, Floats, Metric

CUTOFFS = {k: Metric(f"ndcg@{k}", f"NDCG@{k}", 1, f"1 if a group's best {k} rows come first") for k in (1, 3, 5, 10)}
NDCG = CUTOFFS[10]
MRR = Metric("mrr", "MRR", 1, "1 ÷ the rank of a group's first relevant row")
MAP = Metric("map", "MAP", 1, "the mean precision at each relevant row")
CHANCE = "ndcg@10_by_chance"  # of rows in a random order


def gains(grades: Floats, groups: Codes) -> Floats:
    """2^grade − 1, or 0 for a grade below 0. Each group's are scaled alike, so that large grades do not overflow."""
    grades, tops = np.maximum(grades, 0), np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(tops, groups, grades)
    return np.asarray(np.exp2(grades - tops[groups]) * -np.expm1(-np.log(2) * grades))


def by_group(grades: Floats, scores: Floats, groups: Codes) -> dict[str, Floats]:
    """By metric, each group's figure, [G]. `groups` [N] numbers them from 0, and each must have a relevant row."""
    order = np.lexsort((-scores, groups))
    own, scores, groups = gains(grades, groups)[order], scores[order], groups[order]
    relevant, rows = 1.0 * (grades[order] > 0), np.arange(len(order))
    firsts = np.searchsorted(groups, groups)
    ranks, ideal = rows - firsts + 1, own[np.lexsort((-own, groups))]

    # For each row, its tie: how many rows it has, how many are relevant, and the row's place among them, from 0.
    ties = np.cumsum((ranks == 1) | (scores != np.roll(scores, 1))) - 1
    size, hits = np.bincount(ties)[ties], np.bincount(ties, relevant).astype(np.int64)[ties]
    place, before = rows - np.searchsorted(ties, ties), relevant.cumsum() - relevant
    above = before[rows - place] - before[firsts]  # relevant rows with higher scores

    def ndcg(gain: Floats, k: int) -> Floats:
        discounts = (ranks <= k) / np.log2(ranks + 1)
        return np.asarray(np.bincount(groups, gain * discounts) / np.bincount(groups, ideal * discounts))

    found = {metric.key: ndcg(np.bincount(ties, own)[ties] / size, k) for k, metric in CUTOFFS.items()}
    found[CHANCE] = ndcg((np.bincount(groups, own) / np.bincount(groups))[groups], 10)
    precisions = (above + 1 + place * (hits - 1) / np.maximum(size - 1, 1)) / ranks
    found[MAP.key] = np.bincount(groups, precisions * hits / size) / np.bincount(groups, relevant)
    # The chance that no relevant row of a tie is before a place: C(size − place, hits) / C(size, hits).
    log_factorial, room = np.log(np.arange(size.max(initial=0) + 1).clip(1)).cumsum(), size - place - hits
    ways = log_factorial[size - place] - log_factorial[room.clip(0)] - log_factorial[size] + log_factorial[size - hits]
    is_first = np.exp(np.where((room >= 0) & (above == 0), ways, -np.inf)) * hits / (size - place)
    return found | {MRR.key: np.asarray(np.bincount(groups, is_first / ranks), np.float64)}
