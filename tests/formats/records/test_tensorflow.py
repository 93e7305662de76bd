"""TensorFlow's own reader and parser, on what we write."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import ctrmill
from ctrmill.formats.core.metadata.schema import Schema
from tests.support import oracle, rows, samples
from tests.support.samples import FORMATS, PLAIN, RICH, tables

DTYPES = {pa.int32(): tf.int64, pa.int64(): tf.int64, pa.float32(): tf.float32}


@pytest.mark.slow
@given(table=tables().filter(len), compression=st.sampled_from([None, "gzip", "zlib"]))
def test_tensorflow_parses_any_table_that_we_write(tmp_path_factory, table, compression):
    path = ctrmill.write_batches(table, tmp_path_factory.mktemp("tf"), format="tfrecord", compression=compression)
    records = next(iter(tf.data.TFRecordDataset(path, (compression or "").upper()).batch(1000)))
    kinds = {field.name: getattr(field.type, "value_type", field.type) for field in table.schema}
    parsed = tf.io.parse_example(
        records, {name: tf.io.RaggedFeature(DTYPES.get(kinds[name], tf.string)) for name in kinds}
    )
    for name, column in parsed.items():
        expected = [{name: [] if cell is None else cell} for cell in table[name].to_pylist()]
        assert oracle.values({name: cell} for cell in column.to_list()) == oracle.values(expected)


def test_tensorflow_parses_padded_records_as_fixed_length_features(tmp_path):
    batch = samples.rows(PLAIN, 9000)
    version = samples.version(tmp_path, PLAIN, batch)
    records = next(iter(tf.data.TFRecordDataset(f"{version.path}/train/part-00000.tfrecord").batch(9000)))
    expected = {"label": batch.labels.astype(np.int64), "dense": batch.dense, "sparse": batch.sparse}
    wanted = {
        name: tf.io.FixedLenFeature(values.shape[1:], tf.as_dtype(values.dtype)) for name, values in expected.items()
    }
    for name, values in tf.io.parse_example(records, wanted).items():
        np.testing.assert_array_equal(values, expected[name])


def test_tensorflow_parses_the_sequences_that_we_write(tmp_path):
    table = pa.table({"user": [7, 8], "items": [[[1, 2], [], [300]], []], "tags": [[["a"]], [["b", "c"], ["d"]]]})
    path = ctrmill.write_batches(table, tmp_path, format="tfrecord")
    context, lists, _ = tf.io.parse_sequence_example(
        next(iter(tf.data.TFRecordDataset(path).batch(2))),
        {"user": tf.io.FixedLenFeature([], tf.int64)},
        {"items": tf.io.RaggedFeature(tf.int64), "tags": tf.io.RaggedFeature(tf.string)},
    )
    assert context["user"].numpy().tolist() == [7, 8]
    assert lists["items"].to_list() == table["items"].to_pylist()
    assert lists["tags"].to_list() == [[[b"a"]], [[b"b", b"c"], [b"d"]]]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_tensorflow_reads_a_file_that_several_threads_compressed(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(pa, "cpu_count", lambda: 3)
    path = ctrmill.write_batches(pa.table({"n": range(40_000)}), tmp_path, format="tfrecord", compression=compression)
    records = next(iter(tf.data.TFRecordDataset(path, compression.upper()).batch(50_000)))
    numbers = tf.io.parse_example(records, {"n": tf.io.FixedLenFeature([], tf.int64)})["n"]
    assert numbers.numpy().tolist() == ctrmill.read_batches(path).read_all()["n"].to_pylist() == [*range(40_000)]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_we_read_what_tensorflow_writes(tmp_path, compression):
    with tf.io.TFRecordWriter(str(tmp_path / "data"), compression) as writer:
        for row in range(50):
            feature = {"n": {"int64_list": {"value": range(-row, row)}}}
            writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())
    assert ctrmill.read_batches(tmp_path).read_all()["n"].to_pylist() == [[*range(-row, row)] for row in range(50)]


@pytest.mark.parametrize("format", FORMATS)
def test_a_split_is_a_dataset_in_stored_order(tmp_path, format):
    batch = samples.rows(RICH, 25)
    samples.version(tmp_path, RICH, batch, format, cuts=(7, 7))
    dataset = ctrmill.tf_dataset(tmp_path, batch_size=10)
    elements = list(dataset)
    assert len(dataset) == 3 and [len(element["w"]) for element in elements] == [10, 10, 5]
    whole = {name: tf.concat([element[name] for element in elements], 0) for name in elements[0]}
    assert whole.pop("tags").to_list() == batch.lists[0].to_pylist()
    for name, key in zip(["user_key", "row"], batch.keys, strict=True):
        assert [text.decode() for text in whole.pop(name).numpy()] == key.to_pylist()
    np.testing.assert_equal(
        {name: values.numpy() for name, values in whole.items()},
        {
            "labels": batch.labels,
            "x": batch.dense,
            "deep": batch.sparse[:, :2],
            "wide": batch.sparse[:, 2:],
            "w": batch.weight,
        },
    )
    assert list(ctrmill.tf_dataset(tmp_path, split="test")) == []


def test_only_the_last_batch_of_a_long_split_is_short(tmp_path):
    schema = Schema(sparse=("C1",))
    samples.version(tmp_path, schema, samples.rows(schema, 40_001))
    assert [len(element["sparse"]) for element in ctrmill.tf_dataset(tmp_path, batch_size=5000)] == [5000] * 8 + [1]


@pytest.mark.slow
def test_fit_gives_the_same_weights_from_every_format(tmp_path):
    for format in FORMATS:
        data = rows.version(tmp_path / "data", [rows.rows(70), rows.rows(50, seed=1)], format=format)
        ctrmill.fit(data.path, out=tmp_path / format, model="lr", batch_size=32, epochs=1)
        rows.assert_same(rows.weights(tmp_path / format), rows.weights(tmp_path / FORMATS[0]))
