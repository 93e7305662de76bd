"""The one Spark session of a test process.

While it runs, `ctrmill.prepare` and the `cli` fixture use it, and leave it running.
"""

import pytest


@pytest.fixture(scope="session")
def spark():
    from ctrmill.etl.engines import session

    with session.start("local[2,2]", {"spark.sql.shuffle.partitions": "2"}) as started:
        yield started
