"""`versions gc` keeps the versions that runs were trained on."""

import shutil
import socket

import pytest

import ctrmill
from tests.support import shop

RECIPE = {"labels": ["click"], "categories": [{"fields": ["item"]}]}


@pytest.fixture
def trained(tmp_path):
    """A store whose older version only a run needs. The run is nowhere near it."""
    store, run = tmp_path / "data" / "store", tmp_path / "models" / "of" / "monday"
    version = ctrmill.prepare(shop.table(200), out=store, recipe=RECIPE).version
    ctrmill.fit(store, out=run, model="lr", max_steps=0, tensorboard=False)
    ctrmill.prepare(shop.table(200, seed=1), out=store, recipe=RECIPE)
    return store, run, version


def reason(store, version):
    return {each.version: each.reason for each in ctrmill.gc_versions(store, keep=1, delete=True).kept}.get(version)


def test_a_version_stays_as_long_as_its_run(trained):
    store, run, version = trained
    assert reason(store, version) == f"needed by the run {run}"
    assert ctrmill.evaluate(run).rows == 20
    shutil.rmtree(run)
    assert reason(store, version) is None
    assert not (store / version).exists() and not list((store / ".runs").iterdir())


def test_a_run_near_the_store_needs_no_note(trained):
    store, run, version = trained
    shutil.rmtree(store / ".runs")
    moved = shutil.move(run, store.parent / "runs" / "monday")
    assert reason(store, version) == f"needed by the run {moved}"


def test_a_run_on_another_machines_disk_is_taken_to_exist(trained, monkeypatch):
    (store, run, version), host = trained, socket.gethostname()
    shutil.rmtree(run)
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    assert reason(store, version).startswith(f"needed by the run {run} on {host}, or else delete {store}/.runs/")
