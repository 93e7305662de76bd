"""The `criteo` recipe in other tools: python -m benchmarks.prepare_peers NAME LOG OUT

Each makes a random 80/10/10 split, ids for the train split's values that reach the threshold, standardised signed logs
of the numbers, and a global shuffle. It writes Parquet in OUT/parts.
"""

import os
import sys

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


def with_polars_streaming(log: str, out: str) -> None:
    """Lazy queries on the streaming engine: one pass for the counts and moments, and one for 26 joins and a sort."""
    import polars as pl

    schema = {"label": pl.Int32, **dict.fromkeys(NUMBERS, pl.Int64), **dict.fromkeys(CATEGORIES, pl.String)}
    rows = pl.scan_csv(log, separator="\t", has_header=False, schema=schema, quote_char=None, row_index_name="draw")
    rows = rows.with_columns(pl.col("draw").hash(0) / 2.0**64)
    train = rows.filter(pl.col("draw") < SHARES["train"][1])
    logs = {name: pl.col(name).fill_null(0).sign() * pl.col(name).fill_null(0).abs().log1p() for name in NUMBERS}
    counts = [train.group_by(name).len().drop_nulls().filter(pl.col("len") >= THRESHOLD) for name in CATEGORIES]
    fits = [train.select(mean=x.mean(), spread=x.std(0)) for x in logs.values()]
    found = pl.collect_all([*counts, *fits], engine="streaming")
    columns, first = [pl.col("label")], 0
    for x, fit in zip(logs.values(), found[len(counts) :], strict=True):
        columns.append(((x - fit["mean"][0]) / fit["spread"][0]).cast(pl.Float32))
    for name, kept in zip(CATEGORIES, found, strict=False):
        ids = kept.sort("len", name, descending=[True, False]).with_row_index(f"id{name}", first + 2).drop("len")
        rows = rows.join(ids.lazy(), name, "left")
        reserved = pl.when(pl.col(name).is_null()).then(first).otherwise(first + 1)
        columns.append(pl.coalesce(f"id{name}", reserved).cast(pl.Int32).alias(name))
        first += 2 + len(kept)
    shuffled = rows.select(*columns, "draw").sort("draw").drop("draw")
    shuffled.sink_parquet(f"{out}/parts/all.parquet", compression="snappy", mkdir=True, engine="streaming")


def with_duckdb(log: str, out: str) -> None:
    """One parse into a table, a count for each field, 26 joins and a sort."""
    import duckdb

    os.makedirs(f"{out}/parts")
    settings = {"memory_limit": "8GB", "temp_directory": f"{out}/spill", "preserve_insertion_order": False}
    db = duckdb.connect(config=settings)
    db.sql("SET enable_progress_bar = false")
    types = {"label": "INT"} | dict.fromkeys(NUMBERS, "BIGINT") | dict.fromkeys(CATEGORIES, "VARCHAR")
    options = f"delim='\t', header=false, quote='', auto_detect=false, columns={types}"
    db.sql(f"CREATE TABLE logs AS SELECT *, random() AS draw FROM read_csv('{log}', {options})")
    train = f"logs WHERE draw < {SHARES['train'][1]}"
    logs = {name: f"sign(coalesce({name}, 0)) * ln(1 + abs(coalesce({name}, 0)))" for name in NUMBERS}
    (fits,) = db.sql(
        f"SELECT {', '.join(f'[avg({x}), stddev_pop({x})]' for x in logs.values())} FROM {train}"
    ).fetchall()
    columns = [
        f"(({x} - {mean}) / {spread})::FLOAT AS {name}"
        for (name, x), (mean, spread) in zip(logs.items(), fits, strict=True)
    ]
    joins, first = [], 0
    for name in CATEGORIES:
        rank = f"{first + 1} + row_number() OVER (ORDER BY count(*) DESC, {name})"
        db.sql(
            f"CREATE TABLE ids{name} AS SELECT {name} AS value, {rank} AS id FROM {train} AND {name} IS NOT NULL "
            f"GROUP BY {name} HAVING count(*) >= {THRESHOLD}"
        )
        reserved = f"CASE WHEN {name} IS NULL THEN {first} ELSE {first + 1} END"
        columns.append(f"coalesce(ids{name}.id, {reserved})::INT AS {name}")
        joins.append(f"LEFT JOIN ids{name} ON {name} = ids{name}.value")
        first += 2 + db.sql(f"SELECT count(*) FROM ids{name}").fetchall()[0][0]
    query = f"SELECT label, {', '.join(columns)} FROM logs {' '.join(joins)} ORDER BY draw"
    db.sql(f"COPY ({query}) TO '{out}/parts/all.parquet'")


PEERS = {
    "DuckDB": with_duckdb,
    "Polars, streaming": with_polars_streaming,
    "Polars, in memory": with_polars,
    "usual Spark recipe": with_spark,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
