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


@pytest.fixture(scope="module")
def engine(request):
    """Runs a test on the local engine, and then on Spark if it is marked `spark_too`. Gives the engine's name.

    Stages do not know their engine, so mark only the tests that use one in a new way. All tests of a module use this
    fixture, or none.
    """
    found = request.getfixturevalue("spark") if request.param == "spark" else None
    with mock.patch.object(choice, "running_session", lambda: found):
        yield request.param


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker("spark_too")
        on_spark = pytest.param("spark", marks=[pytest.mark.slow, pytest.mark.spark_session])
        engines = ["local", on_spark] if marked else ["local"]
        metafunc.parametrize("engine", engines, indirect=True, scope="module")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.spark_session)
