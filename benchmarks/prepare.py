"""`prepare` beside the usual Spark recipe and Polars; as the logs grow; and as a lineage grows. All data is generated.

Each program starts from nothing and does the `criteo` recipe: a random 80/10/10 split, ids for the train split's values
that reach the threshold, standardised signed logs of the numbers, a global shuffle, and Parquet. `prepare` also
digests the logs and its parts, and stores every value's count, which the peers are spared.
"""

import argparse
import os
import shutil
import sys
from contextlib import suppress
from subprocess import CalledProcessError

import pyarrow.dataset as ds

import ctrmill
from benchmarks.harness import SCRATCH, measure, print_table

FOLDER = SCRATCH / "prepare"
CTRMILL = sys.executable, "-c", "from ctrmill.jobs.cli import main; main()"
NUMBERS = [f"I{index}" for index in range(1, 14)]
CATEGORIES = [f"C{index}" for index in range(1, 27)]
SHARES = {"train": (0, 0.8), "valid": (0.8, 0.9), "test": (0.9, 1)}
THRESHOLD = 200


def with_spark(log: str, out: str) -> None:
    """The CSV reader, one count of exploded values, and a broadcast join for each field."""
    from pyspark.sql import SparkSession, Window
    from pyspark.sql import functions as sql

    settings = {
        "spark.driver.memory": "4g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": 16 * (os.cpu_count() or 1),
    }
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    schema = ", ".join(["label int", *(f"{n} long" for n in NUMBERS), *(f"{c} string" for c in CATEGORIES)])
    rows = spark.read.csv(log, schema, sep="\t", quote="").withColumn("draw", sql.rand(0))
    train = rows.where(sql.col("draw") < SHARES["train"][1])

    values = train.select(sql.posexplode(sql.array(*CATEGORIES)).alias("field", "value")).dropna()
    counts = values.groupBy("field", "value").count().where(sql.col("count") >= THRESHOLD)
    rank = sql.row_number().over(Window.orderBy("field", sql.desc("count"), "value"))
    vocabulary = counts.withColumn("id", rank + 2 * len(CATEGORIES) - 1).cache()
    vocabulary.write.parquet(f"{out}/vocabulary")

    filled = {name: sql.coalesce(name, sql.lit(0)) for name in NUMBERS}
    logs = {name: sql.signum(number) * sql.log1p(sql.abs(number)) for name, number in filled.items()}
    moments = train.select(*(sql.array(sql.avg(x), sql.stddev_pop(x)).alias(name) for name, x in logs.items())).first()
    dense = [((x - moments[name][0]) / moments[name][1]).cast("float").alias(name) for name, x in logs.items()]
    sparse = []
    for index, name in enumerate(CATEGORIES):
        ids = vocabulary.where(f"field = {index}").selectExpr(f"value as {name}", f"id as id{index}")
        rows = rows.join(sql.broadcast(ids), name, "left")
        reserved = sql.when(sql.isnull(name), 2 * index).otherwise(2 * index + 1)
        sparse.append(sql.coalesce(f"id{index}", reserved).cast("long").alias(name))

    # The draw is uniform, so it also gives the order, and spares the sampling pass of `orderBy(rand())`.
    split = sql.when(sql.col("draw") < 0.8, "train").when(sql.col("draw") < 0.9, "valid").otherwise("test")
    shuffled = rows.select("label", *dense, *sparse, "draw").repartition("draw").withColumn("split", split)
    shuffled.sortWithinPartitions("split", "draw").drop("draw").write.partitionBy("split").parquet(f"{out}/parts")
    spark.stop()


