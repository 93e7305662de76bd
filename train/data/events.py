"""Users' events for retrieval, in memory: each user's together and in order of time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import offsets_of, ranges
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.applying.events import times_of
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import parts, sides
from ctrmill.train.data.catalogue import Catalogue, ItemRows, item_columns
from ctrmill.train.data.fields import Fields, Ids
from ctrmill.train.data.sides import EventSide

TRAIN, VALID, TEST = range(3)


def require_events(fields: Fields, model: str) -> None:
    if not fields.item_fields:
        raise UsageError(
            f"{model} learns from users' events, and this dataset is not laid out for that. Prepare the logs with "
            "--recipe sequences, and --split-by time or --split-by last-events."
        )


@dataclass(frozen=True)
class Histories:
    """What is known of B users: their items so far, as numbers of a catalogue, and their own fields."""

    items: Ids  # end to end, each user's oldest first
    offsets: Ids  # [B + 1]
    side: EventSide
    rows: Ids  # [B], in `side`

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, users: Ids) -> "Histories":
        places, offsets = ranges(self.offsets[users], self.offsets[users + 1] - self.offsets[users])
        return Histories(self.items[places], offsets, self.side, self.rows[users])

    def only(self, known: NDArray[np.bool_]) -> "Histories":
        """Leave out the items that are not marked in a mask over the catalogue."""
        kept = known[self.items]
        return Histories(self.items[kept], offsets_of(kept)[self.offsets], self.side, self.rows)


@dataclass(frozen=True)
class Events:
    """Holds N events of U users, sorted by user and time, with each item as its number in the `catalogue`."""

    catalogue: Catalogue
    users: pa.StringArray  # [U]
    starts: Ids  # [U + 1]: where each user's events are
    items: Ids  # [N]
    splits: NDArray[np.int8]  # [N]
    ties: int  # events at the same time as their user's previous one
    side: EventSide  # the user's fields at each event

    @staticmethod
    def of(table: pa.Table, catalogue: Catalogue) -> "Events":
        """Sort a table of `user`, `item`, `time`, `split` and the user's side. Equal times keep their order."""
        users = table["user"].dictionary_encode().combine_chunks()
        codes, times = np.asarray(users.indices), np.asarray(table["time"])
        order = np.lexsort((times, codes))
        ties = np.count_nonzero((np.diff(codes[order]) == 0) & (np.diff(times[order]) == 0))
        side = EventSide(table.drop_columns(["user", "time", *item_columns(table)]).take(order), "user")
        starts, items = offsets_of(np.bincount(codes)), catalogue.numbers(table["item"])[order]
        return Events(catalogue, users.dictionary, starts, items, np.asarray(table["split"])[order], int(ties), side)

    @staticmethod
    def gather(tables: Iterable[tuple[int, pa.Table]], known: Catalogue | None = None) -> "Events":
        """Join tables of events, each with its split. Their items make the catalogue, or are added to a `known` one."""
        items, held = ItemRows(), []
        for split, table in tables:
            items.add(table, split == TRAIN)
            own = table.drop_columns(item_columns(table)[1:])
            held.append(own.append_column("split", pa.array(np.full(len(own), split, np.int8))))
        if not sum(map(len, held)):
            raise DataError("There are no events. Check the logs.")
        catalogue = known.extended(items.table()) if known else Catalogue(items.table())
        return Events.of(pa.concat_tables(held), catalogue)

    @cached_property
    def owners(self) -> Ids:
        """[N]: each event's user."""
        return np.arange(len(self.users)).repeat(np.diff(self.starts))

    @cached_property
    def repeats(self) -> NDArray[np.bool_]:
        """[N]: whether the user has had the event's item before."""
        found = np.ones(len(self.items), bool)
        found[np.unique(self.owners * len(self.catalogue) + self.items, return_index=True)[1]] = False
        return found

    @property
    def single_events(self) -> int:
        """How many users have only one event."""
        return int(np.count_nonzero(np.diff(self.starts) == 1))

    def cases(self, split: int) -> Ids:
        """The events to measure a model on: each user's last in the split whose item is new to that user."""
        found = np.flatnonzero((self.splits == split) & ~self.repeats)
        return found.compress(np.diff(self.owners[found], append=-1) != 0)

    def before(self, events: Ids) -> Histories:
        """For each of these events, its user's earlier items, and the user's fields at the event."""
        first = self.starts[self.owners[events]]
        places, offsets = ranges(first, events - first)
        return Histories(self.items[places], offsets, self.side, events)

    def so_far(self) -> Histories:
        """Each user's items, and the user's fields at the last event."""
        return Histories(self.items, self.starts, self.side, self.starts[1:] - 1)


def stored_events(versions: Sequence[Version]) -> Iterator[tuple[int, pa.Table]]:
    """Read all splits of the versions, for `Events.gather`. Held-out events that a later one carries come once."""
    for version in versions:
        for later in versions:
            version = version.beside(later.manifest)
        fields, recipe, decimal = (
            Fields.of(version.manifest),
            version.recipe,
            version.manifest.settings["reading"]["decimal"],
        )
        require_events(fields, "A retrieval model")
        for split, name in enumerate(SPLITS):
            for batch in parts.read(parts.of_split([version], name)):
                own = {"user": batch.keys[0], "item": batch.keys[1], "time": times_of(batch.keys[2], recipe, decimal)}
                own |= sides.columns(batch, fields.schema, fields.user_fields, "user")
                yield split, pa.table(own | sides.columns(batch, fields.schema, fields.item_fields, "item"))
