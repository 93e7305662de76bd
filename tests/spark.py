"""The one Spark session of a test process. Import the fixture: `from tests.spark import spark`.

While it runs, `ctrmill.prepare` and the `cli` fixture use it, and leave it running.
"""

from contextlib import ExitStack

import pytest

_stack = ExitStack()


@pytest.fixture(scope="session")
def spark(request):
    from ctrmill.etl import session

    # Each module that imports this fixture gets a copy of it, so the session is kept here and not by pytest.
    if running := session.running():
        return running
    request.config.add_cleanup(_stack.close)
    return _stack.enter_context(session.start("local[2,2]", {"spark.sql.shuffle.partitions": "2"}))
