"""Trains each field's rare id, which every new value will get, by letting it stand in for seldom seen values."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.order import Share

_LEVELS = 256  # a chance is kept in one byte


class RareIds:
    """Replaces a category that was counted n times by its field's rare id, with a chance of prior / (prior + n)."""

    def __init__(self, version: Version, prior: float, seed: int) -> None:
        manifest, self._seed = version.manifest, seed
        rare = {each.name: -1 if each.rare_id is None else each.rare_id for each in manifest.fields}
        self._rare = np.array([rare[name] for name in manifest.schema.sparse], np.int64)
        seldom = (pc.field("value") != "") & (pc.field("count") < prior * _LEVELS)
        values = read_vocabulary(version.vocabulary, seldom, ["id", "count"])
        self._chances = np.zeros(manifest.ids, np.uint8)
        self._chances[values["id"]] = np.minimum(_LEVELS * prior / (prior + np.asarray(values["count"])), _LEVELS - 1)

    def __call__(self, share: Share) -> Share:
        """Replace some of a share's ids. The draws follow from the seed and its place in the data, on any hosts."""
        after, ids = share.after, share.batch.sparse
        random = np.random.default_rng([self._seed, after.epoch, after.rows + after.examples])
        draws = random.integers(0, _LEVELS, (share.rows, ids.shape[1]), np.uint8)[share.numbers]
        # A field with `ids = N` has no rare id, though its values are listed, each with a count of 0.
        replaced = (draws < self._chances.take(ids, mode="clip")) & (self._rare >= 0)
        return replace(share, batch=replace(share.batch, sparse=np.where(replaced, self._rare, ids)))
