"""Stopping and going on, in real processes that are really killed."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ctrmill
from ctrmill.train.runs import journal
from ctrmill.train.runs.run import Run
from tests.support.rows import assert_same, rows, version, weights

SETTINGS = {"batch_size": 64, "shuffle_buffer": 150, "hidden": [8], "table_l2": 1e-3, "rate": 0.02, "warmup_steps": 9}
SETTINGS |= {"validate_every": 3, "log_every": 1, "plateau_factor": 0.5, "tensorboard": False}
RANDOM = SETTINGS | {"dropout": 0.3, "batch_norm": True}

# `ctrmill fit`, which sends itself a signal when it is about to write a certain path, or after a certain step.
PROGRAM = """
import os, sys
from ctrmill.train.engine import runtime
runtime.start()
from ctrmill.formats.core import files
from ctrmill.jobs.cli import main
from ctrmill.train.engine.network import Network

number, when, *arguments = sys.argv[1:]

def armed(function, name):
    def call(first, *rest):
        if name(first).endswith(when):
            os.kill(os.getpid(), int(number))
        return function(first, *rest)
    return call

files.atomic_output = armed(files.atomic_output, str)
Network.step = armed(Network.step, lambda network: f"after {network.now[0]:.0f}")
main(arguments)
"""


def start(data, out, settings, *flags, sent=signal.SIGKILL, when="never", env=None):
    assignments = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    command = [sys.executable, "-c", PROGRAM, int(sent), when, "fit", data.path, "--out", out, *assignments, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*map(str, command)], text=True, env=os.environ | (env or {}), **pipes)


def finish(process):
    try:
        _, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    return process.returncode, errors


def history(folder):
    return [{key: value for key, value in entry.items() if key != "rows_per_second"} for entry in journal.read(folder)]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    ctrmill.fit(data.path, out=out, set=RANDOM, max_steps=20)
    return out


@pytest.mark.parametrize(
    ("sent", "when", "code", "saved"),
    [
        (signal.SIGKILL, "after 7", -9, 6),
        (signal.SIGKILL, "step-9/linear.weights.0.npy", -9, 6),
        (signal.SIGTERM, "after 6", 143, 8),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(data, unbroken, tmp_path, sent, when, code, saved):
    found, errors = finish(start(data, tmp_path, RANDOM, "--max-steps", 20, sent=sent, when=when))
    assert found == code, errors
    assert Run.open(tmp_path).record.last.state.step == saved
    assert ctrmill.fit(data.path, out=tmp_path, resume=True, max_steps=20).steps == 20
    assert_same(weights(tmp_path), weights(unbroken))
    assert Run.open(tmp_path).record == Run.open(unbroken).record
    assert history(tmp_path) == history(unbroken)
    assert len(list((tmp_path / "checkpoints").iterdir())) <= 2


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    ctrmill.fit(data.path, out=out, set=SETTINGS, max_steps=20)
    return weights(out)


def test_a_run_resumes_under_other_towers_and_sharding(data, plain, tmp_path):
    ctrmill.fit(data.path, out=tmp_path, set=SETTINGS, max_steps=7, towers=3, shard_tables=True)
    ctrmill.fit(data.path, out=tmp_path, resume=True, max_steps=20, towers=2)
    assert_same(weights(tmp_path), plain, 2e-5)


def test_a_run_is_never_overwritten_or_resumed_on_other_terms(cli, data, unbroken, tmp_path):
    other, before = version(tmp_path, [rows(30, 8)]), (unbroken / "run.json").read_bytes()
    assert "Add --resume" in cli("fit", data.path, "--out", unbroken).err
    assert "batch_size was 64, not 32" in cli("fit", data.path, "--out", unbroken, "--resume", "--batch-size", 32).err
    outcome = cli("fit", other.path, "--out", unbroken, "--resume")
    assert outcome.code == 3
    assert data.manifest.id in outcome.err
    assert other.manifest.id in outcome.err
    assert (unbroken / "run.json").read_bytes() == before


@pytest.mark.parametrize(
    "damage", [lambda old: old[:200] + bytes([old[200] ^ 1]) + old[201:], lambda old: old[:-9], lambda old: b""]
)
def test_a_damaged_checkpoint_is_named(cli, data, unbroken, tmp_path, damage):
    run = Path(shutil.copytree(unbroken, tmp_path / "run"))
    file = run / "checkpoints" / "step-20" / "vectors.momentum.0.npy"
    file.write_bytes(damage(file.read_bytes()))
    outcome = cli("fit", data.path, "--out", run, "--resume")
    assert outcome.code == 3
    assert f"{file} is missing or damaged" in outcome.err


def hosts(data, out, *flags, when=("never", "never"), sent=signal.SIGKILL, second=()):
    """Two workers on loopback; each one's exit code and errors."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
    workers = [
        start(data, out, SETTINGS, "--max-steps", 20, *flags, *more, when=own, sent=sent, env={"TF_CONFIG": config})
        for config, own, more in zip(configs, when, ((), second), strict=True)
    ]
    return [finish(worker) for worker in workers]


def test_two_hosts_with_replicated_tables_stop_together_on_one_signal(data, plain, tmp_path):
    ended = hosts(data, tmp_path, when=("never", "after 15"), sent=signal.SIGTERM)
    assert [code for code, _ in ended] == [143, 143], ended
    assert Run.open(tmp_path).record.last.state.step == 17
    ctrmill.fit(data.path, out=tmp_path, resume=True, max_steps=20)
    assert_same(weights(tmp_path), plain, 2e-5)


def test_hosts_that_differ_are_refused(data, tmp_path):
    for code, errors in hosts(data, tmp_path, second=("--seed", 1)):
        assert (code, "The hosts differ" in errors) == (2, True), errors


def test_a_lost_host_is_an_error_and_two_sharded_hosts_resume(data, plain, tmp_path):
    (code, errors), (lost, _) = hosts(data, tmp_path, "--shard-tables", when=("never", "after 7"))
    assert (code, lost) == (1, -9)
    assert "Lost contact with another host" in errors
    ended = hosts(data, tmp_path, "--shard-tables", "--resume")
    assert [code for code, _ in ended] == [0, 0], ended
    assert Run.open(tmp_path).record.last.shards == 2
    assert_same(weights(tmp_path), plain, 2e-5)
