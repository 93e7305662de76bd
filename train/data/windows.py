"""Shuffles a window of rows as it is read.

A window is larger than the processor's cache, so its cost is the number of times that its rows pass through memory.
Each piece goes straight to its shuffled places, with a row's numbers and ids side by side, and the ids in 32 bits.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, allocate, read_only
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.compute.intrinsics import copy, prefetch, store32
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.train.data.fields import Ids

_AHEAD = 12  # rows whose places are fetched before they are written


def shuffled(pieces: Iterable[Batch], order: Ids) -> Batch:
    """`Batch.concat(pieces).take(order)` for a permutation `order`, but `sparse` is int32 if all its ids fit that."""
    places, start, rest, wide = np.empty_like(order), 0, list[Batch](), []
    places[order] = np.arange(len(order))
    for piece in pieces:
        if not rest:
            numbers = piece.dense.shape[1]
            window = allocate((len(order), numbers + piece.sparse.shape[1]), np.int32)
        own, start = places[start : start + len(piece)], start + len(piece)
        dense = read_only(piece.dense.astype(np.float32, copy=False)).reshape(-1).view(np.uint8)
        if (len(own), numbers, window.shape[1] - numbers) != (*piece.dense.shape, piece.sparse.shape[1]):
            raise IndexError("a piece does not fit its window")
        if not _place(dense, 4 * numbers, read_only(piece.sparse), own, window.reshape(-1).view(np.uint8)):
            wide.append((own, piece.sparse))
        none: NDArray[Any] = np.empty((len(piece), 0), np.int64)
        rest.append(replace(piece, dense=none, sparse=none))
    sparse: NDArray[Any] = window[:, numbers:].astype(np.int64) if wide else window[:, numbers:]
    for own, ids in wide:
        sparse[own] = ids
    return replace(Batch.concat(rest).take(order), dense=window[:, :numbers].view(np.float32), sparse=sparse)


@in_place_kernel
def _place(dense: Bytes, dense_bytes: int, sparse: Ids, places: Ids, window: Bytes) -> bool:
    """Copy each row's numbers and ids to its place in `window`. Returns whether all the ids fit 31 bits."""
    size, bits = dense_bytes + 4 * sparse.shape[1], 0
    for row in range(len(places)):
        coming = places[min(row + _AHEAD, len(places) - 1)] * size
        for at in range(coming, coming + size + 63, 64):
            prefetch(window, min(at, coming + size))
        copy(window, places[row] * size, dense, row * dense_bytes, dense_bytes)
        start = places[row] * size + dense_bytes
        for column in range(sparse.shape[1]):
            bits |= sparse[row, column]
            store32(window, start + 4 * column, sparse[row, column])
    return not bits >> 31
