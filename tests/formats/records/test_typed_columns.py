"""`convert` and `head` on what warehouses and Spark write: partitions, INT96, decimals and ML vectors."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.formats.core.errors import DataError


@pytest.fixture
def converted(tmp_path):
    def convert(table, format="tfrecord", written=None, **flags):
        pq.write_table(pa.table(table), tmp_path / "in", store_schema=False, **written or {})
        path = ctrmill.convert(tmp_path / "in", tmp_path / "out", format=format, overwrite=True, **flags).path
        return ctrmill.read_batches(path).read_all().to_pydict()

    return convert


@pytest.mark.parametrize("pattern", ["t", "t/*/*/*.parquet"])
def test_partition_folders_give_columns(pattern, tmp_path):
    for user, folder in enumerate(["day=1/geo=a%20b", "day=2/geo=07", "day=10/geo=__HIVE_DEFAULT_PARTITION__"]):
        (tmp_path / "t" / folder).mkdir(parents=True)
        pq.write_table(pa.table({"user": [user]}), tmp_path / "t" / folder / "part-0.parquet")
    rows = [
        {"user": 0, "day": 1, "geo": "a b"},
        {"user": 1, "day": 2, "geo": "07"},
        {"user": 2, "day": 10, "geo": None},
    ]
    assert ctrmill.head(tmp_path / pattern).rows == rows
    (tmp_path / "t" / "day=1" / "geo=a%20b" / "part-0.parquet").write_bytes(b"PAR1, and never opened")
    out = ctrmill.convert(tmp_path / pattern, tmp_path / "out", format="tfrecord", where="day > 1").path
    assert ctrmill.read_batches(out).read_all().to_pylist() == rows[1:]
    with pytest.raises(DataError, match="'day' is not in the schema"):
        ctrmill.convert(tmp_path / pattern, tmp_path / "less", format="parquet", where="day = 2", schema="user:int64")


def test_int96_keeps_far_dates_and_is_written_as_spark_reads_it(converted, tmp_path):
    times = [datetime(2024, 2, 1, 9, 30, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)]
    assert converted({"seen": times}, "parquet", {"use_deprecated_int96_timestamps": True}) == {"seen": times}
    assert pq.read_schema(tmp_path / "out" / "part-00000.parquet").types == [pa.timestamp("us", "UTC")]


def test_head_shows_a_time_that_python_cannot_hold(tmp_path):
    never = pa.array([2**63 - 1], pa.timestamp("ms"))
    table = {"until": never, "all": pa.ListArray.from_arrays([0, 1], never), "day": pa.array([2**31 - 1], pa.date32())}
    pq.write_table(pa.table(table), tmp_path / "in")
    assert ctrmill.head(tmp_path / "in").rows == [{"until": 2**63 - 1, "all": [2**63 - 1], "day": 2**31 - 1}]


def test_decimals_become_numbers_and_only_a_loss_needs_asking(converted):
    users = pa.array([Decimal(7), Decimal(2**62 + 1)], pa.decimal128(38, 0))
    table = {"user": users, "price": [Decimal("3.50"), Decimal("19.99")]}
    assert converted(table, "ofrecord") == {"user": [7, 2**62 + 1], "price": [3.5, 19.99]}
    assert converted(table, lossy=True)["price"] == pytest.approx([3.5, 19.99])
    for schema in (None, "user:int64,price:int64", "user:float64,price:float64"):
        with pytest.raises(DataError, match="would become"):
            converted(table, schema=schema)
    with pytest.raises(DataError, match="would become"):
        converted({"user": [Decimal(2**64)]})


def test_spark_ml_vectors_become_lists(converted):
    dense, sparse = {"type": 1, "size": None, "indices": None}, {"type": 0, "size": 3, "indices": [1]}
    vectors = [dense | {"values": [0.5, 0.0, 2.0]}, None, sparse | {"values": [4.0]}]
    assert converted({"id": [1, 2, 3], "v": vectors})["v"] == [[0.5, 0, 2], None, [0, 4, 0]]
    with pytest.raises(DataError, match="indices that do not fit"):
        converted({"v": [sparse | {"indices": [3], "values": [4.0]}]})


@pytest.mark.parametrize(
    "line", ["16777217\t6\t1", "123456790\t6\t1", "1.6777217e7\t6\t1", "0.5,123456789\t6\t1", "0.5\t007\t1"]
)
def test_text_with_no_schema_never_merges_ids(line, tmp_path):
    (tmp_path / "in").write_text(f"16777216,123456792\t5\t0\n{line}\n")
    with pytest.raises(DataError, match=r"line 2: .* --schema"):
        ctrmill.convert(tmp_path / "in", tmp_path / "out", format="parquet")


WHOLE = [2**24 + 1, 123456790, 123456792, 2**31 - 1, 2**53 + 1, 1234567890123456800, 2**63 - 1, -(2**63), 2**64 - 1]


@pytest.mark.parametrize(
    ("format", "schema"),
    [
        *((format, None) for format in ("tfrecord", "ofrecord", "parquet", "text")),
        *(("parquet", f"n:{kind}") for kind in ("float32", "float64", "int64", "string")),  # it stores each as it is
        ("tfrecord", "n:float64"),  # these cast or spell the floats again
        ("text", "n:float32"),
        ("text", "n:float64"),
    ],
)
def test_a_whole_number_is_kept_exactly_or_refused(format, schema, tmp_path):
    kept = 0
    for number in WHOLE:
        stored = [pa.array([number], pa.uint64() if number > 0 else pa.int64()), pa.array([str(number)])]
        stored += [pa.array([Decimal(number)], pa.decimal128(38, 2))]
        stored += [pa.array([float(number)], kind) for kind in (pa.float32(), pa.float64())]
        for column in [*stored, None]:
            if column is None:
                (tmp_path / "in").write_text(f"{number}\n" if schema else f"{number}\t4\t1\n")
            else:
                pq.write_table(pa.table({"n": column}), tmp_path / "in")
            with suppress(DataError):
                ctrmill.convert(tmp_path / "in", tmp_path / "out", format=format, schema=schema, overwrite=True)
                if format == "text":  # as another program would read it
                    value = next(tmp_path.glob("out/part-*")).read_text().split()[0]
                else:
                    value = np.ravel(ctrmill.read_batches(tmp_path / "out").read_all()[0].to_pylist()).tolist()[0]
                value = float(value) if isinstance(value, str) and "e" in value else value
                assert Decimal(value) == (number if column is None else Decimal(column[0].as_py()))
                kept += 1
    assert kept >= len(WHOLE)


def test_whole_numbers_among_floats_are_refused_however_late_they_come(tmp_path):
    (tmp_path / "text").write_text("0.5\t4\t1\n" * 300_000 + "9007199254740993\t4\t1\n")
    with pytest.raises(DataError, match="line 300001: 9007199254740993 would change"):
        ctrmill.convert(tmp_path / "text", tmp_path / "out", format="parquet")
    for name, number in (("part-0", 0.5), ("part-1", 2**53 + 1)):
        pq.write_table(pa.table({"n": [number]}), tmp_path / name)
    with pytest.raises(DataError, match="9007199254740993 would become"):
        ctrmill.convert(tmp_path / "part-*", tmp_path / "out", format="parquet")
