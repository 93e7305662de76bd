"""The threshold of a recipe that gives no `min_count`."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.prepare_rig import prepare

RECIPE = {"labels": ["y"], "categories": [{"fields": ["item"]}]}


def log(rows, seed=0):
    return pa.table({"y": np.arange(rows) % 2, "item": np.random.default_rng(seed).zipf(1.3, rows)})


@pytest.mark.parametrize(("rows", "threshold"), [(100, 2), (20_000, 2), (150_000, 3)])
def test_it_follows_from_the_rows_and_is_recorded(tmp_path, rows, threshold):
    version = prepare(tmp_path, log(rows), recipe=RECIPE, split="1,0,0")
    counts = Counter(map(str, log(rows)["item"].to_pylist()))
    known = set(pq.read_table(version.vocabulary)["value"].to_pylist()) - {"", None}
    assert known == {item for item, count in counts.items() if count >= threshold}
    assert version.manifest.recipe["min_count"] == threshold
    assert eval(version.manifest.settings["min_count_rule"], {"rows": rows}) == threshold


def test_a_child_keeps_its_parents_and_a_flag_wins(tmp_path):
    parent = prepare(tmp_path, log(150_000), recipe=RECIPE)
    assert prepare(tmp_path, log(100, seed=1), recipe=RECIPE, parent=parent.path).recipe.min_count == 3
    assert prepare(tmp_path, log(100), recipe=RECIPE, min_count=7).recipe.min_count == 7
