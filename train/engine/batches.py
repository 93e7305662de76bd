"""Turns a host's share of a batch into tensors on its towers, on other threads while the previous step runs.

A compiled step is compiled again for every new shape. So rows, distinct ids and list items are padded to sizes that
only ever grow, and that all hosts share.
"""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch, gathered
from ctrmill.formats.core.compute.machine import available_cores
from ctrmill.formats.core.compute.threads import Prefetch, ordered_map
from ctrmill.train.data import whole_groups
from ctrmill.train.data.fields import Ids
from ctrmill.train.data.order import Share
from ctrmill.train.devices.hosts import Channel
from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings.lookups import Lookup, Wanted, padded
from ctrmill.train.embeddings.tables import Arrays
from ctrmill.train.models.base import BaseModel

AHEAD = 3  # batches, or groups of small ones, that wait on the towers
HANDED_BYTES = 4 << 20  # in such a group
MAX_THREADS = 8

Votes = tuple[bool, ...]
MakeArrays = Callable[[Batch], Arrays]


@dataclass(frozen=True)
class Staged:
    """A batch that is ready for the towers.

    A tower has the model's arrays, with each id replaced by its place among the looked-up rows, under `lookup@array`.
    It also has each row's `weight`, its `number` in the whole batch, and `present`, which is 0 for padding.
    """

    share: Share
    weight: float  # of the whole batch
    votes: Votes  # whether any host asks to stop, and to save: see `Loop._votes`
    sizes: dict[str, int]  # that batches are padded to, as of this one
    counts: Mapping[int, int]  # by tower: its rows, without padding
    arrays: tuple[dict[int, Arrays], dict[str, dict[int, Arrays]]]  # by tower; and by lookup and holder
    tensors: list[tf.Tensor]  # the same, flattened, each on its device


@dataclass(frozen=True)
class _Divided:
    share: Share
    towers: dict[int, Arrays]
    wanted: list[list[Wanted]]  # by lookup


def _grown_size(name: str, need: int, before: int, hosts: int, even_rows: bool) -> int:
    """The size to pad to, once `before` is too small. With `even_rows`, all full batches have as many rows."""
    if name == "rows" and even_rows:
        return need + (hosts > 1) * 8  # a host's share of a batch varies by a row for each of its streams
    if name.endswith(".index"):
        return 1 << (need - 1).bit_length()
    return math.ceil(max(1.06 * need + 2 * math.sqrt(need), 1.25 * before, 1))


