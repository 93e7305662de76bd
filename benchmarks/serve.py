"""`ctrmill serve` under wrk's load, on loopback and on the same cores. The data is generated."""

import argparse
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import ctrmill
from benchmarks.harness import SCRATCH, print_table
from benchmarks.serving import CANDIDATES, HISTORY, ITEMS, milliseconds

REGULARS = 10_000  # the users whose histories are full. Only they are ranked for
SPEC = f"""
time = "time"
joins = [{{logs = "items.parquet", on = ["item"]}}]
outcomes = [{{name = "click", logs = "clicks.parquet", on = ["request"], within = "30m"}}]
histories = [{{name = "history", by = ["user"], of = "item", max_items = {HISTORY}}}]
counts = [
    {{name = "user_views", by = ["user"]}},
    {{name = "item_views", by = ["item"], over = "7d"}},
    {{name = "item_clicks", by = ["item"], over = "7d", sum = "click"}},
]
columns = {{item_rate = "(item_clicks + 1) / (item_views + 5)"}}
"""
RECIPE = {
    "labels": ["click"],
    "min_count": 1,
    "numbers": [{"fields": ["price", "user_views", "item_views", "item_rate"]}],
    "categories": [{"fields": ["user", "device", "item", "brand", "shop"]}],
    "lists": [{"fields": ["history"], "shares": "item"}],
}


def build(folder: Path, users: int) -> None:
    """Three days of events up to now, their state, and an export. They are kept for the next run."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    user = random.permutation(np.r_[np.tile(np.arange(users), 3), np.tile(np.arange(REGULARS), HISTORY)])
    rows, times = len(user), np.sort(int(time.time()) - random.integers(60, 3 * 86_400, len(user)))
    item = (ITEMS * random.random(rows) ** 3).astype(int)
    texts = {"request": np.arange(rows), "user": user, "item": item, "device": user % 3}
    events = pa.table({name: pa.array(own).cast(pa.string()) for name, own in texts.items()} | {"time": times})
    items = {"item": np.arange(ITEMS).astype(str), "price": random.lognormal(size=ITEMS)}
    items |= {name: random.integers(100, size=ITEMS).astype(str) for name in ("brand", "shop")}
    clicks = events.select(["request", "time"]).filter(random.random(rows) < 0.1)
    for name, table in (("events", events), ("items", pa.table(items)), ("clicks", clicks)):
        pq.write_table(table, folder / f"{name}.parquet")
    (folder / "spec.toml").write_text(SPEC)
    done = ctrmill.enrich(
        folder / "events.parquet", spec=folder / "spec.toml", state=folder / "state", out=folder / "logs"
    )
    data = ctrmill.prepare(done.files[-1], recipe=RECIPE, out=folder / "data").path
    ctrmill.export(ctrmill.fit(data, out=folder / "run", model="deepfm", max_steps=2).path, out=folder / "built")


class Server:
    def __init__(self, folder: Path, users: int) -> None:
        self.folder, self.users, self.exports, self.loads = folder, users, 0, 0
        for name in ("exports", "state.live"):
            shutil.rmtree(folder / name, ignore_errors=True)
        self.publish()
        flags = [folder / "exports", "--spec", folder / "spec.toml", "--state", folder / "state", "--port", 0]
        command, start = [Path(sys.executable).with_name("ctrmill"), "serve", *flags], time.perf_counter()
        with open(folder / "stderr", "w") as log:
            self.process = psutil.Popen(list(map(str, command)), stderr=log, stdout=log)
        while not (found := re.search(r"http://127.0.0.1:\d+", self.log)):
            assert self.process.poll() is None, self.log
            time.sleep(0.1)
        self.url, self.start_seconds = found[0], time.perf_counter() - start

    @property
    def log(self) -> str:
        return (self.folder / "stderr").read_text()

    def publish(self) -> None:
        self.exports += 1
        shutil.copytree(self.folder / "built/1", self.folder / "exports/.new").rename(
            self.folder / f"exports/{self.exports}"
        )

    def call(self, path: str, body: object = None) -> str:
        with urllib.request.urlopen(self.url + path, body and json.dumps(body).encode()) as answer:
            return answer.read().decode()

    def accepted(self) -> float:
        return float(next(iter(re.findall(r'events_total{result="accepted"} (\S+)', self.call("/metrics"))), 0))

    def megabytes(self) -> tuple[int, int]:
        """Of the server and its export's process: what is their own, and the pages of files that they have mapped."""
        found = [each.memory_info() for each in (self.process, *self.process.children())]
        return sum(each.rss - each.shared for each in found) // 10**6, sum(each.shared for each in found) // 10**6

    @contextmanager
    def load(self, path: str, connections: int = 1, pause_ms: int = 0) -> Iterator[dict[str, float]]:
        """Run wrk during the block. Its figures are in the dict afterwards."""
        self.loads += 1
        words = ["wrk", "-t1", f"-c{connections}", "-d1h", "--timeout", "10s", "-s", Path(__file__).with_suffix(".lua")]
        words += [self.url + path, "--", self.loads, pause_ms, self.users, REGULARS, ITEMS, CANDIDATES]
        with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True) as wrk:
            try:
                yield (figures := {})
            finally:
                wrk.send_signal(signal.SIGINT)
            figures |= json.loads(wrk.communicate()[0].splitlines()[-1])


