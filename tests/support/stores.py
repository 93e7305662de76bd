"""Small stores, built without Spark. A version has the number `price` and the category `city`."""

import hashlib
import json
import os
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.groups import Categories, Numbers
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.records import parts
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.manifest import Ancestor, Input, Manifest, Split
from ctrmill.formats.store.versions import VOCABULARY, commit


def build(root, digit, cities="aaab", *, parent=None, prices=None, min_count=1, field="city", **changes):
    """Commit version `digit` × 16. Each letter of `cities` is a row, "-" is missing, and every fourth row clicks."""
    folder, rows = files.join(str(root), digit * 16), len(cities)
    numbers = (Numbers(fields=("price",), transform="standard", default=0),)
    recipe = Recipe(labels=("label",), min_count=min_count, numbers=numbers, categories=(Categories(fields=(field,)),))
    counts = Counter((parent.manifest.inputs[0].digest if parent else "") + cities)
    known = [city for city, count in counts.items() if count >= min_count and city != "-"]
    ids = np.array([[0 if city == "-" else known.index(city) + 2 if city in known else 1] for city in cities])
    totals = [counts["-"], counts.total() - counts["-"] - sum(map(counts.get, known)), *map(counts.get, known)]
    sink, size = pa.BufferOutputStream(), len(totals)
    words = {"field": [field] * size, "value": ["", None, *known], "id": range(size), "count": totals}
    pq.write_table(pa.table(words), sink)
    content = sink.getvalue().to_pybytes()
    files.write_bytes(files.join(folder, VOCABULARY), content)

    prices = np.arange(rows) if prices is None else np.asarray(prices)
    fitted = {"shift": float(prices.mean()), "scale": float(prices.std())}
    dense = ((prices - fitted["shift"]) / fitted["scale"]).round(6).astype(np.float32)
    labels = (np.arange(rows) % 4 == 0).astype(np.int32)
    batch, kind = Batch(labels[:, None], dense[:, None], ids), changes.pop("format", "tfrecord")
    train = tuple(
        parts.write_part(folder, parts.part_name("train", index, recipe.schema, kind), [half], recipe.schema, kind)
        for index, half in enumerate([batch.slice(0, rows // 2), batch.slice(rows // 2, rows)])
    )
    summary = FieldSummary(field, ((0, size),), 0, 1, rows, cities.count("-"), rare=int((ids == 1).sum()))
    manifest = {
        "id": digit * 16,
        "format": kind,
        "schema": recipe.schema,
        "ids": size,
        "encoding": digit,
        "recipe": asdict(recipe),
        "statistics": {"price": fitted},
        "fields": (FieldSummary("price", values=rows), summary),
        "inputs": (Input("day.tsv", None, rows, "".join(counts.elements())),),  # a child reads its counts from here
        "lineage": (Ancestor(parent.manifest.id, ""), *parent.manifest.lineage) if parent else (),
        "splits": {"train": Split(train, (int(labels.sum()),)), "valid": Split((), (0,)), "test": Split()},
        "files": (Part(VOCABULARY, size, len(content), hashlib.sha256(content).hexdigest()),),
    }
    return commit(str(root), Manifest(**manifest | changes))


def age(folder, hours=1):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - hours * 3600,) * 2)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_manifest(folder):
    """A version's manifest.json, less the parts' CRC32C, which 0.2.0 did not store. Their SHA-256 stays."""
    text = Path(folder, "manifest.json").read_text()
    return json.loads(text, object_hook=lambda table: {key: table[key] for key in table if key != "crc32c"})
