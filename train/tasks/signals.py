"""Figures of one day's logs, such as a label's rate, that `daily` compares with those of earlier days."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ENOUGH_NUMBERS = 30  # to tell their scale

# How a signal is judged. A `rate` or a `size` may move by a factor, and a `scale` by a larger one. A `count` is a scale
# that may grow without end. A `share` of the rows may not fall, nor may that of the values which are `known`.
Rule = Literal["rows", "rate", "size", "scale", "count", "share", "known"]


@dataclass(frozen=True)
class Signal:
    name: str  # as in "The day's ..."
    rule: Rule
    value: float
    rows: int = 0  # that a rate or a share is of
    error: float = 0.0  # the standard error of the logarithm of a size, a scale or a count
    varies: bool = True  # or else it is of a flag, or of something with one value a day, and sets no standard


def rate_name(label: str) -> str:
    return f"rate of '{label}'"


def share(name: str, rule: Rule, hits: int, rows: int, varies: bool = True) -> Iterator[Signal]:
    """The share `hits` of `rows`, unless there are no rows."""
    if rows:
        yield Signal(name, rule, float(hits / rows), int(rows), varies=varies)


def of_numbers(name: str, rule: Rule, numbers: NDArray[np.floating]) -> Iterator[Signal]:
    """How many of a column's numbers are not 0, and the geometric mean of their sizes, which no outlier moves."""
    numbers = numbers[np.isfinite(numbers)]
    logs, varies = np.log(np.abs(numbers[numbers != 0])), len(np.unique(numbers)) > 2
    yield from share(f"share of '{name}' that is not 0", "share", len(logs), len(numbers), varies)
    if len(logs) >= ENOUGH_NUMBERS:
        error = float(logs.std()) / math.sqrt(len(logs))
        yield Signal(f"typical size of '{name}'", rule, math.exp(logs.mean()), error=error, varies=varies)
