import boto3
import pytest
from moto.server import ThreadedMotoServer

import ctrmill
from ctrmill.formats.core import files
from ctrmill.formats.store import leases
from tests.support.stores import build


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"ENDPOINT_URL": endpoint, "REGION": "us-east-1", "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    boto3.Session().client("s3", "us-east-1", endpoint_url=endpoint).create_bucket(Bucket="versions")
    yield "s3://versions"
    server.stop()


def test_every_command_works_on_s3(bucket):
    root = f"{bucket}/store"
    a, b, c = build(root, "a"), build(root, "b", "abbb"), build(root, "c")
    assert {found.path for found in ctrmill.list_versions(root).versions} == {a.path, b.path, c.path}
    assert ctrmill.tag_version(f"{root}@c", "prod").version == c.manifest.id
    assert ctrmill.show_version(f"{root}@prod").tags == ("latest", "prod")
    assert ctrmill.diff_versions(a.path, b.path).fields[0].drift == 0.5
    with leases.in_use(b.path):
        assert [gone.version for gone in ctrmill.gc_versions(root, delete=True).removed] == [a.manifest.id]
    assert not files.exists(a.path)
    assert ctrmill.verify_version(b.path).rows == 4
