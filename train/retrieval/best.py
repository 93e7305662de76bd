"""Keeps each user's best items so far, as candidates are offered. Of equal scores, the commoner item comes first."""

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined
from ctrmill.train.data.events import Histories
from ctrmill.train.data.fields import Float32s, Ids

TILE_SCORES = 1 << 19  # that are offered at once. So many stay in the processor's cache
_BLOCK = 128

Mask = NDArray[np.bool_]


@inlined
def _has_seen(seen: Ids, low: int, high: int, item: int) -> bool:
    while low < high:
        middle = (low + high) // 2
        if seen[middle] == item:
            return True
        low, high = (middle + 1, high) if seen[middle] < item else (low, middle)
    return False


@inlined
def _reaches(scores: Float32s, least: np.float32) -> bool:
    """Whether any score is at least `least`. With no early exit, it compiles to vector instructions."""
    found = False
    for at in range(len(scores)):
        found |= scores[at] >= least
    return found


@inlined
def _insert(items: Ids, scores: Float32s, item: int, score: np.float32) -> None:
    at = len(items)
    while at and (scores[at - 1], -items[at - 1]) < (score, -item):
        if at < len(items):
            items[at], scores[at] = items[at - 1], scores[at - 1]
        at -= 1
    if at < len(items):
        items[at], scores[at] = item, score


@in_place_kernel
def _offer(
    users: Ids, candidates: Ids, offered: Float32s, allowed: Mask, seen: Ids, offsets: Ids, items: Ids, scores: Float32s
) -> None:
    for row, user in enumerate(users):
        own = candidates[row % len(candidates)]
        for start in range(0, offered.shape[1], _BLOCK):
            if not _reaches(offered[row, start : start + _BLOCK], scores[user, -1]):
                continue
            for column in range(start, min(start + _BLOCK, offered.shape[1])):
                item, score = own[column], offered[row, column]
                wanted = score >= scores[user, -1] and score > -np.inf and item >= 0 and allowed[item]
                if wanted and not _has_seen(seen, offsets[user], offsets[user + 1], item):
                    _insert(items[user], scores[user], item, score)


@in_place_kernel
def _fill(order: Ids, values: Float32s, taken: Mask, seen: Ids, offsets: Ids, items: Ids, scores: Float32s) -> None:
    for user in range(len(items)):
        if items[user, -1] >= 0:
            continue
        count = 0
        while items[user, count] >= 0:
            taken[items[user, count]], count = True, count + 1
        for item in order:
            if count == items.shape[1]:
                break
            if not (taken[item] or _has_seen(seen, offsets[user], offsets[user + 1], item)):
                items[user, count] = item
                scores[user, count], count = min(values[item], scores[user, count - 1] if count else np.inf), count + 1
        for at in range(count):
            taken[items[user, at]] = False


class Best:
    """Holds B users' lists as `items` and `scores`, both [B, top], best first. An empty place has the item -1."""

    def __init__(self, histories: Histories, top: int, allowed: Mask, include_seen: bool) -> None:
        self.items = np.full((len(histories), top), -1)
        self.scores = np.full((len(histories), top), -np.inf, np.float32)
        self._allowed, self._offsets = allowed, histories.offsets * (not include_seen)
        owners = np.arange(len(histories)).repeat(np.diff(histories.offsets))
        self._seen = np.sort(owners * len(allowed) + histories.items) % len(allowed)
        self.seen_counts = np.diff(self._offsets)

    def offer(self, users: Ids, candidates: Ids, scores: Float32s) -> None:
        """Offer `candidates`, [users or 1, N], with `scores`, [users, N]. No user may be offered an item twice."""
        _offer(users, candidates, scores, self._allowed, self._seen, self._offsets, self.items, self.scores)

    def clear(self, users: Ids) -> None:
        self.items[users], self.scores[users] = -1, -np.inf

    def fill(self, order: Ids, scores: Float32s) -> None:
        """Fill the empty places with items in this `order`. Their `scores`, by item, are capped, so lists fall."""
        _fill(order, scores, np.zeros(len(scores), bool), self._seen, self._offsets, self.items, self.scores)
