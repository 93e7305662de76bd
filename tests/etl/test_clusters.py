"""Sparks of other kinds, each in a process of its own. All must give the bytes that the local engine gives."""

import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support import standalone, unzipped
from tests.support.prepare_rig import digests, lines, prepare, save
from tests.support.processes import free_port
from tests.support.standalone import EXECUTOR, python_with

COMMAND = sys.executable, "-c", "from ctrmill.jobs.cli import main; main()", "prepare"
JOB = Path(__file__).parents[2] / "jobs/prepare.py"
OTHERS = Path(__file__).parents[2] / "out/sparks"
DRIVER = *EXECUTOR, "pandas", "psutil", "pydantic", "rich", "typer"
CACHED_KERNELS = "InTreeCacheLocator,kernel_cache.Locator"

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


@pytest.fixture
def installed_spark():
    return standalone.SPARK


@pytest.fixture
def submit(installed_spark, monkeypatch, tmp_path):
    """Runs jobs/prepare.py by spark-submit, from an empty folder.

    As in cluster deploy mode, the driver's Python has no ctrmill, PySpark or TensorFlow: the job brings a zip file.
    """
    home, empty = installed_spark, tmp_path / "empty"
    empty.mkdir()
    with zipfile.ZipFile(tmp_path / "ctrmill.zip", "w") as archive:
        root = Path(ctrmill.__file__).parent
        for pattern in ("__init__.py", "formats/**/*.py", "etl/**/*.py", "jobs/**/*.py", "formats/**/*.toml"):
            for path in root.glob(pattern):
                archive.write(path, path.relative_to(root.parent))
    driver = python_with(tmp_path / "driver", *DRIVER)
    monkeypatch.setenv("SPARK_HOME", str(home))
    monkeypatch.setenv("SPARK_SCALA_VERSION", next(home.glob("jars/spark-core_*")).name[len("spark-core_") :][:4])
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", CACHED_KERNELS)
    for name in ("PYSPARK_PYTHON", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)

    def submit(master, python, *arguments, job=JOB, options=()):
        options = *standalone.settings(driver, python), "--py-files", archive.filename, *options
        outcome = run(home / "bin/spark-submit", "--master", master, *options, job, *arguments, cwd=empty)
        assert not list(empty.iterdir())
        return outcome

    return submit


@pytest.mark.parametrize("installed_spark", [OTHERS / "3.5/pyspark", OTHERS / "4.0/pyspark"], ids=["3.5", "4.0"])
def test_an_older_spark_gives_the_same_bytes(installed_spark, usual, folder, submit, tmp_path, monkeypatch):
    if not (installed_spark.exists() or os.environ.get("CI")):
        pytest.skip("`make sparks` installs it")
    monkeypatch.setenv("PYTHONPATH", unzipped.path_for(tmp_path / "unzipped", installed_spark))
    outcome = submit("local[1]", python_with(tmp_path / "bare", *EXECUTOR), *flags(folder, tmp_path / "store"))
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr[-3000:]
    assert f"Running Spark version {installed_spark.parent.name}." in outcome.stdout + outcome.stderr
    assert digests(tmp_path / "store" / usual.manifest.id) == digests(usual.path)


