"""Remote stores that never leave this machine: S3 and Google servers on loopback, and a folder with HDFS's manners."""

import multiprocessing
import threading
from dataclasses import dataclass, field

import pytest
from pyarrow import fs

from ctrmill.formats.core.storage import filesystems
from tests.support.gcs import Process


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


@pytest.fixture(scope="session")
def _bucket():
    with Process(ctx=multiprocessing.get_context("spawn")) as process:
        yield process.Bucket()


@pytest.fixture
def gcs(_bucket, monkeypatch, quick_retries):
    """The empty `tests.support.gcs.Bucket` at gs://bucket. Its pages are short, so that listings take several."""
    _bucket.reset(page=7)
    _bucket.uri = "gs://bucket"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", _bucket.endpoint())
    return _bucket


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


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "gcs", "name_node"])
def uri(request):
    """The root of each kind of remote store in turn."""
    return request.getfixturevalue(request.param).uri


@pytest.fixture
def name_node(monkeypatch, tmp_path, quick_retries):
    (tmp_path / "hdfs").mkdir()
    node = NameNode(tmp_path / "hdfs")
    monkeypatch.setattr(filesystems, "connect", lambda *_: (node, "/"))
    return node
