"""Line charts, laid out for the page's SVG: ticks and points, in the units of its view box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 420, 270
LEFT, RIGHT, TOP, BOTTOM = 68, 402, 10, 228  # of the plot
MAX_POINTS = 250
MAX_DOTS = 30


@dataclass(frozen=True)
class Line:
    name: str
    points: ArrayLike  # [N, 2]
    style: str  # a CSS class


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    start: int
    end: int

    @staticmethod
    def over(title: str, values: Sequence[float], start: int, end: int) -> "Axis":
        """Make an axis whose few ticks, a round step apart, span the values. `start` and `end` are its ends' places."""
        low, high = min(values), max(values)
        span = max(high - low, abs(high) / 1000) if high > low else abs(high) or 1
        unit = 10.0 ** math.floor(math.log10(span / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6.001 >= span)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        return Axis(title, [index * step for index in range(first, last + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + (self.end - self.start) * share, 1)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """Each tick's place and text."""
        scale, suffix = (1e6, "M") if self.ticks[-1] >= 1e6 else (1e3, "k") if self.ticks[-1] >= 1e4 else (1, "")
        return [(self.place(tick), f"{tick / scale:g}{suffix if tick else ''}") for tick in self.ticks]


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[tuple[Line, list[tuple[float, float]]]]  # each with its points' places


def _thinned(points: ArrayLike, most: int) -> list[list[float]]:
    """Reduce a long line to the `most` points, each the mean of a stretch of it."""
    found = np.asarray(points, np.float64).reshape(-1, 2)
    if len(found) > most:
        found = np.array([stretch.mean(0) for stretch in np.array_split(found, most)])
    return list(found.tolist())


def chart(title: str, x_title: str, y_title: str, *lines: Line, most: int = MAX_POINTS) -> Chart | None:
    """Lay out a chart whose x axis starts at 0, with `most` points a line. Gives None if only guides have points."""
    drawn = [(line, points) for line in lines if (points := _thinned(line.points, most))]
    if all(line.style == "guide" for line, _ in drawn):
        return None
    xs, ys = zip(*(point for _, points in drawn for point in points), strict=True)
    x, y = Axis.over(x_title, (0, *xs), LEFT, RIGHT), Axis.over(y_title, ys, BOTTOM, TOP)
    return Chart(title, x, y, [(line, [(x.place(a), y.place(b)) for a, b in points]) for line, points in drawn])
