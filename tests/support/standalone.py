"""A real standalone Spark master and worker on loopback, from PySpark's own jars.

As on YARN and in Spark's Kubernetes image, the executors have no writable home, and no ctrmill but what a job ships.

By hand: `python -m tests.support.standalone [PACKAGE ...]` prints how to submit a job, and runs until it is stopped.
The executors also get each PACKAGE.
"""

import os
import shlex
import signal
import socket
import sys
import tempfile
import time
import venv
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pyspark
from packaging.requirements import Requirement

from tests.support import unzipped

EXECUTOR = "numpy", "numba", "pyarrow", "google-crc32c"
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xverify:none"
SPARK = Path(pyspark.__file__).parent


def python_with(folder, *packages):
    """A Python that has only these packages, and those that they require."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "kernel_cache.py").symlink_to(Path(__file__).with_name("kernel_cache.py"))
    wanted = list(packages)
    while wanted:
        package = distribution(wanted.pop())
        wanted += [each.name for each in map(Requirement, package.requires or ()) if not each.marker]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(site)}:
            (site / name).symlink_to(package.locate_file(name))
    return folder / "bin/python"


def settings(driver, executor):
    """spark-submit's options for a small job on loopback, given the two Pythons."""
    chosen = {
        "spark.pyspark.driver.python": driver,
        "spark.pyspark.python": executor,
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.executor.cores": 1,
        "spark.scheduler.minRegisteredResourcesRatio": 1,
        "spark.locality.wait": 0,
        "spark.cores.max": 2,
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.executor.extraJavaOptions": QUICK_JVM,
    }
    return [f"--conf={key}={value}" for key, value in chosen.items()]


@dataclass
class Cluster:
    url: str
    python: Path  # the executors'
    work: Path  # has a folder for each job, with one for each of its executors
    worker: psutil.Popen


@contextmanager
def _daemon(folder, environment, name, ready, *arguments):
    log = folder / f"{name}.log"
    command = SPARK / "bin/spark-class", f"org.apache.spark.deploy.{name.lower()}.{name}"
    with log.open("w") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output}
        process = psutil.Popen([*command, "--host", "127.0.0.1", "--webui-port", "0", *arguments], **options)
    try:
        deadline = time.monotonic() + 300
        while ready not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


@contextmanager
def start(folder, *packages):
    """A cluster with room for two executors of one core. All that it writes is under `folder`."""
    python = python_with(folder / "python", *EXECUTOR, *packages)
    (folder / "home").touch()  # root can write in any folder, but not in a file
    environment = {name: os.environ[name] for name in ("PATH", "JAVA_HOME", "LANG") if name in os.environ} | {
        "HOME": str(folder / "home"),
        "PYTHONPATH": unzipped.path_for(folder / "unzipped"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "SPARK_HOME": str(SPARK),
        "SPARK_SCALA_VERSION": next(SPARK.glob("jars/spark-core_*")).name[len("spark-core_") :][:4],
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(folder / "local"),
        "SPARK_DAEMON_JAVA_OPTS": f"{QUICK_JVM} -Dspark.master.rest.enabled=false",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    url, work = f"spark://127.0.0.1:{port}", folder / "work"
    with ExitStack() as stack:
        stack.enter_context(_daemon(folder, environment, "Master", "ALIVE", "--port", port))
        sizes = "--cores", "2", "--memory", "2g", "--work-dir", work
        worker = stack.enter_context(_daemon(folder, environment, "Worker", "Successfully registered", *sizes, url))
        yield Cluster(url, python, work, worker)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as name, start(Path(name), *sys.argv[1:]) as made:
        submit = [str(SPARK / "bin/spark-submit"), "--master", made.url, *settings(sys.executable, made.python)]
        variables = f"SPARK_HOME={shlex.quote(str(SPARK))} SPARK_LOCAL_IP=127.0.0.1"
        print(made.url, f"{variables} {shlex.join(submit)} jobs/prepare.py ARGS", sep="\n", flush=True)
        signal.pause()
