"""Splits rows by their times. A pass that reads only that column finds the cuts, before the parse.

A cut is an instant: the rows at it and after it are in the later split, so rows of one instant stay together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs, keys
from ctrmill.etl.stages.order import Numbers, Ranks, cut_by_ratio
from ctrmill.etl.stages.reader import StartOver
from ctrmill.etl.stages.scan import ScannedLog, partitions
from ctrmill.formats.features import times
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import read_raw

NEVER = 2**62
_PROBES = 1024  # instants tried in each round of the search for a cut


@dataclass(frozen=True)
class TimeSplit:
    cuts: tuple[int, int]  # the first instants of the validation split and of the test split, or `NEVER`
    starts: Numbers  # [pieces + 1, 3]: each split's rows in the pieces before each piece, and then in all
    carried: int  # how many pieces, the first ones, come from --carry. They are for training, whatever their times

    def ranker(self, piece: int) -> Callable[[Block], Ranks] | None:
        """Ranks the rows of a piece's blocks, which must come in order. None for a piece of --valid or --test."""
        if piece >= len(self.starts) - 1:
            return None
        taken = self.starts[piece].copy()

        def ranks(block: Block) -> Ranks:
            splits = np.searchsorted(self.cuts, np.asarray(block.table["instant"]), "right")
            splits *= piece >= self.carried
            found = np.empty(len(block), np.int64)
            for split, count in enumerate(np.bincount(splits)):
                found[splits == split] = taken[split] + np.arange(count)
                taken[split] += count
            return splits, found

        return ranks

    def sizes(self, rows: int) -> tuple[int, int]:
        """How many of all `rows` come before valid, and before test. Those with no time count for train."""
        _, valid, test = self.starts[-1].tolist()
        return rows - valid - test, rows - test

    @property
    def since(self) -> dict[str, str]:
        sizes = zip(("valid", "test"), self.cuts, self.starts[-1, 1:], strict=True)
        return {name: times.isoformat(cut) for name, cut, rows in sizes if rows}


def _read_times(pieces: Sequence[Piece], recipe: Recipe, _: int, batches: Batches) -> Outputs[list[int]]:
    """Keep each block's instants, sorted, and return the first and the last of all."""
    assert recipe.time
    ends: list[int] = []
    for number in keys(batches):
        for rows in read_raw(replace(pieces[number], log=pieces[number].log.only([recipe.time]))):
            instants = rows.instants(recipe.time, recipe.time_format(recipe.time), recipe.missing)
            if len(instants := np.sort(instants[instants > times.UNREADABLE])):
                ends += instants[[0, -1]].tolist()
                yield 0, fragments.single(number, instants.tobytes())
    return [min(ends), max(ends)] if ends else []


def _count_before(probes: Numbers, by_piece: bool, _: int, batches: Batches) -> dict[int, Numbers]:
    counts: dict[int, Numbers] = {}
    for batch in batches:
        for key, content in zip(batch["key"].to_pylist(), batch["records"], strict=True):
            piece = key if by_piece else 0
            counts[piece] = counts.get(piece, 0) + np.searchsorted(np.frombuffer(content.as_buffer(), np.int64), probes)
    return counts


@dataclass(frozen=True)
class Instants:
    """The instants of many rows, which stay with the engine as sorted fragments, keyed by their piece."""

    engine: Engine
    kept: Dataset
    first: int
    last: int

    def before(self, probes: Sequence[int] | Numbers, pieces: int | None = None) -> Numbers:
        """How many rows precede each probe: [pieces, probes], or [1, probes] for all pieces together."""
        counts = np.zeros((pieces or 1, len(probes)), np.int64)
        task = partial(_count_before, np.array(probes), pieces is not None)
        for found in self.engine.run("Finding the cuts in time", self.kept, task):
            for piece, own in found.items():
                counts[piece] += own
        return counts

    def locate(self, wanted: Sequence[int]) -> list[tuple[int, int, int, int]]:
        """For each rank in order of time: that row's instant t, t + 1, and how many rows precede each of the two."""
        spans = [(self.first, self.last + 1, 0, 0)] * len(wanted)
        while True:
            grids = [np.append(np.arange(low, high, -((low - high) // _PROBES)), high) for low, high, _, _ in spans]
            counts = np.split(self.before(np.concatenate(grids))[0], np.cumsum([len(grid) for grid in grids])[:-1])
            for at, (grid, below, rows) in enumerate(zip(grids, counts, wanted, strict=True)):
                step = min(int(np.searchsorted(below, rows, "right")), len(grid) - 1)
                spans[at] = int(grid[step - 1]), int(grid[step]), int(below[step - 1]), int(below[step])
            if all(high - low == 1 for low, high, _, _ in spans):
                return spans

    def nearest_cuts(self, wanted: Sequence[int]) -> list[int]:
        """For each count of rows, the cut that has most nearly so many before it. It leaves a row on each side."""
        return [
            high if not under or (over - rows < rows - under and low < self.last) else low
            for (low, high, under, over), rows in zip(self.locate(wanted), wanted, strict=True)
        ]

    def cuts(self, shares: Sequence[float], given: tuple[int | None, int | None]) -> tuple[int, int]:
        """Where valid and test start: at the `given` instants, or else as near to the `shares` as ties allow."""
        end = NEVER if given[1] is None else given[1]
        if shares[0] >= 1:
            return end if given[0] is None else given[0], end
        found = self.nearest_cuts(cut_by_ratio(int(self.before([end])[0, 0]), shares))
        test = min(found[1], end) if shares[2] else end
        valid = min(found[0] if shares[0] else self.first, test) if shares[1] else test
        return (valid, test) if any(shares[:2]) else (self.first, self.first)


def find(
    engine: Engine,
    logs: Sequence[ScannedLog],
    recipe: Recipe,
    shares: Sequence[float],
    given: tuple[int | None, int | None],
    required: bool,
) -> TimeSplit:
    """Read the logs' times, and cut them as `Instants.cuts` does.

    Raises `StartOver` if those leave no validation rows, or if all times are one and this split is not `required`.
    """
    carried = [(piece.rows or 0, 0, 0) for log in logs if log.carried for piece in log.pieces]
    logs = [log for log in logs if not log.carried]
    pieces = [piece for log in logs for piece in log.pieces]
    numbers = engine.range(len(pieces), partitions(sum(log.size for log in logs)))
    reports, (kept,) = engine.persist("Reading the times", numbers, partial(_read_times, pieces, recipe), 1)
    ends = [end for report in reports for end in report] or [0]
    instants = Instants(engine, kept, min(ends), max(ends))
    cuts = instants.cuts(shares, given)
    counts = np.diff(instants.before([*cuts, NEVER], len(pieces)), prepend=0)
    train, valid, _ = counts.sum(0)
    last_of_train = instants.locate([train - 1])[0][0] if shares[1] and train and not valid else instants.first
    engine.release(kept)
    if last_of_train > instants.first and cuts[1] < NEVER:
        first, second = times.isoformat(last_of_train), times.isoformat(cuts[1])
        reason = f"There are few different times, so the rows of {first} are the validation split."
        raise StartOver(reason, split=(1.0, 0.0, 0.0), valid_from=first, test_from=second)
    most_are_timed = 2 * train > sum(log.rows for log in logs)
    if instants.first == instants.last and most_are_timed and not (required or any(given)):
        if recipe.item:
            raise StartOver("All events have the same time, so each user's last are held out.", split_by="last-events")
        raise StartOver("All rows have the same time, so they are split at random.", split_by="random")
    return TimeSplit(cuts, np.vstack([(0, 0, 0), *carried, counts]).cumsum(0), len(carried))
