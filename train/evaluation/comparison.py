"""Two runs on the same rows. Each reads them in its own way, and the rows are paired by their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation import scored
from ctrmill.train.evaluation.columns import memberships
from ctrmill.train.evaluation.gate import Named, SegmentChange
from ctrmill.train.evaluation.scored import Chunk, Scoring
from ctrmill.train.evaluation.sources import RawLogs, Source
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks import paired
from ctrmill.train.tasks.metrics import Codes

MAX_SEGMENTS = 100  # of one column
ROW_BYTES = 256  # at the peak: both runs' outputs, and the arrays that sort them for AUC


@dataclass(frozen=True)
class Pair:
    """Both runs' outputs for the rows that both could read."""

    scorings: tuple[Scoring, Scoring]
    a: Chunk
    b: Chunk

    @cached_property
    def _twins(self) -> dict[int, int]:
        """B's task for each of A's that has one. Their labels decide: one model's `click` is another's `ctr`."""
        mine, theirs = (
            [(task.name, task.is_target(model.fields)) for task in model.tasks]
            for model in (each.network.model for each in self.scorings)
        )
        found = {}
        for index, (name, real) in enumerate(mine):
            alike = (other for other, (_, also) in enumerate(theirs) if also == real)
            if same := [at for at in alike if np.array_equal(self.b.outcomes[:, at], self.a.outcomes[:, index], True)]:
                found[index] = next((at for at in same if theirs[at][0] == name), same[0])
        if not found:
            first, second = (each.run.folder for each in self.scorings)
            raise UsageError(
                f"{first} predicts {', '.join(dict(mine))} and {second} predicts {', '.join(dict(theirs))}, whose "
                "labels differ in these rows. Compare models of the same label."
            )
        return found

    @cached_property
    def keys(self) -> dict[str, Codes]:
        """For each key of either run's recipe: a number for each row's value, or -1 where it has none."""
        texts, found = self.a.columns | self.b.columns, {}
        for name in (name for each in self.scorings for name in each.keys):
            codes = texts[name].dictionary_encode().indices
            found[name] = np.where(pc.equal(texts[name], ""), -1, np.asarray(codes, np.int64))
        return found

    def tasks(self, rows: Codes | slice = slice(None), level: float = 0.95) -> dict[str, paired.TaskChange]:
        """The paired differences of each task that the runs share, on these rows."""
        model, found = self.scorings[0].network.model, {}
        for index, twin in self._twins.items():
            columns = self.a.outcomes[rows, index], self.a.outputs[rows, index], self.b.outputs[rows, twin]
            counted, task = ~np.isnan(columns[0]) & (self.a.weights[rows] > 0), model.tasks[index]
            truths, a, b, weights = (each[counted].astype(np.float64) for each in (*columns, self.a.weights[rows]))
            shared = paired.Rows(truths, weights, [key[rows][counted] for key in self.keys.values()], level)
            found[task.name] = (paired.target_task if task.is_target(model.fields) else paired.task)(a, b, shared)
        return found

    def _members(self, wanted: Named) -> Iterator[tuple[str, str, Codes]]:
        rows, values = memberships((self.a.columns | self.b.columns)[wanted.column])
        counts = pa.Table.from_struct_array(pc.value_counts(values))
        ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"]
        if wanted.value is not None and not pc.equal(values, wanted.value).true_count:
            raise DataError(
                f"No row has {wanted}, so that segment cannot be judged. The commonest values are: "
                f"{', '.join(map(repr, ranked[:8].to_pylist()))}."
            )
        if wanted.value is None and ranked[MAX_SEGMENTS:]:
            terminal.log.warning(
                f"'{wanted.column}' has {len(ranked):,} values. The {MAX_SEGMENTS} commonest are judged."
            )
        for value in ranked[:MAX_SEGMENTS].to_pylist() if wanted.value is None else [wanted.value]:
            yield wanted.column, value, rows[np.asarray(pc.equal(values, value))]

    def segments(self, wanted: Sequence[Named]) -> tuple[SegmentChange, ...]:
        """Their intervals are widened by Bonferroni's rule, or else among many segments one would lose by chance."""
        members = {(column, value): rows for each in wanted for column, value, rows in self._members(each)}
        level = 1 - 0.05 / max(len(members), 1)
        return tuple(SegmentChange(*names, self.tasks(rows, level)) for names, rows in members.items())


def _shared(own: Chunk, other: Chunk) -> Chunk:
    rows = np.isin(own.numbers, other.numbers, kind="table")
    columns = {name: column.filter(rows) for name, column in own.columns.items()}
    return Chunk(own.numbers[rows], own.outcomes[rows], own.outputs[rows], own.weights[rows], columns)


def _all_rows(scoring: Scoring, most: int | None, room: int) -> Chunk:
    """Stops as soon as it is clear that comparing the rows would take more than `room` bytes."""
    chunks = []
    for chunk in scoring.chunks(most):
        rows = scoring.total if most else max(scoring.total, scoring.expected or 0)
        if rows * ROW_BYTES > room:
            raise UsageError(
                f"Comparing {rows:,} rows takes {terminal.size(rows * ROW_BYTES)} of memory, and {terminal.size(room)} "
                f"is free. Compare on at most {room // ROW_BYTES:,} rows, or use `ctrmill evaluate` on each run."
            )
        chunks.append(chunk)
    return Chunk.concat(chunks)


def pair(first: Scoring, second: Scoring, most: int | None = None) -> Pair:
    """Both runs' outputs for all rows, or for the first batches that hold `most` of them."""
    room = machine.available_bytes()
    a, b = (_all_rows(each, most, room) for each in (first, second))
    if first.total != second.total:
        raise DataError(
            f"One run reads {first.total:,} rows, and the other {second.total:,}. If the logs are still being "
            "written, wait; otherwise say whether they have a header, with --header."
        )
    return Pair((first, second), _shared(a, b), _shared(b, a))


def compare(runs: Sequence[Run], sources: Sequence[Source], columns: Sequence[str], towers: Towers) -> Pair:
    """Each run has its own source. B reads the `columns`."""
    with terminal.warning_once():
        first = scored.with_keys(runs[0], sources[0], towers)
        own = sources[1]
        if isinstance(own, RawLogs) and first.paths:  # by now, a pattern may match more files
            own = replace(own, given=list(first.paths))
        second = scored.with_keys(runs[1], own, towers, columns)
    found = pair(first, second)
    for each in (first, second):
        each.warn(f"For {each.run.name}: ")
    rows, reason = len(found.a.numbers), first.first_reason or second.first_reason
    if not rows:
        raise DataError(f"No row could be read by both. The first: {reason}.")
    if reason:
        terminal.log.warning(
            f"{first.total - rows:,} of {first.total:,} rows are left out for both models. One: {reason}."
        )
    return found
