"""Files on object stores and HDFS: how they are named, read and written, and what a network fault does."""

import gc
import gzip
import os
import random
import threading

import pytest
from pyarrow import fs

from ctrmill import UsageError
from ctrmill.formats.core.storage import files, filesystems, transfers
from ctrmill.formats.core.storage.filesystems import StoreError

CONTENT = random.Random(0).randbytes(3 << 20)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(transfers, "BLOCK_BYTES", 100_000)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((f"file:{start}/logs/a b", "/logs/a b") for start in ("", "//", "//localhost")),
        ("hdfs:/logs/", "hdfs:///logs"),
        ("hdfs:///logs", "hdfs:///logs"),
        ("S3://bucket/Logs/", "s3://bucket/Logs"),
        ("./s3:/logs", os.path.abspath("s3:/logs")),
        ("12:30.tsv", os.path.abspath("12:30.tsv")),
    ],
)
def test_hadoops_spellings_name_the_place_that_they_name_there(given, meant):
    assert files.absolute(given) == meant


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("dbfs:/logs", "/dbfs/logs"),
        ("dbfs:///Volumes/a/b", "form, /Volumes/a/b"),
        ("s3:/bucket/logs", "Write s3://bucket/logs"),
        ("gs:/bucket", "Write gs://bucket"),
    ],
)
def test_a_uri_never_becomes_a_local_folder(given, fix):
    with pytest.raises(UsageError, match=fix):
        files.absolute(given)


def test_a_client_is_made_once_and_names_are_not_parsed():
    first, second = files.locate("mock://host/a b/%41"), files.locate("mock://host/c")
    assert first[0] is second[0] and first[1].endswith("a b/%41")


def test_a_buckets_region_is_looked_up_and_not_taken_from_the_machine(monkeypatch):
    def resolve(bucket):
        if bucket == "private":
            raise OSError("no answer")
        return "eu-west-1"

    monkeypatch.setattr(fs, "resolve_s3_region", resolve)
    monkeypatch.setattr(fs, "S3FileSystem", lambda **options: options["region"])
    connect = filesystems.connect.__wrapped__
    assert connect("s3", "far", None, None, "us-east-1") == ("eu-west-1", "far")
    assert connect("s3", "private", None, None, "us-gov-west-1")[0] == "us-gov-west-1"
    assert connect("s3", "far", None, "http://127.0.0.1:9", "us-east-1")[0] == "us-east-1"


def test_any_reads_and_seeks_give_the_files_bytes(gcs, small_blocks):
    gcs.put("file", CONTENT)
    draw = random.Random(1)
    with files.open_input("gs://bucket/file") as file:
        assert file.size() == len(CONTENT)
        for _ in range(300):
            at = draw.choice([file.tell(), file.tell(), file.tell() + 999, draw.randrange(len(CONTENT))])
            at, size = min(at, len(CONTENT)), draw.choice([0, 1, 5000, 100_000, 777_777])
            gcs.fail("read", times=int(draw.random() < 0.02))
            file.seek(at)
            assert file.read(size) == CONTENT[at : at + size]


def test_a_file_is_fetched_once_and_by_several_requests_at_a_time(gcs, small_blocks, monkeypatch):
    gcs.put("file", CONTENT)
    with files.open_input("gs://bucket/file") as file:
        assert file.read(8) == CONTENT[:8]
    assert gcs.take("range") == [("file", 0, 64 << 10)]
    first, together = iter(range(transfers.REQUESTS)), threading.Barrier(transfers.REQUESTS, timeout=20)
    fetch = transfers.Download._fetch

    def fetch_together(*arguments):
        if next(first, None) is not None:
            together.wait()
        return fetch(*arguments)

    monkeypatch.setattr(transfers.Download, "_fetch", fetch_together)
    with files.open_input("gs://bucket/file", whole=True) as file:
        assert file.read(8) == CONTENT[:8]
        ranges = gcs.take("range")
        assert max(start + size for _, start, size in ranges) <= transfers.REQUESTS * transfers.BLOCK_BYTES
        assert b"".join(iter(lambda: file.read(30_000), b"")) == CONTENT[8:]
    assert sum(size for *_, size in ranges + gcs.take("range")) == len(CONTENT)


def test_folders_with_and_without_markers_are_listed_over_several_pages(gcs):
    days = [f"day={day:02d}" for day in range(20)]
    for name in ("logs/", "logs/day=03/", "logs/empty/", "logs/top", "logs2/x", *(f"logs/{day}/a/b" for day in days)):
        gcs.put(name, b"" if name.endswith("/") else b"12")
    listed = [(entry.base_name, entry.size) for entry in files.children("gs://bucket/logs")]
    assert listed == [*((name, None) for name in (*days, "empty")), ("top", 2)]
    assert [entry.base_name for entry in files.children("gs://bucket")] == ["logs", "logs2"]
    below = files.children("gs://bucket/logs/day=07", recursive=True)
    assert [entry.path for entry in below] == ["bucket/logs/day=07/a", "bucket/logs/day=07/a/b"]
    gcs.fail("list", times=1)
    assert files.exists("gs://bucket/logs/day=07") and not files.exists("gs://bucket/logs/day")


