"""Two runs on the same raw rows. Each reads the logs by its own recipe, and the rows are paired by their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs import pieces
from ctrmill.formats.logs.frames import Frame, Given
from ctrmill.formats.logs.log import Log, Reading
from ctrmill.formats.logs.matching import partitions_of
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation import paired
from ctrmill.train.inference.input_drift import InputDrift
from ctrmill.train.inference.predictor import Predictor, open_for, recipe_of
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.task import outcomes, scales


@dataclass(frozen=True)
class _Scored:
    tasks: Sequence[str]
    real: Sequence[bool]  # whether each is of a target
    total: int  # rows, kept and rejected
    first_reason: str | None
    rows: NDArray[np.int64]  # the numbers of the N that were scored
    outcomes: NDArray[np.float32]  # [N, T]: NaN where a row does not count for the task
    outputs: NDArray[np.float64]  # [N, T]: a label's logit, or a target's score
    weights: NDArray[np.float32]


@dataclass(frozen=True)
class Outcome:
    rows: int
    rejected: int
    tasks: dict[str, paired.Task]
    seen: tuple[tuple[str, ...], tuple[str, ...]]  # for each run, the logs that it was trained or chosen on


def _score(run: Run, logs: Sequence[Log], towers: int | None) -> _Scored:
    predictor, found, total, reason = Predictor(run, Towers(towers)), [], 0, None
    model, drift = predictor.model, InputDrift(predictor)
    means, spreads = scales(model.tasks, model.fields)
    with terminal.progress(f"Scoring with {run.name}", None) as advance:
        for block, logits in predictor.score(logs):
            drift.count(block)
            weights = np.ones(len(block), np.float32) if block.weight is None else block.weight
            found.append((block.rows, outcomes(model.tasks, model.fields, block), logits * spreads + means, weights))
            total += len(block) + len(block.rejected)
            if reason is None and len(block.rejected):
                reason = "{file}, line {line}: {reason}".format_map(block.rejected[:1].to_pylist()[0])
            advance(len(block), f"{total:,} rows")
    if not found:
        raise DataError(f"There are no rows in {logs[0].path}. Check the logs.")
    drift.warn(f"For {run.name}: ")
    names, real = [task.name for task in model.tasks], [task.is_target(model.fields) for task in model.tasks]
    scored = _Scored(names, real, total, reason, *map(np.concatenate, zip(*found, strict=True)))
    if bad := np.count_nonzero(~np.isfinite(scored.outputs).all(1)):
        raise DataError(
            f"{run.folder} overflows on {bad:,} rows. `ctrmill predict` shows which: look for huge numbers."
        )
    return scored


def _tasks(
    a: _Scored, b: _Scored, in_a: NDArray[np.bool_], in_b: NDArray[np.bool_]
) -> Iterator[tuple[str, paired.Task]]:
    """Two tasks are the same if their labels are, whatever their names: one model's `click` is another's `ctr`."""
    theirs = b.outcomes[in_b].T
    for index, (name, own) in enumerate(zip(a.tasks, a.outcomes[in_a].T, strict=True)):
        alike = (other for other, real in enumerate(b.real) if real == a.real[index])
        if same := [other for other in alike if np.array_equal(theirs[other], own, equal_nan=True)]:
            twin = next((other for other in same if b.tasks[other] == name), same[0])
            counted = ~np.isnan(own) & (a.weights[in_a] > 0)
            columns = own, a.outputs[in_a, index], b.outputs[in_b, twin], a.weights[in_a]
            values, *rest = (column[counted].astype(np.float64) for column in columns)
            yield name, paired.target_task(values, *rest) if a.real[index] else paired.task(values == 1, *rest)


def _seen(run: Run, digests: dict[str, set[str]]) -> tuple[str, ...]:
    """Warns of the logs that the run, or one that it started from, was trained or chosen on."""
    used = {log.digest for log in run.record.seen if log.split != "test" and log.rows}
    paths = tuple(path for path, own in digests.items() if own & used)
    if paths:
        terminal.log.warning(
            f"{run.folder} was trained or validated on {paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}, "
            "so its figures here are too good. Compare on logs that neither model has seen."
        )
    return paths


def _digests(log: Log, runs: Sequence[Run]) -> set[str]:
    """Those that the runs' versions may have for the log, which depend on the partition columns that were read."""
    scans = [pieces.scan(pieces.Piece(log))]
    read = [sorted(partitions_of(log.path, run.encoding.recipe).items()) for run in runs]
    choices = {some for each in read for count in range(len(each) + 1) for some in combinations(each, count)}
    return {pieces.digest(scans, partitions) for partitions in choices}


def compare(first: Run, second: Run, given: Given, reading: Reading, towers: int | None) -> Outcome:
    given = given.collected() if isinstance(given, Frame) else given
    with terminal.warning_once():
        logs_a = open_for(first, given, recipe_of(first), reading)
        same = given if isinstance(given, Frame) else [log.path for log in logs_a]
        logs_b = open_for(second, same, recipe_of(second), reading)
    runs = first, second
    digests = {log.path: {given.digest()} if isinstance(given, Frame) else _digests(log, runs) for log in logs_a}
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