class Stager:
    def __init__(
        self, model: BaseModel, lookups: Sequence[Lookup], towers: Towers, channel: Channel, fixed: bool
    ) -> None:
        """Stage batches for `model`. With `fixed`, all shapes are padded; otherwise only those between devices."""
        self._model, self._lookups, self._towers, self._channel, self._fixed = model, lookups, towers, channel, fixed
        self._ids = {name for lookup in lookups for name in lookup.spec.inputs}
        self.sizes: dict[str, int] = {}  # replaced as it grows, and never changed

    def _capacity(self, name: str, need: int) -> int:
        if need > (before := self.sizes.get(name, 0)) or not before:
            size = _grown_size(name, max(need, 1), before, self._towers.hosts.count, not self._model.is_listwise)
            self.sizes = {**self.sizes, name: size}
        return self.sizes[name]

    def _divide(self, share: Share, arrays: MakeArrays | None = None) -> _Divided:
        """Split a share among the towers, and find its distinct ids. Several threads may do this at once."""
        ranks, batch, towers = self._towers.ranks, share.batch, {}
        even = [len(batch) * each // len(ranks) for each in range(len(ranks) + 1)]
        edges = whole_groups.share_out(batch, len(ranks)) if self._model.is_listwise else even
        for rank, (start, stop) in zip(ranks, pairwise(edges), strict=True):
            rows, present = batch.slice(start, stop) if ranks[1:] else batch, np.ones(stop - start, np.float32)
            weight = present if rows.weight is None else rows.weight
            own: Arrays = {"present": present, "weight": weight, "number": share.numbers[start:stop]}
            towers[rank] = (arrays or self._model.arrays)(rows) | own
        return _Divided(share, towers, [lookup.find(towers) for lookup in self._lookups])

    def _needs(self, towers: Mapping[int, Arrays]) -> dict[str, int]:
        """The most rows, list items and items a row that any of this host's towers has."""
        names = [name for name in next(iter(towers.values())) if name.endswith((".row", ".index"))]
        needs = {name: max(arrays[name].shape[-1] for arrays in towers.values()) for name in names}
        return needs | {"rows": max(len(arrays["present"]) for arrays in towers.values())}

    def _padded(self, arrays: Arrays, sizes: Mapping[str, int]) -> Arrays:
        """Padding repeats real rows, with a weight of 0 and empty lists."""
        rows, size, result = len(arrays["present"]), sizes["rows"], dict(arrays)
        for name, array in arrays.items():
            items = f"{name.rpartition('@')[2].removesuffix('.row')}.row"
            if items in sizes:
                result[name] = padded(array, sizes[items], -1 if name == items else 0)
            elif name in sizes:
                result[name] = np.full((size, sizes[name]), -1)
                result[name][:rows, : array.shape[1]] = array
            elif size > rows and not name.endswith(".shared"):
                blank = not rows or name in ("present", "weight")
                more = np.zeros((size - rows, *array.shape[1:]), array.dtype)
                result[name] = np.concatenate([array, more if blank else array[np.arange(size - rows) % rows]])
        return result

    def _finish(self, divided: _Divided, votes: Votes) -> Staged:
        """Agree on sizes and rows with the other hosts, in one exchange, and pad and place the arrays."""
        channel, towers, needs = self._channel, divided.towers, self._needs(divided.towers)
        weight = sum(arrays["weight"].sum(dtype=np.float64) for arrays in towers.values())
        header = np.array([weight, *votes, *needs.values()], np.float64)
        asked = [each.requests(own, channel.count) for each, own in zip(self._lookups, divided.wanted, strict=True)]
        heard = channel.exchange([[header, *(ids for own in asked for ids in own[at])] for at in range(channel.count)])
        largest = np.max([message[0] for message in heard], 0)[1:].astype(np.int64).tolist()
        if self._fixed:
            needs = dict(zip(needs, map(self._capacity, needs, largest[len(votes) :]), strict=True))

        inputs = {rank: {key: own[key] for key in own if key not in self._ids} for rank, own in towers.items()}
        held: dict[str, dict[int, Arrays]] = {}
        start = 1
        for lookup, wanted, own in zip(self._lookups, divided.wanted, asked, strict=True):
            requests: list[Sequence[Ids]] = [message[start : start + len(own[0])] for message in heard]
            capacity = self._capacity if self._fixed or lookup.group.size > 1 else lambda _, need: max(need, 1)
            held[lookup.name], places = lookup.resolve(wanted, requests, channel.index, capacity)
            for (rank, name), found in places.items():
                inputs[rank][f"{lookup.name}@{name}"] = found
            start += len(own[0])
        inputs = {rank: self._padded(own, needs | {"rows": needs["rows"] or 1}) for rank, own in inputs.items()}
        return Staged(
            divided.share,
            float(sum(message[0][0] for message in heard)),
            tuple(map(bool, largest[: len(votes)])),
            self.sizes,
            {rank: len(arrays["present"]) for rank, arrays in towers.items()},
            (inputs, held),
            self._place(inputs, held),
        )

    def _place(self, inputs: Mapping[int, Arrays], held: Mapping[str, Mapping[int, Arrays]]) -> list[tf.Tensor]:
        """Copy each array straight to the device that uses it, in the order of `tf.nest.flatten`."""
        groups = [(self._towers.devices[rank], inputs[rank]) for rank in sorted(inputs)]
        for lookup in sorted(self._lookups, key=lambda lookup: lookup.name):
            groups += [(device, held[lookup.name][holder]) for holder, device in lookup.group.devices.items()]
        tensors: list[Any] = []
        for device, arrays in groups:
            with tf.device(device):
                tensors += [tf.constant(arrays[name]) for name in sorted(arrays)]
        return tensors

    def stage(self, share: Share, arrays: MakeArrays | None = None) -> Staged:
        """Stage one share now. `arrays` takes the place of the model's own method."""
        return self._finish(self._divide(share, arrays), ())

    def ahead(self, shares: Iterable[Share], votes: Callable[[], Votes] = tuple) -> Generator[Staged, None, None]:
        """Stage the shares a few before they are wanted. Every host must take the same number."""
        threads = min(available_cores() // 2, MAX_THREADS)  # reading, and the towers' own threads, need cores too
        staged = (self._finish(each, votes()) for each in ordered_map(self._divide, shares, threads))
        # Waking a thread costs a good part of a small batch's time, so several are handed over at once. Not so on
        # several hosts, where that would delay the votes.
        coming = Prefetch(gathered(staged, _handed_bytes, HANDED_BYTES if self._channel.count == 1 else 0), AHEAD)
        for handed in (items := iter(coming)):
            try:
                yield from handed
            except GeneratorExit:
                if self._channel.count > 1:
                    coming.finish()
                items.close()
                raise


def _handed_bytes(staged: Staged) -> int:
    """The size of a batch's inputs, or if that is more, a quarter of what is handed over at once."""
    return max(HANDED_BYTES // 4, sum(each.nbytes for own in staged.arrays[0].values() for each in own.values()))
