"""A simulated year of events for `daily`, and the ways in which a day of it can break.

It has a weekly rhythm, an evening peak, a holiday and slow growth. Items come and go, and users' tastes drift.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

START, HOLIDAY = date(2024, 1, 1), 185
WEEKDAYS = 1, 1, 1, 1, 0.9, 0.6, 0.55
USERS, CATEGORIES, DEVICES = 2000, 12, np.array(["phone", "tablet", "desktop", "tv"])
NEW_ITEMS, LIFETIME, OLDEST = 30, 6, 40  # an item's share of the rows falls by e every LIFETIME days
HOURS = np.array([2, 1, 1, 1, 1, 2, 3, 4, 5, 5, 5, 5, 6, 5, 5, 5, 5, 6, 7, 8, 9, 9, 7, 4])

SPEC = """
time = "time"
joins = [{logs = "items.csv", on = ["item"]}]
outcomes = [{name = "click", logs = "clicks", on = ["request"], time = "time", within = "30m"}]
counts = [{name = "item_views", by = ["item"], over = "3d"}]
columns = {hour = "hour(time)"}
"""
RECIPE = """
labels = ["click", "liked"]
targets = ["seconds"]
time = "time"
keys = ["user"]
numbers = [{fields = ["price", "item_views"]}]
categories = [{fields = ["user", "item", "category", "device", "hour"]}]
"""
JOB = """
logs = "days"
out = "work"
enrich = {spec = "spec.toml"}
prepare = {recipe = "recipe.toml"}
"""


@dataclass(frozen=True)
class Day:
    name: str
    events: pd.DataFrame
    clicks: pd.DataFrame
    items: pd.DataFrame

    def write(self, folder: Path) -> None:
        tables = {f"days/{self.name}.csv": self.events, f"clicks/{self.name}.csv": self.clicks, "items.csv": self.items}
        for name, table in tables.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            table.to_csv(hidden := folder / ".writing", index=False)
            hidden.rename(folder / name)


def day(number: int, usual_rows: int) -> Day:
    random, traits = np.random.default_rng(number), np.random.default_rng(2**20).normal(size=(6, 1 << 15))
    size = WEEKDAYS[number % 7] * (0.5 if number == HOLIDAY else 1) * (1 + number / 2000) * random.lognormal(0, 0.05)
    rows = round(usual_rows * size)
    seconds = np.sort(random.choice(24, rows, p=HOURS / HOURS.sum()) * 3600 + random.integers(3600, size=rows))
    born = number + OLDEST - random.exponential(LIFETIME, rows).clip(max=OLDEST).astype(int)
    item, user = born * NEW_ITEMS + random.integers(NEW_ITEMS, size=rows), random.integers(USERS, size=rows)
    category, price, device = np.arange(1 << 15) % CATEGORIES, np.exp(3 + traits[0] / 2), random.integers(4, size=rows)

    def drifting(index: np.ndarray, days: int) -> np.ndarray:
        return traits[1, index] * np.cos(number / days) + traits[2, index] * np.sin(number / days)

    appeal = 0.8 * traits[3, item] + 0.7 * drifting(user, 200) + 0.6 * drifting(USERS + category[item], 40)
    appeal += -0.3 * traits[0, item] + 0.2 * device + 0.8 * (seconds >= 20 * 3600) + 0.3 * (number == HOLIDAY)
    clicked = np.flatnonzero(random.logistic(size=rows) < appeal - 2.2)
    times = pd.Timestamp(START + timedelta(number)) + pd.to_timedelta(seconds, "s")
    events = pd.DataFrame({"request": [f"r{number}-{row}" for row in range(rows)], "time": times})
    events = events.assign(user=np.char.add("u", user.astype(str)), item=np.char.add("i", item.astype(str)))
    events["device"] = DEVICES[device]
    events["liked"] = (random.logistic(size=rows) < appeal / 2 + traits[4, user] / 2 - 2.5).astype(int)
    events["seconds"] = np.exp(3 + appeal / 5 + traits[5, user] / 5 + random.normal(0, 0.5, rows)).round(1)
    delays = pd.to_timedelta(random.integers(1, 600, len(clicked)), "s")
    clicks = pd.DataFrame({"request": events["request"].to_numpy()[clicked], "time": times[clicked] + delays})
    listed = np.arange(max(number - 2, 0) * NEW_ITEMS, (number + OLDEST + 1) * NEW_ITEMS)
    items = {"item": np.char.add("i", listed.astype(str)), "category": np.char.add("c", category[listed].astype(str))}
    return Day(str(START + timedelta(number)), events, clicks, pd.DataFrame(items | {"price": price[listed].round(2)}))


def _events(**changes: Callable[[pd.DataFrame], object]) -> Callable[[Day], Day]:
    return lambda day: replace(day, events=day.events.assign(**changes))


def _clicks_on_other_rows(day: Day) -> Day:
    rows = day.events.sample(len(day.clicks), random_state=0)
    return replace(day, clicks=rows[["request", "time"]].assign(time=rows["time"] + pd.Timedelta("1min")))


FAULTS: dict[str, Callable[[Day], Day]] = {
    "no rows": lambda day: replace(day, events=day.events[:0]),
    "a fifth of the rows": lambda day: replace(day, events=day.events[::5]),
    "a renamed column": lambda day: replace(day, events=day.events.rename(columns={"device": "platform"})),
    "half of the clicks lost": lambda day: replace(day, clicks=day.clicks[::2]),
    "clicks that match no event": lambda day: replace(day, clicks=day.clicks.assign(request="none")),
    "clicks on the wrong events": _clicks_on_other_rows,
    "a dead second label": _events(liked=lambda _: 0),
    "a target in milliseconds": _events(seconds=lambda rows: rows["seconds"] * 1000),
    "an empty column": _events(device=lambda _: ""),
    "a column that is empty from 18:00": _events(device=lambda rows: rows["device"].where(rows["time"].dt.hour < 18)),
    "two columns swapped": lambda day: replace(
        day, events=day.events.assign(user=day.events.device, device=day.events.user)
    ),
    "users under new ids": _events(user=lambda rows: rows["user"] + "x"),
    "prices in cents": lambda day: replace(day, items=day.items.assign(price=day.items["price"] * 100)),
    "prices of 0": lambda day: replace(day, items=day.items.assign(price=0)),
    "a join that loses 30%": lambda day: replace(day, items=day.items[day.items.index % 10 >= 3]),
}
