"""Generates a shop's logs before they are joined: impressions, the clicks that follow them, users and items.

Users click more on the categories of their last few clicks, so a model gains from a history that `enrich` makes.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.compute.kernels import kernel
from ctrmill.formats.core.storage import files
from ctrmill.formats.synthetic.fields import CategoryField, Floats, Ranks, Roles, world_rng
from ctrmill.formats.synthetic.writer import BLOCK, Truths, to_text

USER = CategoryField("user", 500, 0.6, 30)
ITEM = CategoryField("item", 400, 0.7, 30)
CATEGORIES = ("books", "games", "garden", "kitchen", "music", "office", "pets", "shoes", "sport", "tools", "toys")
DEVICES = ("phone", "desktop", "tablet")
ROLES = Roles(("item", "position"), ("category", "clicked_categories"), ("user",), ("device", "age", "price"))
WINDOW = 1800  # seconds: the `within` of SPEC

_FIRST_DAY, _DAY = 1_704_067_200, 86_400  # 2024-01-01
_MEMORY, _PULL = 3, 2.5  # the clicks that a user remembers, and what one of the same category adds to the logit
_ANONYMOUS = 0.02

SPEC = """\
time = "time"

[[joins]]
logs = "items.csv"
on = ["item"]

[[joins]]
logs = "users.csv"
on = ["user"]

[[outcomes]]
name = "click"
logs = "clicks/"
on = ["request"]
time = "time"
within = "30m"

[[histories]]
name = "clicked_categories"
by = ["user"]
of = "category"
where = "click = 1"
max_items = 3

[[counts]]
name = "item_views"
by = ["item"]
over = "7d"

[[counts]]
name = "item_clicks"
by = ["item"]
sum = "click"
over = "7d"

[columns]
item_rate = "(item_clicks + 1) / (item_views + 5)"
familiar = "array_contains(clicked_categories, category)"
"""

RECIPE = """\
labels = ["click"]
keys = ["user"]
time = "time"
min_count = 5

[[numbers]]
fields = ["position", "price", "age", "item_rate", "familiar"]
transform = "standard"

[[categories]]
fields = ["user", "item", "category", "device"]

[[lists]]
fields = ["clicked_categories"]
shares = "category"
"""


@kernel
def _follow_interest(
    users: Ranks, categories: Ranks, times: Ranks, delays: Ranks, noise: Floats, logits: Floats, memory: Ranks
) -> None:
    """Raise the logits of rows, in time order, whose category is among their user's last clicks.

    `memory` [users, clicks, 2] has those clicks' categories and times, the latest first, and is updated.
    """
    for row in range(len(users)):
        if not 0 <= users[row] < len(memory):
            continue
        clicks, familiar = memory[users[row]], False
        for click in clicks:
            familiar |= click[0] == categories[row] and click[1] < times[row]
        logits[row] += _PULL * familiar
        if noise[row] < logits[row]:
            for at in range(len(clicks) - 1, 0, -1):
                clicks[at, 0], clicks[at, 1] = clicks[at - 1, 0], clicks[at - 1, 1]
            clicks[0, 0], clicks[0, 1] = categories[row], times[row] + delays[row]


def _text(table: pa.Table, header: bool) -> bytes:
    """Format a table as CSV. A second column `time`, in seconds, is spelled in ISO 8601."""
    if "time" in table.column_names:
        spelled = pc.replace_substring(table["time"].cast(pa.timestamp("s")).cast(pa.string()), " ", "T")
        table = table.set_column(1, "time", pc.binary_join_element_wise(spelled, "Z", ""))
    return to_text(table, ",", header)


def _side_files() -> dict[str, bytes]:
    users, items, rng = np.arange(USER.size), np.arange(ITEM.size), world_rng("events")
    ages, prices = rng.integers(18, 80, USER.size), np.exp(rng.normal(3, 0.9, ITEM.size)).round(2)
    categories = pa.array(CATEGORIES).take(items % len(CATEGORIES))
    return {
        "users.csv": _text(pa.table({"user": USER.text(users, 0), "age": ages}), True),
        "items.csv": _text(pa.table({"item": ITEM.text(items, 0), "category": categories, "price": prices}), True),
        "spec.toml": SPEC.encode(),
        "recipe.toml": RECIPE.encode(),
    }


def _draw(rng: np.random.Generator, first: int, times: Ranks, memory: Ranks) -> tuple[pa.Table, pa.Table, Truths]:
    """Draw impressions at these times, numbered from `first`. Returns them, their clicks and their truths."""
    rows = len(times)
    user, item = np.where(rng.random(rows) < _ANONYMOUS, -1, USER.draw(rng, rows, 0)), ITEM.draw(rng, rows, 0)
    position, noise = rng.integers(1, 11, rows), rng.logistic(size=rows)
    delays = np.exp(rng.normal(4.5, 1.4, rows)).astype(np.int64)  # half are under 90 s, and one in 60 is too late
    logits = -2.8 + 0.5 * ITEM.effect(item, 0, ITEM.size) + 0.2 * USER.effect(user, 0, USER.size)
    logits -= 0.15 * (position - 5.5)
    _follow_interest(user, item % len(CATEGORIES), times, delays, noise, logits, memory)
    clicked: NDArray[np.bool_] = noise < logits
    requests = pc.binary_join_element_wise("r", pa.array(np.arange(first, first + rows)).cast(pa.string()), "")
    impressions = {
        "request": requests,
        "time": times,
        "user": USER.text(user, 0),
        "item": ITEM.text(item, 0),
        "position": position,
        "device": pa.array(DEVICES).take(rng.choice(3, rows, p=[0.6, 0.3, 0.1])),
    }
    clicks = pa.table({"request": requests, "time": times + delays}).filter(clicked)
    return pa.table(impressions), clicks, [((clicked & (delays <= WINDOW)).astype(np.int8), logits)]


def write(folder: str, rows: int, days: int, seed: int, report: Callable[[Truths], None]) -> None:
    """Write all the files, and `report` each block's truths. A click is logged on the day when it happens, if any."""
    memory = np.full((USER.size, _MEMORY, 2), -1)
    waiting = pa.table({"request": pa.array([], pa.string()), "time": pa.array([], pa.int64())})
    for day in range(days):
        outputs = [files.atomic_output(f"{folder}/{log}/day_{day:03d}.csv") for log in ("impressions", "clicks")]
        with outputs[0] as impression_log, outputs[1] as click_log:
            for start in range(0, rows, BLOCK):
                times = _FIRST_DAY + day * _DAY + np.arange(start, min(start + BLOCK, rows) + 1) * _DAY // rows
                rng = np.random.default_rng([start // BLOCK, day, seed])
                impressions, clicks, truths = _draw(rng, day * rows + start, times[:-1], memory)
                waiting = pa.concat_tables([waiting, clicks]).sort_by("time")
                due = int(np.searchsorted(waiting["time"], times[-1]))
                impression_log.write(_text(impressions, not start))
                click_log.write(_text(waiting[:due], not start))
                waiting = waiting[due:]
                report(truths)
    for name, content in _side_files().items():
        files.write_bytes(files.join(folder, name), content)
