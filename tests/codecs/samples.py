"""Encoded rows, and small versions made from them without Spark."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats import parts, store, vocabulary
from ctrmill.formats.batch import Batch
from ctrmill.formats.manifest import Ancestor, FieldSummary, Manifest, Part, Split
from ctrmill.formats.schema import Features, Schema

FORMATS = ["tfrecord", "ofrecord", "parquet", "text"]
PLAIN = Schema(("click",), ("I1", "I2"), ("C1", "C2", "C3"))
RICH = Schema(
    labels=("click", "pay"),
    dense=("价格",),
    sparse=("user", "C2", "userxC2"),
    crosses=("userxC2",),
    lists=("tags",),
    keys=("user", "row"),
    weight="w",
    features=Features("labels", "x", "deep", "wide", int32=True),
)


def rows(schema, count, ids=300_000, seed=0):
    random = np.random.default_rng(seed)
    words = np.array(["", "a,b\tc\n", "%N", "%2C", "点击", "00123"], object)
    return Batch(
        random.integers(0, 2, (count, len(schema.labels)), np.int32),
        random.normal(size=(count, len(schema.dense))).round(6).astype(np.float32),
        random.integers(0, ids, (count, len(schema.sparse))),
        tuple(
            pa.array([random.integers(0, ids, row % 4) for row in range(count)], pa.list_(pa.int64()))
            for _ in schema.lists
        ),
        tuple(pa.array(random.choice(words, count), pa.string()) for _ in schema.keys),
        random.random(count, np.float32) if schema.weight else None,
    )


def assert_same(batches, expected):
    found = Batch.concat(list(batches))
    for name in ("labels", "dense", "sparse", "weight"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), strict=True)
    assert (found.lists, found.keys) == (expected.lists, expected.keys)


def version(folder, schema, batch, format="tfrecord", cuts=()):
    """A version of 6 ids: 0 is missing, 1 is rare, and the others are the values v2 to v5."""
    path, bounds = folder / ("a" * 16), [0, *cuts, len(batch)]
    written = [
        parts.write_part(str(path), parts.part_name("train", at, schema, format), [batch.slice(*span)], schema, format)
        for at, span in enumerate(zip(bounds, bounds[1:], strict=False))
    ]
    known = [[schema.sparse[0]] * 6, ["", None, "v2", "v3", "v4", "v5"], range(6), [1] * 6]
    pq.write_table(pa.table(list(map(pa.array, known)), schema=vocabulary.SCHEMA), path / store.VOCABULARY)
    content = (path / store.VOCABULARY).read_bytes()
    manifest = Manifest(
        id=path.name,
        format=format,
        schema=schema,
        ids=6,
        encoding="child",
        fields=(FieldSummary(schema.sparse[0], ((0, 6),), 0, 1),),
        lineage=(Ancestor("b" * 16, "parent"),),
        splits={"train": Split(tuple(written), (1,)), "valid": Split(), "test": Split()},
        files=(Part(store.VOCABULARY, 6, len(content), hashlib.sha256(content).hexdigest()),),
    )
    return store.commit(str(folder), manifest)
