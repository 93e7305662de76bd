"""The size, by field, of values that are laid out as a model's weights are.

A field is measured on its rows of the first layers that take it. One that feeds no such layer, as in a linear model
or on a wide side, is measured on the weights that are its own: its table rows, or a number's weight and vector.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ctrmill.train.data.fields import Ids
from ctrmill.train.embeddings.tables import TableSpec
from ctrmill.train.importance.ranked_model import RankedModel
from ctrmill.train.layers.dense import Owners, field_axes, fields_of

_OWN_WEIGHTS = "numeric.", "bottom.output."


def _rows_by_field(owners: Owners, fields: Collection[str]) -> dict[str, list[int]]:
    """A row for the product of two fields counts for both."""
    found: dict[str, list[int]] = {}
    for row, owner in enumerate(owners):
        for field in (field for field in fields_of(owner) if field in fields):
            found.setdefault(field, []).append(row)
    return found


class Sizes:
    def __init__(self, ranked: RankedModel) -> None:
        model = ranked.model
        self._data, fields = model.fields, set(ranked.fields)
        axes = {name: field_axes(weight).get(0, ()) for name, weight in model.named_weights.items()}
        rows = {name: _rows_by_field(owners, fields) for name, owners in axes.items()}
        first = {name: own for name, own in rows.items() if own and name.endswith(".0.kernel")}
        self._unfed = fields.difference(*first.values())
        others = {name: _rows_by_field(axes[name], self._unfed) for name in axes if name.startswith(_OWN_WEIGHTS)}
        self.dense = {name: own for name, own in others.items() if own} | first
        self.tables = [spec for spec in model.table_specs if self._unfed & set(spec.fields)]
        self._squares, self._counts = dict.fromkeys(ranked.fields, 0.0), dict.fromkeys(ranked.fields, 0)

    def _add(self, field: str, values: NDArray[np.float32]) -> None:
        self._squares[field] += float(np.square(values, dtype=np.float64).sum())
        self._counts[field] += values.size

    def add_dense(self, name: str, values: NDArray[np.float32]) -> None:
        for field, rows in self.dense[name].items():
            self._add(field, values[rows])

    def add_rows(self, table: TableSpec, ids: Ids, values: NDArray[np.float32]) -> None:
        for field in self._unfed & set(table.fields):
            self._add(field, values[self._data.id_ranges([field]).rows_of(ids) >= 0])

    def root_mean_squares(self) -> dict[str, float]:
        return {field: math.sqrt(total / max(self._counts[field], 1)) for field, total in self._squares.items()}
