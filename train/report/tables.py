"""An evaluation as tables and sentences, the same for the terminal and the page."""

from collections.abc import Iterable, Iterator, Mapping

from ctrmill.train.report.findings import Figures, Segment, Task

FEW_ROWS = 100  # with this many of a class, an AUC's standard error is about 0.03

Table = tuple[list[str], list[list[object]]]  # a header, and rows


def figures(title: str, named: Iterable[tuple[str, Figures]], gauc_by: str | None, target: bool) -> Table:
    """Of one kind of task."""
    if target:
        return [title, "rows", "RMSE", "MAE"], [[name, f.rows, f.rmse, f.mae] for name, f in named]
    header = [title, "rows", "positives", "AUC", "log loss", "calibration"]
    header += [] if gauc_by is None else [f"GAUC by {gauc_by}", "groups", "skipped"]
    rows: Iterable[list[object]] = (
        [name, f.rows, f.positives, f.auc, f.logloss, f.calibration, f.gauc, f.gauc_groups, f.gauc_skipped]
        for name, f in named
    )
    return header, [row[: len(header)] for row in rows]


def by_kind(tasks: Mapping[str, Task], gauc_by: str | None) -> Iterator[Table]:
    """A table of the labels and one of the targets, the main task's first."""
    for target in dict.fromkeys(task.target for task in tasks.values()):
        named = ((name, task) for name, task in tasks.items() if task.target == target)
        yield figures("target" if target else "task", named, gauc_by, target)


def segments(found: Iterable[Segment], by: str | None, gauc_by: str | None, target: bool) -> Table:
    return figures(by or "", ((segment.value or "(missing)", segment) for segment in found), gauc_by, target)


def remarks(tasks: Mapping[str, Task], unclicked_conversions: int | None) -> Iterator[str]:
    for name, task in tasks.items():
        if task.rows and task.logloss is None and task.rmse is None:
            yield f"Nothing can be measured for {name}: every row has a weight of 0."
        elif task.target:
            if task.rows < FEW_ROWS:
                yield f"These figures are rough for {name}: only {task.rows} rows have it."
        elif task.auc is None:
            yield f"AUC is undefined for {name}: it needs rows of both classes, with weights above 0."
        elif (fewer := min(task.positives, task.rows - task.positives)) < FEW_ROWS:
            yield f"These figures are rough for {name}: its rarer class has only {fewer} rows."
        if error := max(each.auc_error for each in (task, *task.segments)):
            yield f"AUC is within {error:.1g} of the exact one for {name}: there are too many scores to keep them all."
    if unclicked_conversions:
        yield f"{unclicked_conversions:,} rows have a conversion but no click, and count as neither."
