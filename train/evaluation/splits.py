"""A run's metrics on a split: for each task, over all rows and in each segment."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import parts
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation.groups import Groups, Numbering
from ctrmill.train.inference import loader, scoring
from ctrmill.train.inference.scoring import Scored
from ctrmill.train.models.esmm import Esmm
from ctrmill.train.report.findings import Curves, Evaluation, Segment, Split, Task
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.metrics import ScoreCounts

CHUNK_ROWS = 1 << 20  # that are counted at once. Numbering a key's values costs as much for a few rows as for many


class Summary:
    """Counts one task's rows, a chunk at a time."""

    def __init__(self, counts: scoring.Counts, groups: Groups | None) -> None:
        """`counts` is empty. A target has no GAUC."""
        self._groups, self._values = groups if isinstance(counts, ScoreCounts) else None, Numbering(pa.large_string())
        self._whole, self._segments = counts, type(counts)()

    def add(self, rows: pa.RecordBatch) -> None:
        """The columns are those of `Scored.task` as `label`, `logit` and `weight`,
        and the keys `by` and `gauc` if they are asked for."""
        columns, segmented = (rows["label"], rows["logit"], rows["weight"]), "by" in rows.column_names
        segments = self._values(rows["by"]) if segmented else np.zeros(len(rows), np.int64)
        self._whole.add(*columns)
        if segmented:
            self._segments.add(*columns, segments)
        if self._groups:
            self._groups.add(*columns, rows["gauc"], segments)

    def _gaucs(self, segments: int | None) -> list[dict[str, float]]:
        return [*map(vars, self._groups.aucs(segments))] if self._groups else [{}] * (segments or 1)

    def task(self) -> Task:
        counts, values = self._segments, self._values.values.to_pylist()
        columns = values, counts.positives.tolist(), counts.by_segment(), self._gaucs(len(values)) if values else []
        segments = [
            Segment(value=value, positives=ones, **vars(metrics), **grouped)  # type: ignore[arg-type]
            for value, ones, metrics, grouped in zip(*columns, strict=True)
        ]
        return Task(
            target=not isinstance(counts, ScoreCounts),
            positives=int(self._whole.positives.sum()),
            segments=tuple(sorted(segments, key=lambda segment: (-segment.rows, segment.value))),
            **asdict(self._whole.metrics()),
            **self._gaucs(None)[0],  # type: ignore[arg-type]
        )

    def curves(self) -> Curves:
        if not isinstance(self._whole, ScoreCounts):
            return Curves((), ())
        roc = np.stack(self._whole.roc_points(), axis=1).round(5).tolist()
        return Curves(tuple(map(tuple, roc)), tuple(self._whole.calibration_bins()))


def _chunks(
    batches: Iterable[Scored], keys: dict[str, int], advance: terminal.Advance
) -> Iterator[list[pa.RecordBatch]]:
    """By task, about `CHUNK_ROWS` rows at a time. `keys` gives each wanted key's place in a batch."""
    held, rows = [], 0
    for scored in batches:
        tasks = []
        for index, counted in enumerate(scored.counted.T):
            columns = dict(zip(("label", "logit", "weight"), scored.task(index), strict=True))
            tasks.append(
                pa.record_batch(columns | {key: scored.batch.keys[at].filter(counted) for key, at in keys.items()})
            )
        held.append(tasks)
        advance(len(scored.batch))
        if (rows := rows + len(scored.batch)) >= CHUNK_ROWS:
            yield [*map(pa.concat_batches, zip(*held, strict=True))]
            held, rows = [], 0
    if held:
        yield [*map(pa.concat_batches, zip(*held, strict=True))]


def evaluate(
    run: Run, versions: Sequence[Version], split: Split, by: str | None, gauc: str | None, towers: Towers
) -> Evaluation:
    """The versions must have the run's labels, the keys, and some rows in the split."""
    newest = versions[-1].manifest  # the others, if any, have its columns and its sampling
    keys = {name: newest.schema.keys.index(key) for name, key in (("by", by), ("gauc", gauc)) if key is not None}
    stored, network, unkeyed = parts.of_split(versions, split), loader.load(run, towers), 0
    with ExitStack() as stack:
        stack.enter_context(leases.in_use(*(version.path for version in versions)))
        stack.enter_context(network.towers.failures())
        advance = stack.enter_context(terminal.progress("Scoring", rows := parts.count_rows(stored)))
        summaries = {
            task.name: Summary(scoring.counter(network.model, task), Groups(rows, stack) if gauc is not None else None)
            for task in network.model.tasks
        }
        scores = scoring.score(network, stored, newest.negative_rate if split == "train" else 1.0)
        for chunk in _chunks(scores, keys, advance):
            for summary, own in zip(summaries.values(), chunk, strict=True):
                summary.add(own)
            unkeyed += pc.equal(chunk[0]["gauc"], "").true_count if gauc is not None else 0
        tasks = {name: summary.task() for name, summary in summaries.items()}
    if unkeyed:
        terminal.log.warning(f"{unkeyed:,} rows have no '{gauc}', so GAUC leaves them out.")
    unclicked = None
    if isinstance(model := network.model, Esmm):
        splits = (version.manifest.splits[split] for version in versions)
        unclicked = sum(each.positives[model.conversion] for each in splits if each.rows) - tasks["pay"].positives
    return Evaluation(
        step=run.best.state.step,
        split=split,
        by=by,
        gauc_by=gauc,
        tasks=tasks,
        curves={name: summary.curves() for name, summary in summaries.items()},
        unclicked_conversions=unclicked,
    )