# A cluster is slow to start a job, so this one does three things.
ON_A_CLUSTER = """
import os, random, runpy, sys, psutil, pyarrow as pa, pyarrow.parquet as pq
from unittest import mock
from pyspark.sql import SparkSession
from ctrmill.etl import dataframes
from ctrmill.etl.engines.spark import SparkEngine, connect
from ctrmill.formats.logs.opening import frames, log
from ctrmill.formats.logs.source import open_columns
from ctrmill.jobs.cli import main
worker, scratch, other_python, other_store, *sys.argv = sys.argv[1:]
os.environ["STORAGE_EMULATOR_HOST"] = "127.0.0.1:1"

# First, jobs/prepare.py starts the session and runs on two executors.
with mock.patch.object(SparkSession, "stop"):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code
spark = SparkSession.active()
context = spark.sparkContext
executors = [child for child in psutil.Process(int(worker)).children() if child.name() == "java"]
print(f"{len(executors)} executors prepared the logs.")

# Then a frame is saved whose rows come in a new order each time. Both executors die, and one takes their place.
def shuffled(batches):
    ids = [each for batch in batches for each in batch["id"].to_pylist()]
    yield pa.record_batch({"id": pa.array(random.SystemRandom().sample(ids, len(ids)), pa.int64())})

def save_and_lose(*arguments):
    saved = save(*arguments)
    context._jsc.sc().requestTotalExecutors(1, 0, context._jvm.PythonUtils.toScalaMap({}))
    context.environment["NUMBA_CACHE_LOCATOR_CLASSES"] = ""  # the new one compiles its kernels, as a user's do
    for executor in executors:
        executor.kill()
    return saved

def look(_):
    from ctrmill.etl.stages.count import hashes, np
    assert ".zip/ctrmill/" in hashes.__code__.co_filename and len(hashes(np.uint16([0]), pa.array(["a"]))) == 1
    assert not (os.path.isdir(os.path.expanduser("~")) or os.environ.get("XDG_CACHE_HOME"))
    return os.environ["NUMBA_CACHE_LOCATOR_CLASSES"], os.environ["STORAGE_EMULATOR_HOST"]

save, SparkEngine.save, dataframes.PIECE_ROWS = SparkEngine.save, save_and_lose, 300
with connect(spark, None, scratch, "`prepare`") as engine:
    frame = frames.Frame(spark.range(1000).repartition(3, "id").mapInArrow(shuffled, "id long"))
    pieces = dataframes.scan_frame(engine, frame, lambda head: open_columns(head, log.Reading())).pieces
    assert [piece.rows for piece in pieces] == [300, 300, 300, 100]
    assert sorted(pq.read_table([piece.log.source.path for piece in pieces])["id"].to_pylist()) == [*range(1000)]
assert context.parallelize([0], 1).map(look).collect() == [("", "127.0.0.1:1")]
print("Each row is there once.")

# Last, `prepare` runs with a Python on the executors that lacks a library.
context.pythonExec = other_python
main(["prepare", *sys.argv[1:], "--out", other_store])
"""


def test_a_standalone_cluster_prepares_on_s3_outlives_its_executors_and_names_a_missing_library(
    usual, folder, submit, s3, tmp_path
):
    for log in (folder / "logs").iterdir():
        s3.client.upload_file(log, "versions", f"logs/{log.name}")
    passed = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "NUMBA_CACHE_LOCATOR"))}
    options = [f"--conf=spark.executorEnv.{name}={value}" for name, value in passed.items()]
    others = tmp_path / "scratch", python_with(tmp_path / "bare", *EXECUTOR[:-1]), tmp_path / "store"
    arguments = *others, JOB, *flags(folder, "s3://versions/store", "s3://versions/logs/day*")
    job = save(tmp_path / "job.py", ON_A_CLUSTER)
    with standalone.start(tmp_path / "standalone") as cluster:
        assert "No module named 'ctrmill'" in run(cluster.python, "-c", "import ctrmill", cwd=tmp_path).stderr
        outcome = submit(cluster.url, cluster.python, str(cluster.worker.pid), *arguments, job=job, options=options)
    printed = outcome.stdout + outcome.stderr

    assert "2 executors prepared the logs." in printed, outcome.stdout[:3000] + outcome.stderr[-3000:]
    assert "Warning:" not in printed
    version = open_version("s3://versions/store")
    assert version.manifest.id == usual.manifest.id
    assert (version.manifest.splits, version.manifest.files) == (usual.manifest.splits, usual.manifest.files)
    ctrmill.verify_version("s3://versions/store")
    listed = s3.client.list_objects_v2(Bucket="versions", Prefix="store/")["Contents"]
    keys = {each["Key"] for each in listed if each["Size"]}
    assert keys == {"store/tags/latest", *(f"store/{usual.manifest.id}/{name}" for name in digests(usual.path))}
    fitted = ctrmill.fit(version.path, out=tmp_path / "run", model="lr", max_steps=2, batch_size=64, tensorboard=False)
    assert fitted.steps == 2

    assert "Each row is there once." in printed, outcome.stdout[:3000] + outcome.stderr[-3000:]
    assert len(list(cluster.work.glob("*/*/stderr"))) == 3  # two executors, and the one that replaced them

    assert outcome.returncode == 2
    assert "error: Spark's executors lack google_crc32c" in printed
    assert not list((tmp_path / "store").iterdir())


# A driver that serves Spark Connect until it reads a line, and then runs `prepare` itself.
SERVER = """
import sys
from ctrmill.etl.engines import session
from ctrmill.jobs.cli import main
settings = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": sys.argv[1],
    "spark.sql.artifact.isolation.enabled": "true",
    session.EMBEDDED: "",
}
with session.start("local[2]", settings) as spark:
    print(flush=True)
    sys.stdin.readline()
    spark.conf.set(session.EMBEDDED, "true")
    main(["prepare", *sys.argv[2:]])
"""

