"""Turns tasks' figures into tables and sentences, the same for the terminal and the page."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from ctrmill.formats.core.terminal import cell
from ctrmill.train.tasks.figures import Figures, Metric, TextTable
from ctrmill.train.tasks.kinds import kind_of, monitored

ROUGH = "≈"
REACH = "± 95%"

Named = Iterable[tuple[str, Figures]]  # each with the text of its row's first cell


def _value(found: Figures, metric: Metric) -> object:
    own = found[metric.key]
    return f"{ROUGH}{cell(own)}" if own is not None and kind_of(found).is_rough(found, metric) else own


def figures(title: str, named: Named, gauc_by: str | None) -> Iterator[TextTable]:
    """Make a table for each kind of task. Only its first metric has an interval, so that a row fits in 80 columns."""
    named = list(named)
    for kind in dict.fromkeys(kind_of(found) for _, found in named):
        (first, *others), rows = kind.shown(gauc_by is not None), list[list[object]]()
        for name, found in (each for each in named if kind_of(each[1]) is kind):
            bounds = found.intervals.get(first.key)
            values = _value(found, first), (bounds[1] - bounds[0]) / 2 if bounds else "–"
            rows.append([name, *map(found.__getitem__, kind.counts), *values, *(_value(found, own) for own in others)])
        yield [title, *kind.counts, first.title, REACH, *(metric.title for metric in others)], rows


def changes(title: str, named: Named, level: float = 0.95) -> TextTable:
    """Make a table of the paired differences from model A to model B."""
    rows: list[list[object]] = []
    for name, task in named:
        for metric, found in ((metric, task[metric.key]) for metric in kind_of(task).metrics):
            change = None if found.difference is None else f"{found.difference:+.5f}"
            reach = "" if found.low is None else f"{(found.high - found.low) / 2:.5f}"
            rows.append([name, task.rows, metric.title, found.a, found.b, change, reach])
    return [title, "rows", "metric", "A", "B", "B − A", f"± {100 * level:.4g}%"], rows


def by_column(task: Figures) -> dict[str, tuple[Figures, ...]]:
    """Group a task's segments by the column that divides them."""
    return {by: tuple(own) for by, own in groupby(task.segments, lambda segment: segment.by)}


def segments(found: Iterable[Figures], by: str, gauc_by: str | None) -> TextTable:
    return next(figures(by, ((segment.value or "(missing)", segment) for segment in found), gauc_by))


def remarks(tasks: Mapping[str, Figures], unclicked_conversions: int | None) -> Iterator[str]:
    """Give sentences that warn of weak or undefined figures."""
    for name, task in tasks.items():
        if task.rows and not monitored(task):
            yield f"Nothing can be measured for {name}: every row has a weight of 0."
        else:
            yield from kind_of(task).remarks(name, task)
    if unclicked_conversions:
        yield f"{unclicked_conversions:,} rows have a conversion but no click, and count as neither."


def footnotes(tasks: Mapping[str, Figures], gauc_by: str | None) -> Iterator[str]:
    """Give the sentences that go under the tables."""
    for name, task in tasks.items():
        yield from kind_of(task).footnotes(name, task, gauc_by)
    every = (own for task in tasks.values() for own in (task, *task.segments))
    if any(isinstance(_value(own, metric), str) for own in every for metric in kind_of(own).shown(True)):
        yield f"{ROUGH} marks a rough figure: it rests on few rows, on few of one class, or on few groups."
