"""TensorFlow's TFRecord files of `Example`s. A frame is a length, its checksum, the payload and its checksum."""

from itertools import pairwise
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.records.codecs import arrays, decode, encode, records, wire
from ctrmill.formats.records.codecs.arrays import Bytes, Ints

_MASK_DELTA = 0xA282EAD8
_RESET = 0x9BE09BAB  # XORed into a message's CRC32C and appended, it returns the CRC to its starting state


def _checksums(strings: Any) -> NDArray[np.uint32]:
    """The masked CRC32C of each byte string."""
    sums = np.fromiter(map(google_crc32c.value, strings), np.uint32, len(strings))
    return (sums >> 15 | sums << 17) + np.uint32(_MASK_DELTA)


class TFRecord(records.Records):
    name, ending, compressions = "tfrecord", ".tfrecord", ("gzip", "zlib")
    kinds = {1: pa.binary(), 2: pa.float32(), 3: pa.int64()}  # noqa: RUF012
    before, after = 12, 4

    def recognises(self, head: bytes) -> bool:
        return head[8:12] == _checksums([head[:8]]).tobytes()

    def check(self, buffer: Bytes, bounds: Ints) -> None:
        """Checks all frames with one CRC, by turning each checksum into the bytes that reset the CRC if it is right."""
        words, places = wire.words(buffer, "<u4"), np.concatenate([bounds[:-1] + 8, bounds[1:] - 4])
        rotated = words[places] - np.uint32(_MASK_DELTA)
        words[places] = (rotated << 15 | rotated >> 17) ^ np.uint32(_RESET)
        if google_crc32c.value(buffer[bounds[0] : bounds[-1]]):
            start = next(a for a, b in pairwise(bounds) if google_crc32c.value(buffer[a:b]))
            raise wire.Damage(start, "its checksum does not match")

    def entries(self, buffer: Bytes, starts: Ints, ends: Ints) -> wire.Fields:
        maps = wire.fields(buffer, starts, ends)
        if (sequences := maps.tag == wire.tag(2)).any():
            cause = "it is a SequenceExample, and only Examples are supported"
            raise wire.Damage(maps.start[sequences].min(), cause, "Write its feature lists as features of an Example")
        wire.refuse(maps.tag != wire.tag(1), maps.start, decode.UNKNOWN)
        found = wire.fields(buffer, maps.start, maps.end)
        return found._replace(parent=maps.parent[found.parent])

    def frames(self, entries: list[encode.Piece], batch: pa.RecordBatch) -> Bytes:
        example = encode.delimited(1, entries)
        framed = encode.join([records.lengths(example), bytes(4), *example, bytes(4)], len(batch))
        content, bounds = arrays.split_bytes(framed)
        content = np.require(content, requirements="W")
        words, sizes = wire.words(content, "<u4"), np.diff(bounds) - 16
        if (sizes == sizes[0]).all():
            payloads = np.ndarray(len(batch), f"V{sizes[0]}", content, 12, (sizes[0] + 16,)).tolist()
            words[bounds[:-1] + 8] = _checksums([content[:8]])
        else:
            payloads = pc.binary_slice(framed, 12, -4).to_numpy(zero_copy_only=False)
            distinct, index = np.unique(sizes, return_inverse=True)
            words[bounds[:-1] + 8] = _checksums(distinct.view("V8").tolist())[index]
        words[bounds[1:] - 4] = _checksums(payloads)
        return content
