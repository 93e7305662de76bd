import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ctrmill.train.data.fields import IdRanges
from ctrmill.train.embeddings.distinct import distinct


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 6)), min_size=1, max_size=5))
def test_ids_get_rows_with_no_gaps_and_any_other_id_gets_none(spans):
    ranges = IdRanges.union((start, start + length) for start, length in spans)
    held = sorted({id for start, length in spans for id in range(start, start + length)})
    asked = [-9, *range(-1, 50), 2**40, 2**63 - 1]
    assert ranges.rows_of(np.array(asked)).tolist() == [held.index(id) if id in held else -1 for id in asked]
    assert ranges.ids_of(np.arange(len(ranges))).tolist() == held


@given(st.lists(st.integers(-5, 30) | st.integers(-(2**63), 2**63 - 1), max_size=200))
def test_distinct_ids_come_in_order_of_appearance(ids):
    found, places = distinct(np.array(ids, np.int64))
    assert found.tolist() == list(dict.fromkeys(ids))
    assert found[places].tolist() == ids
