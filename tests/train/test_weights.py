"""Rows' weights count wherever repeated rows would."""

from dataclasses import replace

import numpy as np
import pytest

import ctrmill
from tests.support.rows import rows, version, weights


def test_the_output_starts_at_the_weighted_rate_and_weightless_validation_is_named(tmp_path, cli):
    batch = replace(rows(300), labels=np.int32(np.arange(300) < 106)[:, None])
    train = replace(batch, weight=np.float32(np.where(batch.labels[:, 0], 1, 50)))
    data, run = version(tmp_path / "store", [train], [replace(batch, weight=batch.weight * 0)]), tmp_path / "run"
    fitted = cli("fit", data.path, "--out", run, "--model", "lr", "--max-steps", 0)
    assert weights(run)["output.bias"] == pytest.approx(np.log(106.5 / 9700.5))
    assert ctrmill.evaluate(run, split="train").calibration == pytest.approx(1, abs=0.01)
    assert "every validation row has a weight of 0" in fitted.err
    assert "every row has a weight of 0" in cli("evaluate", run, "--split", "valid").out
