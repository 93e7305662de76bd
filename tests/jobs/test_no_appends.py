"""Every command that writes, in a folder that refuses appends and writes at an offset, as Databricks' /Volumes does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ctrmill.train.runs import journal
from tests.jobs.test_daily import job
from tests.support.processes import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library into glibc")

COMMANDS = """
import os, ctrmill
os.chdir(sys.argv[1])
day = "days/day=0/log.csv"
ctrmill.prepare(day, recipe="recipe.toml", out="store")
quick = {"model": "lr", "batch_size": 100}
ctrmill.fit("store", out="run", max_steps=3, set={"log_every": 1}, **quick)
ctrmill.fit("store", out="run", max_steps=12, resume=True, profile=True)
ctrmill.evaluate("run")
ctrmill.predict("run", day, out="scores.parquet")
ctrmill.convert("scores.parquet", "parts", format="tfrecord", lossy=True)
ctrmill.convert("parts", "parts", format="parquet", overwrite=True)
for trials in (1, 2):
    ctrmill.tune("store", out="search", trials=trials, epochs=1, **quick)
assert ctrmill.daily("job.toml").serving
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("library") / "no_appends.so"
    source = Path(__file__).parents[1] / "support" / "no_appends.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, source, "-ldl"], check=True)
    return built


def run(library, folder, program):
    settings = os.environ | {"LD_PRELOAD": str(library), "NO_APPENDS": str(folder)}
    return subprocess.run(python(program, folder), env=settings, capture_output=True, text=True)


@pytest.mark.parametrize(
    "act",
    ["open(path, 'ab')", "open(path, 'r+b')", "file.seek(0); file.write(b'3')", "os.pwrite(file.fileno(), b'3', 0)"],
)
def test_the_folder_refuses(library, tmp_path, act):
    done = run(
        library, tmp_path, f"import os; file = open(path := sys.argv[1] + '/a', 'wb', 0); file.write(b'12'); {act}"
    )
    assert "Operation not supported" in done.stderr and (tmp_path / "a").read_bytes() == b"12"


@pytest.mark.slow
def test_no_command_appends(library, tmp_path):
    job(tmp_path, [0])
    done = run(library, tmp_path, COMMANDS)
    assert done.returncode == 0 and "no_appends refused" not in done.stderr, done.stderr[-3000:]
    losses = [entry["step"] for entry in journal.read(tmp_path / "run") if "loss" in entry]
    shown = EventAccumulator(str(tmp_path / "run/tensorboard"), {"tensors": 0}).Reload().Tensors("loss")
    assert losses == [event.step for event in shown] == list(range(1, 13))
    assert (tmp_path / "search/best/run.json").exists()
