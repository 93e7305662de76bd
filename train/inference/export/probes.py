"""Raw rows to try an export on: values from the vocabulary and the fitted ranges, among awkward ones."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.formats.features.groups import Lists, Numbers
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.features.vocabulary import known_values
from ctrmill.train.inference.export.recipe import columns

ROWS = 512

_ODD_TEXT = ["", " ", "\v", "never seen", "-7", "Größe", "价格🙂", "a|b\\", "x" * 300]
_ODD_NUMBERS = [np.nan, np.inf, 1e39, -3, -0.5, 0, 2, 2.5]


def _known(vocabulary: pa.Table, name: str, random: np.random.Generator) -> list[str]:
    values = known_values(vocabulary, name)["value"]
    return list(values.take(random.integers(len(values), size=ROWS)).to_pylist()) if len(values) else []


def _texts(known: list[str], random: np.random.Generator) -> list[str]:
    pool = known + [f" {value}\t" for value in known[:16]] + _ODD_TEXT * 16
    return [pool[place] for place in random.integers(len(pool), size=ROWS)]


def draw(recipe: Recipe, statistics: Statistics, vocabulary: pa.Table) -> dict[str, list[Any]]:
    """The columns of the raw signature. The first row has no value at all."""
    random = np.random.default_rng(0)
    raw: dict[str, list[Any]] = {}
    for name, rule in columns(recipe).items():
        if isinstance(rule, Numbers):
            usual = recipe.transforms[name].examples(statistics.get(name, {}), random, ROWS)
            numbers = np.where(random.random(ROWS) < 0.2, random.choice(_ODD_NUMBERS, ROWS), usual)
            raw[name] = [np.nan, *numbers.tolist()]
        elif isinstance(rule, Lists):
            items = _texts(_known(vocabulary, name, random), random)
            lengths = random.integers(min(rule.max_items or 3, ROWS) + 3, size=ROWS)
            raw[name] = ["", *(rule.separator.join(items[row : row + length]) for row, length in enumerate(lengths))]
        else:
            raw[name] = ["", *_texts(_known(vocabulary, name, random), random)]
    for cross in recipe.crosses:  # values drawn apart would seldom make a combination that has an id
        for row, value in zip(
            random.integers(1, ROWS, ROWS // 8), _known(vocabulary, cross.names[0], random), strict=False
        ):
            for name, part in zip(cross.fields, re.findall(r"(?s)((?:\\.|[^\\|])*)\|", value + "|"), strict=True):
                if name not in recipe.numeric:
                    raw[name][row] = re.sub(r"\\(.)", r"\1", part)
    return raw
