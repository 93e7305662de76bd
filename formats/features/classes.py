"""Labels of several classes: which classes a version has, and each row's class number."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import bincount
from ctrmill.formats.features.transforms import Statistics

MAX_CLASSES = 1000

ClassCounts = Counter[tuple[str, str, bool]]  # rows, by label, by class, and by whether they are training rows


def _require_few(label: str, count: int) -> None:
    if count > MAX_CLASSES:
        raise DataError(
            f"The label '{label}' has over {MAX_CLASSES:,} classes, which is the limit. Merge its rare classes, or if "
            "it is a number, list it under `targets` in the recipe."
        )


def count(label: str, column: pa.DictionaryArray, train: NDArray[np.bool_]) -> ClassCounts:
    """Count a block's rows by class. `train` marks its training rows."""
    found: ClassCounts = Counter()
    for training in (True, False):
        counts = bincount(np.asarray(column.indices), len(column.dictionary), train == training)
        held = (counts > 0) & (np.asarray(pc.binary_length(column.dictionary)) > 0)
        _require_few(label, int(held.sum()))
        for value, rows in zip(column.dictionary.filter(held).to_pylist(), counts[held].tolist(), strict=True):
            found[label, value, training] += rows
    return found


def fit(labels: Sequence[str], counts: ClassCounts, earlier: Statistics, frozen: bool) -> Statistics:
    """Give each label's `classes`: the `earlier` version's, and unless `frozen`, then the new ones of training rows.

    New classes are sorted, numbers first and by value. Warns of rows of any other class, which will lack the label.
    """
    found = {}
    for label in labels:
        classes = list(earlier.get(label, {}).get("classes", ()))
        new = sorted(
            {value for own, value, training in counts if own == label and training and not frozen} - {*classes}
        )
        order = np.nan_to_num(cells.numbers(pa.array(new, pa.string())), nan=math.inf, posinf=math.inf)
        classes += [new[at] for at in np.argsort(order, kind="stable")]
        _require_few(label, len(classes))
        if len(classes) < 2:
            raise DataError(f"The label '{label}' needs two classes or more, and the training rows have {classes}.")
        warn_of_unknown(label, counts, classes)
        found[label] = {"classes": classes}
    return found


def warn_of_unknown(label: str, counts: ClassCounts, classes: Sequence[str]) -> None:
    """Warn if some rows are of none of the label's `classes`."""
    if strays := {key: rows for key, rows in counts.items() if key[0] == label and key[1] not in classes}:
        logging.getLogger("ctrmill").warning(  # not `terminal.log`, as executors import this and lack rich
            f"{sum(strays.values()):,} rows have a '{label}' that no training row had, such as {min(strays)[1]!r:.40}. "
            "A model cannot predict it, so they do not count for that task."
        )


def numbers(column: pa.DictionaryArray, classes: Sequence[str]) -> NDArray[np.int32]:
    """Give each row's place among the `classes`, or -1 if its class is missing or not among them."""
    places = pc.index_in(column.dictionary, pa.array(classes, pa.string())).fill_null(-1)
    return np.asarray(places, np.int32).take(np.asarray(column.indices))
