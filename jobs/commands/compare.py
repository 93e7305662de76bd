"""`ctrmill compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, GateError, UsageError
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.jobs import reading
from ctrmill.jobs.commands.evaluate import SplitFlag
from ctrmill.jobs.flags import Device, Flag, Lines, Location, Plugin, Shown, Towers, each
from ctrmill.jobs.starting import start
from ctrmill.train.evaluation import sources
from ctrmill.train.evaluation.gate import Gate, SegmentChange, decided
from ctrmill.train.report import tables
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.paired import Difference


@dataclass(frozen=True)
class Compared(Shown):
    rows: int
    rejected: int
    auc: Difference  # this and the next are of the first task that the models share
    logloss: Difference
    tasks: dict[str, Figures]
    worse: bool  # whether B is, over all rows
    seen_by_a: tuple[str, ...]  # the logs that it was trained or validated on
    seen_by_b: tuple[str, ...]
    segments: tuple[SegmentChange, ...] = ()
    failures: tuple[str, ...] = ()  # the rules of the gate that B breaks
    keys: tuple[str, ...] = ()  # the intervals allow for rows that share a value of one of these
    level: float = 0.95  # of the intervals

    def lines(self) -> Lines:
        yield terminal.table(*tables.changes("task", self.tasks.items(), self.level))
        for name in self.tasks if self.segments else ():
            named = ((f"{each.by}={each.value}", each.tasks[name]) for each in self.segments)
            yield from ("", terminal.table(*tables.changes(f"{name}, where", named, self.level)))
        if better := decided(self.tasks, better=True):
            yield f"B is better than A in {better}."
        yield from self.failures
        if not better and not self.failures:
            yield "Neither is shown to be better."


def compare(
    run_a: Annotated[Location, Flag("The run to beat, such as the one being served.")],
    run_b: Annotated[Location, Flag("The run that would replace it.")],
    logs: Annotated[Any, Flag("Labelled raw logs; or a dataset version, or STORE@tag.", "LOGS|DATASET", list[str])],
    *,
    gate: Annotated[bool, Flag("Exit with 4 if B is worse. Each of the next three flags implies it.")] = False,
    min_gain: Annotated[float | None, Flag("B must gain this much in the main task's first metric.", "X")] = None,
    calibration: Annotated[
        str | Sequence[float] | None,
        Flag("Bounds on B's mean score over the rate, as in 0.9,1.1.", "LOW,HIGH", str | None),
    ] = None,
    segments: Annotated[
        Sequence[str],
        Flag("B must not be worse in this segment, or in any of a column's. May be repeated.", "COLUMN[=VALUE]"),
    ] = (),
    level: Annotated[float, Flag("Of the intervals, and so of the evidence that B is worse.", "P")] = 0.95,
    split: SplitFlag = "test",
    towers: Towers = None,
    device: Device = "auto",
    plugin: Plugin = (),
    **flags: Unpack[reading.Flags],
) -> Compared:
    """Compare two runs on the same labelled rows, each with its own recipe and vocabulary.

    B is worse if, for any task that both predict, the whole 95% interval of the paired difference in a metric,
    such as AUC or log loss, is on the worse side of 0.
    \f
    In Python, `logs` may be a pandas, Polars, Arrow or Spark frame. Its rows are scored in this process.
    """
    runs, rules = (Run.open(run_a), Run.open(run_b)), Gate(min_gain, calibration, each(segments), level)
    source, columns = sources.find(logs, split, Reading(**flags)), [each.column for each in rules.segments]
    own = [source.for_run(run) if isinstance(source, sources.StoredSplit) else source for run in runs]
    if isinstance(own[1], sources.StoredSplit):
        own[1].require(columns)
    if runs[0].retrieves or runs[1].retrieves:
        from ctrmill.train.retrieval import measuring

        if columns:
            raise UsageError("Retrieval models are compared over all users. Leave out --segments.")
        sides = [measuring.Cases.open(*each, towers, device) for each in zip(runs, own, strict=True)]
        tasks, rows, rejected = measuring.compare(sides, level), len(sides[0].cases), sides[0].rejected
        seen_by, keys, looks_encoded = [each.seen for each in sides], runs[0].encoding.recipe.keys[:1], False
        divided: tuple[SegmentChange, ...] = ()
    else:
        start(plugin)
        from ctrmill.train.devices import towers as devices
        from ctrmill.train.evaluation import comparison

        pair = comparison.compare(runs, own, columns, devices.Towers(towers, device))
        tasks, divided, rows = pair.tasks(level=level), pair.segments(rules.segments, level), len(pair.a.numbers)
        rejected, seen_by, keys = pair.sides[0].read.rows - rows, [each.seen for each in pair.sides], tuple(pair.keys)
        looks_encoded = any(each.drift.looks_encoded for each in pair.sides)
    main, failures = next(iter(tasks.values())), tuple(rules.failures(tasks, divided))
    worse = bool(decided(tasks, better=False))
    found = main.auc, main.logloss, tasks, worse, seen_by[0], seen_by[1], divided, failures, keys, level
    result = Compared(rows, rejected, *found)
    if gate or rules.has_rules:
        if looks_encoded:
            raise DataError("The gate cannot judge on ids. Give it raw logs, or the dataset version's own folder.")
        if seen := seen_by[0] or seen_by[1]:
            run = run_a if seen_by[0] else run_b
            raise DataError(
                f"The gate cannot judge on {seen[0]}, as {run} was trained or validated on it. "
                "Give it later logs, or a dataset version's test split."
            )
        if failures:
            raise GateError(f"{run_b} (B) does not pass beside {run_a} (A). {' '.join(failures)}", result)
        rules.require_evidence(tasks, divided)
    return result
