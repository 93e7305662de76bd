"""Versions and folders of parts on object stores and HDFS."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.filesystems import RETRY_WAITS, StoreError
from ctrmill.formats.records.output import Output
from ctrmill.formats.store import leases
from tests.support.samples import FORMATS
from tests.support.stores import build

TABLE = pa.table({"n": range(9)})


def names(folder):
    return [entry.base_name for entry in files.children(folder)]


def read(path):
    return ctrmill.read_batches(path).read_all()


def test_every_command_works_on_a_remote_store(uri):
    root = f"{uri}/store"
    a, b, c = build(root, "a"), build(root, "b", "abbb"), build(root, "c")
    assert {found.path for found in ctrmill.list_versions(root).versions} == {a.path, b.path, c.path}
    assert ctrmill.tag_version(f"{root}@c", "prod").version == c.manifest.id
    assert ctrmill.show_version(f"{root}@prod").tags == ("latest", "prod")
    assert ctrmill.diff_versions(a.path, b.path).fields[0].drift == 0.5
    with leases.in_use(b.path):
        assert [gone.version for gone in ctrmill.gc_versions(root, delete=True).removed] == [a.manifest.id]
    assert not files.exists(a.path)
    assert ctrmill.verify_version(ctrmill.convert(b.path, root, format="parquet").path).rows == 4


def test_parts_convert_and_are_replaced(uri):
    ctrmill.write_batches(TABLE, f"{uri}/in", format="tfrecord", compression="gzip")
    ctrmill.convert(f"{uri}/in", f"{uri}/out", format="text", parts=3)
    with pytest.raises(UsageError, match="--overwrite"):
        ctrmill.convert(f"{uri}/in", f"{uri}/out", format="parquet")
    ctrmill.convert(f"{uri}/out", f"{uri}/out", format="parquet", parts=1, overwrite=True)
    assert read(f"{uri}/out") == TABLE
    assert names(uri) == ["in", "out"] and names(f"{uri}/out") == ["_SUCCESS", "part-00000.parquet"]


def test_parts_are_not_read_until_all_are_in_place(gcs, tmp_path, monkeypatch):
    source, move = ctrmill.write_batches(TABLE, tmp_path / "in", format="parquet"), files.move

    def look(staged, path):
        move(staged, path)
        if path.endswith("part-00001"):
            with pytest.raises(UsageError, match="holds _UNFINISHED"):
                read("gs://bucket/out")
            looked.append(path)

    looked = []
    monkeypatch.setattr(files, "move", look)
    ctrmill.convert(source, "gs://bucket/out", format="ofrecord", parts=4)
    assert looked and gcs.take("put", "read")[-1] == "out/_SUCCESS"
    assert read("gs://bucket/out") == TABLE


def test_a_failed_job_leaves_nothing_or_the_old_parts(gcs, tmp_path):
    source = tmp_path / "in"
    pq.write_table(pa.table({"x": [0.5] * 20 + [0.1]}), source)
    with pytest.raises(DataError, match="would become"):
        ctrmill.convert(source, "gs://bucket/out", format="tfrecord", parts=21)
    assert gcs.names() == []
    ctrmill.write_batches(TABLE, "gs://bucket/out", format="tfrecord")
    with pytest.raises(DataError, match="would become"):
        ctrmill.convert(source, "gs://bucket/out", format="tfrecord", parts=21, overwrite=True)
    assert read("gs://bucket/out") == TABLE and len(gcs.names()) == 2


def test_a_refusal_names_the_destination_and_not_its_stage(gcs):
    gcs.fail("create")
    with pytest.raises(StoreError, match=r"^gs://bucket/out cannot be written: .*Conflict"):
        ctrmill.write_batches(TABLE, "gs://bucket/out", format="text")


def test_a_killed_jobs_folder_is_not_read_and_can_be_replaced(gcs):
    for left in ("out/_UNFINISHED", "out/part-00007", f".out.{'0' * 32}.tmp/open"):
        files.write_bytes(f"gs://bucket/{left}", b"")
    with pytest.raises(UsageError, match="run that job again with --overwrite"):
        read("gs://bucket/out")
    ctrmill.write_batches(TABLE, "gs://bucket/out", format="ofrecord", overwrite=True)
    assert read("gs://bucket/out") == TABLE and names("gs://bucket/out") == ["_SUCCESS", "part-00000"]


def test_of_two_jobs_that_start_together_one_is_refused(gcs):
    first, second = (Output("gs://bucket/out", TABLE.schema, "ofrecord", None, False) for _ in range(2))
    first.begin()
    with second.staged(overwrite=False):
        staged = second.write(TABLE[:1].to_batches())
        first.publish([first.write(TABLE.to_batches())], overwrite=False)
        with pytest.raises(UsageError, match="is not empty"):
            second.publish([staged], overwrite=False)
    assert read("gs://bucket/out") == TABLE


@pytest.mark.parametrize("format", FORMATS)
def test_a_part_is_downloaded_once_through_a_fault(gcs, format):
    version = build("gs://bucket/store", "a", format=format)
    part = version.manifest.splits["train"].parts[0]
    gcs.take()
    gcs.fail("read", times=3)
    assert sum(map(len, version.read(part))) == part.rows
    assert [each[1:] for each in gcs.take("range")] == [(0, part.bytes)]


@pytest.mark.parametrize("name", ["log.tsv.gz", "log.parquet"])
def test_a_lost_connection_is_not_called_damage(gcs, name):
    gcs.put("log.tsv.gz", gzip.compress(b"1\t2\ta\n" * 9))
    pq.write_table(TABLE, sink := pa.BufferOutputStream())
    gcs.put("log.parquet", sink.getvalue().to_pybytes())
    gcs.fail("read", after=3)  # a look at the first bytes, and the next opening, succeed
    with pytest.raises(StoreError, match=f"^gs://bucket/{name} cannot be read: .*Conflict"):
        ctrmill.init(f"gs://bucket/{name}")


def test_verify_does_not_blame_a_version_for_an_outage_that_passes(gcs):
    version = build("gs://bucket/store", "a")
    gcs.fail("read", "train/part-00000", times=len(RETRY_WAITS) + 1, after=1)
    with pytest.raises(StoreError, match=r"cannot be read: .*Conflict"):
        ctrmill.verify_version(version.path)


def test_gc_deletes_nothing_while_hdfs_hides_the_tags(name_node):
    root = f"{name_node.uri}/store"
    version = build(root, "a")
    name_node.is_down = lambda path: path.startswith("/store/tags")
    with pytest.raises(StoreError, match="tags"):
        ctrmill.gc_versions(root, delete=True)
    assert ctrmill.verify_version(version.path).rows == 4
