"""Co-visitation: items that users took close together are neighbours. It counts, and needs no TensorFlow.

    pairs(a → b) = Σ 1 / d where b came d events after a, + Σ `backward` / d where it came before
    weight(a → b) = pairs(a → b) / (count(a) × count(b)) ** `damping`
    score(b) = Σ over a history's latest items a, of `fading` ** (a's age) × weight(a → b)

Each count has 10 added, so that a chance meeting of two rare items weighs little.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.metadata import documents
from ctrmill.train.data.events import TRAIN, Events, Histories
from ctrmill.train.data.fields import Float32s, Ids
from ctrmill.train.settings import COVISIT, Fraction, Settings, within

Length = Annotated[int, within(1, 1000)]
Lists = tuple[Ids, NDArray[np.int32], Float32s]  # each item's offset, and all items' neighbours and weights end to end


@dataclass(frozen=True, kw_only=True)
class CovisitSettings(Settings):
    """The settings of `covisit`. It is counted and not trained, so those of training have no effect on it."""

    window: Length = 10  # items at most so many events apart are a pair
    backward: Fraction = 0.5  # the weight of a pair in reverse order
    damping: Fraction = 0.5  # how far popular items are held back, from 0 to 1
    neighbours: Length = 200  # that are kept for each item
    history: Length = 10  # how many of a user's latest items are read
    fading: Fraction = 0.7  # the weight of each of those, as a share of the next one's


def covisit_settings(values: Mapping[str, Any]) -> CovisitSettings:
    return documents.check(CovisitSettings, dict(values), f"Settings of {COVISIT}")


@in_place_kernel
def _count(
    events: tuple[Ids, Ids, Ids, Ids],
    scales: Float32s,
    window: int,
    backward: float,
    most: int,
    scratch: tuple[Float32s, Ids],
    result: Lists,
) -> None:
    """Write each item's `most` neighbours, heaviest first. `places` lists the events by item, from `starts` on."""
    (items, owners, places, starts), (sums, met), (offsets, found, weights) = events, scratch, result
    for item in range(len(scales)):
        count, first = 0, offsets[item]
        for place in places[starts[item] : starts[item + 1]]:
            for other in range(max(place - window, 0), min(place + window + 1, len(items))):
                if owners[other] == owners[place] and (other > place or (other < place and backward > 0)):
                    met[count] = items[other]
                    count += sums[items[other]] == 0
                    sums[items[other]] += (1 if other > place else backward) / abs(other - place)
        for done, other in enumerate(met[:count]):
            weight, at = np.float32(sums[other] * scales[other] * scales[item]), first + min(done, most)
            while at > first and (weights[at - 1], -found[at - 1]) < (weight, -other):
                found[at], weights[at] = found[at - 1], weights[at - 1]
                at -= 1
            found[at], weights[at], sums[other] = other, weight, 0
        offsets[item + 1] = first + min(count, most)


@in_place_kernel
def _scores(
    items: Ids, ends: Ids, lists: Lists, fading: Float32s, sums: Float32s, candidates: Ids, scores: Float32s
) -> None:
    """Add up the neighbours of each history's latest items. `sums` is scratch, all zeros, as long as the catalogue."""
    offsets, found, weights = lists
    for user in range(len(candidates)):
        count = 0
        for age in range(min(ends[user + 1] - ends[user], len(fading))):
            item = items[ends[user + 1] - 1 - age]
            for at in range(offsets[item], offsets[item + 1]):
                before = sums[found[at]]
                sums[found[at]] += weights[at] * fading[age]
                if before == 0 and sums[found[at]] > 0:
                    candidates[user, count], count = found[at], count + 1
        for at in range(count):
            scores[user, at], sums[candidates[user, at]] = sums[candidates[user, at]], 0


def count_neighbours(events: Events, settings: CovisitSettings) -> pa.Table:
    """Count the training events. The result has a row for each item: its `neighbours` and their `weights`."""
    trained, counts = events.splits == TRAIN, events.catalogue.counts
    items, scales = events.items[trained], ((counts + 10.0) ** -settings.damping).astype(np.float32)
    own = items, events.owners[trained], np.argsort(items, kind="stable"), arrays.offsets_of(counts)
    room = np.minimum(counts * 2 * settings.window, settings.neighbours).sum() + 1  # and one for a loser to stand in
    offsets, *found = result = np.zeros(len(counts) + 1, np.int64), np.empty(room, "i4"), np.empty(room, "f4")
    scratch = np.zeros(len(counts), np.float32), np.empty(len(counts) + 1, np.int64)
    _count(own, scales, settings.window, settings.backward, settings.neighbours, scratch, result)
    lists = (pa.LargeListArray.from_arrays(offsets, each[: offsets[-1]]) for each in found)
    return pa.table(dict(zip(("neighbours", "weights"), lists, strict=True)))


class Neighbours:
    """Scores items for users, from the table that `count_neighbours` made."""

    def __init__(self, table: pa.Table, settings: CovisitSettings) -> None:
        (found, offsets), (weights, _) = (arrays.split_lists(each.combine_chunks()) for each in table.columns)
        self.table, self._lists = table, (offsets, np.array(found), np.array(weights))
        self._fading = settings.fading ** np.arange(settings.history, dtype=np.float32)
        self._sums, longest = np.zeros(len(table), np.float32), np.diff(offsets).max(initial=0)
        self.width = min(settings.history * longest, len(table))  # the most candidates that a user gets

    def scores(self, histories: Histories) -> tuple[Ids, Float32s]:
        """Give candidates and their scores, both [B, `width`]. Padding scores -inf. All items must be in the table."""
        shape = len(histories), self.width
        found = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
        _scores(histories.items, histories.offsets, self._lists, self._fading, self._sums, *found)
        return found
