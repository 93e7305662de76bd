"""A run's figures on some rows: for each task, over all rows and in each segment."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import CtrmillError
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation import comparison, scored
from ctrmill.train.evaluation.groups import Groups
from ctrmill.train.evaluation.sources import Source, StoredSplit
from ctrmill.train.evaluation.summary import Summary
from ctrmill.train.inference.input_drift import StoredDrift
from ctrmill.train.models.esmm import Esmm
from ctrmill.train.report.findings import Change, Evaluation
from ctrmill.train.runs.run import RECORD, Run

CHANGE_ROWS = 2_000_000  # on which a run is compared with the one that it started from. They are held in memory


@dataclass(frozen=True)
class Measured:
    evaluation: Evaluation
    rejected: int  # rows of raw logs
    seen: tuple[str, ...]  # the raw logs that the run was trained or chosen on


def measure(
    run: Run, source: Source, by: Sequence[str], gauc: str | None, towers: Towers, with_change: bool = False
) -> Measured:
    scoring, kept, unkeyed = scored.score(run, source, towers, by, [gauc] if gauc is not None else []), 0, 0
    model = scoring.network.model
    with ExitStack() as stack:
        groups = None if gauc is None else partial(Groups, scoring.expected or 0, stack)
        summaries = {task.name: Summary(task.is_target(model.fields), by, groups) for task in model.tasks}
        for chunk in scoring.chunks():
            keys, weights = None if gauc is None else chunk.columns[gauc], chunk.weights.astype(np.float64)
            for summary, truths, outputs in zip(summaries.values(), chunk.outcomes.T, chunk.outputs.T, strict=True):
                summary.add(truths.astype(np.float64), outputs, weights, chunk.columns, keys)
            kept, unkeyed = kept + len(weights), unkeyed + (0 if keys is None else pc.equal(keys, "").true_count)
        ranges = {name: own.names.to_pylist() for name, own in scoring.ranges.items()}
        tasks = {name: summary.task(ranges) for name, summary in summaries.items()}
    if unkeyed:
        terminal.log.warning(f"{unkeyed:,} rows have no '{gauc}', so GAUC leaves them out.")
    found = Evaluation(
        step=run.best.state.step,
        date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        split=source.split if isinstance(source, StoredSplit) else "test",
        gauc_by=gauc,
        tasks=tasks,
        curves={name: summary.curves() for name, summary in summaries.items()},
        coverage=scoring.drift.coverage if isinstance(scoring.drift, StoredDrift) else {},
    )
    if not isinstance(source, StoredSplit):
        scoring.warn()
        if rejected := scoring.total - kept:
            terminal.log.warning(f"{rejected:,} of {scoring.total:,} rows are left out. One: {scoring.first_reason}.")
        return Measured(found, rejected, scoring.seen)
    if isinstance(model, Esmm):
        splits = (version.manifest.splits[source.split] for version in source.versions)
        conversions = sum(each.positives[model.conversion] for each in splits if each.rows)
        found = replace(found, unclicked_conversions=conversions - tasks["pay"].positives)
    if with_change and run.record.warm_start:
        found = replace(found, change=_change(run.record.warm_start, scoring, source, towers))
    return Measured(found, 0, ())


def _change(start: str, scoring: scored.Scoring, source: StoredSplit, towers: Towers) -> Change:
    """Beside the run that it started from, on the newest version's rows. That run may be gone, or not read them."""
    try:
        older, own = Run.open(start), scoring.run
    except CtrmillError:
        return Change(unmeasured=f"Its {RECORD} can no longer be read.")
    before, now = older.record.settings, own.record.settings
    names = [{*run.record.fields.names} for run in (older, own)]
    change = Change(
        settings={key: (before[key], value) for key, value in now.items() if before.get(key, value) != value},
        added=tuple(sorted(names[1] - names[0])),
        removed=tuple(sorted(names[0] - names[1])),
    )
    newest = replace(source, versions=source.versions[-1:])
    try:
        theirs = newest.for_run(older)
        theirs.require()
    except CtrmillError:
        return replace(change, unmeasured="It cannot read these rows. `ctrmill compare` can give both the raw logs.")
    try:
        pair = (
            scored.with_keys(older, theirs, towers),
            scoring if len(source.versions) == 1 else scored.score(own, newest, towers),
        )
        return replace(change, tasks=comparison.pair(*pair, most=CHANGE_ROWS).tasks())
    except CtrmillError as error:
        return replace(change, unmeasured=str(error))
