import json
import os
import socket
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import pytest

import ctrmill
from ctrmill.formats.core.storage import files
from ctrmill.formats.store import dependent_runs, leases
from ctrmill.formats.store.versions import version_ids
from tests.support.stores import age, build, contents

A, B, C, D = (digit * 16 for digit in "abcd")


def removed(root, **flags):
    return [verdict.version for verdict in ctrmill.gc_versions(root, **flags).removed]


def test_a_dry_run_changes_nothing_and_foretells_the_real_one(cli, tmp_path):
    build(tmp_path, "b", parent=build(tmp_path, "a"))
    build(tmp_path, "c")
    before = contents(tmp_path)
    plan = cli("versions", "gc", tmp_path, "--json").json
    assert "Dry run" in cli("versions", "gc", tmp_path).out
    assert contents(tmp_path) == before
    assert cli("versions", "gc", tmp_path, "--delete", "--json").json == plan | {"dry_run": False}
    assert [verdict["version"] for verdict in plan["removed"]] == [B, A]
    assert plan["bytes"] == sum(map(len, before.values())) - sum(map(len, contents(tmp_path).values()))
    assert sorted(path.name for path in tmp_path.iterdir()) == [".leases", C, "tags"]


def test_tags_and_the_newest_are_kept_and_ancestors_unless_a_number_is_given(tmp_path):
    build(tmp_path, "c", parent=build(tmp_path, "b", parent=build(tmp_path, "a")))
    ctrmill.tag_version(tmp_path, "prod")
    build(tmp_path, "d")
    age(tmp_path)
    build(tmp_path, "e"), build(tmp_path, "f")
    assert removed(tmp_path) == [D, "e" * 16]
    assert removed(tmp_path, keep=2, delete=True) == ["b" * 16, "a" * 16, D]
    assert len(version_ids(str(tmp_path))) == 3


def test_a_killed_jobs_lease_holds_its_versions_until_it_expires(tmp_path):
    build(tmp_path, "b", parent=build(tmp_path, "a"))
    build(tmp_path, "c"), build(tmp_path, "d")
    (tmp_path / C / "manifest.json").unlink()
    age(tmp_path)
    job = "import sys; from ctrmill.formats.store import leases\nwith leases.in_use(*sys.argv[1:]): input('held\\n')"
    command = [sys.executable, "-uc", job, tmp_path / B, tmp_path / C]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"held\n"
        process.kill()
    assert removed(tmp_path, delete=True) == []
    age(tmp_path)
    assert removed(tmp_path, delete=True) == [B, A, C]
    assert not contents(tmp_path / ".leases")


