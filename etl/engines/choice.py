"""Chooses a job's engine. PySpark is imported only if the job is to run on Spark."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.installed import LEAST_SPARK, is_submitted, require
from ctrmill.etl.engines.local import LocalEngine
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame


def running_session() -> Any:
    """Return the Spark session that this process already has, or None."""
    if not sys.modules.get("pyspark"):
        return None
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    with suppress(RuntimeError, AttributeError):  # there is none, or this PySpark is older than 3.5
        return SparkSession.active()
    # A caller may have a context and no session. The public way to look for one would start it.
    return SparkSession.builder.getOrCreate() if SparkContext._active_spark_context else None


def find_session(logs: Iterable[PathsOrFrame]) -> Any:
    """Return the session of the first Spark frame among `logs`, or else the running session, or None."""
    sessions = (each.sparkSession for each in logs if isinstance(each, Frame))
    return next(filter(None, sessions), None) or running_session()


@contextmanager
def open_engine(spark: Any, master: str | None, store: str, user: str = "`prepare`") -> Iterator[Engine]:
    """Give the Spark engine if there is a session, a master or spark-submit, and the local engine otherwise."""
    if not (spark or master or is_submitted()):
        with ExitStack() as stack:
            yield LocalEngine(stack, store)
        return
    if not find_spec("pyspark"):
        raise UsageError(
            "--master needs PySpark: `pip install 'ctrmill[spark]'`, or start the job with your cluster's "
            f"spark-submit. Without --master, {user} runs on this machine's cores."
        )
    require(None, LEAST_SPARK, user)  # an older one would fail in the import below
    from ctrmill.etl.engines.spark import connect

    with connect(spark, master, store, user) as engine:
        yield engine
