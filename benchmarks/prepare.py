"""`prepare` beside DuckDB and Polars; on Spark beside the usual recipe; as logs grow; and as a lineage grows.

All data is generated. Each program starts from nothing and does the `criteo` recipe (see `prepare_peers`).
"""

import argparse
import gzip
import json
import shutil
import sys
from contextlib import suppress
from subprocess import CalledProcessError

import pyarrow.dataset as ds

import ctrmill
from benchmarks.harness import SCRATCH, measure, print_table
from ctrmill.formats.core.compute import machine

FOLDER = SCRATCH / "prepare"
CTRMILL = sys.executable, "-c", "from ctrmill.jobs.cli import main; main()"
KAGGLE_ROWS = 45_840_617
COLUMNS = "seconds", "rows/s", "peak GB"


def generate(rows: int) -> str:
    """A log of so many rows. It is read once, so that no program finds the page cache warmer than another does."""
    path = FOLDER / f"{rows}.tsv"
    if not path.exists():
        ctrmill.synth(rows=rows, out=path)
    with open(path, "rb") as log:
        while log.read(1 << 24):
            pass
    return str(path)


def fresh() -> str:
    shutil.rmtree(FOLDER / "out", ignore_errors=True)
    return str(FOLDER / "out")


def ours(log: object, out: str, *flags: str, launcher: tuple[str, ...] = ()):
    return measure([*launcher, *CTRMILL, "prepare", log, "--out", out, "--format", "parquet", *flags])


def figures(rows: int, usage) -> tuple[str, ...]:
    return f"{usage.seconds:.1f}", f"{rows / usage.seconds:,.0f}", f"{usage.peak_bytes / 1e9:.1f}"


def compare(rows: int, flags: tuple[str, ...], peers: tuple[str, ...]) -> None:
    own = ours(generate(rows), fresh(), *flags)
    table = [(" ".join(("ctrmill prepare", *flags)), *figures(rows, own), "1.0")]
    for name in peers:
        out, row = fresh(), (name, "failed", "", "", "")
        with suppress(CalledProcessError):  # a peer may run out of memory
            usage = measure([sys.executable, "-m", "benchmarks.prepare_peers", name, generate(rows), out])
            assert ds.dataset(f"{out}/parts").count_rows() == rows
            row = name, *figures(rows, usage), f"{usage.seconds / own.seconds:.1f}"
        table.append(row)
    print_table(f"{rows:,} rows to shuffled Parquet, start-up included", ("program", *COLUMNS, "time, to ours"), table)


def on_one_machine(rows: int) -> None:
    compare(rows, (), ("DuckDB", "Polars, streaming", "Polars, in memory"))


def on_spark(rows: int) -> None:
    compare(rows, ("--master", "local[*]"), ("usual Spark recipe",))


# `ctrmill`, with a number of cores above which it takes processes. It prints its own CPU seconds, and its workers'.
COUNTING = """
import atexit, os, sys
from ctrmill.etl.engines import local
from ctrmill.jobs.cli import main
local.MAX_THREADS, local.MANY_TASKS = int(sys.argv.pop(1)), 1
atexit.register(lambda: print([sum(os.times()[:2]), sum(os.times()[2:4])]))
main()
"""


def as_cores_are_added(rows: int) -> None:
    """With processes, the serial work is the job's own process, and a worker's start, which each core pays alike."""

    def run(log: str, cores: int, most_threads: int):
        program = "taskset", "-c", f"0-{cores - 1}", sys.executable, "-c", COUNTING, most_threads
        usage = measure([*program, "prepare", log, "--out", fresh(), "--format", "parquet"])
        return usage, *json.loads(usage.output.splitlines()[-1])

    cores = machine.available_cores()
    threads = [run(generate(rows), count, count)[0] for count in (1, cores)]
    processes, own, workers = run(generate(rows), cores, 0)
    _, own_start, workers_start = run(generate(10_000), 1, 0)
    names = "1 thread", f"{cores} threads", f"{cores} processes"
    table = [(name, *figures(rows, each)) for name, each in zip(names, (*threads, processes), strict=True)]
    print_table(f"prepare of {rows:,} rows by its cores", ("tasks run on", *COLUMNS), table)
    tasks = workers - cores * workers_start
    total = own + workers_start + tasks
    work = {
        "starting the job": own_start,
        "starting a worker": workers_start,
        "the rest of the job's process": own - own_start,
    }
    table = [(name, f"{seconds:.2f}", f"{seconds / total:.1%}") for name, seconds in (work | {"tasks": tasks}).items()]
    print_table("Its work with processes. All but the tasks is serial", ("work", "CPU seconds", "share"), table)


def as_logs_grow(rows: int) -> None:
    table = [(f"{rows // 4:,}", *figures(rows // 4, ours(generate(rows // 4), fresh())))]
    with open(generate(rows // 4), "rb") as log, gzip.open(FOLDER / "log.gz", "wb", 1) as packed:
        shutil.copyfileobj(log, packed)
    table += [(f"{rows // 4:,}, as one gzip file", *figures(rows // 4, ours(FOLDER / "log.gz", fresh())))]
    table += [(f"{KAGGLE_ROWS:,}", *figures(KAGGLE_ROWS, ours(generate(KAGGLE_ROWS), fresh())))]
    print_table("prepare as the logs grow", ("rows", *COLUMNS), table)


def as_days_are_added(rows: int) -> None:
    rows, out = rows // 8, fresh()
    days = ctrmill.synth(rows=rows, days=10, out=f"{out}/days").files
    usages = [ours(day, f"{out}/store", *(["--parent", f"{out}/store"] if at else [])) for at, day in enumerate(days)]
    table = [(day, *figures(rows, usages[day - 1])) for day in (1, 2, 10)]
    print_table(f"prepare --parent, {rows:,} rows a day", ("day", *COLUMNS), table)


TABLES = {
    "peers": on_one_machine,
    "cores": as_cores_are_added,
    "spark": on_spark,
    "scaling": as_logs_grow,
    "days": as_days_are_added,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16_000_000, help="scaling takes 1/4 of it, and a day 1/8")
    parser.add_argument("--only", choices=TABLES, nargs="+", default=list(TABLES))
    options = parser.parse_args()
    ours(generate(10_000), fresh())  # so that the kernels are compiled
    for name in options.only:
        TABLES[name](options.rows)
    fresh()


if __name__ == "__main__":
    main()
