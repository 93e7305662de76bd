"""The frames around records: 8 bytes of length, then the payload. TFRecord adds a checksum after each."""

from ctrmill.formats.core.columns.arrays import Bytes, Ints
from ctrmill.formats.core.compute.intrinsics import load32, load64, store32, store64
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.records.codecs.protobuf.checksum import checksum


@in_place_kernel
def find_frames(buffer: Bytes, end: int, checksums: bool, bounds: Ints) -> tuple[int, bool]:
    """Fill `bounds` with the end of each whole frame between `bounds[0]` and `end`.

    Returns how many there are, and whether a damaged one comes next: a wrong checksum, or with none, a length of 0.
    """
    at, overhead = bounds[0], 16 if checksums else 8
    for count in range(len(bounds) - 1):
        if at + overhead > end:
            return count, False
        size = load64(buffer, at)
        if not 0 <= size <= end - at - overhead:
            return count, False
        if checksums:
            stop = at + 12 + size
            wrong = checksum(buffer, at, at + 8) ^ load32(buffer, at + 8)
            if wrong | checksum(buffer, at + 12, stop) ^ load32(buffer, stop):
                return count, True
        elif size == 0:
            return count, True
        at += overhead + size
        bounds[count + 1] = at
    return len(bounds) - 1, False


@in_place_kernel
def write_frames(buffer: Bytes, checksums: bool, bounds: Ints) -> None:
    """Write the lengths and checksums around payloads that are already in place."""
    for index in range(len(bounds) - 1):
        at, end = bounds[index], bounds[index + 1]
        store64(buffer, at, end - at - (16 if checksums else 8))
        if checksums:
            store32(buffer, at + 8, checksum(buffer, at, at + 8))
            store32(buffer, end - 4, checksum(buffer, at + 12, end - 4))
