"""Generates logs like Criteo's Kaggle set: with its cardinalities, and roughly its skews, ranges and missing rates."""

from functools import cache

import numpy as np
import pyarrow as pa

from ctrmill.formats.synthetic.fields import CategoryField, CountField, DrawnRows, Floats, Roles, World, draw_labels

COUNTS = (
    CountField("I1", 0.1, 1.55, 5_775, 0.45),
    CountField("I2", 1.4, 2.7, 257_675, 0.0, signed=True),
    CountField("I3", 1.85, 1.5, 65_535, 0.21),
    CountField("I4", 1.5, 1.05, 969, 0.22),
    CountField("I5", 7.6, 2.3, 23_159_456, 0.03),
    CountField("I6", 3.4, 1.7, 431_037, 0.22),
    CountField("I7", 1.3, 1.75, 56_311, 0.04),
    CountField("I8", 1.9, 1.15, 6_047, 0.0),
    CountField("I9", 3.6, 1.5, 29_019, 0.04),
    CountField("I10", -0.1, 0.6, 11, 0.45),
    CountField("I11", 0.55, 1.15, 231, 0.04),
    CountField("I12", -1.0, 1.6, 4_008, 0.76),
    CountField("I13", 1.5, 1.15, 7_393, 0.22),
)
CATEGORIES = (
    CategoryField("C1", 1_460, 2.1, 1.1),
    CategoryField("C2", 583, 1.3, 3),
    CategoryField("C3", 10_131_227, 1.03, 3, 0.03),
    CategoryField("C4", 2_202_608, 1.12, 3, 0.03),
    CategoryField("C5", 305, 2.4, 0.8),
    CategoryField("C6", 24, 2.6, 2.3, 0.12),
    CategoryField("C7", 12_517, 0.9, 5),
    CategoryField("C8", 633, 2.2, 0.9),
    CategoryField("C9", 3, 4, 0.9),
    CategoryField("C10", 93_145, 1.05, 0.5),
    CategoryField("C11", 5_683, 1.05, 6),
    CategoryField("C12", 8_351_593, 1.04, 3, 0.03),
    CategoryField("C13", 3_194, 1.05, 6),
    CategoryField("C14", 27, 2.5, 3),
    CategoryField("C15", 14_992, 1.2, 12),
    CategoryField("C16", 5_461_306, 1.07, 3, 0.03),
    CategoryField("C17", 10, 1.5, 1),
    CategoryField("C18", 5_652, 1.4, 14),
    CategoryField("C19", 2_173, 1.3, 0.1, 0.44),
    CategoryField("C20", 4, 0.5, 4, 0.44),
    CategoryField("C21", 7_046_547, 1.05, 3, 0.03),
    CategoryField("C22", 18, 2.8, 1.7, 0.76),
    CategoryField("C23", 15, 2.2, 1.9),
    CategoryField("C24", 286_181, 1.22, 4, 0.03),
    CategoryField("C25", 105, 2.4, 4.5, 0.44),
    CategoryField("C26", 142_572, 1.15, 2, 0.44),
)

# Each is what the field adds to the logit, as a standard deviation over rows.
STRONG = {"I5": -0.45, "I8": 0.45, "I11": 0.45, "C1": 0.45, "C2": 0.45, "C6": 0.45, "C14": 0.45}
WEAK = {"I1": 0.1, "I6": -0.1, "I7": 0.1, "I13": -0.1, "C4": 0.1, "C10": 0.1, "C15": 0.1, "C18": 0.1, "C25": 0.1}
CROSSED = {("C6", "C14"): 0.3, ("I8", "C1"): 0.3}
PAIR, PAIR_STRENGTH = ("C17", "C23"), 0.8
BIAS = -1.55

# Strong effects lie in a field's commonest values, so that they outlast a threshold on small data.
STRONG_HEAD, WEAK_HEAD = 24, 2048


def draw(rng: np.random.Generator, rows: int, day: int) -> DrawnRows:
    columns, effects, pair = {}, {}, np.full(rows, PAIR_STRENGTH)
    strengths = STRONG | WEAK
    for count in COUNTS:
        columns[count.name] = count.draw(rng, rows, day)
        if count.name in strengths:
            effects[count.name] = count.effect(columns[count.name])
    for field in CATEGORIES:
        ranks = field.draw(rng, rows, day)
        columns[field.name] = field.text(ranks, day)
        if field.name in strengths:
            effects[field.name] = field.effect(ranks, day, STRONG_HEAD if field.name in STRONG else WEAK_HEAD)
        if field.name in PAIR:
            pair *= _signs(field, day)[ranks]
    logits = BIAS + pair + sum(strength * effects[name] for name, strength in strengths.items())
    logits += sum(strength * effects[one] * effects[other] for (one, other), strength in CROSSED.items())
    return DrawnRows(pa.table({"label": draw_labels(rng, logits), **columns}), {"label": logits})


@cache
def _signs(field: CategoryField, day: int) -> Floats:
    """About +1 for half of the rows and -1 for the rest, so that one field of the pair says nothing alone."""
    signs, balance = np.zeros(field.size), 0.0
    for rank, share in enumerate(field.shares(field.size, 0)):
        signs[rank] = -1 if balance > 0 else 1
        balance += signs[rank] * share
    return signs - float((signs * field.shares(field.size, day)).sum())


_NOISE = tuple(field.name for field in (*COUNTS, *CATEGORIES) if field.name not in (*STRONG, *WEAK, *PAIR))
WORLD = World(draw, Roles(tuple(STRONG), PAIR, tuple(WEAK), _NOISE), header=False)
