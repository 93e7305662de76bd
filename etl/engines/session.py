"""Starts and configures Spark sessions: spark-submit's, a Connect server's, or one embedded in this process."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pyspark
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

import ctrmill
from ctrmill.etl.engines import shipping
from ctrmill.etl.engines.installed import is_submitted
from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import filesystems

EMBEDDED = "spark.ctrmill.embedded"  # set if workers run the driver's own Python, so that no code is sent to them

# The JVM only moves blocks, and lives briefly: optimising and verifying Spark's code cost more than they gain.
_JAVA_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:Tier3InvocationThreshold=1000 -XX:Tier3MinInvocationThreshold=500 "
    "-XX:Tier3CompileThreshold=8000 -XX:ReservedCodeCacheSize=128m -Xverify:none "
    "-XX:+UseParallelGC -XX:-UsePerfData -XX:+ExitOnOutOfMemoryError"
)

# The JVM and its workers reuse memory. By default each large buffer is a new mapping, with page faults of its own.
_MALLOC = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x20000000:glibc.malloc.arena_max=1"

_SETTINGS = {
    EMBEDDED: "true",
    "spark.driver.extraJavaOptions": _JAVA_OPTIONS,
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.maxResultSize": "0",
    "spark.ui.enabled": "false",
    "spark.sql.catalogImplementation": "in-memory",
    "spark.sql.adaptive.enabled": "false",  # every shuffle names its own partitions
    "spark.sql.codegen.wholeStage": "false",  # rows are few and large, so generated code only delays a job
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.shuffle.compress": "false",
    "spark.shuffle.spill.compress": "false",
    "spark.shuffle.checksum.enabled": "false",
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
    "spark.python.daemon.module": "ctrmill.etl.engines.daemon",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.unix.domain.socket.dir": "/tmp",  # a socket's path has about 100 characters at most
}


def send_package(spark: SparkSession) -> None:
    """Send executors ctrmill's code, and the object stores' endpoints. No credentials are sent."""
    if isinstance(spark, SparkSession):  # a session of Spark Connect is of another class
        for name in os.environ.keys() & filesystems.ENDPOINTS:
            spark.sparkContext.environment.setdefault(name, os.environ[name])
        spark.sparkContext.addPyFile(shipping.package())
    else:
        spark.addArtifacts(shipping.package(), pyfile=True)


@contextmanager
def configured(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """Change a session's settings for a block, and put the old values back after it."""
    with ExitStack() as stack:
        for key, value in settings.items():
            if (before := spark.conf.get(key)) != value:  # or else a concurrent job has set it, and will put it back
                stack.callback(spark.conf.set, key, str(before))
                spark.conf.set(key, value)
        yield


@contextmanager
def start(master: str | None = None, settings: dict[str, str] | None = None) -> Iterator[SparkSession]:
    """Start a session on `master`, and stop it after the block. Raises `UsageError` if Spark cannot start."""
    with ExitStack() as stack:
        logging.root.addFilter(_not_py4js)
        stack.callback(logging.root.removeFilter, _not_py4js)
        on_interrupt = signal.getsignal(signal.SIGINT) or signal.SIG_DFL
        builder = SparkSession.builder.appName("ctrmill")
        try:
            if master and master.startswith("sc://"):
                builder = builder.remote(master)
            elif not is_submitted():
                builder = builder.config(map=stack.enter_context(_jvm(master or "local[*]", settings or {})))
            spark = builder.getOrCreate()
        except ImportError as error:
            raise UsageError(f"Spark lacks a package: {error}. For Spark Connect, install ctrmill[connect].") from None
        except (PySparkException, Py4JError) as error:
            raise UsageError(
                f"Spark did not start: {' '.join(str(error).splitlines()[:2]).rstrip('.')}. It needs Java 17 or later, "
                "and a --master such as local[4], spark://HOST:7077, yarn or sc://HOST. --verbose shows its own log."
            ) from error
        finally:
            # Spark's own handler of Ctrl-C talks to the JVM on the connection that it has just interrupted, and fails.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, on_interrupt)
        stack.callback(spark.stop)
        yield spark


def _not_py4js(record: logging.LogRecord) -> bool:
    """Filter out Py4J's log records, as it logs a traceback for each call that Ctrl-C ends."""
    return terminal.verbose() or Path(record.pathname).parent.name != "py4j"


@contextmanager
def _jvm(master: str, settings: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Launch a JVM unless there is one, and give the session's settings. A new JVM ends with the block."""
    with ExitStack() as stack:
        own = {
            "spark.master": master,
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.warehouse.dir": os.path.join(tempfile.gettempdir(), f"ctrmill-{os.getpid()}"),
        }
        if master.partition("[")[0] == "local":
            roots = (str(Path(package.__file__ or "").parents[1]) for package in (ctrmill, pyspark))
            own |= _SETTINGS | {
                "spark.driver.memory": f"{768 + 128 * machine.available_cores()}m",
                "spark.local.dir": tempfile.gettempdir(),
                "spark.executorEnv.PYTHONPATH": os.pathsep.join(roots),
            }
            variables = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "GLIBC_TUNABLES": _MALLOC}
            stack.enter_context(mock.patch.dict(os.environ, variables))
        own |= settings
        if SparkContext._gateway is None:  # PySpark has no public way to find, or later to forget, its JVM
            _check_java()
            output = 2 if terminal.verbose() else subprocess.DEVNULL  # stdout is for results alone
            conf = SparkConf().setAll(list(own.items()))
            gateway = launch_gateway(conf, {"stdout": output, "stderr": output})  # type: ignore[no-untyped-call]
            SparkContext._ensure_initialized(gateway=gateway)
            stack.enter_context(_ending(gateway))
        yield own


def _check_java() -> None:
    """Raise `UsageError` if there is no Java. Spark's launcher would say only that its gateway exited."""
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        cause = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no `java` on the PATH"
        raise UsageError(
            f"Spark needs Java 17 or later, and {cause}. Install it (`apt install default-jre-headless`, "
            "`brew install openjdk@17` or `conda install openjdk`), or set JAVA_HOME to it."
        )


@contextmanager
def _ending(gateway: Any) -> Iterator[None]:
    """End the JVM after the block, to free its memory for training. Raises `UsageError` if it has died."""
    try:
        try:
            yield
        except Py4JJavaError as error:
            error.add_note(str(error))  # its text is in the JVM, and cannot be fetched later
            raise
        finally:
            SparkContext._gateway = SparkContext._jvm = None
            gateway.shutdown()
            gateway.proc.stdin.close()  # its sign to exit
            gateway.proc.wait()
    except (Py4JError, ConnectionError) as error:
        if not gateway.proc.returncode:
            raise
        raise UsageError(
            "Spark's JVM died, most likely for lack of memory. Allow the job more, run fewer tasks at once with "
            "--master 'local[N]', or start it with `spark-submit --driver-memory`. --verbose shows Spark's own log."
        ) from error
