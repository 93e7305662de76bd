"""Working copies of remote folders, folders that are published whole, and their locks."""

import gc
import os
import threading
from pathlib import Path

import pytest

from ctrmill import DataError, UsageError
from ctrmill.formats.core.storage import files, locks
from ctrmill.formats.core.storage.filesystems import StoreError
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.core.storage.publisher import new_folder
from tests.support.stores import contents

RUN = {"run.json": b"{}", "checkpoints/step-1/a b.npy": b"1", "checkpoints/step-10/a b.npy": b"10", "empty": b""}


def fill(folder, named):
    for name, content in named.items():
        files.write_bytes(f"{folder}/{name}", content)


@pytest.fixture
def quick_locks(monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT", 0.02)


def test_what_one_copy_publishes_another_fetches(uri):
    writer, reader = WorkingCopy(f"{uri}/run"), WorkingCopy(f"{uri}/run")
    with writer.lock("busy"):
        fill(writer.path, RUN)
        assert writer.names() == [] and not writer.exists("run.json")
        writer.publish("", last="run.json")
        assert reader.names() == ["checkpoints", "empty", "run.json"]
        assert not reader.fetch("absent").exists()
        assert reader.fetch("checkpoints/step-1") == reader.path / "checkpoints" / "step-1"
        assert contents(reader.path) == {"checkpoints/step-1/a b.npy": b"1"}
        assert contents(reader.fetch()) == RUN
        writer.remove("checkpoints/step-1", "empty", "absent")
    left = {"run.json": b"{}", "checkpoints/step-10/a b.npy": b"10"}
    assert contents(writer.path) == left
    assert contents((later := WorkingCopy(f"{uri}/run")).fetch()) == left and later.path != reader.path
    path = reader.path
    del reader
    gc.collect()
    assert not path.exists()


def test_a_local_folder_is_its_own_working_copy(tmp_path):
    fill(tmp_path / "other", {"kept": b""})
    run = WorkingCopy(tmp_path / "run")
    with run.lock("busy"):
        with pytest.raises(UsageError, match="busy"), WorkingCopy(tmp_path / "run").lock("busy"):
            pass
        fill(run.path, RUN)
        (run.path / "link").symlink_to(tmp_path / "other")
        run.publish("")
        run.remove("checkpoints", "link", "empty", "absent")
    assert run.names() == ["run.json"] and run.fetch("run.json") == tmp_path / "run" / "run.json"
    del run
    gc.collect()
    assert contents(tmp_path) == {"other/kept": b"", "run/.lock": b"", "run/run.json": b"{}"}


def test_only_changes_travel_and_the_marker_lands_last(gcs):
    fill("gs://bucket/run", RUN)
    run = WorkingCopy("gs://bucket/run")
    run.fetch()
    gcs.take()
    fill(run.path, {"run.json": b"[]", "z/1": b"", "z/2": b""})
    Path(files.hidden_sibling(str(run.path / "z" / "3"))).touch()
    with open(run.path / "empty", "ab") as journal:
        journal.write(b"line")
    run.fetch()
    run.publish("", last="run.json")
    run.publish("")
    *others, last = gcs.take("put", "read")
    assert (sorted(others), last) == (["run/empty", "run/z/1", "run/z/2"], "run/run.json")
    assert files.read_bytes("gs://bucket/run/run.json") == b"[]"


def test_the_marker_stays_as_it_was_when_another_file_fails(gcs):
    fill("gs://bucket/run", {"run.json": b"old"})
    run = WorkingCopy("gs://bucket/run")
    fill(run.path, RUN)
    gcs.fail("write", "step-10/a b.npy", status=403)
    with pytest.raises(StoreError, match=r"gs://bucket/run/checkpoints/step-10/a b\.npy cannot be written"):
        run.publish("checkpoints", last="run.json")
    assert files.read_bytes("gs://bucket/run/run.json") == b"old"


@pytest.mark.slow
def test_an_objects_name_cannot_lead_out_of_the_copy(s3):
    s3.client.put_object(Bucket="versions", Key="run/a/../../outside", Body=b"1")
    run = WorkingCopy(f"{s3.uri}/run")
    with pytest.raises(DataError, match="would be outside it"):
        run.fetch()
    assert not (run.path.parent / "outside").exists()


def test_a_second_job_is_refused_while_the_first_is_alive(uri, quick_locks):
    first, second = WorkingCopy(f"{uri}/run"), WorkingCopy(f"{uri}/run")
    with first.lock("busy"), pytest.raises(UsageError, match=r"^busy$"), second.lock("busy"):
        pass
    assert files.children(f"{uri}/run") == []


def test_two_jobs_that_start_together_never_both_hold_the_lock(gcs, monkeypatch):
    together, holders = threading.Barrier(2, timeout=20), []
    write = files.write_bytes
    monkeypatch.setattr(files, "write_bytes", lambda *arguments: (together.wait(), write(*arguments)))
    ended = threading.Barrier(2, timeout=20)

    def job():
        try:
            with WorkingCopy("gs://bucket/run").lock("busy"):
                holders.append(True)
                ended.wait()
        except UsageError:
            holders.append(False)
            ended.wait()

    other = threading.Thread(target=job)
    other.start()
    job()
    other.join()
    assert sorted(holders) in ([False, False], [False, True]) and gcs.names() == []


def test_a_stalled_job_is_taken_over_and_then_writes_nothing(gcs, monkeypatch):
    stalled, successor = WorkingCopy("gs://bucket/run"), WorkingCopy("gs://bucket/run")
    monkeypatch.setattr(locks, "HEARTBEAT", 3600)
    with stalled.lock("busy"):
        monkeypatch.setattr(locks, "HEARTBEAT", 0.02)
        monkeypatch.setattr(locks, "LIFETIME", 0.05)
        with successor.lock("busy"):
            fill(successor.path, {"run.json": b"new"})
            successor.publish("")
        fill(stalled.path, RUN)
        for act in (stalled.publish, stalled.remove):
            with pytest.raises(UsageError, match="has lost its lock on gs://bucket/run"):
                act("run.json")
    assert gcs.contents() == {"run/run.json": b"new"}


def test_a_new_folder_is_published_once(uri, tmp_path):
    for location in (f"{uri}/serving/1", tmp_path / "1"):
        with new_folder(location, last="run.json") as staged:
            fill(staged, RUN)
            assert not files.exists(str(location))
        assert not os.path.exists(staged)
        with pytest.raises((UsageError, OSError), match="not empty"), new_folder(location) as staged:
            fill(staged, {"run.json": b"other"})
        copy = WorkingCopy(location)
        assert contents(copy.fetch()) == RUN and len(files.children(copy.location)) == 3


def test_a_folder_is_replaced_whole(uri, tmp_path):
    for location in (f"{uri}/best", tmp_path / "best"):
        for named in (RUN, {"run.json": b"other"}):
            with new_folder(location, "run.json", "replace") as staged:
                fill(staged, named)
        copy = WorkingCopy(location)
        assert contents(copy.fetch()) == named and not files.hidden_siblings(copy.location)


def test_a_replacement_that_fails_halfway_loses_no_new_file(gcs, caplog):
    gcs.put("out/a", b"old")
    gcs.fail("copy", "out/b", status=403)
    gcs.fail("write", "out/b", status=403)
    with pytest.raises(StoreError), new_folder("gs://bucket/out", existing="replace") as staged:
        fill(staged, {"a": b"1", "b": b"2"})
    assert {b"1", b"2"} <= set(gcs.contents().values()) and "out/_UNFINISHED" in gcs.names()
    assert "The other new files are in gs://bucket/.out." in caplog.text


def test_nothing_is_uploaded_under_a_new_folders_name(gcs):
    """TensorFlow Serving starts to load a number as soon as any object has it."""
    with new_folder("gs://bucket/1", last="run.json") as staged:
        fill(staged, RUN)
    sent = gcs.take("write", "copy")
    first = next(at for at, name in enumerate(sent) if name.startswith("1/"))
    assert {name.partition("/files/")[2] for name in sent[:first]} == set(RUN) and sent[-1] == "1/run.json"
    assert gcs.contents() == {f"1/{name}": content for name, content in RUN.items()}


def test_a_new_folder_may_be_a_whole_bucket(gcs):
    with new_folder("gs://bucket") as staged:
        fill(staged, RUN)
    assert gcs.contents() == RUN


def test_a_new_folder_that_fails_leaves_nothing(gcs):
    with pytest.raises(ZeroDivisionError), new_folder("gs://bucket/1") as staged:
        fill(staged, RUN)
        raise ZeroDivisionError
    assert gcs.take("put") == [] and not os.path.exists(staged)
    for failing in ("run.json", "1/run.json"):  # as it is staged, and as it is put in place
        gcs.fail("copy", failing, status=403)
        gcs.fail("write", failing, status=403)
        with pytest.raises(StoreError), new_folder("gs://bucket/1", last="empty") as staged:
            fill(staged, RUN)
        assert "1/empty" not in gcs.take("put") and gcs.names() == []
        gcs.mend()
