"""From a global batch to what each tower is given. This runs on the host, in the feed's thread.

Every host sees the whole batch, so all agree on its distinct ids with no exchange. A tower gets those ids, and its
slice of the batch with each id replaced by its place among them. Gradients by place then sum across towers as plain
dense arrays, whose size follows the batch and not the table.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import DataError
from ctrmill.train.data.shape import Ids
from ctrmill.train.embeddings.tables import Arrays, TableSpec
from ctrmill.train.engine.towers import Towers
from ctrmill.train.models.base import Model


@dataclass(frozen=True)
class Sliced:
    rows: int  # before padding
    weight: float  # of all rows
    towers: dict[int, dict[str, Any]]  # by rank: the model's arrays, `weight`, `present`, and each table's `lookup_key`


def lookup_key(spec: TableSpec) -> str:
    """Names the places, in a tower's own variables, of the distinct rows that it holds. Tables may share them."""
    return "+".join(spec.inputs) + ".distinct"


def _distinct(ids: Ids, shards: int) -> tuple[Ids, Ids, Ids]:
    """The distinct ids, by shard and then in order; where each shard's begin; and each id's place among them.

    In order, neighbouring rows are read together, which the caches repay.
    """
    encoded = pa.array(ids).dictionary_encode()
    distinct, places = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
    owners = distinct % shards
    order = np.argsort(owners << 48 | distinct)
    moved = np.empty_like(order)
    moved[order] = np.arange(len(order))
    return distinct[order], np.searchsorted(owners[order], np.arange(shards + 1)), moved.take(places)


def _check(ids: Ids, spec: TableSpec) -> None:
    """A GPU would answer an id outside the table with zeros, so it is refused here, for every kind of device."""
    if len(ids) and not 0 <= ids.min() <= ids.max() < spec.rows:
        stray = ids.min() if ids.min() < 0 else ids.max()
        raise DataError(
            f"The data holds id {stray}, which is outside the {spec.rows:,} rows of table '{spec.name}'. "
            "The parts do not belong to this vocabulary: run `ctrmill versions verify`, or prepare them again."
        )


def slice_batch(batch: Batch, model: Model, towers: Towers, shards: int) -> Sliced:
    """Pad `batch` to a multiple of the towers, and share it out evenly."""
    rows, share = len(batch), -(-len(batch) // towers.count)
    present = (np.arange(share * towers.count) < rows).astype(np.float32)
    if rows < len(present):
        batch = batch.take(np.arange(len(present)) % rows)  # repeats touch no other table rows than the batch does
    weight = present if batch.weight is None else present * batch.weight
    slices: list[Arrays] = []
    for start in range(0, len(present), share):
        own = slice(start, start + share)
        slices.append(model.arrays(batch.slice(own.start, own.stop)) | {"weight": weight[own], "present": present[own]})

    for key in dict.fromkeys(map(lookup_key, model.tables)):
        specs = [spec for spec in model.tables if lookup_key(spec) == key]
        uses = [(arrays, name) for arrays in slices for name in specs[0].inputs]
        distinct, starts, places = _distinct(np.concatenate([arrays[name].ravel() for arrays, name in uses]), shards)
        _check(distinct, min(specs, key=lambda spec: spec.rows))
        ends = np.cumsum([arrays[name].size for arrays, name in uses])
        for (arrays, name), piece in zip(uses, np.split(places, ends[:-1]), strict=True):
            arrays[name] = piece.reshape(arrays[name].shape)
        for rank in towers.ranks:
            span = starts[rank % shards :][:2]
            slices[rank] |= {key: distinct[span[0] : span[1]] // shards, f"{key}.span": span}
    return Sliced(rows, float(weight.sum(dtype=np.float64)), {rank: slices[rank] for rank in towers.ranks})
