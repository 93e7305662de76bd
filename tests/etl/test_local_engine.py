"""Jobs on this machine's cores: with no Spark at all, killed, out of disk, and beside a twin."""

import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.etl.engines import local
from ctrmill.etl.stages import scan, write
from ctrmill.formats.store.versions import version_ids
from tests.support.prepare_rig import digests, lines, prepare, save

# `ctrmill`, where neither Spark nor TensorFlow can be imported. It may signal itself inside a file of a given folder.
PROGRAM = """
import contextlib, os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for jobs in the background
sys.modules.update(dict.fromkeys(["pyspark", "py4j", "tensorflow", "keras"]))
from ctrmill.formats.core.storage import files
from ctrmill.jobs.cli import main
whole, (place, number, *arguments) = files.atomic_output, sys.argv[1:]

@contextlib.contextmanager
def interrupted(path):
    with whole(path) as stream:
        yield stream
        if place and place in path and not sent:
            sent.append(os.kill(os.getpid(), int(number)))
            time.sleep(0.2)

files.atomic_output, sent = interrupted, []
main(arguments)
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return save(tmp_path_factory.mktemp("log") / "log.tsv", [*lines(600), "600\t1\ttoo few\n", *lines(500, 601)])


@pytest.fixture(scope="module")
def usual(log):
    return prepare(log.parent, log, parts=3)


@pytest.fixture
def arguments(usual, log, tmp_path):
    return ["prepare", log, "--out", tmp_path / "store", "--recipe", log.parent / "recipe.toml", "--parts", "3"]


def start(arguments, folder, place="", number=0):
    """With no `java` to be found, and with `folder`/tmp for scratch files."""
    (folder / "tmp").mkdir(exist_ok=True)
    environment = os.environ | {"PATH": "", "JAVA_HOME": "", "TMPDIR": str(folder / "tmp")}
    command = sys.executable, "-c", PROGRAM, place, str(int(number)), *arguments, "--json"
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def hidden(folder):
    return [path for path in folder.rglob(".*") if path.name != ".leases"] + [*folder.glob(".leases/*")]


@pytest.mark.slow
def test_twin_jobs_need_no_java_and_leave_one_whole_version(usual, arguments, tmp_path):
    for job in [start(arguments, tmp_path) for _ in range(2)]:
        output, errors = job.communicate(timeout=300)
        assert job.returncode == 0, errors
        assert json.loads(output)["version"] == usual.manifest.id
    assert digests(tmp_path / "store" / usual.manifest.id) == digests(usual.path)
    assert not hidden(tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "number"),
    [
        ("/counts/", signal.SIGKILL),
        ("/valid/", signal.SIGKILL),
        ("/manifest.json", signal.SIGKILL),
        ("/train/", signal.SIGTERM),
        ("/rejected/", signal.SIGINT),
    ],
)
def test_a_killed_job_publishes_nothing_and_the_next_builds_the_same_bytes(
    usual, arguments, tmp_path, cli, place, number
):
    job, store = start(arguments, tmp_path, place, number), tmp_path / "store"
    _, errors = job.communicate(timeout=300)
    assert job.returncode == (-number if number == signal.SIGKILL else 128 + number), errors
    assert "Traceback" not in errors
    assert not version_ids(str(store))
    assert not list((tmp_path / "tmp").iterdir())
    assert number == signal.SIGKILL or not hidden(store)
    assert digests(cli(*arguments, "--json").json["path"]) == digests(usual.path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs the device that is always full")
def test_a_full_scratch_disk_is_named(usual, arguments, tmp_path, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
        outcome = cli(*arguments)
    assert outcome.code == 2
    assert "No space left on device" in outcome.err
    assert "point TMPDIR at a larger disk" in outcome.err
    assert not version_ids(str(tmp_path / "store"))
    assert digests(cli(*arguments, "--json").json["path"]) == digests(usual.path)


@pytest.mark.parametrize(
    ("error", "words"),
    [(OSError(errno.ENOSPC, "full"), "tfrecord cannot be written: No space"), (MemoryError(), "Out of memory")],
)
def test_a_task_that_dies_inside_a_part_stops_the_others(usual, arguments, tmp_path, cli, monkeypatch, error, words):
    write_part, threads = write.PartPlan.write_part, set(threading.enumerate())

    def dying(self, number, batches):
        def cut_short():
            yield from batches
            if number == 1:
                raise error

        return write_part(self, number, cut_short())

    with monkeypatch.context() as patch:
        patch.setattr(write.PartPlan, "write_part", dying)
        outcome = cli(*arguments)
    assert (outcome.code, words in outcome.err) == (2, True)
    assert set(threading.enumerate()) <= threads
    assert not version_ids(str(tmp_path / "store"))
    assert not [*hidden(tmp_path / "store"), *tmp_path.glob("store/*/train/part-00001*")]
    assert digests(cli(*arguments, "--json").json["path"]) == digests(usual.path)


@pytest.fixture
def on_workers(monkeypatch):
    """Any job on the local engine then hands its tasks to two processes. Gives the processes that are left after it."""
    monkeypatch.setattr(local, "cores", lambda: 2)
    monkeypatch.setattr(local, "MAX_THREADS", 1)
    monkeypatch.setattr(local, "MANY_TASKS", 1)
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


def test_the_bytes_depend_neither_on_the_cores_nor_on_processes(log, tmp_path, monkeypatch, request):
    monkeypatch.setattr(scan, "_PIECE_BYTES", (2000, 2000))
    monkeypatch.setattr(write, "CHUNK_BYTES", 10_000)
    found = []
    for cores in (1, 7):
        monkeypatch.setattr(local, "cores", lambda cores=cores: cores)
        found.append(digests(prepare(tmp_path, log, out=tmp_path / str(cores)).path))
    left = request.getfixturevalue("on_workers")
    assert found[0] == found[1] == digests(prepare(tmp_path, log, out=tmp_path / "workers").path)
    assert not left()


@pytest.mark.slow
def test_enrich_gives_the_same_parts_on_processes(tmp_path, request):
    ctrmill.synth(kind="events", rows=2000, days=2, out=tmp_path)
    found = []
    for out in (tmp_path / "threads", tmp_path / "workers"):
        ctrmill.enrich(tmp_path / "impressions", spec=tmp_path / "spec.toml", out=out, state=f"{out}-state")
        found.append([path.read_bytes() for path in sorted(out.glob("part-*"))])
        request.getfixturevalue("on_workers")
    assert found[0] == found[1] != []


@pytest.mark.slow
def test_a_workers_error_or_death_ends_the_job_and_the_other_workers(on_workers, tmp_path):
    def fail(item):
        if item == "refuse":
            raise ctrmill.DataError(f"refused in {os.getpid()}")
        os.kill(os.getpid(), signal.SIGKILL) if item == "die" else time.sleep(600)

    for item, error, words in (("refuse", ctrmill.DataError, "refused in"), ("die", ctrmill.UsageError, "died")):
        with ExitStack() as stack, pytest.raises(error, match=words) as raised:
            local.LocalEngine(stack, str(tmp_path)).map("Working", fail, [item, "wait"], 2)
        assert str(os.getpid()) not in str(raised.value)
        assert not on_workers()


@pytest.mark.slow
def test_a_busy_worker_ends_when_its_job_is_killed():
    program = """
