"""A small generated log that has every kind of field, and the recipe that reads it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

RECIPE = """
labels = ["click", "conversion"]
min_count = 5
first_id = 1
numbers = [
    {fields = ["price"]},
    {fields = ["user age"], transform = "min-max", clamp = true, default = 30, fit_max = [60]},
    {fields = ["time", "latitude"], transform = "standard"},
    {fields = ["change"], transform = "none"},
    {fields = ["visits"], transform = "log-squared"},
    {fields = ["views"], transform = "log-squared", hash_buckets = 11, default = 7},
    {fields = ["rating", "blank"], transform = "quantiles", quantiles = 8},
]
categories = [
    {fields = ["item", "Item"]},
    {fields = ["Größe"], default = "M"},
    {fields = ["session"], hash_buckets = 50},
]
lists = [{fields = ["tags"], max_items = 2}, {fields = ["words"], separator = "; ", hash_buckets = 20}]
crosses = [{fields = ["item", "Item"], name = "pair"}, {fields = ["visits", "Größe"], hash_buckets = 30}]
"""
SMALL = {
    "embedding_dim": 4,
    "hidden_units": [8],
    "learning_rate": 0.02,
    "batch_size": 128,
    "epochs": 2,
    "tensorboard": False,
}


def table(count, seed=0, items=20):
    """Odd items and low prices draw clicks."""
    random = np.random.default_rng(seed)

    def pick(*values):
        return [values[place] for place in random.integers(len(values), size=count)]

    def gaps(values):
        return pa.array(values, mask=random.random(count) < 0.1)

    item, price = random.integers(items, size=count), random.lognormal(2, 1, count).round(2)
    click = random.random(count) < 1 / (1 + np.exp(np.log(price) - 2 * (item % 2)))
    return pa.table(
        {
            "id": [f"{row:05d}" for row in range(count)],
            "click": click.astype(int),
            "conversion": (click & (random.random(count) < 0.4)).astype(int),
            "price": gaps(price),
            "user age": gaps(random.integers(15, 90, count)),
            "time": random.integers(1_700_000_000, 1_700_086_400, count),
            "latitude": random.normal(40.7, 0.01, count).round(4),
            "change": random.normal(0, 1, count).round(2),
            "visits": gaps(random.integers(-3, 40, count)),
            "views": gaps(random.integers(0, 5000, count)),
            "rating": gaps(random.integers(0, 10, count) / 10),
            "blank": pa.nulls(count, pa.float64()),
            "item": gaps([f"i{value}" for value in item]),
            "Item": pick("a|b", "a\\", "价格", "", " b "),
            "Größe": pick("S", "M", "", "groß"),
            "session": [f"é{value:x}" * (1 + value % 90) for value in random.integers(1 << 30, size=count)],
            "tags": pick("", "x", "x|y", "y||z|x", " z |ü"),
            "words": pick("", "red; blue", "green", "a;b; ; c"),
        }
    )


def write(path, rows):
    (pq.write_table if path.suffix == ".parquet" else csv.write_csv)(rows, path)
    return path


def changed(rows, **columns):
    for name, values in columns.items():
        rows = rows.set_column(rows.column_names.index(name), name, pa.array(values))
    return rows


def scores(path, column="score"):
    return (pq.read_table if path.suffix == ".parquet" else csv.read_csv)(path)[column].to_numpy()
