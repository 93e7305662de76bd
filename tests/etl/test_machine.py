"""A machine that is full, closed, interrupted or without Java. No test here starts Spark."""

import errno
import os
import threading
from concurrent.futures import CancelledError
from contextlib import ExitStack

import pyarrow as pa
import pytest
from pyspark import SparkContext

import ctrmill
from ctrmill.etl.engines import local, spark
from ctrmill.etl.engines.base import STOP
from ctrmill.etl.engines.session import start
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.converting import datafiles
from ctrmill.formats.logs.reading import pieces
from tests.support.logs_rig import SMALL, save


@pytest.fixture
def parts(tmp_path):
    return ctrmill.write_batches(pa.table({"id": [1]}), tmp_path / "parts", format="tfrecord")


def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path):
    path = save(tmp_path / "file", "old")
    with pytest.raises(OSError, match=f"{path} cannot be written: No space"), files.atomic_output(str(path)) as stream:
        stream.write(b"new")
        raise OSError(errno.ENOSPC, "Error writing bytes to file")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_an_unwritable_output_is_refused_before_any_reading(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(os, "access", lambda path, *_, **__: path != tmp_path)  # permissions do not bind root
    absent, out = tmp_path / "absent", tmp_path / "new" / "out"
    for command in (
        ("prepare", absent, "--out", out),
        ("convert", absent, out, "--format", "text"),
        ("synth", "--rows", 1, "--out", out),
    ):
        outcome = cli(*command)
        assert outcome.code == 2
        assert f"{tmp_path} is not writable" in outcome.err


def test_a_mount_point_is_refused_as_a_destination(parts, tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(tmp_path / "volume"))
    with pytest.raises(ctrmill.UsageError, match="folder inside it"):
        ctrmill.convert(parts, tmp_path / "volume", format="text")


def test_what_a_killed_job_left_is_named_and_kept(parts, tmp_path, cli):
    left = files.hidden_sibling(str(tmp_path / "out"))
    os.mkdir(left)
    outcome = cli("convert", parts, tmp_path / "out", "--format", "text")
    assert (outcome.code, os.path.exists(left)) == (0, True)
    assert f"{left} is another job's" in outcome.err


def test_after_an_interrupt_threads_do_not_read_their_files_to_the_end(parts, tmp_path):
    stop = threading.Event()

    def items():
        yield 60
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(ordered_map(stop.wait, items(), 2, stop))
    (log,) = open_logs([str(save(tmp_path / "log", "1\t2\ta\n"))], SMALL)
    with pytest.raises(CancelledError):
        pieces.scan(pieces.Piece(log), stop)
    with pytest.raises(CancelledError):
        datafiles.DataFile.at(parts).survey(True, 1, stop)


def test_ctrl_c_is_not_hidden_by_a_failure_to_tidy_up(tmp_path):
    with pytest.raises(KeyboardInterrupt), spark.connect(None, None, str(tmp_path), "`prepare`"):
        try:
            raise KeyboardInterrupt
        finally:
            raise ConnectionError("Answer from Java side is empty")


@pytest.mark.parametrize("cause", ["No space left on device", "Disk quota exceeded", "File too large"])
def test_sparks_own_full_disk_is_named(tmp_path, cause):
    with pytest.raises(ctrmill.UsageError, match="disk is full"), spark.connect(None, None, str(tmp_path), "`enrich`"):
        raise RuntimeError(f"Job aborted: Lost task 0.0 in stage 3.0 (executor driver): java.io.IOException: {cause}")


def test_missing_java_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(SparkContext, "_gateway", None)
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ctrmill.UsageError, match="no `java` on the PATH"), start():
        pass


def test_no_more_pieces_are_scanned_once_one_has_failed(tmp_path, monkeypatch):
    """A failure holds its piece in memory, and every piece of a huge line fails."""
    monkeypatch.setattr(local, "cores", lambda: 2)
    tried = []

    def work(item):
        tried.append(item)
        STOP.get().wait(0.3 if item == 0 else 0.05)
        raise ctrmill.DataError(f"piece {item}")

    with ExitStack() as stack, pytest.raises(ctrmill.DataError, match="piece 0"):
        local.LocalEngine(stack, str(tmp_path)).map("Scanning", work, range(50), 50)
    assert len(tried) < 4
