"""Gives rows their positions so that each group (the recipe's `group`) is whole in one split, and in one part.

A pass before the parse reads only the group and the time, and shuffles them by group. Each group gets a moment: the
time of its latest row, the number of its last row, or a random draw. The splits are cut among those moments, and the
positions go back to the pieces that the rows came from. A row with no value is placed as a group of one.

--valid, --test and --carry fix the split of their rows. So a value that is in two of those makes a group in each.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs, keys
from ctrmill.etl.stages.order import Numbers, RowOrder, permute
from ctrmill.etl.stages.reader import Reader
from ctrmill.etl.stages.scan import Groups
from ctrmill.etl.stages.time_split import NEVER, Instants, TimeSplit
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.ranked_lists import MAX_GROUP_ROWS, number_groups
from ctrmill.formats.features.vocabulary import hash_values
from ctrmill.formats.logs.applying.blocks import key_texts
from ctrmill.formats.logs.reading.raw_rows import read_raw

if TYPE_CHECKING:
    from ctrmill.etl.request import PrepareSettings

TASK_ROWS = 1 << 20

_OPEN = 3  # in place of a row's split, until the cuts decide it
_FIELDS = [("row", "<i8"), ("moment", "<i8"), ("piece", "<i4"), ("place", "<i2"), ("split", "<i1")]
_ROWS, _PLACES = fragments.RowFormat(_FIELDS, 1), fragments.RowFormat([("row", "<i8"), ("position", "<i8")], 0)


@dataclass(frozen=True)
class _Report:
    partition: int
    sizes: Numbers  # [3]: the rows whose split is fixed
    ends: list[int]  # the first moment of the others, and the last
    shared: int  # values that --valid or --test has, and other logs too


def _read(reader: Reader, splits: list[int], partitions: int, _: int, batches: Batches) -> Batches:
    recipe, name = reader.recipe, str(reader.recipe.group)
    for number in keys(batches):
        entry = reader.pieces[number]
        for raw in read_raw(replace(entry.piece, log=entry.piece.log.only([name, recipe.time or name]))):
            values = key_texts(raw.columns[name], recipe, None if recipe.as_written else cells.Respeller())
            rows = np.zeros(len(values), _ROWS.record)
            rows["row"], rows["piece"], rows["split"] = raw.rows + entry.first_row, number, splits[number]
            if recipe.time:
                rows["moment"] = raw.instants(recipe.time, recipe.time_format(recipe.time), recipe.missing)
            alone = number_groups(values, name) < 0  # which refuses a huge group before one task gets all of it
            chosen = np.where(alone, rows["row"], hash_values(values)) % partitions
            if (timed := rows["moment"] > times.UNREADABLE).any():  # the parse rejects the others
                yield _ROWS.scatter(np.arange(partitions), chosen[timed], rows[timed], [values.filter(timed)])


def _gather(name: str, moment_of: Callable[[Numbers], Numbers] | None, at: int, batches: Batches) -> Outputs[_Report]:
    """Sort a partition's rows by group, and give each its group's moment and its place there. Also keep the moments."""
    rows, values = _ROWS.gather(batches)
    numbers = number_groups(values.cast("string"), name)
    owners = np.unique(np.where(numbers < 0, ~rows["row"], 4 * numbers + rows["split"]), return_inverse=True)[1]
    last_rows, moments = np.full((2, len(rows)), -NEVER)
    np.maximum.at(last_rows, owners, rows["row"])
    np.maximum.at(moments, owners, rows["moment"])
    rows["moment"] = moment_of(last_rows[owners]) if moment_of else moments[owners]
    sources = np.unique((3 * numbers + rows["split"] % _OPEN)[numbers >= 0])
    order = np.lexsort((rows["row"], last_rows[owners]))
    rows, lasts = rows[order], last_rows[owners[order]]
    rows["place"] = np.arange(len(rows)) - np.searchsorted(lasts, lasts)
    yield 0, fragments.single(at, rows.tobytes())
    yield 1, fragments.single(at, (own := np.sort(rows["moment"][rows["split"] == _OPEN])).tobytes())
    sizes, shared = np.bincount(rows["split"], minlength=3)[:3], np.count_nonzero(np.bincount(sources // 3) > 1)
    return _Report(at, sizes, [*own[:1].tolist(), *own[-1:].tolist()], int(shared))


def _send_back(order: RowOrder, split: TimeSplit, pieces: int, _: int, batches: Batches) -> Batches:
    for at, content in (pair for batch in batches for pair in zip(batch["key"], batch["records"], strict=True)):
        rows = np.frombuffer(content.as_buffer(), _ROWS.record)
        splits = np.where(rows["split"] == _OPEN, np.searchsorted(split.cuts, rows["moment"], "right"), rows["split"])
        ranks = split.starts[at.as_py(), splits] - rows["place"]  # of each group's first row
        for each in range(3):
            ranks[splits == each] += np.arange(np.count_nonzero(splits == each))
        places = np.zeros(len(rows), _PLACES.record)
        places["row"] = rows["row"]
        places["position"] = order.positions(rows["row"], (splits, ranks)) * order.room + rows["place"]
        yield _PLACES.scatter(np.arange(pieces), rows["piece"], places, [])


def place(
    engine: Engine, logs: Groups, reader: Reader, settings: "PrepareSettings", order: RowOrder
) -> tuple[RowOrder, TimeSplit, Dataset]:
    """Return the new sizes of the splits, their cuts, and a dataset of all pieces for `positions_by_piece`.

    `order` is what the rows would have with no groups. Raises `DataError` for a group that is too large.
    """
    name, total, how = str(reader.recipe.group), sum(order.sizes), settings.split_by
    fixed = [at or (0 if each.carried else _OPEN) for at, own in enumerate(logs) for each in own for _ in each.pieces]
    count, numbers = math.ceil(total / TASK_ROWS), reader.numbers(engine)
    moved = engine.shuffle("Reading the groups", [engine.apply(numbers, partial(_read, reader, fixed, count))], count)
    drawn = partial(permute, size=total, seed=settings.seed, purpose="split")
    gather = partial(_gather, name, None if how == "time" else drawn if how == "random" else np.asarray)
    reports, (rows, moments) = engine.persist("Gathering the groups", moved, gather, 2)
    engine.release(moved)
    if shared := sum(each.shared for each in reports):
        logging.getLogger("ctrmill").warning(  # not `terminal.log`, as executors import this and lack rich
            f"{shared:,} values of '{name}' are in --valid or --test and in other logs too. Their rows stay where "
            "they were given, as a group in each split. If those are parts of one list, the figures will be too good: "
            "give all the logs together, and let --split divide them."
        )
    ends = [end for each in reports for end in each.ends] or [0]
    instants = Instants(engine, moments, min(ends), max(ends))
    cuts = order.cuts if how == "last-files" else instants.cuts(settings.split, settings.cuts(reader.recipe))
    sizes = np.diff(instants.before([*cuts, NEVER], count), prepend=0)
    for each in reports:
        sizes[each.partition] += each.sizes
    split = TimeSplit(cuts, np.vstack([(0, 0, 0), sizes]).cumsum(0), 0)
    train, valid, whole = split.starts[-1].cumsum().tolist()
    order = replace(order, divided=whole, cuts=(train, valid), given=(0, 0), random=False, room=MAX_GROUP_ROWS)
    # Every piece must be parsed, also one whose rows are all rejected.
    every = engine.apply(numbers, lambda _, batches: (fragments.single(key, b"") for key in keys(batches)))
    places, step = engine.apply(rows, partial(_send_back, order, split, len(fixed))), -(-len(fixed) // reader.tasks)
    return (
        order,
        split,
        engine.shuffle("Placing the groups", [every, places], -(-len(fixed) // step), step, ordered=True),
    )


def positions_by_piece(batches: Batches) -> Iterator[tuple[int, Callable[[Numbers], Numbers]]]:
    """Yield the number of each piece in a partition from `place`, with a function from its rows to their positions."""
    for number, own in fragments.by_key(batches):
        places = _PLACES.gather(own)[0]
        yield number, partial(_look_up, *(places[name][places["row"].argsort()] for name in ("row", "position")))


def _look_up(rows: Numbers, positions: Numbers, wanted: Numbers) -> Numbers:
    return positions[np.searchsorted(rows, wanted)]
