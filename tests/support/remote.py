"""Remote stores that never leave this machine: an S3 server on loopback, and a folder with other stores' manners."""

import io
import os
import shutil
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from pyarrow import fs

from ctrmill.formats.core import filesystems


@dataclass
class Server:
    uri: str = "s3://versions"
    requests: list = field(default_factory=list)  # the WSGI environment of each
    failing: int = 0  # how many of the next requests get a 503
    client: object = None  # boto3's, for a view that does not pass through Arrow


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(filesystems, "RETRY_WAITS", (0.001,) * len(filesystems.RETRY_WAITS))
    monkeypatch.setattr(filesystems, "_answered", set())


@pytest.fixture
def s3(monkeypatch, quick_retries):
    import boto3
    from moto.core.base_backend import BackendDict
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    state, moto = Server(), DomainDispatcherApplication(create_backend_app)

    def application(environment, respond):
        state.requests.append(environment)
        if state.failing <= 0:
            return moto(environment, respond)
        state.failing -= 1
        environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
        respond("503 Slow Down", [("Content-Length", "0")])
        return []

    monkeypatch.setattr(WSGIRequestHandler, "log", lambda *_: None)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    settings = {"ENDPOINT_URL": endpoint, "REGION": "us-east-1", "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    state.client = boto3.Session().client("s3", "us-east-1", endpoint_url=endpoint)
    state.client.create_bucket(Bucket="versions")
    yield state
    server.shutdown()
    BackendDict.reset()


class _Upload(io.BytesIO):
    """As Arrow's own streams do, it publishes what it holds when it is closed or freed."""

    def __init__(self, store, path):
        self.store, self.path = store, path

    def write(self, content):
        super().write(memoryview(content)[: len(content) // 2])
        self.store.call("write", self.path)
        super().write(memoryview(content)[len(content) // 2 :])
        return len(content)

    def close(self):
        if not self.closed:
            with self.store.lock:
                (self.store.folder / self.path).parent.mkdir(parents=True, exist_ok=True)
                (self.store.folder / self.path).write_bytes(self.getvalue())
            self.store.published.append(self.path)
        super().close()


class _File:
    """A download whose ranges may be read at once, as with Arrow's own clients."""

    def __init__(self, store, path):
        self.store, self.path, self.content = store, path, (store.folder / path).read_bytes()

    def size(self):
        return len(self.content)

    def read_at(self, size, start):
        self.store.call("read", self.path)
        self.store.ranges.append((start, size))
        return self.content[start : start + size]


class FlatStore:
    """An object store kept in a folder. It renames and copies nothing, and a folder lasts only while it holds a file.

    `faults[kind]` is how many of the next calls of that kind fail, and `hook(kind, path)` runs before each call.
    """

    uri = "gs://bucket"

    def __init__(self, folder):
        self.folder, self.lock, self.local = (
            folder,
            threading.RLock(),
            fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem()),
        )
        self.faults, self.hook, self.published, self.ranges = Counter(), lambda kind, path: None, [], []

    def call(self, kind, path):
        self.hook(kind, path)
        with self.lock:
            if self.faults[kind] > 0:
                self.faults[kind] -= 1
                raise OSError("Connection reset by peer")

    def names(self):
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())

    def get_file_info(self, wanted):
        self.call("list", getattr(wanted, "base_dir", wanted))
        with self.lock:
            return self.local.get_file_info(wanted)

    def open_input_file(self, path):
        self.call("open", path)
        with self.lock:
            return _File(self, path)

    def open_output_stream(self, path, compression):
        self.call("create", path)
        return _Upload(self, path)

    def copy_file(self, source, destination):
        raise NotImplementedError

    def delete_file(self, path):
        self._delete(path, os.unlink)

    def delete_dir(self, path):
        self._delete(path, shutil.rmtree)

    def _delete(self, path, remove):
        self.call("delete", path)
        with self.lock:
            if not (self.folder / path).exists():
                raise OSError(f"Cannot delete {path}, which is not there")
            remove(self.folder / path)
            for parent in Path(path).parents[:-1]:
                if not os.listdir(self.folder / parent):
                    os.rmdir(self.folder / parent)


class NameNode:
    """HDFS kept in a folder. As Arrow's client does, it takes any failure for "not found"."""

    uri = "hdfs://node"

    def __init__(self, folder):
        self.folder, self.local = folder, fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())
        self.is_down = lambda path: False

    def get_file_info(self, wanted):
        if isinstance(wanted, str):
            down = self.is_down(wanted)
            return fs.FileInfo(wanted, fs.FileType.NotFound) if down else self.local.get_file_info(wanted.lstrip("/"))
        if not self.is_down(wanted.base_dir):
            inner = wanted.base_dir.lstrip("/")
            return self.local.get_file_info(fs.FileSelector(inner, wanted.allow_not_found, wanted.recursive))
        if wanted.allow_not_found:
            return []
        raise OSError("HDFS list directory failed")

    def __getattr__(self, name):
        def call(*arguments):
            return getattr(self.local, name)(*(each and each.lstrip("/") for each in arguments))

        return call


def _mounted(monkeypatch, kind, folder, top):
    folder.mkdir()
    store = kind(folder)
    monkeypatch.setattr(filesystems, "connect", lambda *_: (store, top))
    return store


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "flat_store", "name_node"])
def uri(request):
    """The root of each kind of remote store in turn."""
    return request.getfixturevalue(request.param).uri


@pytest.fixture
def flat_store(monkeypatch, tmp_path, quick_retries):
    return _mounted(monkeypatch, FlatStore, tmp_path / "bucket", "")


@pytest.fixture
def name_node(monkeypatch, tmp_path, quick_retries):
    return _mounted(monkeypatch, NameNode, tmp_path / "hdfs", "/")
