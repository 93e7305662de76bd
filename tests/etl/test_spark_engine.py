"""What only Spark has: retries, DataFrames, a caller's session, and its own hashes."""

import gc
import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pyarrow.parquet as pq
import pyspark
import pytest
from pyspark import TaskContext

import ctrmill
from ctrmill.etl import dataframes
from ctrmill.etl.engines import choice, session
from ctrmill.etl.engines.choice import running_session
from ctrmill.etl.engines.spark import SparkEngine, repartition
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import open_version
from tests.support.prepare_rig import digests, line, lines, prepare, read, save, stored, summary, vocabulary


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return save(tmp_path_factory.mktemp("log") / "log.tsv", [*lines(600), "600\t1\ttoo few\n", *lines(500, 601)])


@pytest.fixture(scope="module")
def usual(log):
    """Built by the local engine."""
    return prepare(log.parent, log)


def test_a_running_session_is_used_and_left_as_it_was(spark, usual, log, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "running_session", running_session)
    monkeypatch.setattr(choice, "LocalEngine", None)
    key = "spark.sql.execution.arrow.maxRecordsPerBatch"
    before = spark.conf.get(key)
    assert digests(prepare(tmp_path, log).path) == digests(usual.path)
    assert spark.conf.get(key) == before
    assert not list(tmp_path.glob("store/.scratch*"))


def test_adaptive_execution_does_not_skip_the_tasks_after_an_empty_shuffle(spark, tmp_path):
    blank = save(tmp_path / "blank.tsv", [line(0, c="")])
    spark.conf.set("spark.sql.adaptive.enabled", "true")
    try:
        version = prepare(tmp_path, blank, spark=spark)
    finally:
        spark.conf.set("spark.sql.adaptive.enabled", "false")
    assert digests(version.path) == digests(prepare(tmp_path, blank, out=tmp_path / "local").path)


@pytest.mark.parametrize("partitions", [1, 2, 37])
def test_a_key_reaches_the_partition_that_it_names(spark, partitions):
    moved = repartition(spark.range(3 * partitions).toDF("key"), partitions, 3, ordered=False)
    assert dict(moved.selectExpr("key", "spark_partition_id()").collect()) == {
        key: key // 3 for key in range(3 * partitions)
    }


def test_an_old_spark_is_refused_before_any_work(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "3.4.4")
    with pytest.raises(ctrmill.UsageError, match=r"needs Spark 3\.5 or later, and this is 3\.4\.4"):
        prepare(tmp_path, tmp_path / "absent.tsv", spark=spark)
    monkeypatch.setattr(pyspark, "__version__", "3.5.1")
    with pytest.raises(ctrmill.UsageError, match=r"`register` needs Spark 4\.0 or later"):
        ctrmill.register(spark)


def test_under_spark_submit_the_session_starts_before_any_log_is_opened(spark, tmp_path, monkeypatch):
    """In cluster mode, YARN fails a driver that is slow to start its session, and there may be thousands of logs."""
    started = []
    monkeypatch.setenv("PYSPARK_GATEWAY_PORT", "1")
    monkeypatch.setattr(session, "start", lambda *_: started.append(True) or nullcontext(spark))
    with pytest.raises(ctrmill.UsageError, match=r"absent\.tsv"):
        prepare(tmp_path, tmp_path / "absent.tsv")
    assert started


def test_tasks_that_fail_once_or_die_inside_a_file_leave_the_same_bytes(spark, usual, log, tmp_path, monkeypatch):
    apply, marks = SparkEngine.apply, tmp_path / "failures"
    marks.mkdir()

    def apply_badly(self, frame, task):
        def badly(partition, batches):
            context, whole = TaskContext.get(), files.atomic_output
            if context.attemptNumber() or context.partitionId():
                yield from task(partition, batches)
                return

            @contextmanager
            def dying(path):
                with whole(path) as stream:
                    stream.write(b"half of a file")
                    (marks / Path(path).parent.name).touch()
                    os._exit(1)
                    yield stream

            files.atomic_output = dying
            try:
                yield from task(partition, batches)
            finally:
                files.atomic_output = whole

        return apply(self, frame, badly)

    monkeypatch.setattr(SparkEngine, "apply", apply_badly)
    version = prepare(tmp_path, log, spark=spark)
    assert {mark.name for mark in marks.iterdir()} == {"rejected", "counts", "train"}
    assert digests(version.path) == digests(usual.path)


