"""XXH64 with the seed 42, which is Spark's `xxhash64`. It shares out users, and so sets the order of sequences."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.compute.kernels import kernel
from ctrmill.formats.features.strings import unwrap

_P1, _P2, _P3, _P4, _P5 = map(
    np.uint64, (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
)
_SEED, _ZERO = np.uint64(42), np.uint64(0)


def xxhash64(values: pa.StringArray) -> NDArray[np.int64]:
    return _hashes(*unwrap(values)).view(np.int64)


@kernel
def _word(content: NDArray[np.uint8], at: int, size: int) -> np.uint64:
    word = _ZERO
    for place in range(size):
        word |= np.uint64(content[at + place]) << np.uint64(8 * place)
    return word


@kernel
def _rotated(word: np.uint64, bits: int) -> np.uint64:
    return word << np.uint64(bits) | word >> np.uint64(64 - bits)


@kernel
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotated(state + word * _P2, 31) * _P1


@kernel
def _hashes(offsets: NDArray[np.int32], content: NDArray[np.uint8]) -> NDArray[np.uint64]:
    result = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(result)):
        at, end = int(offsets[index]), int(offsets[index + 1])
        size, state = np.uint64(end - at), _SEED + _P5
        if end - at >= 32:
            a, b, c, d = _SEED + _P1 + _P2, _SEED + _P2, _SEED, _SEED - _P1
            while end - at >= 32:
                a, b = _round(a, _word(content, at, 8)), _round(b, _word(content, at + 8, 8))
                c, d = _round(c, _word(content, at + 16, 8)), _round(d, _word(content, at + 24, 8))
                at += 32
            state = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
            for lane in (a, b, c, d):
                state = (state ^ _round(_ZERO, lane)) * _P1 + _P4
        state += size
        while end - at >= 8:
            state = _rotated(state ^ _round(_ZERO, _word(content, at, 8)), 27) * _P1 + _P4
            at += 8
        if end - at >= 4:
            state = _rotated(state ^ _word(content, at, 4) * _P1, 23) * _P2 + _P3
            at += 4
        for byte in content[at:end]:
            state = _rotated(state ^ np.uint64(byte) * _P5, 11) * _P1
        state = (state ^ state >> np.uint64(33)) * _P2
        state = (state ^ state >> np.uint64(29)) * _P3
        result[index] = state ^ state >> np.uint64(32)
    return result
