"""A first day of random events with its state, the day after as a stream, and a real Redis on loopback."""

import subprocess
import time
from contextlib import contextmanager
from itertools import groupby

import redis
import tomli_w

import ctrmill
from tests.support import events
from tests.support.events import SPEC, START, save, written

LABELS = "click", "gain"


class Days:
    """The logs of `events.draw` in a folder, with a spec. Each table has its rows in the order of their times."""

    def __init__(self, folder, seed=0, rows=120, seconds=60, spec=SPEC):
        self.folder, self.tables, self.runs = folder, events.draw(seed, rows, seconds), 0
        self.spec, self.state, self.done = folder / "spec.toml", folder / "state", START
        for name in ("events", "clicks"):
            self.tables[name].sort(key=lambda row: row["time"])
        for row in self.tables["events"]:
            row |= {"place": int(row["id"]) % 5, "taste": f"0.5 {int(row['id']) % 3}"}
        for name in ("items", "prices"):
            save(folder, name, self.tables[name])
        (folder / "clicks").mkdir()
        joins = [join | {"logs": f"{join['logs']}.csv"} for join in spec["joins"]]
        self.spec.write_text(tomli_w.dumps(spec | {"joins": joins}))

    def between(self, name, start, stop):
        return [row for row in self.tables[name] if start <= row["time"] < stop]

    def night(self, until):
        """Let `enrich` take the state on to this time."""
        header = ["time", "user", "item"]
        save(self.folder / "clicks", f"day-{until}", self.between("clicks", self.done, until), header)
        day, self.done = save(self.folder, f"day-{until}", self.between("events", self.done, until)), until
        ctrmill.enrich(day, spec=self.spec, state=self.state, out=self.folder / f"night-{until}")

    def enriched(self):
        """The folder of one run of `enrich` over all the logs."""
        self.runs += 1
        logs, clicks = (save(self.folder, f"all-{name}", self.tables[name]) for name in ("events", "clicks"))
        flags = {"tables": {"clicks": clicks}, "until": "2024-01-01", "out": self.folder / f"whole-{self.runs}"}
        return ctrmill.enrich(logs, spec=self.spec, **flags).path

    def expected(self):
        return {row["id"]: row for row in written(self.enriched())}

    def instants(self, start, stop=2 * START):
        """The events and the clicks of each instant, in order."""
        rows = sorted((*self.between("events", start, stop), *self.between("clicks", start, stop)), key=_time)
        for own in (list(group) for _, group in groupby(rows, _time)):
            yield [row for row in own if "id" in row], [row for row in own if "id" not in row]


def _time(row):
    return row["time"]


def same(served, row):
    """Assert that the features are a row's of `enrich`. Only a sum with a half-life may differ, in its last bits."""
    assert set(row) - set(served) <= {"id", "time", "user", "item", "place", "taste", *LABELS}
    assert abs(served.get("heat", 0) - row.get("heat", 0)) < 1e-12
    assert served | {"heat": 0} == {name: row[name] for name in served} | {"heat": 0}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@contextmanager
def real_redis(folder, port):
    """`make test` installs it. It keeps its data in `folder`, and is killed at the end."""
    flags = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--appendonly", "yes", "--save", ""]
    with subprocess.Popen(["redis-server", *map(str, flags)], stdout=subprocess.DEVNULL) as server:

        def answers():
            try:
                return redis.Redis("127.0.0.1", port, retry=None).ping()
            except redis.RedisError:
                assert server.poll() is None

        try:
            wait_for(answers)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()
