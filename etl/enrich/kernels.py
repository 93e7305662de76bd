"""The compiled loops of `measures`.

Facts are sorted by key, and then by the time at which they became known. Key k has those from `bounds[k]` up to
`bounds[k + 1]`. The queries `waiting[firsts[f + 1] : firsts[f + 2]]` are those whose last visible fact is f.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, Ints
from ctrmill.formats.core.compute.kernels import in_place_kernel, inlined
from ctrmill.formats.features.strings import WHOLE, Offsets, hash_at, unwrap

Floats = NDArray[np.float64]


def hashed(texts: pa.Array) -> Ints:
    """Hash each text to 64 bits, of which the high ones are best."""
    _hash(*unwrap(texts), found := np.empty(len(texts), np.int64))
    return found


@in_place_kernel
def _hash(offsets: Offsets, content: Bytes, hashes: Ints) -> None:
    for row in range(len(hashes)):
        hashes[row] = hash_at(content, offsets[row], offsets[row + 1] - offsets[row], 0, WHOLE)


@in_place_kernel
def find_visible(bounds: Ints, known: Ints, codes: Ints, times: Ints, starts: Ints, ends: Ints) -> None:
    """Find the range of each query's facts: those of its key, known strictly before its time. None is 0 to 0."""
    for query in range(len(codes)):
        starts[query] = ends[query] = 0
        if codes[query] < 0 or known[bounds[codes[query]]] >= times[query]:
            continue
        low = starts[query] = bounds[codes[query]]
        size = bounds[codes[query] + 1] - low
        while size > 1:
            half = size >> 1
            low += half * (known[low + half] < times[query])
            size -= half
        ends[query] = low + 1


@in_place_kernel
def pick_latest(
    bounds: Ints,
    times: Ints,
    orders: Ints,
    items: int,
    waiting: Ints,
    firsts: Ints,
    offsets: Ints,
    picks: Ints,
    kept: Ints,
) -> None:
    """Give each query the `items` latest of its facts by their own times, oldest first, at its `offsets` in `picks`.

    A fact that becomes known late slides back among those that are `kept`, by `items` places at most.
    """
    for key in range(len(bounds) - 1):
        for fact in range(bounds[key], bounds[key + 1]):
            place, lowest = fact, max(bounds[key], fact - items)
            while place > lowest and (times[kept[place - 1]], orders[kept[place - 1]]) > (times[fact], orders[fact]):
                kept[place] = kept[place - 1]
                place -= 1
            kept[place] = fact
            for turn in range(firsts[fact + 1], firsts[fact + 2]):
                stop = offsets[waiting[turn] + 1]
                for pick in range(offsets[waiting[turn]], stop):
                    picks[pick] = kept[fact + 1 - stop + pick]


@inlined
def _first_since(oldest: int, times: Ints, kept: Ints, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if times[kept[middle]] < oldest else (low, middle)
    return low


@inlined
def _admit(fact: int, times: Ints, values: Floats, kept: Ints, low: int, high: int) -> int:
    """Add a fact to `kept[low:high]` in place of those that it beats, unless one beats it. Returns the new `high`."""
    before = after = _first_since(times[fact], times, kept, low, high)
    if after < high and values[kept[after]] >= values[fact]:
        return high
    while before > low and values[kept[before - 1]] <= values[fact]:
        before -= 1
    if after < high and times[kept[after]] == times[fact]:
        after += 1
    shift = before + 1 - after
    for step in range(high - after):
        place = high - 1 - step if shift > 0 else after + step
        kept[place + shift] = kept[place]
    kept[before] = fact
    return high + shift


@in_place_kernel
def pick_largest(
    bounds: Ints, times: Ints, values: Floats, oldest: Ints, waiting: Ints, firsts: Ints, picks: Ints, kept: Ints
) -> None:
    """Give each query the largest of its facts whose times are from its `oldest` on, if there is one.

    A fact is `kept` while no later one is as large, so times rise and values fall. The other places end as −1.
    """
    for key in range(len(bounds) - 1):
        low = high = bounds[key]
        for fact in range(low, bounds[key + 1]):
            high = _admit(fact, times, values, kept, low, high)
            for turn in range(firsts[fact + 1], firsts[fact + 2]):
                place = _first_since(oldest[waiting[turn]], times, kept, low, high)
                picks[waiting[turn]] = kept[place] if place < high else -1
        for place in range(high, bounds[key + 1]):
            kept[place] = -1


@in_place_kernel
def add_decayed(bounds: Ints, factors: Floats, totals: Floats) -> None:
    """Add to each fact's weight in `totals` the total before it, times its own factor."""
    for key in range(len(bounds) - 1):
        for fact in range(bounds[key] + 1, bounds[key + 1]):
            totals[fact] += totals[fact - 1] * factors[fact]
