"""Other writers' files."""

import gzip
import json
import struct
import tracemalloc
import zlib
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill import DataError, UsageError
from ctrmill.formats.records.codecs import records, text
from tests.support import oracle

RECORDS = ["tfrecord", "ofrecord"]


def read(path, **options):
    return ctrmill.read_batches(path, **options).read_all()


def numbered(count, start=0):
    return [{"n": ("int64", [number])} for number in range(start, start + count)]


@pytest.mark.parametrize("format", RECORDS)
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("chunk", [101, 1 << 20])
def test_any_types_lengths_and_order_read_as_protobuf_wrote_them(tmp_path, monkeypatch, format, packed, chunk):
    monkeypatch.setattr(records, "CHUNK_BYTES", chunk)
    rows = oracle.varied(format, 150, seed=1)
    table = read(oracle.write(tmp_path / "data", format, rows, packed))
    assert oracle.values(table.to_pylist()) == oracle.values(rows)


@pytest.mark.parametrize("format", RECORDS)
def test_records_of_one_length_may_differ_in_shape(tmp_path, format):
    shapes = [{"a": ("int64", [1, 300])}, {"a": ("int64", [300, 1])}, {"b": ("int64", [1, 2, 3])}]
    for index, rows in enumerate([shapes[:2], shapes[::-1], [{"a": ("int64", [200, 300])}, {"a": ("float", [1.0])}]]):
        table = read(oracle.write(tmp_path / str(index), format, rows), schema="a:int64[],b:int64[]")
        assert table["a"].to_pylist() == [row["a"][1] if "a" in row else None for row in rows]


def test_a_name_given_twice_keeps_its_last_value(tmp_path):
    twice = b"".join(oracle.payload("tfrecord", row) for row in ({"n": ("float", [1, 2])}, {"n": ("int64", [7])}))
    (tmp_path / "data").write_bytes(oracle.frame("tfrecord", twice) * 30)
    assert read(tmp_path / "data").to_pydict() == {"n": [7] * 30}


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress, partial(zlib.compress, wbits=9)])
def test_compression_is_found_without_an_ending(tmp_path, pack):
    packed = pack(oracle.write(tmp_path / "plain", "tfrecord", numbered(500)).read_bytes())
    (tmp_path / "twice").write_bytes(packed * 2)
    assert read(tmp_path / "twice")["n"].to_pylist() == [*range(500)] * 2
    for cause, content in {"Truncated": packed[:-2], "incorrect": packed[:-4] + b"1234"}.items():
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(DataError, match=f"bad is damaged or cut short: .*{cause}"):
            read(tmp_path / "bad")


def test_a_feature_first_met_late_is_kept_or_refused(tmp_path):
    oracle.write(tmp_path / "part-0", "tfrecord", numbered(3))
    late = oracle.write(tmp_path / "part-1", "tfrecord", [{"n": ("int64", [1, 2]), "late": ("bytes", [b"\xff"])}])
    late.write_bytes(oracle.frame("tfrecord", oracle.payload("tfrecord", numbered(1)[0])) * 40_000 + late.read_bytes())
    table = read(tmp_path)
    assert table.schema == pa.schema({"n": pa.list_(pa.int64()), "late": pa.binary()})
    assert table[-2:].to_pydict() == {"n": [[0], [1, 2]], "late": [None, b"\xff"]}
    with pytest.raises(DataError, match="part-1: 'late' is not in the schema"):
        read(tmp_path, schema="n:int64[]")
    assert read(tmp_path, schema="n:int64[]", lossy=True).column_names == ["n"]
    with pytest.raises(DataError, match="'n' cannot be int64: a row has 2 values"):
        read(tmp_path, schema="n:int64,late:bytes", lossy=True)


def test_kinds_that_differ_are_widened_or_need_a_schema(tmp_path):
    rows = [{"n": ("int32", [-1])}, {"n": ("int64", [2**40])}]
    assert read(oracle.write(tmp_path / "a", "ofrecord", rows))["n"].to_pylist() == [-1, 2**40]
    mixed = oracle.write(tmp_path / "b", "ofrecord", [*rows, {"n": ("float", [0.5])}])
    assert read(mixed)["n"].to_pylist() == [-1, 2**40, 0.5]
    rounded = oracle.write(tmp_path / "c", "ofrecord", [{"n": ("int64", [2**24 + 1])}, {"n": ("float", [0.5])}])
    with pytest.raises(DataError, match="16777217 would become"):
        read(rounded)
    assert read(rounded, schema="n:float64")["n"].to_pylist() == [2**24 + 1, 0.5]
    with pytest.raises(DataError, match=r"'n' is .* in some rows and .* in others"):
        read(oracle.write(tmp_path / "d", "ofrecord", [*rows, {"n": ("bytes", [b"a"])}]))