@pytest.mark.parametrize("cache_control", ["", "no-transform"])
def test_an_object_with_the_content_encoding_gzip_is_read_whole(gcs, small_blocks, cache_control):
    for content in (CONTENT[:99_999] * 2 + bytes(1 << 20), b"replaced"):
        gcs.put("file", packed := gzip.compress(content), contentEncoding="gzip", cacheControl=cache_control)
        assert files.read_bytes("gs://bucket/file") == (packed if cache_control else content)


def test_every_call_outlasts_a_fault(gcs):
    assert not files.exists("gs://bucket/a/b")
    for kind in ("create", "write"):
        gcs.fail(kind, times=4)
    files.write_bytes("gs://bucket/a/b", CONTENT)
    assert gcs.take("put") == ["a/b"]
    for kind in ("list", "stat", "read", "delete"):
        gcs.fail(kind, times=4)
    assert [entry.base_name for entry in files.children("gs://bucket/a")] == ["b"]
    assert files.read_bytes("gs://bucket/a/b") == CONTENT
    gcs.fail("delete", times=1, status=503)
    files.delete("gs://bucket/a/b")
    files.delete("gs://bucket/a/b")
    files.remove_folder("gs://bucket/a")
    assert gcs.names() == [] and gcs.mend() == 0


def test_a_wrong_address_and_a_refusal_are_not_waited_for(gcs):
    gcs.fail("stat", times=100)
    with pytest.raises(StoreError, match=r"^gs://bucket/a cannot be reached: .*Conflict.*\. Check the URI"):
        files.exists("gs://bucket/a")
    assert gcs.mend() == 97
    for status in (400, 401, 403):
        gcs.fail("stat", times=100, status=status)
        with pytest.raises(StoreError, match="and the credentials"):
            files.read_bytes("gs://bucket/a")
        assert gcs.mend() == 99
    with pytest.raises(StoreError, match="bucket does not exist"):
        files.exists("gs://misspelled/a")


def test_a_failed_upload_leaves_the_old_file(gcs, monkeypatch):
    files.write_bytes("gs://bucket/file", b"old")
    with pytest.raises(KeyboardInterrupt), files.atomic_output("gs://bucket/file") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    monkeypatch.setattr(transfers, "UPLOAD_BYTES", 1 << 20)
    gcs.fail("write", after=1)
    with pytest.raises(StoreError, match="gs://bucket/file cannot be written"):
        files.write_bytes("gs://bucket/file", CONTENT)
    gcs.mend()
    gc.collect()
    assert gcs.take("put") == ["file"] and files.read_bytes("gs://bucket/file") == b"old"


@pytest.mark.slow
def test_s3_gets_each_file_under_its_own_name_and_copies_none(s3):
    for name, content in {"empty": b"", "small": b"1", "large": CONTENT * 4}.items():
        s3.requests.clear()
        files.write_bytes(f"{s3.uri}/{name}", content)
        assert {request["PATH_INFO"] for request in s3.requests} == {f"/versions/{name}"}
        assert not any("HTTP_X_AMZ_COPY_SOURCE" in request for request in s3.requests)
        assert (len(s3.requests) == 1) == (name != "large")
        assert files.read_bytes(f"{s3.uri}/{name}") == content
    s3.failing = 4  # more than the client's own attempts
    files.write_bytes(f"{s3.uri}/small", b"2")
    s3.failing = 4
    assert files.read_bytes(f"{s3.uri}/small") == b"2"
    with pytest.raises(FileNotFoundError, match="s3://versions/absent cannot be read"):
        files.read_bytes(f"{s3.uri}/absent")
    s3.requests.clear()
    with pytest.raises(StoreError, match=r"s3://absent/file cannot be written: .*NO_SUCH_BUCKET"):
        files.write_bytes("s3://absent/file", b"")
    assert len(s3.requests) == 1


def test_hdfs_says_not_found_only_of_what_is_not_there(name_node):
    files.write_bytes("hdfs://node/a/b", b"content")
    assert os.listdir(name_node.folder / "a") == ["b"]
    assert not files.exists("hdfs://node/a/c/d") and files.children("hdfs://node/e") == []
    for is_down in (lambda path: True, lambda path: path.startswith("/a")):
        name_node.is_down = is_down
        for ask, path in ((files.exists, "hdfs://node/a/b"), (files.children, "hdfs://node/a")):
            with pytest.raises(StoreError, match=path):
                ask(path)
    blips = iter([True] * 3)
    name_node.is_down = lambda path: next(blips, False)
    assert files.exists("hdfs://node/a/b")
