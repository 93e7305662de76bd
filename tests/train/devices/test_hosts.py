"""Two hosts on loopback, in real processes."""

import json
import signal
import socket
import subprocess
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import ctrmill
from ctrmill.train.devices import ports
from ctrmill.train.devices.hosts import Hosts
from ctrmill.train.runs.run import Run
from tests.support.processes import python
from tests.support.rows import SCHEMA, assert_same, rows, version, weights
from tests.support.trainers import RANDOM, SETTINGS, Trainer, configs

pytestmark = pytest.mark.slow


def hosts(data, out, *flags, when=("never", "never"), sent=signal.SIGKILL, first=(), second=(), nccl="nccl"):
    """Each one's exit code and errors. Their all-to-all stays in its process if its hint is in `nccl`."""
    variables = [{"TF_CONFIG": config} for config in configs()]
    workers = [
        Trainer(data, out, SETTINGS, "--max-steps", 20, *flags, *more, when=own, sent=sent, env=env, nccl=nccl)
        for env, own, more in zip(variables, when, (first, second), strict=True)
    ]
    return [worker.finish() for worker in workers]


def test_two_hosts_with_replicated_tables_stop_together_on_one_signal(data, plain, tmp_path):
    ended = hosts(data, tmp_path, when=("never", "after 10"), sent=signal.SIGTERM)
    assert [code for code, _ in ended] == [143, 143], ended
    assert Run.open(tmp_path).record.last.state.step in range(12, 17)  # the vote travels with the batches ahead
    ctrmill.fit(data.path, out=tmp_path, resume=True, max_steps=20)
    assert_same(weights(tmp_path), plain, 2e-5)


def test_hosts_that_start_from_other_weights_are_refused(data, tmp_path):
    for seed in (1, 2):
        ctrmill.fit(data.path, out=tmp_path / str(seed), set=SETTINGS, seed=seed, max_steps=0)
    first, second = (("--warm-start", tmp_path / name, "--seed", 0) for name in "12")
    for code, errors in hosts(data, tmp_path / "run", first=first, second=second):
        assert (code, "The hosts differ in their starting weights" in errors) == (2, True), errors


def test_an_exchange_that_does_not_cross_hosts_is_caught_before_anything_is_written(data, tmp_path):
    for code, errors in hosts(data, tmp_path / "run", "--shard-tables", nccl="nccl ring"):
        assert (code, "did not deliver each block once" in errors) == (1, True), errors
    assert not (tmp_path / "run").exists()


