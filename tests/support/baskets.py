"""Generated events with a planted order: a user stays in one genre, and mostly goes on to that genre's next item."""

import csv
from collections import defaultdict

import numpy as np

GENRES, EACH = 6, 10
START = 1_700_000_000


def draw(users=300, seed=0, start=START):
    """Rows of user, item and time, out of order. Some times tie, some items repeat, and some users have one event."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        genre, at, time = random.integers(GENRES), random.integers(EACH), start + int(random.integers(50_000))
        for _ in range(random.integers(1, 9)):
            rows.append({"user": f"u{user}", "item": f"i{genre * EACH + at}", "time": time})
            at, time = (
                (at + random.choice([1, 2, 0], p=[0.8, 0.15, 0.05])) % EACH,
                time + random.choice([0, *[900] * 19]),
            )
    return [rows[at] for at in random.permutation(len(rows))]


def save(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def by_user(rows):
    """Each user's rows in order of time. Ties keep their order."""
    found = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["time"]):
        found[row["user"]].append(row)
    return dict(found)


def last_events(rows):
    """The rows of train, valid and test, as the papers hold them out. A user's first event always trains."""
    splits = [], [], []
    for own in by_user(rows).values():
        for at, row in enumerate(own):
            splits[at and max(at + 3 - len(own), 0)].append(row)
    return splits


def lists(table):
    """Each user's items, from the result of `recommend`."""
    found = defaultdict(list)
    for row in table.to_pylist():
        found[row["user"]].append(row["item"])
        assert row["rank"] == len(found[row["user"]])
    return dict(found)
