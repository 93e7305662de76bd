"""The commands on Google Cloud Storage: Arrow's real client, a server on loopback, and no markers for folders."""

import gzip
import os
import subprocess
import sys

import pytest

import ctrmill
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import version_ids
from tests.jobs.test_daily import JOB, RECIPE, add_day, job
from tests.support.processes import python

ROOT = "gs://bucket"


def names(folder):
    return [entry.base_name for entry in files.children(f"{ROOT}/{folder}")]


def rows(prepared):
    return sum(prepared.rows.values())


@pytest.mark.slow
def test_logs_are_prepared_trained_on_and_exported(gcs, tmp_path):
    job(tmp_path, [0, 1, 2])
    gcs.load(tmp_path)
    flags = {"recipe": f"{ROOT}/recipe.toml", "out": f"{ROOT}/store"}
    old, new = (ctrmill.prepare(f"{ROOT}/{logs}", **flags) for logs in ("days/*=0", "days"))
    assert (rows(old), rows(new)) == (6000, 18000)
    assert {each.path for each in ctrmill.list_versions(flags["out"]).versions} == {old.path, new.path}
    assert [gone.version for gone in ctrmill.gc_versions(flags["out"], delete=True).removed] == [old.version]
    assert ctrmill.verify_version(flags["out"]).rows == 18000 and not files.exists(old.path)
    run = ctrmill.fit(flags["out"], out=f"{ROOT}/run", model="lr", epochs=1, set={"learning_rate": 0.1}).path
    assert ctrmill.evaluate(run).auc > 0.75
    gcs.put("model/1/saved_model.pb", b"an earlier export")
    assert ctrmill.export(run, out=f"{ROOT}/model").version == 2 and names("model") == ["1", "2"]
    assert not [name for name in gcs.names() if name.endswith("/")]


@pytest.mark.slow
def test_nights_are_served_pruned_and_rolled_back(gcs, tmp_path):
    job(tmp_path, [0, 1, 2], JOB.replace("window = 2", "window = 1"))
    add_day(tmp_path, 3, finished=False)
    gcs.load(tmp_path)
    done = ctrmill.daily(f"{ROOT}/job.toml")
    assert [night.export for night in done.nights] == [1, 2, 3] and done.unfinished == ("day=3",)
    assert version_ids(f"{ROOT}/work/store") == sorted(night.version for night in done.nights[1:])
    assert names("work/serving") == ["2", "3"] and names("work/runs") == [night.run for night in done.nights[1:]]
    assert ctrmill.rollback(f"{ROOT}/work/serving").restored == 2 and names("work/serving") == ["2", "3", "4"]
    assert ctrmill.daily(f"{ROOT}/job.toml").nights == ()


def test_a_log_with_the_content_encoding_gzip_gives_all_its_rows(gcs, tmp_path):
    text = "click,item\n" + "".join(f"{row % 2},i{row * row % 499}\n" for row in range(200_000))
    gcs.put("log.csv", gzip.compress(text.encode()), contentEncoding="gzip")
    (tmp_path / "recipe.toml").write_text(RECIPE)
    assert rows(ctrmill.prepare(f"{ROOT}/log.csv", recipe=tmp_path / "recipe.toml", out=tmp_path / "store")) == 200_000


def test_the_server_starts_by_hand_and_other_processes_inherit_its_address(tmp_path):
    (tmp_path / "a").write_text("content")
    command = [sys.executable, "-m", "tests.support.gcs", "--load", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            name, address = server.stdout.readline().split()[1].split("=")
            program = "from ctrmill.formats.core.storage import files; print(files.read_bytes('gs://bucket/a'))"
            assert (name, address[:17]) == ("STORAGE_EMULATOR_HOST", "http://127.0.0.1:")
            for spelled in (address, address.removeprefix("http://")):
                assert subprocess.check_output(python(program), env=os.environ | {name: spelled}) == b"b'content'\n"
        finally:
            server.kill()


@pytest.mark.parametrize("status", [404, pytest.param(503, marks=pytest.mark.slow)])
def test_missing_credentials_are_named_and_not_waited_for(gcs, tmp_path, status):
    """The local server stands for the metadata server and the store, and is the proxy for any other address."""
    gcs.fail("other", status=status)
    own = gcs.endpoint()
    settings = {"HOME": str(tmp_path), "GCE_METADATA_ROOT": own.removeprefix("http://"), "no_proxy": "127.0.0.1"}
    settings |= dict.fromkeys(["CLOUD_STORAGE_EMULATOR_ENDPOINT", "http_proxy", "https_proxy"], own)
    command = python("from ctrmill.jobs.cli import main; main(sys.argv[1:])", "versions", "list", f"{ROOT}/store")
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "GOOGLE_APPLICATION_CREDENTIALS" in done.stderr, done.stderr
    asked = gcs.take("other", "stat", "list")
    assert asked and all(path.startswith("/computeMetadata/") for path in asked)
