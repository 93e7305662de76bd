"""A version's parts: `Batch`es to files and back, in every format."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats import files
from ctrmill.formats.batch import Batch
from ctrmill.formats.manifest import Format, Part
from ctrmill.formats.schema import Schema

_ENDINGS = {"parquet": ".parquet"}


def part_name(split: str, index: int, schema: Schema, format: Format) -> str:
    """A part's path from its version's folder."""
    return f"{split}/part-{index:0{schema.features.part_digits}d}{_ENDINGS[format]}"


def write_part(
    folder: str, name: str, batches: Iterable[Batch], schema: Schema, format: Format, compression: str | None = None
) -> Part:
    """Write `folder`/`name`, whole or not at all. The bytes depend on the rows, not on how they came in batches."""
    types = [(pa.int32(), schema.labels), (pa.float32(), schema.dense), (pa.int64(), schema.sparse)]
    types += [(pa.list_(pa.int64()), schema.lists), (pa.string(), [f"key:{key}" for key in schema.keys])]
    types += [(pa.float32(), [schema.weight] if schema.weight else [])]
    layout = pa.schema([(column, kind) for kind, columns in types for column in columns])
    chunks = [
        pa.record_batch(
            [*b.labels.T, *b.dense.T, *b.sparse.T, *b.lists, *b.keys, *([] if b.weight is None else [b.weight])],
            schema=layout,
        )
        for b in batches
    ]
    table = pa.Table.from_batches(chunks, layout).combine_chunks()
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    content = sink.getvalue().to_pybytes()
    files.write_bytes(files.join(folder, name), content)
    return Part(name, len(table), len(content), hashlib.sha256(content).hexdigest())


def read_part(
    folder: str, part: Part, schema: Schema, format: Format, compression: str | None = None
) -> Iterator[Batch]:
    """A part's rows in order, in batches of bounded size."""
    for rows in pq.ParquetFile(files.open_input(files.join(folder, part.path))).iter_batches():
        stacked = [
            np.array([rows[name].to_numpy() for name in names], kind).reshape(len(names), len(rows)).T.copy()
            for names, kind in ((schema.labels, np.int32), (schema.dense, np.float32), (schema.sparse, np.int64))
        ]
        yield Batch(
            stacked[0],
            stacked[1],
            stacked[2],
            tuple(rows[name] for name in schema.lists),
            tuple(rows[f"key:{name}"] for name in schema.keys),
            rows[schema.weight].to_numpy() if schema.weight else None,
        )
