"""A small invented log, and the same rows in every container that a log may come in."""

import csv
import gzip
import io
import json
import lzma
import random
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from ctrmill.formats.records.codecs import CODECS

RECIPE = {
    "labels": ["click"],
    "min_count": 2,
    "numbers": [{"fields": ["price"], "transform": "standard"}],
    "categories": [{"fields": ["site", "slot"]}],
    "lists": [{"fields": ["tags"]}],
}

_random = random.Random(7)
ROWS = [
    {
        "click": int(_random.random() < 0.35),
        "site": None if row % 15 == 14 else _random.choice(["news", "shop", "mail", "café"]),
        "slot": _random.randrange(5, 10),
        "price": _random.randrange(4, 80) / 4,
        "tags": _random.sample(range(1, 10), _random.randrange(1, 4)),
    }
    for row in range(300)
]
TABLE = pa.Table.from_pylist(ROWS)


def text(rows=ROWS, header=True, separator=",", **spell):
    """`spell` gives a column the function that writes its values."""
    spell, file = {"tags": lambda tags: "|".join(map(str, tags))} | spell, io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerows([list(rows[0]) if header is True else header] if header else [])
    writer.writerows([spell[name](value) if name in spell else value for name, value in row.items()] for row in rows)
    return file.getvalue().encode()


def json_lines(rows=ROWS):
    return "".join(json.dumps({k: v for k, v in row.items() if v is not None}) + "\n" for row in rows).encode()


def written(write, *arguments, **options):
    write(*arguments, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def records(format, table=TABLE):
    codec, sink = CODECS[format], io.BytesIO()
    table = table.cast(pa.schema([(field.name, codec.stored(field)) for field in table.schema]))
    codec.write(sink, table.schema, table.to_batches(), None, 1)
    return sink.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


CONTAINERS = {
    "json": json_lines,
    "json.gz": lambda: gzip.compress(json_lines()),
    "orc": lambda: written(orc.write_table, TABLE, batch_size=64, stripe_size=512),
    "parquet": lambda: written(pq.write_table, TABLE, row_group_size=70),
    "parquet.zip": lambda: zipped(rows=written(pq.write_table, TABLE, row_group_size=70)),
    "tfrecord": lambda: records("tfrecord"),
    "tfrecord.zz": lambda: zlib.compress(records("tfrecord"), 3),
    "ofrecord": lambda: records("ofrecord"),
    "zip": lambda: zipped(**{"logs/": "", "logs/a.csv": text(), "__MACOSX/logs/._a.csv": "x"}),
    "gz.zip": lambda: zipped(rows=gzip.compress(text())),
    "xz": lambda: lzma.compress(text()),
    "deflate": lambda: zlib.compress(text()),
}