def test_the_heartbeat_renews_a_lease_and_the_end_of_the_job_frees_it(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT", 0.01)
    with leases.in_use(str(tmp_path / A)):
        (lease,) = (tmp_path / leases.FOLDER).glob("*.use")
        lease.unlink()
        deadline = time.monotonic() + 30
        while leases.held(str(tmp_path)) != {A}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert not contents(tmp_path)


def test_a_read_only_store_does_not_stop_a_job(tmp_path, monkeypatch, caplog):
    def refuse(path, content):
        raise PermissionError("read-only")

    version = build(tmp_path, "a")
    monkeypatch.setattr(files, "write_bytes", refuse)
    with leases.in_use(version.path):
        assert ctrmill.verify_version(tmp_path).rows == 4
    assert "tag it" in caplog.text


def test_a_job_waits_for_a_removal_that_has_begun(tmp_path):
    started = threading.Event()

    def job():
        with leases.in_use(str(tmp_path / A)):
            started.set()

    with leases.lease(str(tmp_path), A, "remove"):
        threading.Thread(target=job).start()
        assert not started.wait(0.3)
    assert started.wait(30)


def test_a_child_that_is_committed_during_gc_saves_its_parent(tmp_path, monkeypatch):
    parent, lease = build(tmp_path, "a"), leases.lease
    build(tmp_path, "b")
    monkeypatch.setattr(leases, "lease", lambda *claim: build(tmp_path, "c", parent=parent) and lease(*claim))
    assert removed(tmp_path, delete=True) == []


def test_an_interrupted_gc_leaves_no_half_version_and_the_next_one_finishes(tmp_path, monkeypatch):
    build(tmp_path, "a"), build(tmp_path, "b")
    delete = files.delete

    def die_after_one(path):
        monkeypatch.undo()
        delete(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(files, "delete", die_after_one)
    with pytest.raises(KeyboardInterrupt):
        removed(tmp_path, delete=True)
    assert version_ids(str(tmp_path)) == [B]
    (tmp_path / A / "train" / f".part-00002.tfrecord.{'0' * 32}.tmp").touch()
    files.write_bytes(str(tmp_path / A / "rejected" / "part-00000-425b804a.parquet"), b"")
    assert removed(tmp_path, delete=True) == []  # it might be a copy that is under way
    age(tmp_path)
    assert removed(tmp_path, delete=True) == [A]
    assert not (tmp_path / A).exists()


def test_what_is_not_ours_is_never_touched(tmp_path):
    root, elsewhere = tmp_path / "store", tmp_path / "elsewhere"
    build(root, "a"), build(root, "b"), build(elsewhere, "c")
    mine = ["notes.txt", "old/train/part-00000", f"{A}/notes.txt", f"{A}/train/part-00000.bak", f"{D}/photo.png"]
    mine += ["e" * 16, ".leases/notes.txt", "tags/.DS_Store"]
    for name in mine:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
    (root / C).symlink_to(elsewhere / C)
    (root / A / "valid").symlink_to(elsewhere / C / "train")
    age(tmp_path)
    before = contents(elsewhere)
    assert removed(root, delete=True) == [A]
    assert all((root / name).read_text() == "mine" for name in mine)
    assert (contents(elsewhere), version_ids(str(root))) == (before, [B, C])


@pytest.mark.parametrize("damaged", ["tags/latest", f"{B}/manifest.json"])
def test_gc_stops_when_it_cannot_tell_what_is_needed(cli, tmp_path, damaged):
    build(tmp_path, "b", parent=build(tmp_path, "a"))
    (tmp_path / damaged).write_text("")
    before = contents(tmp_path)
    assert cli("versions", "gc", tmp_path, "--delete").code == 3
    assert cli("versions", "show", tmp_path).code == 3
    assert contents(tmp_path) == before


def test_a_killed_jobs_scratch_folder_goes_after_a_day(tmp_path):
    scratch = tmp_path / f".scratch-{'0' * 32}"
    files.write_bytes(str(scratch / "rows" / "part-0"), b"staged")
    age(tmp_path, hours=23)
    assert removed(tmp_path, delete=True) == []
    age(tmp_path, hours=25)
    assert removed(tmp_path) == removed(tmp_path, delete=True) == [scratch.name]
    assert not scratch.exists()


def test_a_deep_run_keeps_its_version_after_both_have_moved(tmp_path):
    old, run = build(tmp_path / "before/store", "a"), tmp_path / "before/tuned/trials/3"
    build(tmp_path / "before/store", "b")
    run.mkdir(parents=True)
    (run / "run.json").write_text(json.dumps({"data": [{"id": old.manifest.id}]}))
    dependent_runs.add_run(old.path, str(run))
    (tmp_path / "before").rename(tmp_path / "after")
    kept = ctrmill.gc_versions(tmp_path / "after/store", keep=1, delete=True).kept
    assert f"needed by the run {tmp_path}/after/tuned/trials/3" in [each.reason for each in kept]


def test_a_run_on_a_disk_of_its_own_is_noted_with_its_host_though_it_lies_beside_the_store(tmp_path, monkeypatch):
    """The store may be a mount that other machines share, while the folder above it is not."""
    old, run, stat = build(tmp_path / "store", "a"), str(tmp_path / "run"), os.stat
    build(tmp_path / "store", "b")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **more: Mock(st_dev=-1) if path == run else stat(path, **more))
        patch.setattr(socket, "gethostname", lambda: "trainer")
        dependent_runs.add_run(old.path, run)
    kept = ctrmill.gc_versions(tmp_path / "store", keep=1, delete=True).kept
    assert any(each.reason.startswith(f"needed by the run {run} on trainer") for each in kept)
