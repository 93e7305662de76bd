"""The record codecs beside TensorFlow and protobuf, on generated Criteo-shaped rows; and `convert`'s memory.

python -m benchmarks.codecs --rows 2000000
"""

import argparse
import os
import shutil
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import google_crc32c
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import ctrmill
from benchmarks.harness import SCRATCH, measure, print_table
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.records import parts
from ctrmill.formats.records.codecs import Format

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
import tensorflow as tf

FOLDER = SCRATCH / "codecs"
PROGRAM = Path(sys.executable).with_name("ctrmill")
FORMATS: tuple[Format, ...] = ("tfrecord", "ofrecord", "parquet", "text")
SCHEMA = Schema(("label",), tuple(f"I{n}" for n in range(1, 14)), tuple(f"C{n}" for n in range(1, 27)))
PEER_SHARE = 10  # a loop over single rows is given a tenth of them; all results are rates
RUNS = 5
HEADER = ["ctrmill, rows/s", "peer, rows/s", "times as fast"]

Example = dict[str, Any]
Work = tuple[int, Callable[[], object]]  # rows, and what handles them once


def generate(rows: int) -> Batch:
    random = np.random.default_rng(0)
    return Batch(
        random.integers(0, 2, (rows, 1), np.int32),
        np.log1p(random.zipf(1.5, (rows, 13))).round(6).astype(np.float32),
        random.zipf(1.2, (rows, 26)) % 40_000 + np.arange(26) * 40_000,
    )


@contextmanager
def cores(count: int) -> Iterator[None]:
    """Keep every thread of this process, TensorFlow's too, on so many cores."""

    def pin(allowed: Iterable[int]) -> None:
        pa.set_cpu_count(len(set(allowed)))
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, allowed)

    before = os.sched_getaffinity(0)
    pin(sorted(before)[:count])
    try:
        yield
    finally:
        pin(before)


