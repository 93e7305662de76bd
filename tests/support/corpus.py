"""Small versions of sequences, written straight to a store with no Spark."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import vocabulary
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.records import parts
from ctrmill.formats.store.manifest import Manifest, Split
from ctrmill.formats.store.versions import ID_DIGITS, VOCABULARY, commit

SCHEMA = Schema(lists=("word",))
MISSING, RARE = 0, 1


def batch(sequences):
    count = len(sequences)
    empty = (np.zeros((count, 0), kind) for kind in (np.int32, np.float32, np.int64))
    return Batch(*empty, (pa.array(sequences, pa.list_(pa.int64())),))


def version(folder, sentences, min_count=1):
    """Ids follow the alphabet, so they are not in the order of the counts."""
    counts = Counter(word for sentence in sentences for word in sentence)
    ids = {word: id for id, word in enumerate(sorted(word for word in counts if counts[word] >= min_count), 2)}
    name = hashlib.sha256(repr((sentences, min_count)).encode()).hexdigest()[:ID_DIGITS]
    path, rows = files.join(str(folder), name), batch([[ids.get(word, RARE) for word in each] for each in sentences])
    part = parts.write_part(path, parts.part_name("train", 0, SCHEMA, "parquet"), [rows], SCHEMA, "parquet")
    rare = sum(count for word, count in counts.items() if word not in ids)
    columns = [["word"] * (len(ids) + 2), ["", None, *ids], range(len(ids) + 2), [0, rare, *map(counts.get, ids)]]
    pq.write_table(pa.table(columns, schema=vocabulary.SCHEMA), files.join(path, VOCABULARY))
    summary = FieldSummary("word", ((0, len(ids) + 2),), MISSING, RARE, values=counts.total(), rare=rare)
    splits = {"train": Split((part,)), "valid": Split(), "test": Split()}
    manifest = Manifest(
        id=name, format="parquet", schema=SCHEMA, ids=len(ids) + 2, encoding=name, splits=splits, fields=(summary,)
    )
    return commit(str(folder), manifest)


def topics(count=600, seed=0):
    """Sentences that each keep to one of four topics, whose words are a0 to a7, b0 to b7 and so on."""
    random = np.random.default_rng(seed)
    return [
        [f"{topic}{word}" for word in random.integers(0, 8, random.integers(1, 14))]
        for topic in random.choice(list("abcd"), count)
    ]
