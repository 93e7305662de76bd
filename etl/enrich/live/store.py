"""Keeps the features current: a state of `enrich`, and on top of it the journal, which other servers may add to."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.etl.enrich.clocks import NEVER
from ctrmill.etl.enrich.live import journal as journals
from ctrmill.etl.enrich.live.features import LiveFeatures
from ctrmill.etl.enrich.live.inputs import Given
from ctrmill.etl.enrich.live.journal import Entry, EventJournal
from ctrmill.etl.enrich.live.loading import StartFiles
from ctrmill.etl.enrich.state import INSTANT
from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import gathered
from ctrmill.formats.core.errors import CtrmillError, DataError, StoredError, UsageError
from ctrmill.formats.features import times

REPLAY_BYTES = 4 << 20  # of entries that are applied as one


def now() -> int:
    """The microseconds since 1970."""
    return time.time_ns() // 1000


def _taking(features: LiveFeatures, outcome: str | None, batches: Sequence[pa.RecordBatch]) -> LiveFeatures:
    """Apply batches as one. If that fails, as it may under a new spec or side table, leave out only the bad ones."""
    try:
        joined = pa.concat_tables(map(pa.table, batches), promote_options="permissive").combine_chunks()
        return features.taking(outcome, joined.to_batches()[0], now())[0]
    except (DataError, UsageError, pa.ArrowException) as error:
        if half := len(batches) // 2:
            return _taking(_taking(features, outcome, batches[:half]), outcome, batches[half:])
        terminal.log.warning(f"A batch of {len(batches[0]):,} rows in the journal is passed over: {error}")
        return features


def _replayed(features: LiveFeatures, entries: Sequence[Entry]) -> LiveFeatures:
    found = defaultdict(list)
    for outcome, batch in (journals.unpacked(content) for _, content in entries):
        found[outcome].append(batch)
    for outcome in sorted(found, reverse=True):  # events last, so that they find their outcomes at once
        features = _taking(features, outcome or None, found[outcome])
    return features


class LiveStore:
    """Has the `features` as they are here, which may lack what other servers have just taken in.

    Threads may share it. Call `refresh` and `compact` now and then, each from one thread of its own.
    """

    def __init__(self, files: StartFiles, journal: EventJournal) -> None:
        self.files, self.journal, self._lock = files, journal, threading.Lock()
        self._is_behind = False  # the journal has failed, and readers leave it alone until `refresh` can read it
        self._tried = self._seen = None  # the files' stamps: when they were last loaded, and last looked at
        self._fault = ""  # of that load
        with suppress(CtrmillError, OSError):  # `load` says better what is wrong
            self._tried = self._seen = files.stamp()
        if not files.record:
            if (end := journal.trimmed()) is not None:
                raise UsageError(
                    f"{journal.name} has only the events after {times.isoformat(end)}, and no state of `enrich` was "
                    "found for those before. Give its folder with --from, or delete the journal to start anew."
                )
            terminal.log.warning("There is no state of `enrich` to start from, so histories and counts start empty.")
        try:
            self._load()
        except (CtrmillError, OSError):
            if self._tried is None or self._tried == files.stamp():
                raise
            self._load()  # a night has replaced the state just then

    def _load(self) -> None:
        """Swap in the state with the journal on top, and delete the entries that the state has."""
        features, covered = self.files.load(), journals.START
        end, trimmed = features.rules.end, self.journal.trimmed()
        if trimmed is not None and end < trimmed:
            terminal.log.warning(
                f"The state ends before {times.isoformat(trimmed)}, so the events until then are lacking."
            )
        for position, content in self.journal.after(covered):
            if np.max(journals.unpacked(content)[1][INSTANT]) > features.rules.covered:
                break
            covered = position
        features, position = self._caught_up(features, covered, sealed=True)
        with self._lock:
            self.features, self._position = self._caught_up(features, position)
        if end > -NEVER:
            self.journal.trim(covered, end)

    def _caught_up(self, features: LiveFeatures, position: str, sealed: bool = False) -> tuple[LiveFeatures, str]:
        """Apply the entries after a position. With `sealed`, merge the large segments too, which may take long."""
        for entries in gathered(self.journal.after(position), lambda entry: len(entry[1]), REPLAY_BYTES):
            features, position = _replayed(features, entries).tidied(sealed), entries[-1][0]
        return features, position

    def _catch_up(self) -> None:
        self.features, self._position = self._caught_up(self.features, self._position)

    def _follow(self) -> None:
        try:
            if self.journal.page(self._position):
                with self._lock:
                    self._catch_up()
        except (OSError, StoredError):
            self._is_behind = True
            raise
        self._is_behind = False

    def current(self) -> LiveFeatures:
        """The features with all that any server has acknowledged; or while the journal fails, with all that is here."""
        if not self._is_behind:
            with suppress(OSError, StoredError):  # `refresh` reports it
                self._follow()
        return self.features

    def add(self, outcome: str | None, rows: Sequence[Mapping[str, Any]], given: Given) -> Counter[str]:
        """Take in events, or rows of an outcome's log: all that are new, or on any error none. Counts each sort."""
        batch = self.features.rules.batch(outcome, rows, given, now())
        with self._lock:
            self._catch_up()
            features, fresh, counts = self.features.taking(outcome, batch, now())
            if len(fresh):
                position = self.journal.append(journals.packed(outcome, fresh))
                if [own for own, _ in self.journal.page(self._position)[:1]] == [position]:
                    self.features, self._position = features, position
                else:  # another server came between
                    self._catch_up()
        return counts

    def refresh(self) -> None:
        """Take up a newer state, spec or side table, once it has stayed the same from one call to the next.

        Each call raises an error for as long as those files or the journal cannot be read.
        """
        self._follow()
        before, self._seen = self._seen, self.files.stamp()
        if self._seen == self._tried and self._fault:
            raise DataError(self._fault)
        if self._seen != before or self._seen == self._tried:
            return
        if self.features.rules.knows_columns and not self.files.record:
            raise UsageError(f"The state in {self.files.state} is gone.")
        try:
            self._load()
        except CtrmillError as error:  # unlike an `OSError`, it will not pass by itself
            self._tried, self._fault = self._seen, str(error)
            raise
        self._tried, self._fault = self._seen, ""
        terminal.log.info("Took up a newer state, spec or side table.")

    def compact(self) -> None:
        """Merge the large segments that are due, beside the requests."""
        for name, shelf in self.features.shelves.items():
            if due := shelf.due(sealed=True):
                merged = shelf.merged(due)
                with self._lock:
                    self.features = self.features.changed(name, methodcaller("replaced", due, merged))