CLIENT = """
import sys, warnings, ctrmill, pyarrow.parquet as pq
from ctrmill.etl.stages import number
from pyspark.sql import SparkSession
with warnings.catch_warnings(action="ignore"):
    from pyspark.sql.connect.dataframe import DataFrame
address, logs, recipe, out = sys.argv[1:]
DataFrame.persist = DataFrame.cache = DataFrame.checkpoint = DataFrame.localCheckpoint = None  # as on serverless Spark
first = ctrmill.prepare(logs, out=out, recipe=recipe, parts=2, master=address)
print("prepared", file=sys.stderr)
number.MEMORY_BYTES = 0
spark = SparkSession.builder.remote(address).getOrCreate()
frame = spark.range(50).selectExpr("id as row", "id % 2 as y", "id as n", "'new' as c", "array('1') as tags", "1 as w")
child = ctrmill.prepare(frame, out=out, parent=first.path)
assert (child.ids, child.rows["train"]) == (first.ids + 1, 40)
events = spark.range(6).selectExpr("1700000000 + id as time", "id % 2 as user")
made = ctrmill.enrich(events, spec={"time": "time", "counts": [{"name": "seen", "by": ["user"]}]}, out=out + "-events")
assert pq.read_table(made.path)["seen"].to_pylist() == [0, 0, 1, 1, 2, 2]
"""


@pytest.fixture(scope="module")
def server(usual, folder):
    """Runs `SERVER`, and gives its process and its address. The second of its two tests kills it."""
    port, pipes = free_port(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (folder / "scratch").mkdir()
    command = sys.executable, "-c", SERVER, str(port), *flags(folder, folder / "killed")
    with psutil.Popen(command, cwd=folder, env=os.environ | {"TMPDIR": str(folder / "scratch")}, **pipes) as process:
        assert process.stdout.readline()
        yield process, f"sc://127.0.0.1:{port}"


def test_spark_connect_with_no_cache_gives_the_same_bytes_and_takes_dataframes(usual, folder, server, tmp_path):
    arguments = server[1], folder / "logs", folder / "recipe.toml", tmp_path / "store"
    outcome = run(sys.executable, "-c", CLIENT, *arguments, cwd=tmp_path)
    assert (outcome.returncode, outcome.stderr.partition("prepared")[0]) == (0, ""), outcome.stderr[-3000:]
    assert digests(tmp_path / "store" / usual.manifest.id) == digests(usual.path)


def test_a_killed_driver_publishes_nothing_and_one_core_then_builds_the_same_bytes(
    usual, folder, server, tmp_path, monkeypatch
):
    driver, out, scratch = server[0], folder / "killed", folder / "scratch"
    os.write(driver.stdin.fileno(), b"\n")
    while not list(out.glob("*/counts/part-*")):
        assert driver.poll() is None
        time.sleep(0.01)
    others = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    assert not psutil.wait_procs(others, 120)[1]
    with pytest.raises(ctrmill.UsageError, match="no finished dataset version"):
        open_version(out)

    monkeypatch.setenv("TMPDIR", str(scratch))
    outcome = run(*COMMAND, *flags(folder, out), "--master", "local[1]", cwd=tmp_path)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert digests(json.loads(outcome.stdout)["path"]) == digests(usual.path)
    assert [*tmp_path.iterdir(), *scratch.iterdir()] == []


FAILING_JVM = """
import sys
from ctrmill.etl.engines import session
from ctrmill.etl.engines.spark import connect
from ctrmill.jobs.cli import run_guarded
def work():
    with connect(None, "local[1]", "store", "`prepare`") as engine:
        if sys.argv[1] == "dies":
            engine.start()._jvm.java.lang.Runtime.getRuntime().halt(3)
        engine._stack.enter_context(session._jvm("local[1]", {}))  # a session would only take time
        session.SparkContext._jvm.java.io.FileReader("absent")
run_guarded(work)
"""


@pytest.mark.parametrize(
    ("fault", "code", "cause"), [("dies", 2, "error: Spark's JVM died"), ("throws", 1, "FileNotFoundException: absent")]
)
def test_a_failure_of_our_own_jvm_is_named_after_it_has_ended(tmp_path, fault, code, cause):
    outcome = run(sys.executable, "-c", FAILING_JVM, fault, cwd=tmp_path)
    assert outcome.returncode == code
    assert cause in outcome.stderr
