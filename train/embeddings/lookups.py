"""Works out on the host, from a batch's ids, which table rows each device that holds a table must read.

A replicated table is read at the distinct rows of the whole batch, on every holder. Their gradients then add up across
holders as plain dense arrays. With a sharded table, each holder asks the others for the rows that its towers need, in
blocks of one size, so what it sends and receives follows its own share of the batch and not the number of holders.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrmill.formats.core.errors import DataError
from ctrmill.train.data.fields import Ids
from ctrmill.train.devices.collectives import DeviceGroup
from ctrmill.train.embeddings.distinct import distinct
from ctrmill.train.embeddings.tables import Arrays, Table

Capacity = Callable[[str, int], int]  # from a name and the size that is needed, to the size to pad to


@dataclass(frozen=True)
class Wanted:
    """The distinct rows of a table that some towers need, and where each of their ids is among those rows."""

    rows: Ids  # distinct
    places: dict[tuple[int, str], Ids]  # by tower and input: where each id's row is in `rows`


def padded(values: Ids, size: int, filler: int) -> Ids:
    if size == len(values):
        return values
    result = np.empty(size, values.dtype)
    result[: len(values)], result[len(values) :] = values, filler
    return result


class Lookup:
    """Finds the rows to read for some tables that take the same ids and live on the same devices."""

    def __init__(self, tables: Sequence[Table], group: DeviceGroup, holder_of: Mapping[int, int]) -> None:
        """Look up `tables` on `group`. `holder_of` maps each of this host's towers to the holder that serves it."""
        self.tables, self.group, self.holder_of = tables, group, holder_of
        self.spec, self.shards = tables[0].spec, tables[0].shards  # the tables' ids and inputs are all alike
        self.name = self.spec.name

    def _wanted(self, towers: Mapping[int, Arrays]) -> Wanted:
        uses = {(rank, name): arrays[name] for rank, arrays in towers.items() for name in self.spec.inputs}
        flat = [ids.ravel() for ids in uses.values()]
        ids, places = distinct(np.concatenate(flat) if flat[1:] else flat[0])
        rows = self.spec.ids.rows_of(ids)
        if rows.min(initial=0) < 0:  # a GPU would answer with zeros, so it is refused here for every kind of device
            raise DataError(
                f"The data holds id {ids[rows < 0][0]}, which is outside the {self.spec.rows:,} rows of table "
                f"'{self.name}'. The parts do not belong to this vocabulary: run `ctrmill versions verify`, or "
                "prepare them again."
            )
        found, start = {}, 0
        for use, own in uses.items():
            found[use], start = places[start : start + own.size].reshape(own.shape), start + own.size
        return Wanted(rows, found)

    def find(self, towers: Mapping[int, Arrays]) -> list[Wanted]:
        """Find the rows that this host needs: one `Wanted` for replicated tables, or one a holder. Thread-safe."""
        if self.shards == 1:
            return [self._wanted(towers)]
        served = ({rank: towers[rank] for rank in towers if self.holder_of[rank] == own} for own in self.group.devices)
        return [*map(self._wanted, served)]

    def _holders_on(self, host: int) -> list[int]:
        return [holder for holder, own in enumerate(self.group.hosts) if own == host]

    def requests(self, wanted: Sequence[Wanted], hosts: int) -> list[list[Ids]]:
        """Make the message for each host: the rows wanted. If sharded, the largest block and then each block."""
        if self.shards == 1:
            return [[wanted[0].rows]] * hosts
        blocks = []
        for own in wanted:
            places, owners = np.divmod(own.rows, self.shards)
            blocks.append([places[owners == owner] for owner in range(self.shards)])
        largest = np.array([max(len(block) for own in blocks for block in own)])
        return [[largest, *(own[at] for own in blocks for at in self._holders_on(host))] for host in range(hosts)]

    def resolve(
        self, wanted: Sequence[Wanted], heard: Sequence[Sequence[Ids]], host: int, capacity: Capacity
    ) -> tuple[dict[int, Arrays], dict[tuple[int, str], Ids]]:
        """Turn all hosts' requests into each holder's arrays, and each id's place among the rows that its tower gets.

        A holder reads its `rows`. If it is one shard of several, it hands out those at `send`, a block to each holder.
        """
        if self.shards > 1:
            return self._resolve_sharded(wanted, heard, capacity)
        rows, places = wanted[0].rows, wanted[0].places
        if len(heard) > 1:
            rows, moved = distinct(np.concatenate([theirs[0] for theirs in heard]))
            own = moved[sum(len(theirs[0]) for theirs in heard[:host]) :]
            places = {use: own.take(found) for use, found in places.items()}
        rows = padded(rows, capacity(self.name, len(rows)), self.spec.rows)
        return {holder: {"rows": rows} for holder in self.group.devices}, places

    def _resolve_sharded(
        self, wanted: Sequence[Wanted], heard: Sequence[Sequence[Ids]], capacity: Capacity
    ) -> tuple[dict[int, Arrays], dict[tuple[int, str], Ids]]:
        block = capacity(f"{self.name} block", max(int(theirs[0][0]) for theirs in heard))
        places: dict[tuple[int, str], Ids] = {}
        for own in wanted:
            owners = own.rows % self.shards
            order, counts = np.argsort(owners.astype(np.int16), kind="stable"), np.bincount(owners, None, self.shards)
            moved = np.empty_like(order)
            moved[order] = np.flatnonzero(np.arange(block) < counts[:, None])
            places |= {use: moved.take(found) for use, found in own.places.items()}

        ours, held = list(self.group.devices), {}
        for index, holder in enumerate(ours):
            asked = {
                sender: theirs[1 + at * len(ours) + index]
                for host, theirs in enumerate(heard)
                for at, sender in enumerate(self._holders_on(host))
            }
            blocks = [asked[sender] for sender in range(self.shards)]
            rows, found = distinct(np.concatenate(blocks))
            send = np.zeros((self.shards, block), np.int64)
            send[np.arange(block) < np.array([*map(len, blocks)])[:, None]] = found
            held[holder] = {"rows": rows, "send": send.ravel()}
        size = capacity(self.name, max(len(arrays["rows"]) for arrays in held.values()))
        for holder, arrays in held.items():
            arrays["rows"] = padded(arrays["rows"], size, self.tables[0].rows_on(holder))
        return held, places
