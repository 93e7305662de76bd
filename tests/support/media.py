"""A generated log with every later kind of field: times, a shared history, a vector, ids, a target and two labels."""

import csv
import random
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq

RECIPE = r"""
labels = ["click", "pay"]
targets = ["watch"]
optional = ["pay", "watch"]
label_values = {click = ["f", "t"]}
missing = ['\N']
time = "when"
min_count = 3
times = [{fields = ["when"], zone = "Europe/Paris"}]
vectors = [{fields = ["title"]}]
categories = [{fields = ["item"]}, {fields = ["slot"], ids = 6}]
lists = [{fields = ["history"], shares = "item", separator = ",", brackets = true}]
"""


def rows(count, seed=0):
    dice = random.Random(seed)

    def maybe(value):
        return value if dice.random() > 0.1 else None

    def item():
        return f"i{int(dice.paretovariate(0.4))}"

    def row():
        title = [round(dice.gauss(0, 1), 4) for _ in range(4)]
        return {
            "click": "ft"[title[0] + dice.gauss(0, 0.5) > 0],
            "pay": maybe(dice.randrange(2)),
            "watch": maybe(round(30 + 10 * title[1] + dice.gauss(0, 1), 2)),
            "when": maybe(datetime(2024, 3, 28, tzinfo=UTC) + timedelta(minutes=dice.randrange(10_000))),
            "title": maybe(title),
            "item": maybe(item()),
            "slot": maybe(dice.randrange(6)),
            "history": [item() for _ in range(dice.randrange(4))],
        }

    return [row() for _ in range(count)]


def save(path, content):
    """As Parquet, or as CSV with Python's spelling of lists and Hive's of a missing value."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
        return path
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(content[0])
        writer.writerows([r"\N" if value is None else value for value in row.values()] for row in content)
    return path
