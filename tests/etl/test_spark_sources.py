import pyarrow as pa
import pytest
from pyspark.sql.types import StructType

import ctrmill
from ctrmill import UsageError
from ctrmill.etl.sources import OFRecordSource
from tests.support import oracle


@pytest.fixture(scope="module")
def session(spark):
    ctrmill.register(spark)
    return spark


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def numbers(folder):
    return ctrmill.read_batches(folder).read_all()["id"].to_pylist()


@pytest.mark.slow
def test_each_format_is_read_and_written(session, tmp_path):
    rows = [{"id": ("int64", [-row]), "x": ("float", [0.5] * row), "s": ("bytes", ["é".encode()])} for row in range(5)]
    rows.append({"late": ("bytes", [b"\xff", b""])})
    oracle.write(tmp_path / "0" / "part-0", "tfrecord", rows[:3])
    oracle.write(tmp_path / "0" / "part-1", "tfrecord", rows[3:])
    for step, (source, target) in enumerate([("tfrecord", "ofrecord"), ("ofrecord", "tfrecord")]):
        frame = session.read.format(source).load(str(tmp_path / str(step)))
        assert frame.schema.simpleString() == "struct<id:bigint,x:array<float>,s:string,late:array<binary>>"
        frame.write.format(target).mode("append").save(str(tmp_path / str(step + 1)))
        assert [
            row for path in sorted((tmp_path / str(step + 1)).iterdir()) for row in oracle.read(path, target)
        ] == rows
    picked = session.read.format("tfrecord").schema("id int").load([str(tmp_path / "0"), str(tmp_path / "2")])
    assert [row.id for row in picked.collect()] == [0, -1, -2, -3, -4, None] * 2


@pytest.mark.slow
def test_arrays_of_arrays_are_feature_lists(session, tmp_path):
    frame = session.createDataFrame([(7, [[1, 2], [3]])], "user long, items array<array<long>>")
    codec = "org.apache.hadoop.io.compress.GzipCodec"
    frame.write.format("tfrecord").mode("append").save(str(tmp_path / "out"), recordType="SequenceExample", codec=codec)
    assert listing(tmp_path / "out") == ["part-00000.tfrecord.gz"]
    assert session.read.format("tfrecord").load(str(tmp_path / "out")).collect() == frame.collect()


@pytest.mark.slow
def test_save_modes_and_a_failed_job(session, tmp_path):
    out = tmp_path / "out"
    ctrmill.write_batches(pa.table({"id": [9]}), out, format="tfrecord")
    session.range(0, 2, 1, 3).write.format("tfrecord").mode("append").save(str(out))
    assert numbers(out) == [9, 0, 1] and listing(out) == [f"part-0000{index}.tfrecord" for index in range(3)]
    inexact = session.range(0, 2, 1, 2).selectExpr("cast(id as double) / 10 as id").write.format("tfrecord")
    with pytest.raises(Exception, match=r"0\.1 would become"):
        inexact.mode("overwrite").save(str(out))
    assert listing(tmp_path) == ["out"] and numbers(out) == [9, 0, 1]
    inexact.mode("overwrite").save(str(out), lossy=True, compression="gzip")
    assert numbers(out) == pytest.approx([0, 0.1]) and listing(out) == [
        "part-00000.tfrecord.gz",
        "part-00001.tfrecord.gz",
    ]
    more = session.range(0, 2, 1, 1).write.format("tfrecord")
    with pytest.raises(Exception, match="UNSUPPORTED_DATA_SOURCE_SAVE_MODE"):
        more.mode("ignore").save(str(out))
    more.mode("append").save(str(out), ifExists="ignore")
    assert listing(tmp_path) == ["out"] and len(listing(out)) == 2


def writer(path, **options):
    return OFRecordSource({"path": str(path), **options}).writer(StructType().add("id", "long"), overwrite=False)


def test_failed_and_twin_attempts_leave_nothing(tmp_path):
    job, rows = writer(tmp_path / "out"), pa.record_batch({"id": [1, 2]})

    def dying():
        yield rows
        raise MemoryError

    def slow():
        yield rows
        job.commit([job.write(iter([rows]))])
        yield rows

    with pytest.raises(MemoryError):
        job.write(dying())
    job.write(iter([rows]))  # a twin that Spark does not pick
    assert not (tmp_path / "out").exists()
    with pytest.raises(OSError):
        job.write(slow())
    with pytest.raises(UsageError, match="the job has ended"):
        job.write(iter([rows]))
    assert listing(tmp_path) == ["out"] and listing(tmp_path / "out") == ["part-00000"]
    assert numbers(tmp_path / "out") == [1, 2]
    with pytest.raises(UsageError, match="is not empty"):
        writer(tmp_path / "out", ifExists="error")


def test_an_option_that_would_have_no_effect_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"'compresion' is not an option here\. The options are: compression"):
        writer(tmp_path / "out", compresion="gzip")
    with pytest.raises(UsageError, match="recordType cannot be 'SequenceExample'"):
        writer(tmp_path / "out", recordType="SequenceExample")
    assert listing(tmp_path) == []


def test_no_rows_give_a_folder_that_reads_as_none(tmp_path):
    job = writer(tmp_path / "out", ifExists="ignore")  # which writes where there is nothing yet
    job.commit([job.write(iter([]))])
    assert len(ctrmill.read_batches(tmp_path / "out").read_all()) == 0
