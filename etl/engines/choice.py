"""Which engine a job gets. PySpark is imported only if the caller has asked for Spark, in one way or another."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.local import LocalEngine
from ctrmill.formats.core.errors import UsageError


def is_submitted() -> bool:
    """Whether spark-submit started this process."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def is_dataframe(value: object) -> bool:
    """Whether this is a Spark DataFrame, of a classic session or of Spark Connect."""
    return any(kind.__name__ == "DataFrame" and kind.__module__.startswith("pyspark.") for kind in type(value).__mro__)


def running_session() -> Any:
    """The Spark session that this process already has, if any."""
    if "pyspark" not in sys.modules:
        return None
    from ctrmill.etl.engines import session

    return session.running()


@contextmanager
def open_engine(spark: Any, master: str | None, store: str) -> Iterator[Engine]:
    """Spark, if there is a session, a master or spark-submit, and otherwise this machine's cores."""
    spark = spark or running_session()
    if not (spark or master or is_submitted()):
        with ExitStack() as stack:
            yield LocalEngine(stack, store)
        return
    if not find_spec("pyspark"):
        raise UsageError(
            "--master needs PySpark: `pip install 'ctrmill[spark]'`, or start the job with your cluster's "
            "spark-submit. Without --master, `prepare` runs on this machine's cores."
        )
    from ctrmill.etl.engines.spark import connect

    with connect(spark, master, store) as engine:
        yield engine
