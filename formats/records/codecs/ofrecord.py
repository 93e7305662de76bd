"""OneFlow's OFRecord files. A frame is a length above 0 and the payload, with no checksum."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.records.codecs import arrays, encode, records, wire
from ctrmill.formats.records.codecs.arrays import Bytes, Ints


class OFRecord(records.Records):
    name, ending = "ofrecord", ""
    kinds = {1: pa.binary(), 2: pa.float32(), 3: pa.float64(), 4: pa.int32(), 5: pa.int64()}  # noqa: RUF012
    before, after = 8, 0

    def recognises(self, head: bytes) -> bool:
        return head[4:9] == bytes([0, 0, 0, 0, wire.tag(1)])

    def check(self, buffer: Bytes, bounds: Ints) -> None:
        wire.refuse(np.diff(bounds) == self.before, bounds[:-1], "its length is 0")

    def entries(self, buffer: Bytes, starts: Ints, ends: Ints) -> wire.Fields:
        return wire.fields(buffer, starts, ends)

    def frames(self, entries: list[encode.Piece], batch: pa.RecordBatch) -> Bytes:
        empty = np.equal(encode.size(entries), 0)
        if empty.any():  # a record may not be empty, so a row of nulls names one feature and gives it no list
            filler = b"".join(encode.entry(batch.schema.names[0], []))
            entries = [*entries, pc.if_else(empty, pa.scalar(filler, pa.large_binary()), b"")]
        return arrays.split_bytes(encode.join([records.lengths(entries), *entries], len(batch)))[0]