def test_a_task_that_fails_after_its_output_sends_no_row_twice(spark, usual, log, tmp_path, monkeypatch):
    apply = SparkEngine.apply

    def apply_badly(self, frame, task):
        def badly(partition, batches):
            yield from task(partition, batches)
            if getattr(task, "__name__", "") == "encode":
                assert TaskContext.get().attemptNumber() or (tmp_path / "failed").touch()

        return apply(self, frame, badly)

    monkeypatch.setattr(SparkEngine, "apply", apply_badly)
    assert digests(prepare(tmp_path, log, spark=spark).path) == digests(usual.path)
    assert (tmp_path / "failed").exists()


def test_a_first_task_names_a_path_that_executors_cannot_see(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "EMBEDDED", "spark.ctrmill.unset")
    with (
        pytest.raises(ctrmill.UsageError, match=r"on the driver\.tsv, but an executor on .* does not"),
        choice.open_engine(spark, None, str(tmp_path)) as engine,
    ):
        engine.will_read([str(tmp_path / "on the driver.tsv")])
        engine.range(1, 1)
    assert not list(tmp_path.iterdir())


def test_a_dataframe_gives_the_logs_rows_whatever_its_partitions_or_ansi_mode(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(dataframes, "PIECE_ROWS", 900)
    rows = [
        ({1: 2}, int(row), y == "1", float(n) if n else None, c or None, tags.split("|") if tags else [], float(w))
        for row, y, n, c, tags, w in (text.rstrip("\n").split("\t") for text in lines(2000))
    ]
    schema = "`un.used` map<int, int>, row long, y boolean, n double, c string, tags array<string>, w float"
    versions = []
    for partitions, ansi in ((1, "false"), (7, "true")):
        spark.conf.set("spark.sql.ansi.enabled", ansi)
        frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, partitions), schema)
        versions.append(prepare(tmp_path, frame))
    assert versions[0].manifest.id == versions[1].manifest.id
    assert stored(versions[0]) == stored(prepare(tmp_path, save(tmp_path / "log.tsv", lines(2000))))
    assert [(each.path, each.rows) for each in versions[0].manifest.inputs] == [("DataFrame", 2000)]
    assert not list(tmp_path.glob("store/.scratch*"))


def test_ansi_mode_does_not_turn_unreadable_numbers_or_bad_labels_into_errors(spark, tmp_path, caplog):
    spark.conf.set("spark.sql.ansi.enabled", "true")
    cells = [("abc", "0"), ("1.0", "1"), ("", "0"), ("99999999999", "0"), ("1", "2"), ("1", "")]
    rows = [(str(row), y, n, "a", "", "1") for row, (n, y) in enumerate(cells)]
    frame = spark.createDataFrame(rows, ["row", "y", "n", "c", "tags", "w"])
    version = prepare(tmp_path, frame, split="1,0,0", max_rejected=0.5)
    about = summary(version, "n")
    assert (about.values, about.missing, about.unreadable, version.manifest.rejected) == (4, 1, 1, 2)
    rejected = pq.read_table(Path(version.path, "rejected")).to_pydict()
    assert (rejected["file"], rejected["line"]) == (["DataFrame"] * 2, [5, 6])
    assert "count as missing: n (1)" in caplog.text
    assert "No training row has a value for tags" in caplog.text


def test_a_dataframes_partitions_do_not_change_its_sequences(spark, tmp_path):
    """The times differ by a nanosecond, which a float cannot tell."""
    columns = "id % 7 as user", "id % 11 as item", "1700000000000000999 - id as time"
    done = [
        ctrmill.prepare(spark.range(0, 200, 1, count).selectExpr(*columns), out=tmp_path / name, recipe="sequences")
        for name, count in (("one", 1), ("three", 3))
    ]
    assert open_version(done[0].path).manifest == open_version(done[1].path).manifest
    version = open_version(done[0].path)
    batch, items = read(version, "train"), vocabulary(version, "item")
    found = batch.lists[0][batch.keys[0].to_pylist().index("3")].as_py()
    assert found == [items[str(id % 11)][0] for id in range(199, 0, -7)]


def test_workers_start_with_their_modules_loaded_and_out_of_the_collectors_way(spark):
    def walked(_):
        tracked = set(map(id, gc.get_objects()))
        return [name for name in ("pandas", "ctrmill.etl.stages.write") if id(vars(sys.modules[name])) in tracked]

    assert spark.sparkContext.parallelize([0], 1).flatMap(walked).collect() == []
