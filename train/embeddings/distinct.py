"""Finds the distinct ids of a batch, with a compiled hash table."""

import numpy as np

from ctrmill.formats.core.columns.arrays import read_only
from ctrmill.formats.core.compute.kernels import kernel
from ctrmill.train.data.fields import Ids


@kernel
def _distinct(ids: Ids, bits: int) -> tuple[Ids, Ids]:
    # Indexes are unsigned, which spares each a test for a negative one. A slot holds a place in `found`, or 0 if free.
    slots, mask, shift = np.zeros(1 << bits, np.uint32), np.uint64((1 << bits) - 1), np.uint64(64 - bits)
    found, places, count = np.empty(len(ids) + 1, np.int64), np.empty(len(ids), np.int64), np.uint32(0)
    for at in range(len(ids)):
        value = ids[at]
        slot = np.uint64(value) * np.uint64(0x9E3779B97F4A7C15) >> shift
        place = slots[slot]
        while place and found[place] != value:
            slot = (slot + np.uint64(1)) & mask
            place = slots[slot]
        if not place:
            place = count = np.uint32(count + 1)
            slots[slot], found[place] = place, value
        places[at] = place - 1
    return found[1 : count + 1], places


def distinct(ids: Ids) -> tuple[Ids, Ids]:
    """The distinct ids, in the order in which they first appear, and each id's place among them."""
    ids = read_only(np.asarray(ids, np.int64))
    # Most ids repeat, so a small table is seldom full, and more of it stays in the processor's cache.
    return _distinct(ids, (len(ids) + len(ids) // 8 + 1).bit_length())
