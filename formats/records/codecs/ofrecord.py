"""OneFlow's OFRecord files. A frame is a length above 0 and the payload, with no checksum."""

from typing import TYPE_CHECKING

import pyarrow as pa

from ctrmill.formats.records.codecs.records import RecordCodec

if TYPE_CHECKING:
    from ctrmill.formats.records.codecs.protobuf.encode import FieldWriter


class OFRecord(RecordCodec):
    name, extension = "ofrecord", ""
    items = {1: pa.binary(), 2: pa.float32(), 3: pa.float64(), 4: pa.int32(), 5: pa.int64()}  # noqa: RUF012
    checksums = examples = False

    def recognises(self, head: bytes) -> bool:
        return head[4:9] == b"\0\0\0\0\x0a"  # a length under 4 GB, and the tag of the map's first entry

    def payloads(self, batch: pa.RecordBatch) -> "FieldWriter":
        from ctrmill.formats.records.codecs.protobuf.encode import FieldWriter, feature_map

        features = feature_map(batch, self.items)
        filled = features.sizes() > 0
        if filled.all():
            return features
        # A record may not be empty, so a row of nulls names one feature and gives it no list.
        return FieldWriter(
            len(batch), inner=(features, FieldWriter(len(batch)).as_entry(batch.schema.names[0], absent=filled))
        )
