"""Records written and read by the protobuf library, one at a time.

A row maps a name to (kind, values). A feature list is ("steps", [(kind, values) or None, ...]).
"""

import random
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
    steps = file.message_type.add(name="FeatureList")
    steps.field.add(name="feature", number=1, type_name="Feature", label=Field.LABEL_REPEATED)
    example = file.message_type.add(name="Example")  # with both maps, as a SequenceExample has
    for number, (name, value) in enumerate({"features": "Feature", "lists": "FeatureList"}.items(), 1):
        features = file.message_type.add(name=value + "s")
        entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
        entry.field.add(name="key", number=1, type=Field.TYPE_STRING)
        entry.field.add(name="value", number=2, type_name=value)
        features.field.add(name="feature", number=1, type_name="FeatureEntry", label=Field.LABEL_REPEATED)
        example.field.add(name=name, number=number, type_name=value + "s")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName("Example" if format == "tfrecord" else "Features")
    )


def fill(feature, kind, values):
    getattr(feature, kind).SetInParent()
    getattr(feature, kind).value.extend(values)


def sequence_payload(row):
    record = message("tfrecord")()
    for name, (kind, values) in row.items():
        if kind != "steps":
            fill(record.features.feature[name], kind, values)
            continue
        steps = record.lists.feature[name].feature
        for step in values:
            fill(steps.add(), *step) if step else steps.add()
    return record.SerializeToString(deterministic=True)


def payload(format, row, packed=True):
    """Each feature is serialised alone, so the features keep the row's order."""
    pieces = []
    for name, (kind, values) in row.items():
        record = message("ofrecord" if format == "ofrecord" else "tfrecord", packed)()
        features = record.features if format == "tfrecord" else record
        fill(features.feature[name], kind, values)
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
    lists = record.lists.feature if format == "tfrecord" else {}

    def held(feature):
        return (kind := feature.WhichOneof("kind")) and (kind, list(getattr(feature, kind).value))

    row = {name: held(feature) for name, feature in features.items() if held(feature)}
    return row | {name + "#steps" * (name in row): ("steps", [*map(held, lists[name].feature)]) for name in lists}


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
        return [
            spell(item) if isinstance(item, tuple | list) else repr(item.encode() if isinstance(item, str) else item)
            for item in items
        ]

    return [{name: spell(cell) for name, cell in row.items() if cell is not None} for row in rows]


def varied(format, count, seed):
    """Rows with features of every kind, of any lengths and in any order."""
    draw = random.Random(seed)
    items = {
        "bytes": lambda: draw.randbytes(draw.choice([0, 2, 130])),
        "float": lambda: draw.randrange(-99, 99) / 8,
        "double": draw.random,
        "int32": lambda: draw.randrange(-(2**31), 2**31) >> draw.randrange(32),
        "int64": lambda: draw.randrange(-(2**63), 2**63) >> draw.randrange(64),
    }
    kinds = KINDS[format]
    return [
        {f"{kind}é": (kind, [items[kind]() for _ in range(draw.randrange(4))]) for kind in draw.sample(kinds, size)}
        for size in (draw.randint(1, len(kinds)) for _ in range(count))
    ]


def varied_sequences(count, seed):
    """`varied` rows with feature lists too. Some have no steps, and some steps have no kind."""
    draw, rows = random.Random(seed), varied("tfrecord", count, seed)
    for row in rows:
        steps = varied("tfrecord", draw.randrange(4), draw.random())
        for kind in draw.sample(KINDS["tfrecord"], draw.randrange(4)):
            row[f"{kind} steps"] = ("steps", [step.get(f"{kind}é") for step in steps])
    return rows
