"""An evaluation as tables and sentences, the same for the terminal and the page."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from ctrmill.formats.core.terminal import cell
from ctrmill.train.report.findings import Figures, Segment, TaskFigures
from ctrmill.train.tasks import paired

FEW_GROUPS = 30  # for GAUC
ROUGH = "≈"
REACH = "± 95%"

Table = tuple[list[str], list[list[object]]]  # a header, and rows


def interval(found: Figures, metric: str) -> str:
    bounds = found.intervals.get(metric)
    return " to ".join(map(cell, bounds)) if bounds else "–"


def _reach(found: Figures, metric: str) -> object:
    """Half the width of the interval."""
    bounds = found.intervals.get(metric)
    return (bounds[1] - bounds[0]) / 2 if bounds else "–"


def value(found: Figures, metric: str) -> object:
    """A figure, marked if it rests on too little."""
    own, rough = getattr(found, metric), found.gauc_groups < FEW_GROUPS if metric == "gauc" else found.rough
    return f"{ROUGH}{cell(own)}" if rough and own is not None else own


def figures(title: str, named: Iterable[tuple[str, Figures]], gauc_by: str | None, target: bool) -> Table:
    """Of one kind of task. Only the first metric has its interval here, so that a row fits in 80 columns."""
    if target:
        return [title, "rows", "RMSE", REACH, "MAE"], [
            [name, f.rows, value(f, "rmse"), _reach(f, "rmse"), value(f, "mae")] for name, f in named
        ]
    others = {"logloss": "log loss", "calibration": "calibration"} | ({} if gauc_by is None else {"gauc": "GAUC"})
    return [title, "rows", "positives", "AUC", REACH, *others.values()], [
        [name, f.rows, f.positives, value(f, "auc"), _reach(f, "auc"), *(value(f, metric) for metric in others)]
        for name, f in named
    ]


def changes(title: str, named: Iterable[tuple[str, paired.TaskChange]]) -> Table:
    """Of model B beside model A."""
    rows: list[list[object]] = []
    for name, task in named:
        for metric, found in (*task.shown, *([("calibration", task.calibration)] if task.calibration else ())):
            change = None if found.difference is None else f"{found.difference:+.5f}"
            reach = "" if found.low is None or found.high is None else f"{(found.high - found.low) / 2:.5f}"
            rows.append([name, task.rows, metric, found.a, found.b, change, reach])
    return [title, "rows", "metric", "A", "B", "B − A", REACH], rows


def by_column(task: TaskFigures) -> dict[str, tuple[Segment, ...]]:
    return {by: tuple(own) for by, own in groupby(task.segments, lambda segment: segment.by)}


def by_kind(tasks: Mapping[str, TaskFigures], gauc_by: str | None) -> Iterator[Table]:
    """A table of the labels and one of the targets, the main task's first."""
    for target in dict.fromkeys(task.target for task in tasks.values()):
        named = ((name, task) for name, task in tasks.items() if task.target == target)
        yield figures("target" if target else "task", named, gauc_by, target)


def segments(found: Iterable[Segment], by: str | None, gauc_by: str | None, target: bool) -> Table:
    return figures(by or "", ((segment.value or "(missing)", segment) for segment in found), gauc_by, target)


def remarks(tasks: Mapping[str, TaskFigures], unclicked_conversions: int | None) -> Iterator[str]:
    for name, task in tasks.items():
        if task.rows and task.logloss is None and task.rmse is None:
            yield f"Nothing can be measured for {name}: every row has a weight of 0."
        elif task.target:
            if task.rough:
                yield f"These figures are rough for {name}: only {task.rows} rows have it."
        elif task.auc is None:
            yield f"AUC is undefined for {name}: it needs rows of both classes, with weights above 0."
        elif task.rough:
            fewer = min(task.positives, task.rows - task.positives)
            yield f"These figures are rough for {name}: its rarer class has only {fewer} rows."
        if 0 < task.gauc_groups < FEW_GROUPS:
            groups = "one group has" if task.gauc_groups == 1 else f"{task.gauc_groups} groups have"
            yield f"GAUC is rough for {name}: only {groups} rows of both classes."
        if error := max(each.auc_error for each in (task, *task.segments)):
            yield f"AUC is within {error:.1g} of the exact one for {name}: there are too many scores to keep them all."
    if unclicked_conversions:
        yield f"{unclicked_conversions:,} rows have a conversion but no click, and count as neither."


def footnotes(tasks: Mapping[str, TaskFigures], gauc_by: str | None) -> Iterator[str]:
    """To go under the tables."""
    for name, task in tasks.items():
        if gauc_by is not None and not task.target:
            yield (
                f"GAUC of {name} is by {gauc_by}. Groups with both classes: {task.gauc_groups:,}; "
                f"with one, and so skipped: {task.gauc_skipped:,}."
            )
    if any(own.rough or 0 < own.gauc_groups < FEW_GROUPS for task in tasks.values() for own in (task, *task.segments)):
        yield f"{ROUGH} marks a rough figure: it rests on few rows, on few of one class, or on few groups."
