"""Measures a run on labelled rows: for each task, over all rows and in each segment."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import CtrmillError
from ctrmill.formats.features.ranked_lists import number_groups
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation import comparison
from ctrmill.train.evaluation.columns import memberships
from ctrmill.train.evaluation.labelled_rows import LabelledRows, ScoredChunk, open_rows, with_keys
from ctrmill.train.evaluation.sources import LabelledSource, StoredSplit
from ctrmill.train.inference.input_drift import StoredDrift
from ctrmill.train.models.esmm import Esmm
from ctrmill.train.report.findings import Change, Evaluation
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tasks.figures import Codes, Figures
from ctrmill.train.tasks.gauc import Groups, Numbering
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.meter import Meter
from ctrmill.train.tasks.ranked import RankedKind

CHANGE_ROWS = 2_000_000  # on which a run is compared with the one that it started from. They are held in memory


class TaskMeters:
    """Measures one task over all rows, and in each segment of the columns in `by`."""

    def __init__(self, kind: Kind, by: Sequence[str], hold: Callable[[], Groups], gauc: bool) -> None:
        """In what `hold` makes, rows wait until all have come: for GAUC, and for a ranked list."""
        self._kind, make = kind, partial(kind.meter, hold if gauc else None)
        self.whole, self._divided = make(), {name: (make(), Numbering(pa.large_string())) for name in by}
        self.constant = Meter(self._kind)  # of the model that ignores every field
        meters = self.whole, *(meter for meter, _ in self._divided.values())
        self._waiting = {meter: hold() for meter in meters if isinstance(kind, RankedKind)}
        self._group = str(self._kind.fields.schema.group)

    def add(self, chunk: ScoredChunk, task: int, groups: pa.Array | None) -> None:
        """Count a chunk's rows for the model's task of this index. `groups` is the column for GAUC."""
        truths, logits = chunk.truths[:, task], chunk.logits[:, self._kind.place].astype(np.float64)
        counted = ~np.isnan(truths)

        def include(meter: Meter, rows: Codes, segments: Codes) -> None:
            meter.add(truths[rows], logits[rows], chunk.weights[rows], segments, groups and groups.take(rows))
            if waiting := self._waiting.get(meter):
                values = chunk.columns[self._group].take(rows)
                own = truths[rows], logits[rows, 0], chunk.weights[rows]
                waiting.add(*own, values, segments)
                alone = np.flatnonzero(pc.equal(values, ""))  # `waiting` drops these, and they are to be counted
                meter.add_groups(own[0][alone], own[1][alone], own[2][alone], segments[alone], np.full_like(alone, -1))

        include(self.whole, rows := np.flatnonzero(counted), np.zeros_like(rows))
        guesses = np.tile(self._kind.prior(), (len(rows), 1))
        self.constant.add(truths[rows], guesses, chunk.weights[rows], np.zeros_like(rows), None)
        for name, (meter, numbering) in self._divided.items():
            rows, values = memberships(chunk.columns[name])
            include(meter, rows[counted[rows]], numbering(values.filter(counted[rows])))

    def figures(self, ranges: Mapping[str, Sequence[str]]) -> Figures:
        """Give the task's figures. A column's segments come largest first, but its `ranges` keep their order."""
        while self._waiting:
            meter, waiting = self._waiting.popitem()
            for batches in filter(None, map(list, waiting.partitions())):
                rows = pa.concat_batches(batches)
                truths, scores, weights, own = (np.asarray(rows[at]) for at in (0, 1, 2, 4))
                meter.add_groups(truths, scores, weights, own, number_groups(rows["group"], self._group))
        segments: list[Figures] = []
        for name, (meter, numbering) in self._divided.items():
            named = zip(numbering.values.to_pylist(), meter.details(), strict=False)
            found = (Figures(figures, by=name, value=value) for value, figures in named)
            places = {value: at for at, value in enumerate(ranges.get(name, ()))}
            segments += sorted(found, key=lambda each: (places.get(each.value, len(places)), -each.rows, each.value))
        return Figures(self.whole.details()[0], segments=tuple(segments))


def measure(
    run: Run, source: LabelledSource, by: Sequence[str], gauc: str | None, towers: Towers, with_change: bool = False
) -> tuple[Evaluation, int, tuple[str, ...]]:
    """Give the run's figures, the number of raw rows that were rejected, and the raw logs that it has seen before."""
    needed = [name for name in (gauc, run.record.fields.schema.group) if name is not None]
    rows, unkeyed = open_rows(run, source, towers, by, needed), 0
    model = rows.scorer.model
    with ExitStack() as stack:
        hold = partial(Groups, rows.expected or 0, stack)
        meters = {kind.task.name: TaskMeters(kind, by, hold, gauc is not None) for kind in rows.scorer.kinds}
        for chunk in rows.chunks():
            keys = None if gauc is None else chunk.columns[gauc]
            for index, own in enumerate(meters.values()):
                own.add(chunk, index, keys)
            unkeyed += 0 if keys is None else pc.equal(keys, "").true_count
        ranges = {name: own.names.to_pylist() for name, own in rows.ranges.items()}
        tasks = {name: own.figures(ranges) for name, own in meters.items()}
    if unkeyed:
        terminal.log.warning(f"{unkeyed:,} rows have no '{gauc}', so GAUC leaves them out.")
    found = Evaluation.now(
        step=run.best.state.step,
        split=source.split if isinstance(source, StoredSplit) else "test",
        gauc_by=gauc,
        tasks=tasks,
        curves={name: own.whole.curves() for name, own in meters.items()},
        constant={name: own.constant.metrics()[0] for name, own in meters.items()},
        coverage=rows.drift.coverage if isinstance(rows.drift, StoredDrift) else {},
    )
    if not isinstance(source, StoredSplit):
        rows.warn()
        rows.read.warn()
        return found, rows.read.rejected, rows.seen
    if isinstance(model, Esmm):
        splits = (version.manifest.splits[source.split] for version in source.versions)
        conversions = sum(each.positives[model.conversion] for each in splits if each.rows)
        found = replace(found, unclicked_conversions=conversions - tasks["pay"].positives)
    if with_change and run.record.warm_start:
        found = replace(found, change=_change(run.record.warm_start, rows, source, towers))
    return found, 0, ()


def _change(start: str, rows: LabelledRows, source: StoredSplit, towers: Towers) -> Change:
    """Compare with the run in `start`, on the newest version's rows. If that fails, the result says why."""
    try:
        older, own = Run.open(start), rows.run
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
            with_keys(older, theirs, towers),
            rows if len(source.versions) == 1 else open_rows(own, newest, towers),
        )
        return replace(change, tasks=comparison.pair(*pair, most=CHANGE_ROWS).tasks())
    except CtrmillError as error:
        return replace(change, unmeasured=str(error))
