"""`enrich` on generated events, spread evenly or with one huge user, beside the obvious query with window functions."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import SCRATCH, measure, print_table

FOLDER = SCRATCH / "enrich"
DAY = 86_400_000

SPEC = """
time = "time"
histories = [{name = "seen", by = ["user"], of = "item", max_items = 10}]
counts = [{name = "views", by = ["user"], over = "1d"}]
"""

# It does less than `enrich`: its history sees rows of the same instant, and its output has no order.
QUERY = f"""
select *,
    collect_list(item) over (partition by user order by time rows between 10 preceding and 1 preceding) as seen,
    count(*) over (partition by user order by time range between {DAY} preceding and 1 preceding) as views
from events
"""


def generate(rows: int, skewed: bool) -> Path:
    """A week of events in time order, 100 for each user. If `skewed`, every other one is moved to one user."""
    path, rng = FOLDER / f"events-{rows}-{'skewed' if skewed else 'even'}.parquet", np.random.default_rng(0)
    if not path.exists():
        users = rng.integers(0, rows // 100, rows) * (np.arange(rows) % 2 if skewed else 1)
        times = 1_700_000_000_000 + np.sort(rng.integers(0, 7 * DAY, rows))
        table = pa.table({"time": times, "user": users, "item": rng.integers(0, 100_000, rows)})
        pq.write_table(table, path, row_group_size=250_000)
    return path


def run_query(events: str, out: str) -> None:
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.memory": "3g",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    spark.read.parquet(events).createTempView("events")
    spark.sql(QUERY).write.parquet(out)


def timed(program: str, events: Path, rows: int, limit: int) -> tuple[str, str]:
    shutil.rmtree(out := FOLDER / "out", ignore_errors=True)
    commands = {
        "enrich": [sys.executable, "-m", "ctrmill.jobs.enrich", events, "--spec", FOLDER / "spec.toml", "--out", out],
        "query": ["timeout", limit, sys.executable, "-m", "benchmarks.enrich", "--query", events, out],
    }
    try:
        usage = measure(commands[program])
    except subprocess.CalledProcessError as failed:
        if failed.returncode != 124:
            raise
        return f"stopped after {limit} s", ""
    assert pq.ParquetDataset(out).read(["views"]).num_rows == rows
    return f"{usage.seconds:.0f} s", f"{usage.peak_bytes / 1e9:.1f} GB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--limit", type=int, default=120, help="seconds, after which the query is stopped")
    parser.add_argument("--cases", nargs="+", type=int, help="only these rows of the table, counted from 0")
    parser.add_argument("--query", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.query:
        sys.exit(run_query(*flags.query))
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "spec.toml").write_text(SPEC)
    cases = [("enrich", flags.rows // 10, False)]
    cases += [(program, flags.rows, skewed) for program in ("enrich", "query") for skewed in (False, True)]
    print_table(
        "A history of 10 items and a count over a day, by user, on generated events; start-up included",
        ("program", "events", "largest user", "time", "peak memory"),
        (
            (
                {"enrich": "`ctrmill enrich`", "query": "window functions"}[program],
                f"{rows:,}",
                "half of all" if skewed else "about 150",
                *timed(program, generate(rows, skewed), rows, flags.limit),
            )
            for program, rows, skewed in (cases[at] for at in flags.cases or range(len(cases)))
        ),
    )
