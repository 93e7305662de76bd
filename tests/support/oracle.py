"""Records written and read by the protobuf library, one at a time. A row maps a name to (kind, values)."""

import struct
from functools import cache

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto
TYPES = {
    "bytes": Field.TYPE_BYTES,
    "float": Field.TYPE_FLOAT,
    "double": Field.TYPE_DOUBLE,
    "int32": Field.TYPE_INT32,
    "int64": Field.TYPE_INT64,
}
KINDS = {"tfrecord": ["bytes", "float", "int64"], "ofrecord": list(TYPES)}


@cache
def message(format, packed=True):
    file = descriptor_pb2.FileDescriptorProto(name="oracle.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for number, kind in enumerate(KINDS[format], 1):
        values = file.message_type.add(name=kind + "List").field.add(
            name="value", number=1, type=TYPES[kind], label=Field.LABEL_REPEATED
        )
        if kind != "bytes":
            values.options.packed = packed
        feature.field.add(name=kind, number=number, type_name=kind + "List", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features.field.add(name="feature", number=1, type_name="FeatureEntry", label=Field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name="Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName("Example" if format == "tfrecord" else "Features")
    )


def payload(format, row, packed=True):
    """Each feature is serialised alone, so the features keep the row's order."""
    pieces = []
    for name, (kind, values) in row.items():
        record = message("ofrecord" if format == "ofrecord" else "tfrecord", packed)()
        features = record.features if format == "tfrecord" else record
        getattr(features.feature[name], kind).SetInParent()
        getattr(features.feature[name], kind).value.extend(values)
        pieces.append(features.SerializeToString())
    content = b"".join(pieces)
    return b"\n" + varint(len(content)) + content if format == "tfrecord" else content


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(format, content):
    length = struct.pack("<Q", len(content))
    return length + checksum(length) + content + checksum(content) if format == "tfrecord" else length + content


def write(path, format, rows, packed=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(frame(format, payload(format, row, packed)) for row in rows))
    return path


def parse(format, content):
    record = message(format).FromString(content)
    features = (record.features if format == "tfrecord" else record).feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: (kind, list(getattr(features[name], kind).value)) for name, kind in kinds.items() if kind}


def read(path, format):
    content, at, rows = path.read_bytes(), 0, []
    while at < len(content):
        size, start = struct.unpack_from("<Q", content, at)[0], at + (12 if format == "tfrecord" else 8)
        whole = frame(format, content[start : start + size])
        assert content[at : at + len(whole)] == whole
        assert size or format == "tfrecord"
        rows.append(parse(format, content[start : start + size]))
        at += len(whole)
    return rows


def values(rows):
    """Rows of the oracle's, or of Arrow's, in one comparable form, in which NaN equals NaN and -0 is not 0."""

    def spell(cell):
        items = cell[1] if isinstance(cell, tuple) else cell if isinstance(cell, list) else [cell]
        return [repr(item.encode() if isinstance(item, str) else item) for item in items]

    return [{name: spell(cell) for name, cell in row.items() if cell is not None} for row in rows]
