"""Any tables, encoded rows, and small versions made from them without Spark."""

import hashlib
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import RecordFeatures, Schema
from ctrmill.formats.features import vocabulary
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.records import parts
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.manifest import Ancestor, Manifest, Split
from ctrmill.formats.store.versions import VOCABULARY, commit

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
    features=RecordFeatures("labels", "x", "deep", "wide", int32=True),
)


ITEMS = {
    pa.int32(): st.integers(-(2**31), 2**31 - 1),
    pa.int64(): st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**22),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(),
    pa.string(): st.text(max_size=4) | st.sampled_from(["%N", "%E", "%2C", ",\t\r\n", "\ufeff", "\ufffd\0", "x" * 200]),
    pa.binary(): st.binary(max_size=4),
}


@st.composite
def tables(draw, doubles=False):
    rows, columns = draw(st.integers(0, 6)), {}
    for name in draw(st.lists(st.sampled_from(["a", "b c", "点击", "x.y"]), min_size=1, unique=True)):
        kind = draw(st.sampled_from([kind for kind in ITEMS if doubles or kind != pa.float64()]))
        cell, shape = ITEMS[kind], draw(st.sampled_from([None, (0, 4), (2, 2), (0, 0)]))
        if shape:
            cell, kind = st.lists(cell, min_size=shape[0], max_size=shape[1]), pa.list_(kind)
        cell = draw(st.sampled_from([cell, cell, cell | st.none(), st.none()]))
        columns[name] = pa.array(draw(st.lists(cell, min_size=rows, max_size=rows)), kind)
    return pa.concat_tables([pa.table(columns)] * draw(st.sampled_from([1, 30])))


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
        for at, span in enumerate(pairwise(bounds))
    ]
    known = [[schema.sparse[0]] * 6, ["", None, "v2", "v3", "v4", "v5"], range(6), [1] * 6]
    pq.write_table(pa.table(list(map(pa.array, known)), schema=vocabulary.SCHEMA), path / VOCABULARY)
    content = (path / VOCABULARY).read_bytes()
    manifest = Manifest(
        id=path.name,
        format=format,
        schema=schema,
        ids=6,
        encoding="child",
        fields=(FieldSummary(schema.sparse[0], ((0, 6),), 0, 1),),
        lineage=(Ancestor("b" * 16, "parent"),),
        splits={"train": Split(tuple(written), (1,)), "valid": Split(), "test": Split()},
        files=(Part(VOCABULARY, 6, len(content), hashlib.sha256(content).hexdigest()),),
    )
    return commit(str(folder), manifest)
