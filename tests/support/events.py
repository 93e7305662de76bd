"""Random events with ties, missing keys and late clicks, and what `enrich` must make of them, found by brute force."""

import random
from contextlib import contextmanager
from fractions import Fraction
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrmill.etl.enrich import blocks, datatypes, job, lookups
from ctrmill.etl.enrich.columns import ColumnSet, EventColumn
from ctrmill.etl.enrich.expressions.formula import Formula
from ctrmill.formats.features.times import TimeFormat

START, WITHIN = 1_700_000_000, 6

SPEC = {
    "time": "time",
    "joins": [
        {"logs": "items", "on": ["item"]},
        {"logs": "prices", "on": ["item"], "time": "changed"},
    ],
    "outcomes": [{"name": "click", "logs": "clicks", "on": ["user", "item"], "time": "time", "within": f"{WITHIN}s"}],
    "histories": [
        {"name": "seen", "by": ["user"], "of": "item", "max_items": 3},
        {"name": "dear_seen", "by": ["user"], "of": "shelf", "max_items": 2, "where": "price > 4"},
        {"name": "clicked", "by": ["user"], "of": "item", "max_items": 3, "where": "click = 1"},
        {"name": "gains", "by": ["user"], "of": "gain", "max_items": 4},
        {"name": "hit", "by": ["user"], "of": ["item", "shelf"], "ages": True, "max_items": 2, "where": "click"},
    ],
    "counts": [
        {"name": "views", "by": ["user"]},
        {"name": "recent", "by": ["user"], "over": "5s"},
        {"name": "clicks", "by": ["user"], "over": "4s", "sum": "click"},
        {"name": "skips", "by": ["user"], "over": "9s", "where": "click = 0"},
        {"name": "spent", "by": ["shelf", "user"], "over": "20s", "sum": "price"},
        {"name": "usual", "by": ["user"], "over": "7s", "mean": "price"},
        {"name": "least", "by": ["user"], "min": "price"},
        {"name": "best", "by": ["user"], "over": "8s", "max": "gain"},
        {"name": "last_gain", "by": ["user"], "over": "8s", "last": "gain"},
        {"name": "idle", "by": ["user"], "since_last": True, "where": "click = 1"},
        {"name": "heat", "by": ["user"], "sum": "click", "half_life": "10s"},
        {"name": "regulars", "by": [], "over": "3s", "where": "views > 5"},
    ],
    "columns": {"gain": "click * price", "rate": "clicks / recent"},
}


