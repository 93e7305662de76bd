import hashlib
from dataclasses import replace

import google_crc32c
import numpy as np
import pytest

from ctrmill import DataError
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import RecordFeatures, Schema
from ctrmill.formats.records import parts
from ctrmill.formats.records.codecs import parquet
from tests.support import oracle
from tests.support.samples import FORMATS, PLAIN, RICH, assert_same, rows

SCHEMAS = [PLAIN, RICH, Schema(lists=("words",)), Schema(sparse=("C1",)), Schema(("y",), ("x",))]


def write(folder, batches, schema, format, compression=None):
    name = parts.part_name("train", 0, schema, format, compression)
    return parts.write_part(str(folder), name, batches, schema, format, compression)


def read(folder, part, schema, format, compression=None):
    return list(parts.read_part(str(folder), part, schema, format, compression))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_kind_of_column_comes_back_equal(tmp_path, schema, format):
    for count in (1, 50):
        batch = rows(schema, count)
        part = write(tmp_path, [batch], schema, format)
        content = (tmp_path / part.path).read_bytes()
        assert (part.rows, part.bytes, part.digest) == (count, len(content), hashlib.sha256(content).hexdigest())
        assert_same(read(tmp_path, part, schema, format), batch)
    assert read(tmp_path, write(tmp_path, [], schema, format), schema, format) == []


@pytest.mark.parametrize(
    ("format", "compression"),
    [*((format, None) for format in FORMATS), ("tfrecord", "gzip"), ("tfrecord", "zlib"), ("parquet", "zstd")],
)
def test_bytes_do_not_depend_on_batching_or_threads(tmp_path, format, compression):
    batch = Batch.concat([rows(PLAIN, 9000, ids=100), rows(PLAIN, 9000, ids=2**27), rows(PLAIN, 9000, ids=2**40)])
    pieces = [batch.slice(start, start + 777) for start in range(0, len(batch), 777)]
    part = write(tmp_path, [batch], PLAIN, format, compression)
    assert write(tmp_path, [batch.slice(0, 0), *pieces], PLAIN, format, compression) == part
    assert parts.write_part(str(tmp_path), part.path, [batch], PLAIN, format, compression, threads=3) == part
    assert_same(read(tmp_path, part, PLAIN, format, compression), batch)


@pytest.mark.parametrize("format", FORMATS)
def test_a_part_is_read_from_any_row(tmp_path, monkeypatch, format):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)  # a row group for each block of 8,192 rows
    batch = rows(PLAIN, 20_000)
    part = write(tmp_path, [batch], PLAIN, format)
    for skip in (1, 8192, 16_385, 19_999):
        found = parts.read_part(str(tmp_path), part, PLAIN, format, threads=2, skip=skip)
        assert_same(found, batch.slice(skip, len(batch)))
    assert not list(parts.read_part(str(tmp_path), part, PLAIN, format, skip=len(batch)))


@pytest.mark.parametrize(("format", "ids"), [("tfrecord", "int64"), ("ofrecord", "int32")])
def test_records_hold_the_features_that_the_schema_names(tmp_path, format, ids):
    batch = rows(RICH, 4)
    assert oracle.read(tmp_path / write(tmp_path, [batch], RICH, format).path, format)[3] == {
        "labels": (ids, batch.labels[3].tolist()),
        "x": ("float", batch.dense[3].tolist()),
        "deep": (ids, batch.sparse[3, :2].tolist()),
        "wide": (ids, batch.sparse[3, 2:].tolist()),
        "tags": (ids, batch.lists[0][3].as_py()),
        "user_key": ("bytes", [batch.keys[0][3].as_py().encode()]),
        "row": ("bytes", [batch.keys[1][3].as_py().encode()]),
        "w": ("float", [batch.weight[3]]),
    }


