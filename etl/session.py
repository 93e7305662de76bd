"""The Spark session of a job: the caller's, spark-submit's, a Connect server's, or an embedded one of our own."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from pyspark import SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

import ctrmill
from ctrmill.formats import terminal
from ctrmill.formats.errors import UsageError

EMBEDDED = "spark.ctrmill.embedded"  # set where workers run the driver's Python, and so need nothing sent

_TASK_BYTES = 1536 << 20  # a Python worker at its peak, and its share of the JVM

# The JVM only moves blocks, and lives briefly: its optimising compiler costs more than it gains.
_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=128m -XX:+UseParallelGC -XX:-UsePerfData"

_SETTINGS = {
    EMBEDDED: "true",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.maxResultSize": "0",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.catalogImplementation": "in-memory",
    "spark.sql.adaptive.enabled": "false",  # every shuffle names its own partitions
    "spark.sql.codegen.wholeStage": "false",  # rows are few and large, so generated code only delays a job
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.shuffle.compress": "false",
    "spark.shuffle.spill.compress": "false",
    "spark.shuffle.checksum.enabled": "false",
    "spark.shuffle.file.buffer": "256k",
    "spark.buffer.size": "1048576",
    "spark.sql.execution.arrow.maxBytesPerBatch": "8m",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.unix.domain.socket.dir": "/tmp",  # a socket's path has about 100 characters at most
}


def cores() -> int:
    """How many tasks this machine can run at once, by its processors and its memory."""
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(processors, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _TASK_BYTES))


def is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def is_local(master: str) -> bool:
    """Whether tasks run in the driver's JVM, and so see what the driver sees."""
    return master.partition("[")[0] == "local"


def running() -> SparkSession | None:
    """The session that this process already has, if any."""
    try:
        return SparkSession.active()
    except PySparkRuntimeError:
        return None


@contextmanager
def start(master: str | None = None, settings: dict[str, str] | None = None) -> Iterator[SparkSession]:
    """A new session, which ends with the block."""
    with ExitStack() as stack:
        builder = SparkSession.builder.appName("ctrmill")
        if master and master.startswith("sc://"):
            builder = builder.remote(master)
        elif not is_submitted():
            builder = builder.config(map={**stack.enter_context(_own_jvm(master)), **(settings or {})})
        try:
            spark = builder.getOrCreate()
        except ImportError as error:
            raise UsageError(f"Spark lacks a package: {error}. For Spark Connect, install ctrmill[connect].") from None
        except Exception as error:
            raise UsageError(
                f"Spark did not start: {' '.join(str(error).splitlines()[:2])} "
                "It needs Java 17 or later, and a --master such as local[4], spark://HOST:7077, yarn or sc://HOST."
            ) from error
        stack.callback(spark.stop)
        yield spark


@contextmanager
def _own_jvm(master: str | None) -> Iterator[dict[str, str]]:
    """The settings of a JVM that we launch. It ends with the block, so that it gives its memory back to training."""
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise UsageError(
            "Spark needs Java 17 or later, and there is no `java` on the PATH. Install it, or set JAVA_HOME."
        )
    master = master or f"local[{cores()},2]"
    with tempfile.TemporaryDirectory(prefix="ctrmill-", ignore_cleanup_errors=True) as scratch:
        logging = Path(scratch, "log4j2.properties")
        logging.write_text(
            f"rootLogger.level = {'info' if terminal.verbose() else 'off'}\nrootLogger.appenderRef.0.ref = stderr\n"
            "appender.0.type = Console\nappender.0.name = stderr\nappender.0.target = SYSTEM_ERR\n"
        )
        options = f'{_JAVA_OPTIONS} "-Dlog4j2.configurationFile={logging.as_uri()}"'
        settings = {
            "spark.master": master,
            "spark.driver.memory": f"{512 + 256 * cores()}m",
            "spark.driver.extraJavaOptions": options,
            "spark.sql.warehouse.dir": os.path.join(scratch, "warehouse"),
        }
        environment = {}
        if is_local(master):
            settings |= _SETTINGS | {"spark.local.dir": scratch}
            environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
            # Workers import the driver's own copies, which are compiled already, unlike those in Spark's zip files.
            roots = [str(Path(package.__file__ or "").parents[1]) for package in (ctrmill, sys.modules["pyspark"])]
            settings["spark.executorEnv.PYTHONPATH"] = os.pathsep.join(roots)
        launched = SparkContext._gateway is None
        try:
            with mock.patch.dict(os.environ, environment):
                yield settings
        finally:
            if launched and (gateway := SparkContext._gateway):
                SparkContext._gateway = SparkContext._jvm = None
                gateway.shutdown()
                gateway.proc.stdin.close()
                gateway.proc.wait()
