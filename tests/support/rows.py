"""Small generated dataset versions, written straight to a store with no Spark, and runs' weights as arrays."""

import hashlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import vocabulary
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.records import parts
from ctrmill.formats.store.manifest import Ancestor, Manifest, Split
from ctrmill.formats.store.versions import ID_DIGITS, VOCABULARY, commit
from ctrmill.train.data.fields import Fields
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.runs import checkpoints
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.auc import sigmoid

SCHEMA = Schema(labels=("label",), dense=("x", "y"), sparse=("a", "b", "c"), lists=("tags",), weight="w")
IDS_EACH = 20


def rows(count, seed=0, schema=SCHEMA):
    """Rows whose label follows `x` and the parity of the first sparse field."""
    random = np.random.default_rng(seed)
    dense = random.normal(size=(count, len(schema.dense))).astype(np.float32).round(3)
    sparse = np.minimum(random.geometric(0.2, (count, len(schema.sparse))), IDS_EACH) - 1
    logits = dense[:, :1] + 2 * (sparse[:, :1] % 2) - 1.5
    labels = random.random((count, len(schema.labels))) < 1 / (1 + np.exp(-logits))
    offsets = np.cumsum([0, *random.integers(0, 4, count)], dtype=np.int32)
    lists = [
        pa.ListArray.from_arrays(offsets, random.integers(0, IDS_EACH, offsets[-1]) + IDS_EACH * field)
        for field in range(len(schema.sparse), len(schema.sparse + schema.lists))
    ]
    return Batch(
        labels.astype(np.int32),
        dense,
        sparse + IDS_EACH * np.arange(len(schema.sparse)),
        tuple(lists),
        tuple(pa.array(random.integers(0, 5, count).astype(str)) for _ in schema.keys),
        random.integers(1, 4, count).astype(np.float32) if schema.weight else None,
    )


def fields(schema=SCHEMA, ids=None, **changes):
    """Those of `rows`. The last field has any `ids` beyond them."""
    names = schema.sparse + schema.lists
    ends = [*range(IDS_EACH, IDS_EACH * len(names), IDS_EACH), ids or IDS_EACH * len(names)]
    ranges = {name: ((IDS_EACH * index, ends[index]),) for index, name in enumerate(names)}
    return Fields(schema=schema, ids=ends[-1], ranges=ranges, **changes)


def version(folder, train, valid=(), test=(), *, schema=SCHEMA, format="parquet", parent=None, grow=0, **changes):
    """A version whose splits are these lists of batches, one a part. A child may `grow` the first sparse field."""
    spans = {name: IDS_EACH * index for index, name in enumerate(schema.sparse + schema.lists)}
    summaries = [FieldSummary(name) for name in schema.dense]
    summaries += [FieldSummary(name, ((start, start + IDS_EACH),), start, start + 1) for name, start in spans.items()]
    ids = IDS_EACH * len(spans)
    if grow:
        first = summaries[len(schema.dense)]
        summaries[len(schema.dense)] = replace(first, ranges=(*first.ranges, (ids, ids + grow)))
    content = [batch.dense.tobytes() for split in (train, valid, test) for batch in split]
    name = hashlib.sha256(repr((content, format, grow, changes)).encode()).hexdigest()[:ID_DIGITS]
    path = files.join(str(folder), name)
    splits = {
        split: Split(
            tuple(
                parts.write_part(path, parts.part_name(split, index, schema, format), [batch], schema, format)
                for index, batch in enumerate(batches)
            ),
            tuple(sum(int(batch.labels[:, label].sum()) for batch in batches) for label in range(len(schema.labels))),
        )
        for split, batches in {"train": train, "valid": valid, "test": test}.items()
    }
    with files.atomic_output(files.join(path, VOCABULARY)) as sink:
        pq.write_table(vocabulary.SCHEMA.empty_table(), sink)
    lineage = (Ancestor(parent.manifest.id, parent.manifest.encoding),) if parent else ()
    manifest = Manifest(
        id=name, format=format, schema=schema, ids=ids + grow, encoding=f"encoding-{grow}", splits=splits
    )
    return commit(str(folder), replace(manifest, **{"fields": tuple(summaries), "lineage": lineage} | changes))


def weights(folder, which="last"):
    """Every weight of a run's checkpoint, by name."""
    run = Run.open(folder)
    stored = checkpoints.Stored(run, getattr(run.record, which))
    tables = {
        name: stored.current(name, ids.ids_of(np.arange(len(ids))))["weights"] for name, ids in stored.ids.items()
    }
    names = (name.removesuffix(".weights") for name in stored.checkpoint.arrays if name.endswith(".weights"))
    return tables | {name: np.array(stored.current_array(f"{name}.weights")) for name in names if name not in tables}


def scores(folder, batch):
    """[B, T], from a run's best model."""
    return sigmoid(Scorer.load(Run.open(folder), Towers(1)).logits(batch))


def assert_same(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)
