"""Finding the best items, against sorting all of them."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ctrmill.formats.core.columns.arrays import offsets_of
from ctrmill.train.data.events import Histories
from ctrmill.train.data.sides import EventSide
from ctrmill.train.retrieval import search
from ctrmill.train.retrieval.best import Best


def histories(seen):
    items = np.array([item for own in seen for item in own], np.int64)
    return Histories(
        items, offsets_of(np.array([*map(len, seen)])), EventSide(pa.table({}), "user"), np.arange(len(seen))
    )


@given(st.integers(0, 10**6), st.integers(1, 12), st.booleans())
def test_exact_search_equals_a_sort_with_ties_seen_items_and_too_few_allowed(seed, top, include_seen):
    random = np.random.default_rng(seed)
    vectors, queries = (random.integers(-2, 3, (rows, 3)).astype(np.float32) for rows in (15, 6))
    seen, allowed = [random.integers(20, size=random.integers(9)) for _ in queries], random.random(20) < 0.7
    best = Best(histories(seen), top, allowed, include_seen)
    search.VectorSearch(np.arange(15), vectors).offer(np.arange(6), queries, best)
    best.fill(np.flatnonzero(allowed), -np.arange(20, dtype=np.float32))
    for own, query, items, scores in zip(seen, queries, best.items, best.scores, strict=True):
        order = [*sorted(range(15), key=lambda item: -vectors[item] @ query), *range(15, 20)]
        assert items[items >= 0].tolist() == [n for n in order if allowed[n] and (include_seen or n not in own)][:top]
        assert (scores[:-1] >= scores[1:]).all()


def test_the_index_finds_nearly_the_exact_best_and_a_user_who_has_seen_those_still_gets_a_full_list():
    random = np.random.default_rng(0)
    centres = random.normal(size=(40, 16))
    vectors, queries = (
        (centres[random.integers(40, size=rows)] + random.normal(0, 0.3, (rows, 16))).astype(np.float32)
        for rows in (8000, 200)
    )
    index = search.VectorSearch(np.arange(8000), vectors)
    index.build_index(queries[100:])
    order = np.argsort(-queries[:100] @ vectors.T)
    best = Best(histories([order[0, :3000], *[[]] * 99]), 100, np.ones(8000, bool), False)
    index.offer(np.arange(100), queries[:100], best)
    assert index.index is not None and set(best.items[0]) == set(order[0, 3000:3100])
    assert np.mean([np.isin(found, exact[:100]) for found, exact in zip(best.items[1:], order[1:], strict=True)]) > 0.95
