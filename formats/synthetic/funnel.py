"""Generates a shop's impressions, clicks and conversions.

The users and items that click more also convert more. So a model of conversions that is trained on clicked rows alone
is biased, and a model that also learns from the clicks does better.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.synthetic.fields import CategoryField, DrawnRows, Roles, World, draw_labels

USER = CategoryField("user", 2_000, 0.8, 30)
ITEM = CategoryField("item", 1_000, 0.9, 15)
CATEGORY = CategoryField("category", 20, 1.1, 4)
SESSION = CategoryField("session", 1_000_000, 0.5, 100)
TAG = CategoryField("tags", 50, 1.1, 3)
SEGMENTS = ("new", "casual", "regular", "loyal")
DEVICES = ("phone", "desktop", "tablet")
_SEGMENT_EFFECTS = np.array([-1.3, -0.5, 0.5, 1.3])


def draw(rng: np.random.Generator, rows: int, day: int) -> DrawnRows:
    user, item = USER.draw(rng, rows, day), ITEM.draw(rng, rows, day)
    segment, category = user % len(SEGMENTS), item % CATEGORY.size
    lengths = rng.integers(0, 5, rows)
    tags = TAG.draw(rng, int(lengths.sum()), day)
    tag_effect = np.bincount(np.repeat(np.arange(rows), lengths), TAG.effect(tags, day, TAG.size), rows)
    tag_lists = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), TAG.text(tags, day))
    dearness, unpriced = rng.standard_normal(rows), rng.random(rows) < 0.02
    position = rng.integers(1, 11, rows)

    appeal = USER.effect(user, day, USER.size) + ITEM.effect(item, day, ITEM.size) + 0.4 * _SEGMENT_EFFECTS[segment]
    click = -2.7 + appeal - 0.18 * (position - 5.5) + 0.3 * tag_effect / np.maximum(lengths, 1)
    conversion = -2.6 + 0.9 * appeal - 0.5 * dearness * ~unpriced
    conversion += 0.3 * CATEGORY.effect(category, day, CATEGORY.size, "conversion")
    clicked = draw_labels(rng, click)
    columns = {
        "click": clicked,
        "conversion": clicked * draw_labels(rng, conversion),
        "user": USER.text(user, day),
        "segment": pa.array(SEGMENTS).take(segment),
        "item": ITEM.text(item, day),
        "category": CATEGORY.text(category, day),
        "device": pa.array(DEVICES).take(rng.choice(3, rows, p=[0.6, 0.3, 0.1])),
        "session": SESSION.text(SESSION.draw(rng, rows, day), day),
        "tags": pc.binary_join(tag_lists, "|"),
        "price": pa.array(np.exp(3 + 0.9 * dearness).round(2), mask=unpriced),
        "position": position,
        "hour": rng.integers(0, 24, rows),
    }
    return DrawnRows(pa.table(columns), {"click": click, "conversion": conversion})


_ROLES = Roles(
    ("user", "item", "position"), (), ("segment", "category", "tags", "price"), ("device", "session", "hour")
)
WORLD = World(draw, _ROLES, header=True)
