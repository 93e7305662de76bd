"""Finds which rows make up each ranked list: those that share a value of the recipe's `group`, such as a query."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError

MAX_GROUP_ROWS = 10_000


def number_groups(values: pa.Array, name: str) -> NDArray[np.int64]:
    """Number the groups of rows in any order, [N], with -1 for a row whose value is "".

    Raises `DataError` if a group has over `MAX_GROUP_ROWS` rows. `name` is the column, for that error.
    """
    coded = values.dictionary_encode()
    numbers = np.where(pc.equal(values, ""), -1, np.asarray(coded.indices, np.int64))
    sizes = np.bincount(numbers + 1, minlength=2)[1:]
    if sizes.max() > MAX_GROUP_ROWS:
        value = coded.dictionary[int(sizes.argmax())].as_py()
        raise DataError(
            f"Over {MAX_GROUP_ROWS:,} rows have {value!r:.60} as their '{name}', which is the limit for a group. If "
            "that value stands for none, add it to the recipe's `missing`. Or else name a column with one value for "
            "each list as `group`, or remove `group`."
        )
    return numbers
