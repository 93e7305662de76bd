"""Compares two runs on the same rows. Each reads them in its own way, and the rows are paired by their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.ranked_lists import number_groups
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation.columns import memberships
from ctrmill.train.evaluation.gate import NamedSegment, SegmentChange
from ctrmill.train.evaluation.labelled_rows import LabelledRows, ScoredChunk, with_keys
from ctrmill.train.evaluation.sources import LabelledSource, RawLogs
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Codes, Figures
from ctrmill.train.tasks.kinds import regrouped
from ctrmill.train.tasks.paired import PairedRows

MAX_SEGMENTS = 100  # of one column
ROW_BYTES = 256  # at the peak: both runs' logits, and the arrays that sort them for AUC
LOGIT_BYTES = 48  # more, for each logit of a row but the first


@dataclass(frozen=True)
class Pair:
    """Both runs' outputs for the rows that both could read."""

    sides: tuple[LabelledRows, LabelledRows]
    a: ScoredChunk
    b: ScoredChunk

    @cached_property
    def _twins(self) -> dict[int, tuple[int, NDArray[np.bool_]]]:
        """Match each task of A to one of B, and to the rows that count for both.

        Their truths decide, since one model's `click` is another's `ctr`. Of several, the one of the same name wins.
        """
        mine, theirs = (each.scorer.kinds for each in self.sides)
        found: dict[int, tuple[int, NDArray[np.bool_]]] = {}
        for (index, own), (at, other) in product(enumerate(mine), enumerate(theirs)):
            if own.noun == other.noun and (index not in found or own.task.name == other.task.name):
                rows = own.shared_rows(other, self.a.truths[:, index], self.b.truths[:, at])
                found |= {} if rows is None else {index: (at, rows & (self.a.weights > 0))}
        if not found:
            first, second = (
                f"{each.run.folder} predicts {', '.join(task.name for task in each.scorer.model.tasks)}"
                for each in self.sides
            )
            raise UsageError(
                f"{first} and {second}, whose labels differ in these rows. Compare models of the same label."
            )
        return found

    @cached_property
    def keys(self) -> dict[str, Codes]:
        """For each key of either run's recipe: a number for each row's value, or -1 where it has none."""
        texts, found = self.a.columns | self.b.columns, {}
        for name in (name for each in self.sides for name in each.keys):
            codes = texts[name].dictionary_encode().indices
            found[name] = np.where(pc.equal(texts[name], ""), -1, np.asarray(codes, np.int64))
        return found

    @cached_property
    def group(self) -> tuple[str, Codes] | None:
        """If either run has a group that these rows have: its name, and each row's number, or -1. Both rank by it."""
        texts, names = self.a.columns | self.b.columns, (each.run.record.fields.schema.group for each in self.sides)
        return next(((name, number_groups(texts[name], name)) for name in names if name and name in texts), None)

    def tasks(self, among: Codes | None = None, level: float = 0.95) -> dict[str, Figures]:
        """Give the paired differences of each task that the runs share, on all rows or `among` some."""
        found, (group, groups) = {}, self.group or (None, None)
        for index, (twin, counted) in self._twins.items():
            own, other = self.sides[0].scorer.kinds[index], self.sides[1].scorer.kinds[twin]
            rows = np.flatnonzero(counted) if among is None else among[counted[among]]
            a = self.a.truths[rows, index], self.a.logits[rows, own.place].astype(np.float64)
            b = self.b.truths[rows, twin], self.b.logits[rows, other.place].astype(np.float64)
            keys = [key[rows] for key in self.keys.values()]
            shared = PairedRows(self.a.weights[rows], keys, level, None if groups is None else groups[rows])
            found[own.task.name] = regrouped(own, group).compare(other, a, b, shared)
        return found

    def _members(self, wanted: NamedSegment) -> Iterator[tuple[str, str, Codes]]:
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

    def segments(self, wanted: Sequence[NamedSegment], level: float) -> tuple[SegmentChange, ...]:
        """Compare in each segment. Bonferroni's rule widens the intervals, so that none loses by chance alone."""
        members = {(column, value): rows for each in wanted for column, value, rows in self._members(each)}
        level = 1 - (1 - level) / max(len(members), 1)
        return tuple(SegmentChange(*names, self.tasks(rows, level)) for names, rows in members.items())


def _shared(own: ScoredChunk, other: ScoredChunk) -> ScoredChunk:
    rows = np.isin(own.numbers, other.numbers, kind="table")
    columns = {name: column.filter(rows) for name, column in own.columns.items()}
    return ScoredChunk(own.numbers[rows], own.truths[rows], own.logits[rows], own.weights[rows], columns)


def _all_rows(side: LabelledRows, most: int | None, room: int) -> ScoredChunk:
    """Score into memory. Raises `UsageError` as soon as comparing the rows is sure to take over `room` bytes."""
    chunks, each = [], ROW_BYTES + LOGIT_BYTES * (side.scorer.kinds[-1].place.stop - 1)
    for chunk in side.chunks(most):
        rows = side.read.rows if most else max(side.read.rows, side.expected or 0)
        if rows * each > room:
            raise UsageError(
                f"Comparing {rows:,} rows takes {terminal.size(rows * each)} of memory, and {terminal.size(room)} "
                f"is free. Compare on at most {room // each:,} rows, or use `ctrmill evaluate` on each run."
            )
        chunks.append(chunk)
    return ScoredChunk.concat(chunks)


def pair(first: LabelledRows, second: LabelledRows, most: int | None = None) -> Pair:
    """Score all rows with both runs, or the first batches that hold `most` of them."""
    room = machine.available_bytes()
    a, b = (_all_rows(each, most, room) for each in (first, second))
    if first.read.rows != second.read.rows:
        raise DataError(
            f"One run reads {first.read.rows:,} rows, and the other {second.read.rows:,}. If the logs are still being "
            "written, wait; otherwise say whether they have a header, with --header."
        )
    return Pair((first, second), _shared(a, b), _shared(b, a))


def compare(runs: Sequence[Run], sources: Sequence[LabelledSource], columns: Sequence[str], towers: Towers) -> Pair:
    """Pair two runs' rows, each from its own source, and warn of doubtful ones. B also reads the `columns`."""
    with terminal.warning_once():
        first = with_keys(runs[0], sources[0], towers)
        own = sources[1]
        if isinstance(own, RawLogs) and first.paths:  # by now, a pattern may match more files
            own = replace(own, given=list(first.paths))
        second = with_keys(runs[1], own, towers, columns)
    found = pair(first, second)
    for each in (first, second):
        each.warn(f"For {each.run.name}: ")
    for group in () if found.group else {run.record.fields.schema.group for run in runs} - {None}:
        terminal.log.warning(f"These rows have no '{group}', so the order within its groups is not compared.")
    total, rows, reason = first.read.rows, len(found.a.numbers), first.read.first_reason or second.read.first_reason
    if not rows:
        raise DataError(f"No row could be read by both. The first: {reason}.")
    if reason:
        terminal.log.warning(f"{total - rows:,} of {total:,} rows are left out for both models. One: {reason}.")
    return found
