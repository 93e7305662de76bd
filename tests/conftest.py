"""Fixtures that every area shares."""

import gc
import json
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from ctrmill.formats.core.compute import startup
from ctrmill.jobs.cli import main

pytest_plugins = ["tests.support.remote", "tests.support.spark", "tests.support.world"]

NO_KERNELS = Path(__file__).parent / "train/models/test_formulas.py"
SHORTEST = Path(__file__).parent / "formats"

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"

startup.collect_garbage_seldom()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Real files, which are not part of the repository."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real files in ../shared/data are absent")
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a `ctrmill` command in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    yield run
    log = logging.getLogger("ctrmill")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Share out the tests between `make test`'s two processes, a file at a time.

    The files that use the Spark session stay together, so that it starts once. They go first, and compile most kernels.
    Meanwhile the other process runs a file that needs none. The shortest files go last, so that both end together.
    """
    on_spark = {item.path for item in items if item.get_closest_marker("spark_session")}

    def place(item):
        return item.path not in on_spark, item.path != NO_KERNELS, item.path.is_relative_to(SHORTEST)

    items.sort(key=place)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("spark" if item.path in on_spark else str(item.path)))


def pytest_collection_finish():
    """TensorFlow fixes its devices at first use, which may be another test's before any tower is made."""
    gc.freeze()
    if "tensorflow" in sys.modules:
        from ctrmill.train.devices.towers import reserve_cpu_devices

        reserve_cpu_devices()
