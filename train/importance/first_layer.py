"""The methods `weight` and `gradient`, which rank fields by the size of their weights, or of the gradient on those.

A field is measured on its rows of the first layers that take it. One that feeds no such layer, as in a linear model
or on a wide side, is measured on the weights that are its own: its table rows, or a number's weight and vector.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import rebatch
from ctrmill.train.data.fields import Ids
from ctrmill.train.embeddings.tables import TableSpec, chunks
from ctrmill.train.importance.ranked_model import BATCH_ROWS, RankedModel
from ctrmill.train.layers.dense import Owners, field_axes, fields_of
from ctrmill.train.report.findings import Method

_OWN_WEIGHTS = "numeric.", "bottom.output."


def _rows_by_field(owners: Owners, fields: Collection[str]) -> dict[str, list[int]]:
    """Find each field's rows of a kernel. A row for the product of two fields counts for both."""
    found: dict[str, list[int]] = {}
    for row, owner in enumerate(owners):
        for field in (field for field in fields_of(owner) if field in fields):
            found.setdefault(field, []).append(row)
    return found


class _Sizes:
    """Sums, by field, the squares of values that are laid out as the model's weights are."""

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


def by_weight(ranked: RankedModel) -> Method:
    """Rank by the stored weights alone, with no data."""
    sizes = _Sizes(ranked)
    for name in sizes.dense:
        sizes.add_dense(name, ranked.stored.array(f"{name}.weights"))
    for spec in sizes.tables:
        for ids in map(spec.ids.ids_of, chunks(spec.rows)):
            sizes.add_rows(spec, ids, ranked.stored.current(spec.name, ids)["weights"])
    meaning = "The root mean square of the first layer's weights on the field."
    return Method(meaning=meaning, scores=sizes.root_mean_squares())


def by_gradient(ranked: RankedModel) -> Method:
    """Rank by the loss's gradient, over batches of held-out rows."""
    network, sizes = ranked.scorer.network, _Sizes(ranked)
    count = -(-len(ranked.rows) // BATCH_ROWS)  # batches are of one size, as a small one's gradient is larger
    for batch in rebatch([ranked.rows], -(-len(ranked.rows) // count)):
        dense, tables = network.gradients(network.stage(batch))
        for name in sizes.dense:
            sizes.add_dense(name, dense[name])
        for spec in sizes.tables:
            rows, gradients = tables[spec.name]
            sizes.add_rows(spec, spec.ids.ids_of(rows), gradients)
    meaning = "The root mean square of the gradient on the first layer's weights."
    return Method(meaning=meaning, scores=sizes.root_mean_squares())
