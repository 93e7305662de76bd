"""`prepare` beside DuckDB and Polars; on Spark beside the usual recipe; as logs grow; and as a lineage grows.

All data is generated. Each program starts from nothing and does the `criteo` recipe (see `prepare_peers`).
"""

import argparse
import gzip
import shutil
import sys
import tempfile
from contextlib import suppress
from subprocess import CalledProcessError

import pyarrow.dataset as ds

import ctrmill
from benchmarks.harness import SCRATCH, measure, print_table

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


def as_logs_grow(rows: int) -> None:
    with tempfile.TemporaryDirectory() as empty:
        first = ours(generate(10_000), fresh(), launcher=("env", f"NUMBA_CACHE_DIR={empty}"))
    table = [("10,000, compiling the kernels", *figures(10_000, first))]
    table += [(f"{size:,}", *figures(size, ours(generate(size), fresh()))) for size in (10_000, rows // 4)]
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


TABLES = {"peers": on_one_machine, "spark": on_spark, "scaling": as_logs_grow, "days": as_days_are_added}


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
