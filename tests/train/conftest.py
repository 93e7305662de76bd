import pytest

from tests.support.rows import rows, version


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """500 training rows in three parts, with numbers, ids, a list and weights."""
    parts = [rows(200, 0), rows(170, 1), rows(130, 2)]
    return version(tmp_path_factory.mktemp("store"), parts, [rows(300, 3)], [rows(100, 4)])
