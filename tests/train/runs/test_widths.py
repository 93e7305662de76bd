"""Widths that a rule set, along a lineage."""

import ctrmill
from tests.support.rows import rows, version, weights


def test_a_vocabulary_that_grows_changes_no_width(tmp_path):
    first = version(tmp_path / "store", [rows(50)])
    second = version(tmp_path / "store", [rows(50, 1)], parent=first, grow=1000)
    options = {"set": {"embedding_dim": 16, "embedding_dim_factor": 2, "tensorboard": False}, "max_steps": 0}
    ctrmill.fit(first.path, out=tmp_path / "first", **options)
    ctrmill.fit(second.path, out=tmp_path / "warm", warm_start=tmp_path / "first", **options)
    ctrmill.fit(second.path, out=tmp_path / "cold", **options)
    old, warm, cold = (weights(tmp_path / name) for name in ("first", "warm", "cold"))
    assert (warm["vectors.dim8"][:80] == old["vectors.dim8"]).all() and warm.keys() == old.keys()
    assert cold["vectors.dim12"].shape == (1020, 12)
