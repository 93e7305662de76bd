"""The system's errors reach users with the path that they know, the cause and a fix."""

import errno
import os
from pathlib import Path

import pytest

from ctrmill.formats.core.errors import DataError, UsageError, explain
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.formats.store.versions import Version


@pytest.mark.parametrize(
    ("act", "name", "kind", "message"),
    [
        (files.open_input, "absent", FileNotFoundError, "read: No such file or directory. Check the path"),
        (files.children, "file", NotADirectoryError, "listed: Not a directory. A file stands where"),
        (files.info, "x" * 300, OSError, "reached: File name too long. Choose a shorter name"),
        (lambda path: files.write_bytes(path, b""), "file/a/b", NotADirectoryError, "written: Not a directory. A file"),
    ],
    ids=["read", "list", "reach", "write"],
)
def test_arrows_errors_keep_their_kind_and_gain_a_fix(tmp_path, act, name, kind, message):
    (tmp_path / "file").touch()
    with pytest.raises(kind, match=f"^{tmp_path / name} cannot be {message}"):
        act(str(tmp_path / name))


def test_a_failure_in_a_hidden_folder_names_the_destination_once(tmp_path):
    out = str(tmp_path / "out")
    with (
        pytest.raises(OSError) as raised,
        new_folder(out) as folder,
        files.atomic_output(files.join(folder, "part")),
    ):
        raise OSError(errno.EROFS, "Arrow's words")
    expected = f"{out} cannot be written: Read-only file system. Choose a place on a disk that takes writes."
    assert (explain(raised.value), os.listdir(tmp_path)) == (expected, [])


def test_a_failed_read_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(OSError, match=f"^{tmp_path}/in cannot be read"), files.atomic_output(str(tmp_path / "out")):
        files.read_bytes(str(tmp_path / "in"))


def test_pythons_own_errors_are_explained_too(tmp_path):
    with pytest.raises(OSError) as raised:
        Path(tmp_path, "a", "b").mkdir()
    assert explain(raised.value).startswith(f"{tmp_path}/a/b cannot be used: No such file or directory. Check the")


def test_a_missing_manifest_is_damage(tmp_path):
    with pytest.raises(DataError, match=r"encoding/manifest\.json is missing\. Restore it"):
        Version.at(str(tmp_path / "encoding"))


def test_a_uri_takes_no_options():
    with pytest.raises(UsageError, match="takes no options"):
        files.locate("mock:///store?retry_limit_seconds=1")


@pytest.mark.parametrize(
    ("name", "folder", "expected"),
    [
        ("clicks/", "/jobs", "/jobs/clicks"),
        ("../items.csv", "/jobs/shop", "/jobs/items.csv"),
        ("~/items.csv", "s3://bucket/jobs", "/home/items.csv"),
        ("/items.csv", "s3://bucket/jobs", "/items.csv"),
        ("gs://other/items.csv", "/jobs", "gs://other/items.csv"),
        ("hdfs:/items.csv", "/jobs", "hdfs:///items.csv"),
        ("file:/items.csv", "/jobs", "/items.csv"),
        ("./clicks/*.csv", "s3://bucket", "s3://bucket/clicks/*.csv"),
        ("../../items.csv", "s3://bucket/jobs", "s3://bucket/items.csv"),
        ("../items.csv", "hdfs:///jobs/shop", "hdfs:///jobs/items.csv"),
    ],
)
def test_a_path_in_a_file_starts_from_its_folder(monkeypatch, name, folder, expected):
    monkeypatch.setenv("HOME", "/home")
    assert files.resolve(name, folder) == expected