def bare(server: Server, calls: int) -> np.ndarray:
    """The milliseconds of calls to the export in this process, with the values of 50 requests like wrk's in turn."""
    model, random, requests = tf.saved_model.load(str(server.folder / "built/1")), np.random.default_rng(0), []
    signature = model.signatures["serving_default"]
    for user in range(50):
        items = [{"item": str(int(ITEMS * share**3))} for share in random.random(CANDIDATES)]
        body = {"context": {"user": str(user), "device": "1"}, "items": items, "features": True}
        rows = [each["features"] for each in json.loads(server.call("/rank", body))["items"]]
        assert len(rows[0]["history"]) == HISTORY
        shared = [rows[0] | {"history": "|".join(rows[0]["history"])}]
        requests.append({})
        for name, spec in signature.structured_input_signature[1].items():
            own = shared if name in ("user", "device", "user_views", "history") else rows
            requests[-1][name] = tf.constant([row[name] for row in own], spec.dtype)
    return milliseconds(signature, requests, max(calls // 50, 1)).ravel()


def latency(server: Server, seconds: float) -> None:
    first, found = bare(server, int(50 * seconds)), {}
    with server.load("/rank") as found["`/rank`"]:
        time.sleep(seconds)
    with server.load("/rank") as found["while a new export loads"]:
        server.publish()
        while f"Serving export {server.exports}." not in server.log:
            time.sleep(0.1)
        time.sleep(0.5)
    with server.load("/rank") as found["while the state and side tables load"]:
        (server.folder / "items.parquet").touch()
        while "Took up" not in server.log:
            time.sleep(0.1)
    median, p99 = np.percentile(calls := np.r_[first, bare(server, int(50 * seconds))], [50, 99])
    found = {"the bare export": {"requests": len(calls), "errors": 0, "p50": median, "p99": p99}} | found
    table = [
        (
            name,
            f"{own['requests']:,}",
            own["errors"],
            *(f"{each:.2f}" for each in (own["p50"], own["p99"], own["p50"] / median, own["p99"] / own["p50"])),
        )
        for name, own in found.items()
    ]
    title = f"{CANDIDATES} items for one of {server.users:,} users, one request at a time, in ms"
    print_table(title, ("work", "requests", "errors", "p50", "p99", "p50 / the export's", "p99 / p50"), table)


def events(server: Server, seconds: float) -> None:
    before, start = server.accepted(), time.perf_counter()
    with server.load("/events", 2) as found:
        time.sleep(seconds)
    rate = (server.accepted() - before) / (time.perf_counter() - start)
    row = (f"{rate:,.0f}", found["errors"], f"{found['p50']:.1f}", f"{found['p99']:.1f}")
    print_table(
        f"`/events` in batches of 100, on 2 connections for {seconds:g} s",
        ("rows a second", "errors", "p50, ms", "p99, ms"),
        [row],
    )


def mixed(server: Server, seconds: float) -> None:
    before, memory = server.accepted(), [server.megabytes()]
    with server.load("/rank", 1, 10) as ranks, server.load("/events", 1, 10) as posts:
        for tenth in range(10):
            if tenth == 4:
                server.publish()
            time.sleep(seconds / 10)
            memory.append(server.megabytes())
    loads = {"`/rank`": ranks, f"`/events`: {server.accepted() - before:,.0f} rows": posts}
    table = [
        (name, f"{own['requests']:,}", own["errors"], f"{own['p50']:.1f}", f"{own['p99']:.1f}")
        for name, own in loads.items()
    ]
    print_table(
        f"Both at once for {seconds:g} s, with one new export",
        ("route", "requests", "errors", "p50, ms", "p99, ms"),
        table,
    )
    header = ("after, s", *(f"{seconds * tenth / 10:g}" for tenth in range(11)))
    rows = [(name, *own) for name, own in zip(("own", "mapped files"), zip(*memory, strict=True), strict=True)]
    print_table(f"The server's memory meanwhile, in MB. It had started in {server.start_seconds:.0f} s", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=20, help="of /rank alone, and of /events alone")
    parser.add_argument("--mixed-seconds", type=float, default=600)
    flags = parser.parse_args()
    if not ((folder := SCRATCH / f"serve-{flags.users}") / "built/1").exists():
        build(folder, flags.users)
    server = Server(folder, flags.users)
    try:
        latency(server, flags.seconds)
        events(server, flags.seconds)
        mixed(server, flags.mixed_seconds)
        assert "warning" not in server.log, server.log
    finally:
        server.process.terminate()
        server.process.wait()
