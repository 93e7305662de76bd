"""Sparks of other kinds, each in a process of its own. All must give the bytes that the local engine gives."""

import json
import os
import socket
import subprocess
import sys
import time
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pyspark
import pytest
from packaging.requirements import Requirement

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support import kernel_cache
from tests.support.prepare_rig import digests, lines, prepare, save

COMMAND = sys.executable, "-c", "from ctrmill.jobs.cli import main; main()", "prepare"
JOB = Path(__file__).parents[2] / "jobs/prepare.py"
OTHERS = Path(__file__).parents[2] / "out/sparks"
EXECUTOR = "numpy", "numba", "pyarrow", "google-crc32c"
DRIVER = *EXECUTOR, "pandas", "psutil", "pydantic", "rich", "typer"
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    (folder / "logs").mkdir()
    for day in range(3):
        save(folder / f"logs/day {day}.tsv", lines(500, 500 * day))
    return folder


@pytest.fixture(scope="module")
def usual(folder):
    return prepare(folder, folder / "logs", parts=2)


def flags(folder, out, logs=None):
    return logs or folder / "logs", "--out", out, "--recipe", folder / "recipe.toml", "--parts", "2", "--json"


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)


def python_with(folder, *packages):
    """A Python that has only these packages, and those that they require."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "kernel_cache.py").symlink_to(kernel_cache.__file__)
    wanted = list(packages)
    while wanted:
        package = distribution(wanted.pop())
        wanted += [each.name for each in map(Requirement, package.requires or ()) if not each.marker]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(site)}:
            (site / name).symlink_to(package.locate_file(name))
    return folder / "bin/python"


@pytest.fixture
def installed_spark():
    return Path(pyspark.__file__).parent


@pytest.fixture
def submit(installed_spark, monkeypatch, tmp_path):
    """Runs jobs/prepare.py by spark-submit, from an empty folder, with a Spark home in which workers may write.

    As in cluster deploy mode, the driver's Python has no ctrmill, PySpark or TensorFlow: the job brings a zip file.
    """
    home, empty = tmp_path / "spark-home", tmp_path / "empty"
    home.mkdir(), empty.mkdir()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(installed_spark / name)
    with zipfile.ZipFile(tmp_path / "ctrmill.zip", "w") as archive:
        root = Path(ctrmill.__file__).parent
        for pattern in ("__init__.py", "formats/**/*.py", "etl/**/*.py", "jobs/**/*.py", "jobs/**/*.toml"):
            for path in root.glob(pattern):
                archive.write(path, path.relative_to(root.parent))
    driver = python_with(tmp_path / "driver", *DRIVER)
    monkeypatch.setenv("SPARK_HOME", str(home))
    monkeypatch.setenv("SPARK_SCALA_VERSION", next(home.glob("jars/spark-core_*")).name[len("spark-core_") :][:4])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # where Numba keeps what it compiles from a zip file
    if installed_spark.parent.name != "3.5":  # compiling takes long, so only one of the Sparks' workers do it
        monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "InTreeCacheLocator,kernel_cache.Locator")
    for name in ("PYSPARK_PYTHON", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)

    def submit(master, python, *arguments):
        settings = {
            "spark.pyspark.python": python,
            "spark.pyspark.driver.python": driver,
            "spark.submit.pyFiles": archive.filename,
            "spark.ui.enabled": "false",
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.cores.max": 2,
            "spark.driver.extraJavaOptions": QUICK_JVM,
            "spark.executor.extraJavaOptions": QUICK_JVM,
        }
        options = (f"--conf={key}={value}" for key, value in settings.items())
        outcome = run(home / "bin/spark-submit", "--master", master, *options, JOB, *arguments, cwd=empty)
        assert not list(empty.iterdir())
        return outcome

    return submit


@pytest.mark.parametrize("installed_spark", [OTHERS / "3.5/pyspark", OTHERS / "4.0/pyspark"], ids=["3.5", "4.0"])
def test_an_older_spark_gives_the_same_bytes(installed_spark, usual, folder, submit, tmp_path):
    if not (installed_spark.exists() or os.environ.get("CI")):
        pytest.skip("`make sparks` installs it")
    outcome = submit("local[1]", python_with(tmp_path / "bare", *EXECUTOR), *flags(folder, tmp_path / "store"))
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr[-3000:]
    assert f"Running Spark version {installed_spark.parent.name}." in outcome.stdout + outcome.stderr
    assert digests(tmp_path / "store" / usual.manifest.id) == digests(usual.path)


def test_two_bare_executor_processes_prepare_from_s3_to_s3_and_fit_reads_it(usual, folder, submit, s3, tmp_path):
    s3 = s3.client
    for log in (folder / "logs").iterdir():
        s3.upload_file(log, "versions", f"logs/{log.name}")
    python = python_with(tmp_path / "bare", *EXECUTOR)
    outcome = submit(
        "local-cluster[2,1,1024]", python, *flags(folder, "s3://versions/store", "s3://versions/logs/day*")
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr[-3000:]
    assert "Warning:" not in outcome.stdout + outcome.stderr
    assert len(list(tmp_path.glob("spark-home/work/*/*/stderr"))) == 2

    version = open_version("s3://versions/store")
    assert version.manifest.id == usual.manifest.id
    assert (version.manifest.splits, version.manifest.files) == (usual.manifest.splits, usual.manifest.files)
    ctrmill.verify_version("s3://versions/store")
    keys = {each["Key"] for each in s3.list_objects_v2(Bucket="versions", Prefix="store/")["Contents"] if each["Size"]}
    assert keys == {"store/tags/latest", *(f"store/{usual.manifest.id}/{name}" for name in digests(usual.path))}
    fitted = ctrmill.fit("s3://versions/store", out=tmp_path / "run", max_steps=2, batch_size=64, tensorboard=False)
    assert fitted.steps == 2


@pytest.mark.usefixtures("usual")
def test_a_first_task_names_what_executors_lack(folder, submit, tmp_path):
    outcome = submit(
        "local[1]",
        python_with(tmp_path / "bare", *EXECUTOR[:-1]),
        *flags(folder, tmp_path / "store"),
    )
    assert outcome.returncode == 2
    assert "error: Spark's executors lack google_crc32c" in outcome.stdout + outcome.stderr
    assert not list((tmp_path / "store").iterdir())


def test_a_killed_driver_publishes_nothing_and_one_core_then_builds_the_same_bytes(
    usual, folder, tmp_path, monkeypatch
):
    out, scratch, empty = (tmp_path / name for name in ("store", "scratch", "empty"))
    scratch.mkdir(), empty.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    driver = psutil.Popen([*COMMAND, *flags(folder, out), "--master", "local[2]"])
    while not list(out.glob("*/counts/part-*")):
        assert driver.poll() is None
        time.sleep(0.01)
    others = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    assert not psutil.wait_procs(others, 120)[1]
    with pytest.raises(ctrmill.UsageError, match="no finished dataset version"):
        open_version(out)

    outcome = run(*COMMAND, *flags(folder, out), "--master", "local[1]", cwd=empty)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert digests(json.loads(outcome.stdout)["path"]) == digests(usual.path)
    assert [*empty.iterdir(), *scratch.iterdir()] == []


SERVER = """
import sys
from ctrmill.etl.engines import session
settings = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": sys.argv[1],
    "spark.sql.artifact.isolation.enabled": "true",
    session.EMBEDDED: "",
}
with session.start("local[2]", settings):
    print(flush=True)
    sys.stdin.read()
