"""The items that a retrieval model can recommend, each with its count of training events and its encoded fields."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features import cells
from ctrmill.formats.features.strings import StringIndex
from ctrmill.train.data.fields import Ids
from ctrmill.train.data.sides import EventSide


def item_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name.partition("_")[0] == "item"]


class ItemRows:
    """Keeps one row for each item of some events, in memory that grows with the items alone.

    That is its latest training event, or else its earliest event. So no held-out event changes what training sees.
    """

    def __init__(self) -> None:
        self._held: list[pa.Table] = []

    def add(self, events: pa.Table, training: bool) -> None:
        time = np.asarray(events["time"])
        rows = events.select(item_columns(events)).append_column("count", pa.repeat(int(training), len(events)))
        self._held.append(rows.append_column("age", pa.array(-time if training else time)))
        if sum(each.nbytes for each in self._held[1:]) > max(self._held[0].nbytes, 32 << 20):
            self._held = [self._reduced()]

    def _reduced(self) -> pa.Table:
        rows = pa.concat_tables(self._held)
        codes, counts = np.asarray(cells.unchunked(rows["item"]).dictionary_encode().indices), np.asarray(rows["count"])
        order = np.lexsort((np.asarray(rows["age"]), counts == 0, codes))
        starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
        chosen = rows.take(order[starts]).drop_columns("count")
        return chosen.add_column(chosen.num_columns - 1, "count", pa.array(np.bincount(codes, counts).astype(np.int64)))

    def table(self) -> pa.Table:
        """The rows for a `Catalogue`: the commonest item first, and equally common ones by their text."""
        return self._reduced().drop_columns("age").sort_by([("count", "descending"), ("item", "ascending")])


@dataclass(frozen=True)
class Catalogue:
    """Numbers the items from 0, the commonest first. `table` has `item`, `count` and the item's side."""

    table: pa.Table

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def items(self) -> pa.StringArray:
        return cells.unchunked(self.table["item"])

    @cached_property
    def counts(self) -> Ids:
        return np.asarray(self.table["count"])

    @cached_property
    def side(self) -> EventSide:
        return EventSide(self.table, "item")

    @cached_property
    def _lookup(self) -> StringIndex:
        return StringIndex(self.items, np.arange(len(self)))

    def numbers(self, items: pa.Array | pa.ChunkedArray) -> Ids:
        """Give each item's number, or -1 if it is not here."""
        chunks = items.chunks if isinstance(items, pa.ChunkedArray) else [items]
        return np.concatenate([np.zeros(0, np.int64), *map(self._lookup.find, chunks)])

    def extended(self, rows: pa.Table) -> "Catalogue":
        """Append the `ItemRows` that are new, with a count of 0. Where they lack a column, its lists are empty."""
        new = rows.filter(pc.invert(pc.is_in(rows["item"], self.items)))
        if not len(new):
            return self
        own = {name: new[name] for name in item_columns(new)} | {"count": pa.repeat(0, len(new))}
        lacking = (field for field in self.table.schema if field.name not in own)
        own |= {field.name: pa.repeat(pa.scalar([], field.type), len(new)) for field in lacking}
        return Catalogue(pa.concat_tables([self.table, pa.table(own, self.table.schema)]))
