"""Two runs on the same raw rows. Each reads the logs by its own recipe, and the rows are paired by their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs import pieces
from ctrmill.formats.logs.inspection import open_logs
from ctrmill.formats.logs.log import Log, Reading
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation import paired
from ctrmill.train.inference.predictor import Predictor, recipe_of
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.task import targets


@dataclass(frozen=True)
class _Scored:
    tasks: Sequence[str]
    total: int  # rows, kept and rejected
    first_reason: str | None
    rows: NDArray[np.int64]  # the numbers of the N that were scored
    targets: NDArray[np.int8]  # [N, T]: 0 or 1, and -1 where a row does not count for the task
    logits: NDArray[np.float32]  # [N, T]
    weights: NDArray[np.float32]


@dataclass(frozen=True)
class Outcome:
    rows: int
    rejected: int
    tasks: dict[str, paired.Task]
    seen: tuple[tuple[str, ...], tuple[str, ...]]  # for each run, the logs that it was trained or chosen on


def _score(run: Run, logs: Sequence[Log], towers: int | None) -> _Scored:
    predictor, found, total, reason = Predictor(run, Towers(towers)), [], 0, None
    with terminal.progress(f"Scoring with {run.name}", None) as advance:
        for block, logits in predictor.score(logs):
            labels, counted = targets(predictor.model.tasks, predictor.model.fields.labels, block.labels)
            weights = np.ones(len(block), np.float32) if block.weight is None else block.weight
            found.append((block.rows, np.where(counted, labels, -1).astype(np.int8), logits, weights))
            total += len(block) + len(block.rejected)
            if reason is None and len(block.rejected):
                reason = "{file}, line {line}: {reason}".format_map(block.rejected[:1].to_pylist()[0])
            advance(len(block), f"{total:,} rows")
    if not found:
        raise DataError(f"There are no rows in {logs[0].path}. Check the logs.")
    names = [task.name for task in predictor.model.tasks]
    scored = _Scored(names, total, reason, *map(np.concatenate, zip(*found, strict=True)))
    if bad := np.count_nonzero(~np.isfinite(scored.logits).all(1)):
        raise DataError(
            f"{run.folder} overflows on {bad:,} rows. `ctrmill predict` shows which: look for huge numbers."
        )
    return scored


def _tasks(
    a: _Scored, b: _Scored, in_a: NDArray[np.bool_], in_b: NDArray[np.bool_]
) -> Iterator[tuple[str, paired.Task]]:
    """Two tasks are the same if their labels are, whatever their names: one model's `click` is another's `ctr`."""
    theirs = b.targets[in_b].T
    for index, (name, labels) in enumerate(zip(a.tasks, a.targets[in_a].T, strict=True)):
        same = [other for other in range(len(theirs)) if np.array_equal(theirs[other], labels)]
        if same:
            twin = next((other for other in same if b.tasks[other] == name), same[0])
            counted = (labels >= 0) & (a.weights[in_a] > 0)
            columns = a.logits[in_a, index], b.logits[in_b, twin], a.weights[in_a]
            yield name, paired.task(labels[counted] == 1, *(column[counted].astype(np.float64) for column in columns))


def _seen(run: Run, digests: dict[str, str]) -> tuple[str, ...]:
    """Warns of the logs that the run, or one that it started from, was trained or chosen on."""
    used = {log.digest for log in run.record.seen if log.split != "test" and log.rows}
    paths = tuple(path for path, digest in digests.items() if digest in used)
    if paths:
        terminal.log.warning(
            f"{run.folder} was trained or validated on {paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}, "
            "so its figures here are too good. Compare on logs that neither model has seen."
        )
    return paths


def _digest(log: Log) -> str:
    whole = pieces.Piece(log)
    return pieces.settle([whole], [pieces.scan(whole)])[2]


def compare(first: Run, second: Run, patterns: Sequence[str], reading: Reading, towers: int | None) -> Outcome:
    logs_a = open_logs(patterns, recipe_of(first), reading)
    same = recipe_of(second) == logs_a[0].recipe
    logs_b = logs_a if same else open_logs([log.path for log in logs_a], recipe_of(second), reading)
    digests = {log.path: _digest(log) for log in logs_a}
    seen = _seen(first, digests), _seen(second, digests)
    a, b = _score(first, logs_a, towers), _score(second, logs_b, towers)
    if a.total != b.total:
        raise DataError(
            f"One run reads {a.total:,} rows from the logs, and the other {b.total:,}. If they are still being "
            "written, wait; otherwise say whether they have a header, with --header."
        )
    in_a, in_b = np.isin(a.rows, b.rows, kind="table"), np.isin(b.rows, a.rows, kind="table")
    rows, reason = int(in_a.sum()), a.first_reason or b.first_reason
    if not rows:
        raise DataError(f"No row could be read. The first: {reason}.")
    if reason:
        terminal.log.warning(f"{a.total - rows:,} of {a.total:,} rows are left out for both models. One: {reason}.")
    if not (tasks := dict(_tasks(a, b, in_a, in_b))):
        raise UsageError(
            f"{first.folder} predicts {', '.join(a.tasks)} and {second.folder} predicts {', '.join(b.tasks)}, whose "
            "labels differ in these logs. Compare models of the same label."
        )
    return Outcome(rows, a.total - rows, tasks, seen)
