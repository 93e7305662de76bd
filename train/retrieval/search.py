"""Finds the items whose vectors have the largest product with a user's: exactly, or with a FAISS index."""

import math
from importlib.util import find_spec
from typing import Any

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.train.data.fields import Float32s, Ids
from ctrmill.train.retrieval.best import TILE_SCORES, Best

INDEX_ITEMS = 200_000  # with fewer, exact search takes under a few milliseconds
RECALL, RECALL_TOP = 0.975, 100  # the index must find so much of the sample users' exact best
MAX_SKIPPED = 400  # seen items that the index is asked to make up for
_TILE_USERS = 256


class VectorSearch:
    """Searches `vectors` [N, K], which are those of the catalogue's `items` [N]."""

    def __init__(self, items: Ids, vectors: Float32s) -> None:
        self._items, self.vectors = items, vectors
        self.index: Any = None

    def exact(self, users: Ids, queries: Float32s, best: Best) -> None:
        """Offer all items to these users, whose vectors are `queries`."""
        for first in range(0, len(users), _TILE_USERS):
            rows = slice(first, first + _TILE_USERS)
            step = TILE_SCORES // len(users[rows])
            for start in range(0, len(self._items), step):
                tile = slice(start, start + step)
                best.offer(users[rows], self._items[None, tile], queries[rows] @ self.vectors[tile].T)

    def offer(self, users: Ids, queries: Float32s, best: Best) -> None:
        """Like `exact`, by the index if there is one. A user for whom that finds too few is searched for exactly."""
        if self.index is not None and len(users):
            scores, found = self.index.search(
                queries, best.items.shape[1] + min(int(best.seen_counts.max()), MAX_SKIPPED)
            )
            best.offer(users, np.where(found < 0, -1, self._items[found]), scores)
            short = best.items[users, -1] < 0
            users, queries = users[short], queries[short]
            best.clear(users)
        self.exact(users, queries, best)

    def build_index(self, sample: Float32s) -> None:
        """Cluster the items, and search as few clusters as give `RECALL` for a `sample` of users' vectors."""
        if not find_spec("faiss"):
            terminal.log.warning("Search is exact, and slow for so many items. The extra `index` has a faster one.")
            return
        import faiss

        (count, dim), metric = self.vectors.shape, faiss.METRIC_INNER_PRODUCT
        clusters = round(2 * math.sqrt(count))
        index = faiss.index_factory(dim, f"IVF{clusters},Flat", metric)
        index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
        index.train(self.vectors)
        index.add(self.vectors)
        exact = faiss.knn(sample, self.vectors, min(RECALL_TOP, count), metric)[1]
        while index.nprobe <= clusters // 4:
            found = index.search(sample, exact.shape[1])[1]
            if (recall := (found[:, :, None] == exact[:, None]).any(1).mean()) >= RECALL:
                terminal.log.info(f"An index of {count:,} items finds {recall:.1%} of the exact best {RECALL_TOP}.")
                self.index = index
                return
            index.nprobe = math.ceil(index.nprobe * 1.25)
        terminal.log.info("No index of these items is both fast and right, so search is exact.")
