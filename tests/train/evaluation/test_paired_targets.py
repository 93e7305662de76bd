"""The interval for two models of one target."""

import numpy as np
import pytest

from ctrmill.train.tasks import paired


def test_the_interval_of_rmse_is_the_bootstraps():
    random = np.random.default_rng(0)
    values, shared, own = random.normal(size=(3, 2000)) * [[10], [2], [1]]
    a, b = values + shared, values + shared + own
    found = paired.target_task(a, b, rows := paired.Rows(values, np.ones(2000)))

    def rmse(scores, rows):
        return np.sqrt(np.square(scores - values)[rows].mean(-1))

    assert (found.rmse.a, found.rmse.b) == pytest.approx((rmse(a, ...), rmse(b, ...)))
    assert found.rmse.difference == pytest.approx(found.rmse.b - found.rmse.a)
    draws = random.integers(0, 2000, (1000, 2000))
    interval = np.quantile(rmse(b, draws) - rmse(a, draws), [0.025, 0.975])
    assert [found.rmse.low, found.rmse.high] == pytest.approx(interval, abs=0.006)
    assert found.decided(better=False) == ["RMSE", "MAE"]
    assert paired.target_task(b, a, rows).decided(better=False) == []