import os, pathlib, sys, time
from ctrmill.etl.engines.workers import Workers
sys.path.append(pathlib.Path("lib"))
Workers(1).sharing(lambda: (print(os.getpid(), file=sys.stderr), time.sleep(600)))()
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as job:
        assert int(job.stderr.readline()) != job.pid
        job.kill()
        assert job.communicate(timeout=60)[1] == ""  # the worker holds this pipe for as long as it lives


@pytest.mark.slow
def test_a_data_command_loads_no_pandas_and_still_shows_nanoseconds(tmp_path):
    pq.write_table(pa.table({"t": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))}), tmp_path / "t.parquet")
    program = "import atexit, sys; atexit.register(lambda: print('pandas' in sys.modules)); "
    program += "from ctrmill.jobs.cli import main; main()"
    shown = subprocess.check_output([sys.executable, "-c", program, "head", tmp_path / "t.parquet"], text=True)
    assert "2023-11-14 22:13:20.123456789" in shown
    assert shown.endswith("False\n")


def test_a_master_without_pyspark_says_what_to_install(log, tmp_path, monkeypatch):
    monkeypatch.setattr("ctrmill.etl.engines.choice.find_spec", lambda _: None)
    with pytest.raises(ctrmill.UsageError, match=r"pip install 'ctrmill\[spark]'"):
        prepare(tmp_path, log, master="local[1]")
