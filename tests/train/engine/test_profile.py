from pathlib import Path

import numpy as np
import pytest

from ctrmill.train.engine import profiling
from tests.support.rows import rows, version


@pytest.fixture
def fit(cli, tmp_path):
    data = version(tmp_path / "data", [rows(500)], [rows(100, 1)])
    return lambda *flags: cli("fit", data.path, "--out", tmp_path / "run", "--batch-size", 50, "--profile", *flags)


def test_ops_that_overlap_share_their_time():
    assert profiling.shares(np.array([[0, 10], [4, 10], [8, 10], [20, 23], [5, 5]])).tolist() == pytest.approx(
        [4 + 2 + 2 / 3, 2 + 2 / 3, 2 / 3, 3, 0]
    )


@pytest.mark.slow
def test_every_phase_gets_time_and_the_trace_is_where_tensorboard_looks(fit, tmp_path):
    found = fit("--max-steps", 25, "--towers", 2, "--model", "deepfm", "--json").json["profile"]
    assert found["steps"] == 20
    assert Path(found["trace"]).parents[1] == tmp_path / "run/tensorboard/plugins/profile"
    assert list(found["milliseconds"]) == ["input", "lookup", "dense", "merge", "update", "other"]
    assert min(found["milliseconds"].values()) > 0
    times = [op["milliseconds"] for op in found["ops"]]
    assert len(times) == 10 and times == sorted(times, reverse=True)
    assert not any("replica" in op["name"] for op in found["ops"])


def test_two_steps_are_enough_and_one_is_not_an_error(fit):
    one = fit("--max-steps", 1, "--model", "lr")
    assert one.code == 0 and "There is no profile" in one.err
    assert "costliest ops" in fit("--max-steps", 3, "--resume").out