def test_a_name_that_stands_for_loopback_is_refused_if_a_peer_is_elsewhere(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", None)  # the peer's address is only looked at
    with pytest.raises(ctrmill.UsageError, match="cannot reach"), ports.joining(["127.0.0.1:0", "192.0.2.1:2222"], 0):
        pass


def test_a_host_waits_until_its_own_name_resolves(monkeypatch):
    """As in Kubernetes, where a pod may start before its name is known."""
    failures, resolve, listen = [socket.gaierror()] * 2, socket.getaddrinfo, socket.create_server

    def once_known(call):
        def late(*arguments, **options):
            if failures:
                raise failures.pop()
            return call(*arguments, **options)

        return late

    monkeypatch.setattr(socket, "getaddrinfo", once_known(resolve))
    monkeypatch.setattr(socket, "create_server", once_known(listen))
    with ports.joining(["127.0.0.1:0"], 0):
        assert not failures


def test_a_host_that_waits_for_its_peers_can_be_stopped(data, tmp_path):
    waiting = Trainer(data, tmp_path, SETTINGS, env={"TF_CONFIG": configs()[0]})
    while "Waiting for the hosts" not in waiting.errors:
        assert waiting.process.is_alive(), waiting.errors
        time.sleep(0.02)
    waiting.process.terminate()
    assert waiting.finish()[0] == 143


def test_a_lost_host_is_an_error_and_two_sharded_hosts_resume(data, plain, tmp_path):
    (code, errors), (lost, _) = hosts(data, tmp_path, "--shard-tables", when=("never", "after 7"))
    assert (code, lost) == (1, -9)
    assert "Lost contact with another host" in errors
    ended = hosts(data, tmp_path, "--shard-tables", "--resume")
    assert [code for code, _ in ended] == [0, 0], ended
    assert Run.open(tmp_path).record.last.sharded
    assert_same(weights(tmp_path), plain, 2e-5)


# `ctrmill fit`, which prints the parts that it opens, and where it listens, and its threads and memory every 100 steps.
MEASURED = """
import json, os, sys, grpc, psutil
from ctrmill.train.engine import runtime
runtime.start()
from ctrmill.formats.store.versions import Version
from ctrmill.jobs.cli import main
from ctrmill.train.engine.network import Network

read, step, process = Version.read, Network.step, psutil.Process()

def say(**values):
    os.write(1, f"{json.dumps(values)}\\n".encode())  # in one write, as several threads speak

def reading(version, part):
    say(part=part.path)
    return read(version, part)

def stepping(network, *rest):
    if network.now[0] % 100 == 99:
        say(threads=process.num_threads(), bytes=process.memory_info().rss)
    if network.now[0] == 1:
        listening = ["%s:%d" % each.laddr for each in process.net_connections() if each.status == "LISTEN"]
        with grpc.insecure_channel(listening[0]) as channel:  # a peer can still connect anew
            grpc.channel_ready_future(channel).result(60)
        say(listening=listening)
    return step(network, *rest)

Version.read, Network.step = reading, stepping
main(sys.argv[1:])
"""


def test_two_sharded_hosts_each_read_half_stay_flat_keep_to_their_address_and_match_one_host(tmp_path, monkeypatch):
    schema = replace(SCHEMA, weight=None)  # with weights, every host first samples some parts for the labels' rates
    train, valid = [rows(800, seed, schema) for seed in range(8)], [rows(300, seed, schema) for seed in (8, 9)]
    data = version(tmp_path / "store", train, valid, schema=schema)
    changes = RANDOM | {"batch_size": 16, "validate_every": 200, "log_every": 50, "optimizer": "sgd", "epochs": 1}
    settings = [word for key, value in changes.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    command = python(
        MEASURED, "fit", data.path, "--out", tmp_path / "two", "--model=deepfm", "--shard-tables", "--json"
    )
    workers = []
    for config in configs():
        with monkeypatch.context() as patch:
            patch.setenv("TF_CONFIG", config)
            workers.append(subprocess.Popen([*command, *settings, "--set", "compile=true"], stdout=subprocess.PIPE))
    lines = [[*map(json.loads, worker.communicate(timeout=400)[0].splitlines())] for worker in workers]
    for own, address in zip(lines, json.loads(config)["cluster"]["worker"], strict=True):
        assert {tuple(line["listening"]) for line in own if "listening" in line} == {(address,)}
    alone = ctrmill.fit(data.path, out=tmp_path / "one", model="deepfm", set=changes)
    opened = [{line["part"] for line in own if "part" in line} for own in lines]
    assert ([*map(len, opened)], opened[0] & opened[1]) == ([5, 5], set())
    for own in lines:
        threads, sizes = np.array([[line["threads"], line["bytes"]] for line in own if "threads" in line]).T
        assert threads[-1] <= threads[0] + 8
        assert sizes[-1] < sizes[-2] + 50e6
        assert own[-1]["valid"] == lines[0][-1]["valid"] == pytest.approx(alone.valid, abs=1e-4)
    assert_same(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-3)


@pytest.mark.parametrize("count", [1, 2])
def test_a_host_that_makes_no_progress_ends_its_process_only_in_a_cluster(count, monkeypatch):
    ended, host = threading.Event(), Hosts()
    monkeypatch.setattr(host, "count", count)
    monkeypatch.setattr("ctrmill.train.devices.hosts.SILENCE_SECONDS", 0.05)
    monkeypatch.setattr("os._exit", lambda code: ended.set())
    with host.watchdog():
        assert ended.wait(30 if count > 1 else 0.3) == (count > 1)
