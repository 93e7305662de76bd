"""Makes the rows that `recommend` gives, from events that come a few users at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Log
from ctrmill.train.data.catalogue import ItemRows, item_columns
from ctrmill.train.data.events import Events
from ctrmill.train.inference.results_file import kept_names
from ctrmill.train.retrieval import retriever
from ctrmill.train.retrieval.logs import EventReader
from ctrmill.train.retrieval.retriever import CHUNK_USERS, MAX_TOP, Retriever
from ctrmill.train.runs.run import Run
from ctrmill.train.settings import Device

INDEX_USERS = 10_000  # for fewer, building an index takes longer than it saves
LEAST_SAMPLE = 100  # users to try it on


class Recommender:
    """Lists each user's best items. Sort all that `events` yields by user and time, and give that to `batches`."""

    def __init__(self, run: Run, top: int, include_seen: bool, items: PathsOrFrame | None) -> None:
        run.require("retrieval")
        if not 1 <= top <= MAX_TOP:
            raise UsageError(f"--top must be from 1 to {MAX_TOP:,}, not {top}.")
        self._run, self._top, self._include_seen, self.reader = run, top, include_seen, EventReader(run)
        self._allowed = None if items is None else self.reader.items(items)
        self._lacking, self._met = self.reader.lacking, ItemRows()
        own = {"rank": pa.int32(), "item": pa.string(), "score": pa.float32()}
        self.schema = pa.schema(dict.fromkeys(kept_names([self.reader.user], own), pa.string()) | own)
        self.counts = Counter[str]()

    def events(self, logs: Sequence[Log]) -> Iterator[pa.Table]:
        """Read the logs, and keep their items' fields here, so that those need not be sorted."""
        for table in self.reader.events(logs):
            self._met.add(table, training=False)
            yield table.drop_columns(item_columns(table)[1:])

    def _model(self, towers: int | None, device: Device) -> Retriever:
        model = retriever.load(self._run, towers, device)
        if self._allowed is None:
            return replace(model, catalogue=model.catalogue.extended(self._met.table()))
        catalogue, sources = model.catalogue, (self._allowed, self._met.table())
        for rows in reversed(sources) if self._lacking else sources:  # those with fields first
            catalogue = catalogue.extended(rows)
        allowed = np.zeros(len(catalogue), bool)
        allowed[catalogue.numbers(self._allowed["item"])] = True
        found = replace(model, catalogue=catalogue, only=allowed)
        cause = f" Their fields were not read: {self._lacking}" * bool(self._lacking)
        if len(new := np.flatnonzero(allowed & ~found.known)):
            text = (
                f"The model knows nothing of {len(new):,} of the allowed items, such as {catalogue.items[new[0]]!s:.40}"
            )
            if len(new) == allowed.sum():
                raise DataError(f"{text}, and there are no others. Check the file of --items.{cause}")
            terminal.log.warning(f"{text}, so they come last.{cause}")
        return found

    def batches(self, tables: Iterator[pa.Table], towers: int | None, device: Device) -> Iterator[pa.RecordBatch]:
        """Yield the rows for sorted `tables`, each of which has all the events of its users."""
        first, model = next(tables), self._model(towers, device)  # a sort reads all before it gives any
        exact = True
        with terminal.progress("Recommending", None) as advance:
            for table in chain([first], tables):
                events = Events.of(table.append_column("split", pa.repeat(0, len(table))), model.catalogue)
                histories = events.so_far()
                if exact and self.counts["users"] + len(histories) >= INDEX_USERS and len(histories) >= LEAST_SAMPLE:
                    model.use_index(histories)
                    exact = False
                self.counts.update(
                    users=len(histories),
                    popular=len(histories) - len(model.informed(histories)),
                    single_events=events.single_events,
                    repeats=int(events.repeats.sum()),
                    ties=events.ties,
                )
                for users in np.array_split(np.arange(len(histories)), -(-len(histories) // CHUNK_USERS)):
                    best = model.best(histories.take(users), self._top, self._include_seen)
                    rows, places = found = np.nonzero(best.items >= 0)
                    items = model.catalogue.items.take(best.items[found])
                    self.counts.update(rows=len(rows))
                    advance(len(users))
                    yield pa.record_batch(
                        [events.users.take(users[rows]), places + 1, items, best.scores[found]], self.schema
                    )