def with_polars(log: str, out: str) -> None:
    import polars as pl

    schema = {"label": pl.Int32, **dict.fromkeys(NUMBERS, pl.Int64), **dict.fromkeys(CATEGORIES, pl.String)}
    rows = pl.read_csv(log, separator="\t", has_header=False, schema=schema, quote_char=None)
    order = pl.int_range(len(rows), eager=True).shuffle(0)
    is_train = order.arg_sort() < SHARES["train"][1] * len(rows)
    columns, first = [pl.col("label")], 0
    for name in NUMBERS:
        number = pl.col(name).fill_null(0)
        logs = number.sign() * number.abs().log1p()
        fitted = logs.filter(is_train)
        columns.append(((logs - fitted.mean()) / fitted.std(0)).cast(pl.Float32))
    counts = pl.collect_all(
        rows.lazy()
        .select(pl.col(name).filter(is_train).drop_nulls())
        .group_by(name)
        .len()
        .filter(pl.col("len") >= THRESHOLD)
        .sort("len", name, descending=[True, False])
        for name in CATEGORIES
    )
    for name, kept in zip(CATEGORIES, counts, strict=True):
        ids = pl.int_range(first + 2, first + 2 + len(kept), eager=True)
        found = pl.col(name).replace_strict(kept[name], ids, default=first + 1, return_dtype=pl.Int64)
        columns.append(pl.when(pl.col(name).is_null()).then(first).otherwise(found).alias(name))
        first += 2 + len(kept)
    rows = rows.select(columns)
    os.makedirs(f"{out}/parts")
    for split, (low, high) in SHARES.items():
        chosen = order[round(low * len(rows)) : round(high * len(rows))]
        rows[chosen].write_parquet(f"{out}/parts/{split}.parquet", compression="snappy")


PEERS = {"usual Spark recipe": with_spark, "Polars in memory": with_polars}


def generate(rows: int) -> str:
    path = FOLDER / f"{rows}.tsv"
    if not path.exists():
        ctrmill.synth(rows=rows, out=path)
    return str(path)


def fresh() -> str:
    shutil.rmtree(FOLDER / "out", ignore_errors=True)
    return str(FOLDER / "out")


def ours(log: object, out: str, *flags: str):
    return measure([*CTRMILL, "prepare", log, "--out", out, "--format", "parquet", *flags])


def figures(rows: int, usage) -> tuple[str, ...]:
    return f"{usage.seconds:.1f}", f"{rows / usage.seconds:,.0f}", f"{usage.peak_bytes / 1e9:.1f}"


def beside_peers(rows: int) -> None:
    log = generate(rows)
    own = ours(log, fresh())
    table = [("ctrmill prepare", *figures(rows, own), "1.0")]
    for name in PEERS:
        out, row = fresh(), (name, "failed", "", "", "")
        with suppress(CalledProcessError):  # a peer may run out of memory
            usage = measure([sys.executable, "-m", "benchmarks.prepare", "--peer", name, log, out])
            assert ds.dataset(f"{out}/parts").count_rows() == rows
            row = name, *figures(rows, usage), f"{usage.seconds / own.seconds:.1f}"
        table.append(row)
    header = "program", "seconds", "rows/s", "peak GB", "time, to ours"
    print_table(f"{rows:,} rows to shuffled Parquet, start-up included", header, table)


def as_logs_grow(rows: int) -> None:
    table = [(f"{size:,}", *figures(size, ours(generate(size), fresh()))) for size in (rows // 4, rows, rows * 5 // 2)]
    print_table("prepare as the logs grow", ("rows", "seconds", "rows/s", "peak GB"), table)


def as_days_are_added(rows: int) -> None:
    rows, out = rows // 8, fresh()
    days = ctrmill.synth(rows=rows, days=10, out=f"{out}/days").files
    usages = [ours(day, f"{out}/store", *(["--parent", f"{out}/store"] if at else [])) for at, day in enumerate(days)]
    table = [(day, *figures(rows, usages[day - 1])) for day in (1, 2, 10)]
    print_table(f"prepare --parent, {rows:,} rows a day", ("day", "seconds", "rows/s", "peak GB"), table)


TABLES = {"peers": beside_peers, "scaling": as_logs_grow, "days": as_days_are_added}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16_000_000, help="scaling takes 1/4 to 5/2 of it, a day 1/8")
    parser.add_argument("--only", choices=TABLES, nargs="+", default=list(TABLES))
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        name, log, out = options.peer
        PEERS[name](log, out)
        return
    for name in options.only:
        TABLES[name](options.rows)
    fresh()


if __name__ == "__main__":
    main()
