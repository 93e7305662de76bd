"""Draws raw rows to check an export on: values from the vocabulary and the fitted ranges, among awkward ones."""

import re
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells, times
from ctrmill.formats.features.groups import Lists, Times
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train.inference.export.inputs import columns

ROWS = 512
MAX_VALUE_BYTES = 1000  # a longer value would be drawn many times over, and tries nothing more

_RESPELLED = ["7", "7.0", "np.int64(7)", cells.HIVE_NULL, "1700000000", "1700000000000000000", "-1"]
_ODD_TEXT = [*_RESPELLED, "", " ", "\v", "never seen", "-7", "Größe", "价格🙂", "a|b\\", "x" * 300]
_ODD_NUMBERS = [np.nan, np.inf, 1e39, -3, -0.5, 0, 2, 2.5]


class _Draws:
    def __init__(self, recipe: Recipe, manifest: Manifest, vocabulary: pa.Table) -> None:
        self.recipe, self.statistics, self.random = recipe, manifest.statistics, np.random.default_rng(0)
        self._owners = {field.name: field.owner for field in manifest.fields}
        lengths = pc.binary_length(vocabulary["value"])
        usable = vocabulary.filter(pc.and_(pc.greater(lengths, 0), pc.less_equal(lengths, MAX_VALUE_BYTES)))
        grouped = usable.group_by("field", use_threads=False).aggregate([("value", "list")])
        self._values = dict(zip(grouped["field"].to_pylist(), grouped["value_list"], strict=True))

    def known(self, name: str) -> list[str]:
        found = self._values.get(self._owners[name])
        return list(found.values.take(self.random.integers(len(found), size=ROWS)).to_pylist()) if found else []

    def _mixed(self, usual: list[Any], odd: list[Any]) -> list[Any]:
        pool = usual + odd * (ROWS // 4 // len(odd) + 1)
        return [pool[place] for place in self.random.integers(len(pool), size=ROWS)]

    def texts(self, name: str) -> list[str]:
        if count := self.recipe.own_ids(name):  # any other value would leave the row with no score
            return self._mixed([*map(str, self.random.integers(count, size=ROWS))], ["", " 00 ", f"{count - 1}.0"])
        known = self.known(name)
        return self._mixed(known + [f" {value}\t" for value in known[:16]], [*_ODD_TEXT, *self.recipe.missing])

    def numbers(self, name: str) -> list[float]:
        usual = self.recipe.transforms[name].examples(self.statistics.get(name, {}), self.random, ROWS)
        return self._mixed(usual.tolist(), _ODD_NUMBERS)

    def lists(self, name: str, rule: Lists) -> list[str]:
        items = [f"'{item}'" if rule.brackets else item for item in self.texts(name)]
        lengths = self.random.integers(min(rule.max_items or 3, ROWS) + 3, size=ROWS)
        joined = (rule.separator.join(items[row : row + length]) for row, length in enumerate(lengths))
        return [f"[{cell}]" if rule.brackets else cell for cell in joined]

    def times(self, group: Times) -> list[Any]:
        """Draw times from 2001 to 2033: half at random, and half beside a change of the clocks or a year's end."""
        changes = times.zone(group.zone).changes
        marks = [
            *changes[(changes > 1e9) & (changes < 2e9)],
            *times.days_since_1970(np.r_[2002:2033], 1, 1) * times.DAY,
        ]
        near = self.random.choice(marks, ROWS) + self.random.integers(-30, 30, ROWS) * 1799
        seconds = np.concatenate([near, self.random.integers(10**9, 2 * 10**9, ROWS)])
        spelling = group.time_format
        if spelling.unit:
            return self._mixed((seconds * (times.MICROS / spelling.unit)).tolist(), _ODD_NUMBERS)
        moments = [datetime.fromtimestamp(second, ZoneInfo(spelling.zone)) for second in seconds.tolist()]
        formats = [spelling.format] if spelling.format else ["%F", "%F %T", "%FT%T.%f%z"]
        return self._mixed([each.strftime(formats[at % len(formats)]) for at, each in enumerate(moments)], _ODD_TEXT)


def draw(recipe: Recipe, manifest: Manifest, vocabulary: pa.Table) -> dict[str, list[Any]]:
    """Draw the values of each column of the raw signature. The first row has no value at all."""
    draws, lengths = _Draws(recipe, manifest, vocabulary), dict(recipe.schema.vectors)
    timed = {name: group for group in recipe.times for name in group.fields}
    raw: dict[str, list[Any]] = {}
    for name, kind in columns(recipe).items():
        if kind == "vector":
            raw[name] = [[np.nan] * lengths[name], *draws.random.normal(0, 0.3, (ROWS, lengths[name])).tolist()]
        elif name in timed:
            raw[name] = [np.nan if kind == "number" else "", *draws.times(timed[name])]
        elif kind == "number":
            raw[name] = [np.nan, *draws.numbers(name)]
        else:
            rule = recipe.rules[name]
            raw[name] = ["", *(draws.lists(name, rule) if isinstance(rule, Lists) else draws.texts(name))]
    for cross in recipe.crosses:  # values drawn apart would seldom make a combination that has an id
        for row, value in zip(draws.random.integers(1, ROWS, ROWS // 8), draws.known(cross.names[0]), strict=False):
            for name, part in zip(cross.fields, re.findall(r"(?s)((?:\\.|[^\\|])*)\|", value + "|"), strict=True):
                if name in raw and name not in recipe.numeric:
                    raw[name][row] = re.sub(r"\\(.)", r"\1", part)
    return raw
