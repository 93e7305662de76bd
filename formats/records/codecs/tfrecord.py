"""TensorFlow's TFRecord files. A frame is a length, its checksum, the payload and its checksum.

A payload is an `Example`, or a `SequenceExample`, which adds feature lists. Those are the columns of lists of lists.
"""

from typing import TYPE_CHECKING

import google_crc32c
import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.records.codecs import columns
from ctrmill.formats.records.codecs.records import RecordCodec

if TYPE_CHECKING:
    from ctrmill.formats.records.codecs.protobuf.encode import FieldWriter


class TFRecord(RecordCodec):
    name, extension, compressions = "tfrecord", ".tfrecord", ("gzip", "zlib")
    items = {1: pa.binary(), 2: pa.float32(), 3: pa.int64()}  # noqa: RUF012
    checksums = examples = True

    def recognises(self, head: bytes) -> bool:
        crc = google_crc32c.value(head[:8])
        return head[8:12] == int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    def stored(self, column: pa.Field) -> pa.DataType:
        if arrays.is_sequence(column.type):
            return pa.list_(super().stored(column.with_type(column.type.value_type)))
        return super().stored(column)

    def payloads(self, batch: pa.RecordBatch) -> "FieldWriter":
        from ctrmill.formats.records.codecs.protobuf.encode import FieldWriter, feature_map

        sequences = [field.name for field in batch.schema if arrays.is_sequence(field.type)]
        if not sequences:
            return feature_map(batch, self.items).as_field(1)
        context = feature_map(batch.drop_columns(sequences), self.items).as_field(1)
        names = [name.removesuffix(columns.STEPS) for name in sequences]
        lists = batch.select(sequences).rename_columns(names if len(set(names)) == len(names) else sequences)
        return FieldWriter(len(batch), inner=(context, feature_map(lists, self.items).as_field(2)))
