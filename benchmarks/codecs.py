"""The record codecs beside TensorFlow and protobuf, on generated Criteo-shaped rows; and `convert`'s memory.

python -m benchmarks.codecs --rows 2000000
"""

import argparse
import os
import shutil
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ctrmill
from benchmarks.harness import SCRATCH, measure, print_table
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.schema import Schema
from ctrmill.formats.records import parts
from ctrmill.formats.records.codecs import Format

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
import tensorflow as tf

FOLDER = SCRATCH / "codecs"
FORMATS: tuple[Format, ...] = ("tfrecord", "ofrecord", "parquet", "text")
SCHEMA = Schema(("label",), tuple(f"I{n}" for n in range(1, 14)), tuple(f"C{n}" for n in range(1, 27)))
PEER_SHARE = 10  # a loop over single rows is given a tenth of them; all results are rates

Example = dict[str, Any]


def generate(rows: int) -> Batch:
    random = np.random.default_rng(0)
    return Batch(
        random.integers(0, 2, (rows, 1), np.int32),
        np.log1p(random.zipf(1.5, (rows, 13))).round(6).astype(np.float32),
        random.zipf(1.2, (rows, 26)) % 40_000 + np.arange(26) * 40_000,
    )


def rate(rows: int, work: Callable[[], object]) -> float:
    """Rows a second, at the best of three runs."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return rows / min(seconds)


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


def parse_examples(path: Path) -> None:
    shapes = {"label": (1, tf.int64), "dense": (13, tf.float32), "sparse": (26, tf.int64)}
    features = {name: tf.io.FixedLenFeature([size], kind) for name, (size, kind) in shapes.items()}
    records = tf.data.TFRecordDataset(str(path), buffer_size=8 << 20).batch(8192)
    for _ in records.map(lambda each: tf.io.parse_example(each, features), tf.data.AUTOTUNE).prefetch(2):
        pass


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
    rows, few = len(batch), batch.slice(0, len(batch) // PEER_SHARE)
    peer_write = rate(len(few), lambda: write_examples(FOLDER / "peer", few, grouped))
    ours = {format: time_part(batch, format) for format in FORMATS}
    peer_read = rate(rows, lambda: parse_examples(FOLDER / "tfrecord"))
    header = ["format", "ctrmill, rows/s", "peer, rows/s", "times as fast"]
    writes = (line(format, write, peer_write) for format, (write, _) in ours.items())
    print_table(f"Writing {rows:,} rows on one core; the peer is tf.train.Example for each row", header, writes)
    reads = (line(format, read, peer_read) for format, (_, read) in ours.items())
    print_table("Reading on one core, checksums and digest verified; the peer is tf.io.parse_example", header, reads)


def time_part(batch: Batch, format: Format) -> tuple[float, float]:
    folder = str(FOLDER)
    part = parts.write_part(folder, format, [batch], SCHEMA, format)
    write = rate(len(batch), lambda: parts.write_part(folder, format, [batch], SCHEMA, format))
    return write, rate(len(batch), lambda: sum(map(len, parts.read_part(folder, part, SCHEMA, format))))


def compare_conversion(few: Batch, name: str, shape: Callable[..., Example]) -> list[str]:
    small, large = FOLDER / "small", FOLDER / "large"
    write_examples(small, few, shape)
    large.write_bytes(small.read_bytes() * PEER_SHARE)
    ours = rate(len(few) * PEER_SHARE, lambda: ctrmill.convert(large, FOLDER / "out", format="parquet", overwrite=True))
    return line(name, ours, rate(len(few), lambda: protobuf_to_parquet(small, FOLDER / "peer")))


def memory(batch: Batch, source: Format, target: Format) -> list[str]:
    peaks = []
    for times in (1, 10):
        parts.write_part(str(FOLDER), "large", [batch] * times, SCHEMA, source)
        command = [Path(sys.executable).with_name("ctrmill"), "convert", FOLDER / "large", FOLDER / "out"]
        peaks.append(measure([*command, "--format", target, "--parts", 4, "--overwrite"]).peak_bytes)
    return [f"{source} to {target}", *(f"{peak / 1e6:,.0f}" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    batch = generate(parser.parse_args().rows)
    FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        compare_parts(batch)
        shapes = {"3 features": grouped, "40 features": by_field, "lists of varying length": ragged}
        print_table(
            "Converting TensorFlow's records to Parquet, schema inferred; the peer is a protobuf loop",
            ["records", "ctrmill, rows/s", "peer, rows/s", "times as fast"],
            [compare_conversion(batch.slice(0, len(batch) // PEER_SHARE), *shape) for shape in shapes.items()],
        )
        print_table(
            "Peak memory of `ctrmill convert`, MB",
            ["conversion", f"{len(batch):,} rows", f"{10 * len(batch):,} rows"],
            [memory(batch, "tfrecord", "parquet"), memory(batch, "parquet", "ofrecord")],
        )
    finally:
        shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
