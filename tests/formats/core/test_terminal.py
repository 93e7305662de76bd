import pytest

from ctrmill.formats.core import terminal


@pytest.mark.parametrize(
    ("values", "side"),
    [
        ([1200, None, "–"], "right"),
        (["+0.0012", "≈0.7100", "≈-1.20e-04", "-35%", "", None], "right"),
        (["parquet", "0.2500", "1,200"], "left"),
        (["", None], "left"),
    ],
)
def test_only_a_column_of_numbers_is_set_to_the_right(values, side):
    (column,) = terminal.table(["value"], [[value] for value in values]).columns
    assert column.justify == side
