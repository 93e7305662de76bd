"""Random events with ties, missing keys and late clicks, and what `enrich` must make of them, found by brute force."""

import random
from fractions import Fraction

import pyarrow.parquet as pq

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
    ],
    "counts": [
        {"name": "views", "by": ["user"]},
        {"name": "recent", "by": ["user"], "over": "5s"},
        {"name": "clicks", "by": ["user"], "over": "4s", "sum": "click"},
        {"name": "skips", "by": ["user"], "over": "9s", "where": "click = 0"},
        {"name": "spent", "by": ["shelf", "user"], "over": "20s", "sum": "price"},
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

    changes = rng.sample([(item, START + at) for item in items for at in range(-5, seconds, 3)], 60)
    return {
        "events": [{"id": str(number), **event()} for number in range(rows)],
        "clicks": [event() for _ in range(rows // 3)],
        "items": [{"item": item, "shelf": rng.choice(["top", "low", None])} for item in items[1:]],
        "prices": [
            {"item": item, "changed": at, "price": rng.choice(["0.1", "4.5", "4", "-3", "1000000.07", None])}
            for item, at in changes
        ],
    }


def save(folder, name, rows):
    lines = [",".join(rows[0]), *(",".join("" if cell is None else str(cell) for cell in row.values()) for row in rows)]
    (folder / f"{name}.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / f"{name}.csv"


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
        known = min(clicks, default=time + WITHIN)
        rows.append({**event, "shelf": shelf, "price": price, "click": int(bool(clicks)), "gain": gain, "known": known})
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
    return {
        "seen": last(3, "item", past),
        "dear_seen": last(2, "shelf", (row for row in past if float(row["price"] or 0) > 4)),
        "clicked": last(3, "item", (row for row in known if row["click"])),
        "gains": last(4, "gain", known),
        "views": len(past),
        "recent": recent,
        "clicks": clicks,
        "skips": sum(not row["click"] for row in within(9, known)),
        "spent": float(sum(Fraction(row["price"] or 0) for row in within(20, past) if shelf and row["shelf"] == shelf)),
        "rate": clicks / recent if recent else None,
    }


def end_of(tables):
    return max(row["time"] for row in tables["events"] + tables["clicks"])


def expected(tables):
    """The rows whose windows have closed, in the log's order."""
    rows = _labelled(tables)
    closed = (row for row in rows if row["time"] + WITHIN <= end_of(tables))
    found = [
        row | features(rows, row["user"], row["shelf"], row["time"]) | {"time": str(row["time"])} for row in closed
    ]
    return [{name: value for name, value in row.items() if name != "known"} for row in found]


def latest(tables, user, shelf=None):
    return features(_labelled(tables), user, shelf, end_of(tables) + 1e-6)