def draw(seed, rows=400, seconds=90):
    """Tables as lists of rows, out of order. One user has half of the events, and a tenth are at one instant."""
    rng = random.Random(seed)
    items = ["007", "7", *(f"i{n}" for n in range(6))]

    def event():
        return {
            "time": START + (seconds // 3 if rng.random() < 0.1 else rng.randrange(seconds)),
            "user": rng.choice(["big"] * 8 + [None, None, "a", "b", "c", "d", "e", "f"]),
            "item": rng.choice([*items, None]),
        }

    changes = rng.sample([(item, START + at) for item in items for at in range(-5, seconds, 3)], min(60, seconds))
    return {
        "events": [{"id": str(number), **event()} for number in range(rows)],
        "clicks": [event() for _ in range(rows // 3)],
        "items": [{"item": item, "shelf": rng.choice(["top", "low", None])} for item in items[1:]],
        "prices": [
            {"item": item, "changed": at, "price": rng.choice(["0.1", "4.5", "4", "-3", "1000000.07", None])}
            for item, at in changes
        ],
    }


def save(folder, name, rows, header=None):
    lines = [
        ",".join(header or rows[0]),
        *(",".join("" if cell is None else str(cell) for cell in row.values()) for row in rows),
    ]
    (folder / f"{name}.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / f"{name}.csv"


@contextmanager
def in_small_pieces():
    """Have a few rows take the path of many: several blocks and shares, slices of large keys, and shuffled joins."""
    with (
        mock.patch.multiple(lookups, SHARE_BYTES=4000, STRIDE=1),
        mock.patch.object(blocks, "BLOCK_ROWS", 64),
        mock.patch.object(job, "SMALL_BYTES", 0),
    ):
        yield


def bound(sql, rows, zone, time_format=None, decimal=None, condition=False):
    """A formula over a table, and its rows as `enrich` would read them. The column `time` is the log's own."""
    columns = [EventColumn(own.name, datatypes.nearest(own.type), is_read=True, decimal=decimal) for own in rows.schema]
    for column in (column for column in columns if column.name == "time"):
        column.time_format = TimeFormat(time_format, zone)
    batch = pa.record_batch({own.slot: rows[own.name].combine_chunks().cast(own.type) for own in columns})
    return Formula.of(sql, ColumnSet("the rows", columns), zone, "here", condition), batch


def written(folder):
    return pq.read_table(folder).to_pylist()


def _labelled(tables):
    rows = []
    for event in tables["events"]:
        item, time = event["item"], event["time"]
        shelf = next((each["shelf"] for each in tables["items"] if each["item"] == item), None)
        versions = [each for each in tables["prices"] if each["item"] == item and each["changed"] < time]
        price = max(versions, key=lambda each: each["changed"])["price"] if versions else None
        clicks = [
            each["time"]
            for each in tables["clicks"]
            if item and event["user"] and (each["user"], each["item"]) == (event["user"], item)
            if time <= each["time"] <= time + WITHIN
        ]
        gain = price and bool(clicks) * float(price)
        known = min(clicks, default=time + WITHIN if time + WITHIN <= end_of(tables) else float("inf"))
        rows.append({**event, "shelf": shelf, "price": price, "click": int(bool(clicks)), "gain": gain, "known": known})
    for row in rows:
        row["views"] = sum(
            bool(row["user"]) and each["user"] == row["user"] and each["time"] < row["time"] for each in rows
        )
    return rows


def features(rows, user, shelf, now):
    past = sorted(
        (row for row in rows if user and row["user"] == user and row["time"] < now), key=lambda row: row["time"]
    )
    known = [row for row in past if row["known"] < now]

    def last(count, name, chosen):
        return [row[name] for row in chosen if row[name] is not None][-count:]

    def within(seconds, chosen):
        return [row for row in chosen if row["time"] >= now - seconds]

    recent, clicks = len(within(5, past)), sum(row["click"] for row in within(4, known))
    hits = [row for row in known if row["click"]]
    whole = [row for row in hits if row["shelf"]][-2:]
    prices = [Fraction(price) for price in last(999, "price", within(7, past))]
    return {
        "seen": last(3, "item", past),
        "dear_seen": last(2, "shelf", (row for row in past if float(row["price"] or 0) > 4)),
        "clicked": last(3, "item", (row for row in known if row["click"])),
        "gains": last(4, "gain", known),
        "hit_item": [row["item"] for row in whole],
        "hit_shelf": [row["shelf"] for row in whole],
        "hit_age": pytest.approx([now - row["time"] for row in whole], abs=1e-6),
        "views": len(past),
        "recent": recent,
        "clicks": clicks,
        "skips": sum(not row["click"] for row in within(9, known)),
        "spent": float(sum(Fraction(row["price"] or 0) for row in within(20, past) if shelf and row["shelf"] == shelf)),
        "usual": float(sum(prices)) / len(prices) if prices else None,
        "least": min(map(float, last(999, "price", past)), default=None),
        "best": max(last(999, "gain", within(8, known)), default=None),
        "last_gain": next(iter(last(1, "gain", within(8, known))), None),
        "idle": pytest.approx(now - hits[-1]["time"], abs=1e-6) if hits else None,
        "heat": pytest.approx(sum(0.5 ** ((now - row["time"]) / 10) for row in hits)),
        "regulars": sum(row["time"] < now and row["views"] > 5 for row in within(3, rows)),
        "rate": clicks / recent if recent else None,
    }


def end_of(tables):
    """The time up to which the clicks are whole."""
    return max(row["time"] for row in tables["clicks"])


def expected(tables):
    """The rows whose windows have closed, in the log's order."""
    rows = _labelled(tables)
    closed = (row for row in rows if row["time"] + WITHIN <= end_of(tables))
    found = [
        row | features(rows, row["user"], row["shelf"], row["time"]) | {"time": str(row["time"])} for row in closed
    ]
    return [{name: value for name, value in row.items() if name != "known"} for row in found]


def latest(tables, user, shelf=None):
    end = max(row["time"] for row in tables["events"] + tables["clicks"])
    return features(_labelled(tables), user, shelf, end + 1e-6)