def rates(works: dict[str, Work]) -> dict[str, float]:
    """Rows a second, as the median of runs that take turns. A first turn warms up, and is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + RUNS):
        for name, (_, work) in works.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: rows / median(seconds[name][1:]) for name, (rows, _) in works.items()}


def ints(values: list[int]) -> tf.train.Feature:
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def floats(values: list[float]) -> tf.train.Feature:
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def grouped(label: list[int], dense: list[float], sparse: list[int]) -> Example:
    return {"label": ints(label), "dense": floats(dense), "sparse": ints(sparse)}


def by_field(label: list[int], dense: list[float], sparse: list[int]) -> Example:
    numbers = {name: floats([value]) for name, value in zip(SCHEMA.dense, dense, strict=True)}
    return {"label": ints(label), **numbers, **{n: ints([id]) for n, id in zip(SCHEMA.sparse, sparse, strict=True)}}


def ragged(label: list[int], dense: list[float], sparse: list[int]) -> Example:
    return grouped(label, dense[: sparse[1] % 14], sparse[: sparse[2] % 27])


def write_examples(path: Path, batch: Batch, shape: Callable[..., Example]) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in zip(batch.labels.tolist(), batch.dense.tolist(), batch.sparse.tolist(), strict=True):
            writer.write(tf.train.Example(features=tf.train.Features(feature=shape(*row))).SerializeToString())


GROUPED = {
    name: tf.io.FixedLenFeature([size], kind)
    for name, size, kind in (("label", 1, tf.int64), ("dense", 13, tf.float32), ("sparse", 26, tf.int64))
}
BY_FIELD = {
    name: tf.io.FixedLenFeature([], tf.float32 if name in SCHEMA.dense else tf.int64)
    for name in (*SCHEMA.labels, *SCHEMA.dense, *SCHEMA.sparse)
}
RAGGED = GROUPED | {"dense": tf.io.RaggedFeature(tf.float32), "sparse": tf.io.RaggedFeature(tf.int64)}
# Each kind of record: how it is written, and its features as TensorFlow and as ctrmill are told them.
SHAPES = {
    "3 features": (grouped, GROUPED, "label:int64,dense:float32[13],sparse:int64[26]"),
    "40 features": (by_field, BY_FIELD, ",".join(f"{name}:{each.dtype.name}" for name, each in BY_FIELD.items())),
    "lists of varying length": (ragged, RAGGED, "label:int64,dense:float32[],sparse:int64[]"),
}


def parse_examples(path: Path, features: dict[str, Any]) -> Callable[[], object]:
    records = tf.data.TFRecordDataset(str(path), buffer_size=8 << 20).batch(8192)
    batches = records.map(lambda each: tf.io.parse_example(each, features), tf.data.AUTOTUNE).prefetch(2)
    return lambda: deque(batches, 0)


def payloads(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while header := file.read(12):
            payload, crc = file.read(struct.unpack_from("<Q", header)[0]), int.from_bytes(file.read(4), "little")
            found = google_crc32c.value(payload)
            assert ((found >> 15 | found << 17) + 0xA282EAD8) & 0xFFFFFFFF == crc
            yield payload


def protobuf_to_parquet(source: Path, destination: Path) -> None:
    columns: dict[str, list[Any]] = {}
    for payload in payloads(source):
        for name, feature in tf.train.Example.FromString(payload).features.feature.items():
            columns.setdefault(name, []).append(getattr(feature, feature.WhichOneof("kind")).value[:])
    pq.write_table(pa.table(columns), destination)


def line(name: str, ours: float, peer: float) -> list[str]:
    return [name, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.1f}"]


def compare_parts(batch: Batch) -> None:
    rows, few, folder = len(batch), batch.slice(0, len(batch) // PEER_SHARE), str(FOLDER)

    def write(format: Format) -> parts.Part:
        return parts.write_part(folder, format, [batch], SCHEMA, format)

    def read(format: Format, part: parts.Part) -> None:
        deque(parts.read_part(folder, part, SCHEMA, format), 0)

    with cores(1):
        peer = len(few), partial(write_examples, FOLDER / "peer", few, grouped)
        writes = rates({"peer": peer, **{format: (rows, partial(write, format)) for format in FORMATS}})
        peer = rows, parse_examples(FOLDER / "tfrecord", GROUPED)
        works: dict[str, Work] = {format: (rows, partial(read, format, write(format))) for format in FORMATS}
        reads = rates({"peer": peer, **works})
    for found, title in (
        (writes, f"Writing {rows:,} rows on one core, with the digest; the peer is tf.train.Example for each row"),
        (reads, "Reading them on one core, with their checksums verified; the peer is batched tf.io.parse_example"),
    ):
        theirs = found.pop("peer")
        print_table(title, ["format", *HEADER], (line(name, ours, theirs) for name, ours in found.items()))


def compare_foreign(few: Batch, name: str) -> tuple[list[str], list[str]]:
    """Lines for reading, and for converting, records that TensorFlow wrote."""
    (shape, features, schema), small, large = SHAPES[name], FOLDER / "small", FOLDER / "large"
    write_examples(small, few, shape)
    large.write_bytes(small.read_bytes() * PEER_SHARE)
    rows = len(few) * PEER_SHARE
    with cores(1):
        ours = rows, lambda: deque(ctrmill.read_batches(large, schema=schema), 0)
        reads = rates({"ours": ours, "peer": (rows, parse_examples(large, features))})
    ours = rows, partial(ctrmill.convert, large, FOLDER / "out", format="parquet", overwrite=True)
    write_examples(small, fewer := few.slice(0, len(few) // PEER_SHARE), shape)
    converts = rates({"ours": ours, "peer": (len(fewer), partial(protobuf_to_parquet, small, FOLDER / "peer"))})
    return line(name, *reads.values()), line(name, *converts.values())


def compare_cores(batch: Batch, source: Format, target: Format, compression: str | None) -> list[str]:
    """One file to one file, which is the hardest to share out."""
    parts.write_part(str(FOLDER), "large", [batch], SCHEMA, source)

    def convert(count: int) -> None:
        with cores(count):
            ctrmill.convert(FOLDER / "large", FOLDER / "out", format=target, compression=compression, overwrite=True)

    found = rates({str(at): (len(batch), partial(convert, count)) for at, count in enumerate((pa.cpu_count(), 1))})
    return line(f"{source} to {target}" + f", {compression}" * bool(compression), *found.values())


def memory(batch: Batch, source: Format, target: Format) -> list[str]:
    peaks = []
    for times in (1, 10):
        parts.write_part(str(FOLDER), "large", [batch] * times, SCHEMA, source)
        command = [PROGRAM, "convert", FOLDER / "large", FOLDER / "out"]
        peaks.append(measure([*command, "--format", target, "--parts", 4, "--overwrite"]).peak_bytes)
    return [f"{source} to {target}", *(f"{peak / 1e6:,.0f}" for peak in peaks)]


def first_use() -> list[str]:
    """The seconds that a small conversion takes with no compiled code, and then with it."""
    parts.write_part(str(FOLDER), "small", [generate(1000)], SCHEMA, "tfrecord")
    command = ["env", f"NUMBA_CACHE_DIR={FOLDER / 'cache'}", PROGRAM, "convert", FOLDER / "small", FOLDER / "out"]
    return [f"{measure([*command, '--format', 'ofrecord', '--overwrite']).seconds:.1f}" for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    batch = generate(parser.parse_args().rows)
    FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        compare_parts(batch)
        few = batch.slice(0, len(batch) // PEER_SHARE)
        reads, converts = zip(*(compare_foreign(few, name) for name in SHAPES), strict=True)
        title = "Reading TensorFlow's own records on one core; the peer is batched tf.io.parse_example"
        print_table(title, ["records", *HEADER], reads)
        title = "Converting them to Parquet, schema inferred; the peer is a protobuf loop"
        print_table(title, ["records", *HEADER], converts)
        pairs = (("tfrecord", "parquet", None), ("parquet", "tfrecord", None), ("parquet", "tfrecord", "gzip"))
        print_table(
            "Converting one file to one part",
            ["conversion", "all cores, rows/s", "one core, rows/s", "times as fast"],
            [compare_cores(batch, *each) for each in pairs],
        )
        print_table(
            "Peak memory of `ctrmill convert`, MB",
            ["conversion", f"{len(batch):,} rows", f"{10 * len(batch):,} rows"],
            [memory(batch, "tfrecord", "parquet"), memory(batch, "parquet", "ofrecord")],
        )
        title = "`ctrmill convert` of 1,000 rows from TFRecord to OFRecord, seconds"
        print_table(title, ["first use, which compiles", "later"], [first_use()])
    finally:
        shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
