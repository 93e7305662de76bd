"""Two hosts on loopback, with sharded tables and batch normalisation: their threads, memory and reading over a run."""

import argparse
import json
import os
import socket
import subprocess
import sys

import psutil

from benchmarks.harness import print_table
from benchmarks.steps import PART_ROWS, PARTS, WARM_UP, Case, build_loop, dataset
from ctrmill.train.engine import runtime

SETTINGS = {"embedding_dim": 8, "hidden_units": [32] * 3, "batch_norm": True, "compile": True, "epochs": 1}
IDS = 117_581


def host(steps: int) -> None:
    """One epoch in `steps` steps. Prints a line of JSON with samples of the process."""
    runtime.start()
    from ctrmill.formats.store.versions import Version

    samples, opened, read = [], [], Version.read
    Version.read = lambda version, part: opened.append(part.bytes) or read(version, part)
    settings = SETTINGS | {"batch_size": PARTS * PART_ROWS // steps}
    loop = build_loop(Case(IDS, steps - WARM_UP, settings, towers=2, shard=True))

    def sample(_) -> None:
        if loop.state.step % (steps // 4) == 0:
            process = psutil.Process()
            samples.append((loop.state.step, process.num_threads(), process.memory_info().rss, sum(opened)))

    loop.after_step = sample
    with loop.network.towers.failures():
        loop.run()
        loop.network.towers.hosts.meet()
    print(json.dumps(samples))


def main(steps: int) -> None:
    whole = sum(part.bytes for part in dataset(IDS).parts)
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
    command, workers = [sys.executable, "-m", "benchmarks.hosts", "--host", "--steps", str(steps)], []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}, stdout=subprocess.PIPE))
    rows = [
        (index, f"{step:,}", threads, f"{size / 1e6:,.0f}", f"{opened / whole:.0%}")
        for index, worker in enumerate(workers)
        for step, threads, size, opened in json.loads(worker.communicate()[0])
    ]
    print_table("Two hosts, one epoch", ("host", "step", "threads", "memory, MB", "bytes opened, of all"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--host", action="store_true", help="be the host that TF_CONFIG names")
    flags = parser.parse_args()
    (host if flags.host else main)(flags.steps)
