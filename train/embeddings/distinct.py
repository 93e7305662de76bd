"""Finds the distinct ids of a batch, with a compiled hash table."""

import numpy as np

from ctrmill.formats.core.kernels import kernel
from ctrmill.train.data.fields import Ids


@kernel
def _distinct(ids: Ids, bits: int) -> tuple[Ids, Ids]:
    slots = np.full(1 << bits, -1, np.int32)
    found, places, count = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0
    for at in range(len(ids)):
        value = ids[at]
        slot = (value * -0x61C8864680B583EB >> 64 - bits) & (1 << bits) - 1
        while slots[slot] >= 0 and found[slots[slot]] != value:
            slot = (slot + 1) & (1 << bits) - 1
        if slots[slot] < 0:
            slots[slot], found[count] = count, value
            count += 1
        places[at] = slots[slot]
    return found[:count], places


def distinct(ids: Ids) -> tuple[Ids, Ids]:
    """The distinct ids, in the order in which they first appear, and each id's place among them."""
    ids = np.ascontiguousarray(ids, np.int64).view()
    ids.flags.writeable = False  # or else the kernel would be compiled once for each kind of array
    return _distinct(ids, (len(ids) + len(ids) // 2 + 1).bit_length())
