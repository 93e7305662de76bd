"""Sorts facts by key and time, and finds those that each query sees. This alone decides what was known when.

A fact has a `key` and an `at`, the time at which it became known. A query has a `key` and an `at` too, and sees the
facts of that key from strictly before.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.enrich import kernels
from ctrmill.etl.enrich.blocks import grouped
from ctrmill.formats.core.columns.arrays import Ints
from ctrmill.formats.features.strings import StringIndex


class Visible(NamedTuple):
    """For each query: the range of a `Timeline`'s facts that it sees, and its time."""

    starts: Ints
    ends: Ints
    at: Ints


class Timeline:
    """Facts, sorted by key, then by `at`, and then by the column `ties`. A place is an index into that order."""

    def __init__(self, facts: pa.RecordBatch, ties: str | None = None) -> None:
        coded, at = facts["key"].dictionary_encode(), np.asarray(facts["at"])
        by_time = np.lexsort((np.asarray(facts[ties]), at)) if ties else np.argsort(at, kind="stable")
        by_key, self.bounds = grouped(np.asarray(coded.indices)[by_time], len(coded.dictionary))
        self.facts, self.keys, self._order = facts, coded.dictionary, by_time[by_key]
        self.at: Ints = at[self._order]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.asarray(np.asarray(self.facts[name])[self._order])

    def rows(self, places: Ints | None = None) -> pa.Array:
        """Indices into `facts` for these places, or for all. The place −1 gives a null."""
        if places is None:
            return pa.array(self._order)
        return pa.array(self._order[places] if len(self._order) else places, mask=places < 0)

    @cached_property
    def _codes(self) -> StringIndex:
        return StringIndex(self.keys, np.arange(len(self.keys)))

    def find(self, queries: pa.RecordBatch) -> Visible:
        codes = self._codes.find(queries["key"])
        found = Visible(np.empty_like(codes), np.empty_like(codes), np.array(queries["at"]))
        kernels.find_visible(self.bounds, self.at, codes, found.at, found.starts, found.ends)
        return found

    def whole(self) -> Visible:
        """All of each key's facts, with the time of the last."""
        return Visible(self.bounds[:-1], self.bounds[1:], self.at[self.bounds[1:] - 1])

    def waiting(self, seen: Visible) -> tuple[Ints, Ints]:
        """The queries, grouped by the last fact that they see, as `kernels` takes them."""
        return grouped(seen.ends, len(self.at) + 1)