def test_parts_go_by_number_and_markers_are_ignored(tmp_path):
    for number in range(12):
        oracle.write(tmp_path / f"part-{number}", "ofrecord", numbered(1, number))
    for name, content in {"_SUCCESS": b"", ".part-0.crc": b"crc\0", "part-1.crc": b"crc\0", "part-12": b""}.items():
        (tmp_path / name).write_bytes(content)
    assert read(tmp_path)["n"].to_pylist() == [*range(12)]
    (tmp_path / "job.log").write_text("notes")
    with pytest.raises(DataError, match="give a pattern"):
        read(tmp_path)
    assert len(read(tmp_path / "part-*")) == 12
    oracle.write(tmp_path / "test" / "part-0", "ofrecord", numbered(1))
    with pytest.raises(UsageError, match="has folders in it"):
        read(tmp_path)


@pytest.mark.parametrize("format", RECORDS)
def test_damage_is_reported_with_the_offset_of_its_record(tmp_path, format):
    sound = oracle.write(tmp_path / "part-7", format, numbered(100)).read_bytes()
    size = len(sound) // 100
    at = 60 * size
    damaged = [sound[: at + 3], sound[: at + size - 1], sound[:at] + bytes(64)]
    damaged += [sound[:at] + struct.pack("<Q", length) + sound[at + 8 :] for length in (2**60, 2**64 - 1, 2**27)]
    flips = range(size) if format == "tfrecord" else [8, 9]
    damaged += [sound[: at + flip] + bytes([sound[at + flip] ^ 0x20]) + sound[at + flip + 1 :] for flip in flips]
    tracemalloc.start()
    try:
        for content in damaged:
            (tmp_path / "part-7").write_bytes(content)
            with pytest.raises(DataError, match=f"part-7, offset {at}:"):
                read(tmp_path / "part-7")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_too_many_names_are_refused(tmp_path):
    path = oracle.write(tmp_path / "data", "ofrecord", [{str(name): ("int32", [1])} for name in range(10_001)])
    with pytest.raises(DataError, match="over 10,000 feature names"):
        read(path)


@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_three_block_text_as_people_save_it(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk)
    clean = b"0.5,0\t3,4\t1\n1e-3,2\t5,6\t0\n"
    for content in (clean, clean[:-1], b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n") + b"\r\n", gzip.compress(clean)):
        (tmp_path / "data").write_bytes(content)
        table = read(tmp_path / "data")
        assert table.to_pydict() == {
            "dense": [[0.5, 0], [pytest.approx(1e-3), 2]],
            "sparse": [[3, 4], [5, 6]],
            "label": [1, 0],
        }
    for line, cause in {
        b"1\t2": "2 tab-sep",
        b"1\t2.5\t1": "'2.5'",
        b"1e39\t2\t1": "too large",
        b"1,\t2\t1": "''",
    }.items():
        (tmp_path / "data").write_bytes(clean + b"\n" + line + b"\n" + clean)
        with pytest.raises(DataError, match=f"data, line 4: .*{cause}"):
            read(tmp_path / "data")


def test_cut_parquet_is_a_data_error(tmp_path):
    pq.write_table(pa.table({"n": range(100)}), tmp_path / "data")
    (tmp_path / "data").write_bytes((tmp_path / "data").read_bytes()[:-9])
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        read(tmp_path / "data")


def test_real_ofrecord_files_read_as_oneflow_reads_them(shared_data):
    expected = json.loads((shared_data / "ofrecord" / "expected.json").read_text())
    assert {*expected, "expected.json"} == {path.name for path in (shared_data / "ofrecord").iterdir()}
    for name, known in expected.items():
        rows = read(shared_data / "ofrecord" / name).to_pylist()
        first = [
            {
                key: [bytes.fromhex(item) if kind == "bytes_list" else item for item in items]
                for key, feature in row.items()
                for kind, items in feature.items()
            }
            for row in known["first"]
        ]
        assert len(rows) == known["records"]
        assert oracle.values(rows[: len(first)]) == oracle.values(first)
        assert oracle.values(rows) == oracle.values(oracle.read(shared_data / "ofrecord" / name, "ofrecord"))


def test_real_tfrecord_files_read_as_protobuf_reads_them(shared_data):
    folder = shared_data / "tfrecord"
    for name, count in {"hadoop_part-m-00000": 5, "hadoop_part-m-00000.gz": 5, "gdmix_fe_lbfgs.tfrecord": 32}.items():
        rows = read(folder / name).to_pylist()
        assert len(rows) == count
        assert oracle.values(rows) == oracle.values(oracle.read(folder / name.removesuffix(".gz"), "tfrecord"))
