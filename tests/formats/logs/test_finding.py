"""Each log counts once, and files whose folder says that they are not the whole truth are refused."""

import gzip

import pyarrow as pa
import pytest

import ctrmill
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.logs.finding.search import find
from ctrmill.formats.logs.opening import twins
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.source import each_once, open_columns
from tests.support.logs_rig import SMALL, read

RECIPE = {"labels": ["y"], "min_count": 1, "categories": [{"fields": ["c"]}]}


def text(start, rows=30):
    return "y\tn\tc\n" + "".join(f"{row % 2}\t{row}\tv{row % 3}\n" for row in range(start, start + rows))


def make(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())


@pytest.mark.parametrize(
    ("kind", "mark", "inner"),
    [
        ("Delta", "_delta_log/0.json", "Xa"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01/31"),
        ("Structured Streaming", "_spark_metadata/0", "day=1"),
        ("Databricks", "day=1/_committed_123", "day=1"),
        ("Hive ACID", "_SUCCESS", "day=1/base_0000002"),
        ("Hive ACID", "_SUCCESS", "delta_0000003_0000003_0000"),
    ],
)
def test_a_tables_files_are_never_read_as_plain_files(kind, mark, inner, tmp_path):
    make(table := tmp_path / "all" / "t", {mark: "", f"{inner}/part-0": text(0)})
    (tmp_path / "link").symlink_to(table / inner / "part-0")
    for pattern in (table.parent, table / inner, table / "**" / "part-*", table / inner / "part-0", tmp_path / "link"):
        with pytest.raises(UsageError, match=f"{kind}.* table at {table}.*(--where|Spark)"):
            find([str(pattern)])


def test_names_that_only_look_like_a_tables_are_read(tmp_path):
    make(tmp_path, {"metadata/run.metadata.json": "", "logs/base_20240101/a": "", "logs/base_20240101_$folder$": ""})
    assert find([str(tmp_path / "logs")]) == [str(tmp_path / "logs/base_20240101/a")]


@pytest.mark.parametrize("mark", ["_temporary", ".spark-staging-1", "__magic_job-1", "_UNFINISHED"])
def test_unfinished_output_is_refused_unless_where_leaves_it_out(mark, tmp_path):
    make(tmp_path, {"day=1/hour=1/a": "", f"day=2/{mark}/0": ""})
    for where in (None, "hour = 1", "not hour is null"):
        with pytest.raises(UsageError, match=f"day=2 holds {mark}"):
            find([str(tmp_path)], where)
    assert find([str(tmp_path)], "day = 1 and hour = 1") == find([str(tmp_path / "day=1")])
    (tmp_path / mark).mkdir()
    with pytest.raises(UsageError, match=f"holds {mark}"):
        find([str(tmp_path / "day=1/hour=1/a")])


@pytest.mark.parametrize("ending", ["._COPYING_", ".part", ".tmp"])
def test_a_file_in_flight_is_refused_even_where_the_glob_misses_it(ending, tmp_path):
    make(tmp_path, {"a.csv": "", f"b.csv{ending}": ""})
    for pattern in ("", "*.csv"):
        with pytest.raises(UsageError, match=f"b.csv{ending} is still being copied"):
            find([str(tmp_path / pattern)])


def test_every_reader_counts_a_log_once(tmp_path, caplog):
    make(tmp_path, {"a": text(0), "a.gz": text(0), "copy": text(0), "b": text(30)})
    assert read(tmp_path, SMALL).count == 60
    assert caplog.messages == [
        f"{tmp_path}/a.gz is left out: it has the same content as {tmp_path}/a. So it is with 1 more."
    ]
    (logs,) = each_once([open_columns([str(tmp_path), str(tmp_path / "b")], Reading())])
    assert [log.path for log in logs] == [f"{tmp_path}/a", f"{tmp_path}/b"]
    assert "from 60 rows" in ctrmill.init(tmp_path).recipe


def test_convert_drops_a_twin_and_keeps_equal_parts_and_partitions(tmp_path):
    make(tmp_path / "in", dict.fromkeys(["k=1/part-0", "k=1/part-1", "k=1/part-1.gz", "k=2/part-0"], "0.5\t7\t1\n"))
    assert (
        ctrmill.convert(
            tmp_path / "in", tmp_path / "out", format="parquet", schema="a:float32,b:int64,c:int64,k:int64"
        ).rows
        == 3
    )


def test_logs_are_read_whole_only_if_they_start_alike(tmp_path, monkeypatch):
    make(tmp_path, {"a": text(0, 9000), "b": text(1, 9000), "longer.gz": text(0, 9001)})
    digested, digest = [], twins._digest
    monkeypatch.setattr(twins, "_digest", lambda path: digested.append(path) or digest(path))
    assert read(tmp_path, SMALL).count == 27_001
    assert sorted(digested) == [f"{tmp_path}/a", f"{tmp_path}/longer.gz"]


def test_a_held_out_log_is_never_trained_on(tmp_path):
    make(tmp_path, {"logs/a": text(0), "logs/b": text(30, 20), "b.gz": text(30, 20), "new": text(50)})
    store, held = tmp_path / "store", tmp_path / "b.gz"
    built = ctrmill.prepare(tmp_path / "logs", test=held, recipe=RECIPE, out=store, split=(1, 0, 0))
    assert built.rows == {"train": 30, "valid": 0, "test": 20}
    frame = pa.table({"y": [0, 1], "c": ["a", "b"]})
    for logs, flags in (
        (tmp_path / "logs/b", {"test": held}),
        (tmp_path / "logs/a", {"valid": held, "test": held}),
        (frame, {"valid": frame}),
    ):
        with pytest.raises(UsageError, match="also given as --valid or --test"):
            ctrmill.prepare(logs, recipe=RECIPE, out=store, **flags)
    with pytest.raises(UsageError, match="cannot be held out"):
        ctrmill.prepare(tmp_path / "new", test=tmp_path / "logs/a", parent=store, out=store)
