import pytest

import ctrmill
from tests.support.rows import rows, version, weights
from tests.support.trainers import SETTINGS


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """500 training rows in three parts, with numbers, ids, a list and weights."""
    parts = [rows(200, 0), rows(170, 1), rows(130, 2)]
    return version(tmp_path_factory.mktemp("store"), parts, [rows(300, 3)], [rows(100, 4)])


@pytest.fixture(scope="session")
def plain(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    ctrmill.fit(data.path, out=out, set=SETTINGS, max_steps=20)
    return weights(out)
