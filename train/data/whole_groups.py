"""Cuts and shuffles stored rows without parting a group. `prepare` stores a group's rows together, as the first key."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Ids


def edges(rows: Batch) -> Ids:
    """The row at which each group starts, and then the number of rows. A row with no value is a group of one."""
    starts = np.ones(len(rows) + 1, bool)
    for values in rows.keys[:1] if len(rows) else ():
        starts[1:-1] = pc.or_(pc.not_equal(values[1:], values[:-1]), pc.equal(values[1:], ""))
    return np.flatnonzero(starts)


def numbers(rows: Batch) -> Ids:
    """Number each row's group, from 0."""
    sizes = np.diff(edges(rows))
    return np.repeat(np.arange(len(sizes)), sizes)


def shuffled(rows: Batch, random: np.random.Generator) -> Batch:
    return rows.take(np.argsort(random.permutation(len(rows))[numbers(rows)], kind="stable"))


def share_out(rows: Batch, count: int) -> list[int]:
    """The `count` + 1 edges between groups that cut the rows most nearly into equal shares. Some may be empty."""
    found = edges(rows)
    nearest = np.searchsorted(found[:-1] + found[1:], 2 * len(rows) * np.arange(count + 1) / count)
    return list(found[nearest].tolist())


def rebatch(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Regroup rows into batches of as many groups as fit in `size` rows, or of one larger group."""
    held: list[Batch] = []
    for more in batches:
        rows, start = Batch.concat([*held, more]), 0
        found = edges(rows)
        while len(rows) > start + size:
            after = np.searchsorted(found, start + size, "right")
            if (stop := int(found[after - 1] if found[after - 1] > start else found[after])) == len(rows):
                break  # that group may go on
            yield rows.slice(start, stop)
            start = stop
        held = [rows.slice(start, len(rows))]
    yield from filter(len, held)