"""

CLIENT = """
import sys, ctrmill
from ctrmill.etl.stages import number
from pyspark.sql import SparkSession
address, logs, recipe, out = sys.argv[1:]
first = ctrmill.prepare(logs, out=out, recipe=recipe, parts=2, master=address)
print("prepared", file=sys.stderr)
number.MEMORY_BYTES = 0
spark = SparkSession.builder.remote(address).getOrCreate()
frame = spark.range(50).selectExpr("id as row", "id % 2 as y", "id as n", "'new' as c", "array('1') as tags", "1 as w")
child = ctrmill.prepare(frame, out=out, parent=first.path)
assert (child.ids, child.rows["train"]) == (first.ids + 1, 40)
"""


def test_spark_connect_gives_the_same_bytes_and_takes_dataframes(usual, folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER, str(port)], cwd=tmp_path, **pipes) as server:
        assert server.stdout.readline()
        arguments = f"sc://127.0.0.1:{port}", folder / "logs", folder / "recipe.toml", tmp_path / "store"
        outcome = run(sys.executable, "-c", CLIENT, *arguments, cwd=tmp_path)
    assert (outcome.returncode, outcome.stderr.partition("prepared")[0]) == (0, ""), outcome.stderr[-3000:]
    assert digests(tmp_path / "store" / usual.manifest.id) == digests(usual.path)


FAILING_JVM = """
import sys
from ctrmill.etl.engines.spark import connect
from ctrmill.jobs.cli import run_guarded
def work():
    with connect(None, "local[1]", "store", "`prepare`") as engine:
        java = engine.start()._jvm.java
        java.lang.Runtime.getRuntime().halt(3) if sys.argv[1] == "dies" else java.io.FileReader("absent")
run_guarded(work)
"""


@pytest.mark.parametrize(
    ("fault", "code", "cause"), [("dies", 2, "error: Spark's JVM died"), ("throws", 1, "FileNotFoundException: absent")]
)
def test_a_failure_of_our_own_jvm_is_named_after_it_has_ended(tmp_path, fault, code, cause):
    outcome = run(sys.executable, "-c", FAILING_JVM, fault, cwd=tmp_path)
    assert outcome.returncode == code
    assert cause in outcome.stderr