def test_text_is_numbers_then_ids_then_the_label(tmp_path):
    dense = np.array([[0.006633, 0], [0.000001, -12.5]], np.float32)
    batch = Batch(np.array([[1], [0]], np.int32), dense, np.array([[0, 5, 117567], [1, 2, 3]]))
    part = write(tmp_path, [batch], PLAIN, "text")
    assert (tmp_path / part.path).read_text() == "0.006633,0\t0,5,117567\t1\n0.000001,-12.5\t1,2,3\t0\n"


def test_part_names():
    names = [parts.part_name("valid", 12, PLAIN, format) for format in FORMATS]
    assert names == [f"valid/part-00012{ending}" for ending in (".tfrecord", "", ".parquet", ".txt")]
    assert parts.part_name("test", 7, Schema(features=RecordFeatures(part_digits=0)), "ofrecord") == "test/part-7"


@pytest.mark.parametrize("format", FORMATS)
def test_any_flipped_bit_is_an_error_that_names_the_part(tmp_path, format):
    part = write(tmp_path, [rows(RICH, 3)], RICH, format)
    sound = (tmp_path / part.path).read_bytes()
    for at in range(0, len(sound), len(sound) // 150):
        (tmp_path / part.path).write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        with pytest.raises(DataError, match="part-00000"):
            read(tmp_path, part, RICH, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("earlier_release", [False, True])
def test_no_row_of_a_damaged_part_is_given_out_changed(tmp_path, format, earlier_release):
    """The part is several chunks long, and damaged in the first. An earlier release stored only its SHA-256."""
    batch = rows(PLAIN, 60_000)
    part = write(tmp_path, [batch], PLAIN, format)
    content = bytearray((tmp_path / part.path).read_bytes())
    assert part.crc32c == google_crc32c.value(bytes(content))
    part = replace(part, crc32c=None) if earlier_release else part
    assert_same(read(tmp_path, part, PLAIN, format), batch)
    content[100] ^= 1
    (tmp_path / part.path).write_bytes(content)
    with pytest.raises(DataError, match="part-00000"):
        next(parts.read_part(str(tmp_path), part, PLAIN, format))


def test_sound_records_of_another_part_are_refused(tmp_path):
    batch = rows(PLAIN, 10)
    part = write(tmp_path, [batch], PLAIN, "tfrecord")
    assert write(tmp_path, [batch.take(np.arange(10)[::-1])], PLAIN, "tfrecord").bytes == part.bytes
    with pytest.raises(DataError, match="its checksum is not the one in the manifest"):
        next(parts.read_part(str(tmp_path), part, PLAIN, "tfrecord"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_even_between_records_is_an_error_with_its_offset(tmp_path, format):
    part = write(tmp_path, [rows(PLAIN, 10)], PLAIN, format)
    for size in (part.bytes // 2, part.bytes // 2 - 3, 0):
        (tmp_path / part.path).write_bytes((tmp_path / part.path).read_bytes()[:size])
        with pytest.raises(DataError, match=f"part-00000.* ends at offset {size},"):
            read(tmp_path, part, PLAIN, format)


def test_a_wrong_row_count_and_a_missing_part_are_errors(tmp_path):
    part = write(tmp_path, [rows(PLAIN, 10)], PLAIN, "ofrecord")
    with pytest.raises(DataError, match="has 10 rows, but the manifest says 11"):
        read(tmp_path, replace(part, rows=11), PLAIN, "ofrecord")
    with pytest.raises(DataError, match="is missing"):
        read(tmp_path, replace(part, path="train/part-00001"), PLAIN, "ofrecord")


def test_an_id_beyond_int32_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(DataError, match="does not fit int32"):
        write(tmp_path, [rows(RICH, 9, ids=2**40)], RICH, "ofrecord")
    assert not list((tmp_path / "train").iterdir())


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": ("a",), "sparse": ("a",)},
        {"lists": ("dense",)},
        {"dense": ("a",), "weight": "a"},
        {"sparse": ("a", "a_key"), "keys": ("a",)},
        {"features": RecordFeatures(dense="sparse")},
    ],
)
def test_stored_names_cannot_collide(fields):
    with pytest.raises(ValueError, match="would be stored as"):
        Schema(**fields)
