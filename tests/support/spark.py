"""The one Spark session of a test process, and the choice of engine.

`ctrmill.prepare` would take any running session. Here it finds one only through the `engine` fixture, so that no test
depends on those that ran before it. Like a serverless Spark, the session refuses to cache a frame.
"""

from contextlib import nullcontext
from unittest import mock

import pytest

from ctrmill.etl.engines import choice

CACHING = "persist", "cache", "checkpoint", "localCheckpoint"


@pytest.fixture(scope="session")
def spark():
    from ctrmill.etl.engines import session

    with (
        session.start("local[2,2]", {"spark.sql.shuffle.partitions": "2"}) as started,
        mock.patch.multiple(type(started.range(0)), **dict.fromkeys(CACHING)),
        mock.patch.object(choice, "running_session", lambda: None),
        mock.patch.object(session, "start", lambda *_: nullcontext(started)),  # or a job's end would stop this one
    ):
        yield started


@pytest.fixture(scope="module", params=["local", pytest.param("spark", marks=pytest.mark.slow)])
def engine(request):
    """Runs a test on each engine in turn, and gives its name. All tests of a module use it, or none."""
    found = request.getfixturevalue("spark") if request.param == "spark" else None
    with mock.patch.object(choice, "running_session", lambda: found):
        yield request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
