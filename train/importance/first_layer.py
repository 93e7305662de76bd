"""The size, by field, of values that are laid out as a model's weights are.

A field is measured on its rows of the first layers that take it. One that feeds no such layer, as in a linear model
or on a wide side, is measured on the weights that are its own: its table rows, or a number's weight and vector.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ctrmill.train.data.fields import Ids
from ctrmill.train.importance.ranked_model import RankedModel
from ctrmill.train.layers.dense import field_axes
from ctrmill.train.tasks.metrics import Floats


class Sizes:
    def __init__(self, ranked: RankedModel) -> None:
        model = ranked.model
        self._data, self._fields = model.fields, ranked.fields
        place = {name: index for index, name in enumerate(self._fields)}
        axes = {name: field_axes(weight).get(0, ()) for name, weight in model.named_weights.items()}
        owners = {name: fields for name, fields in axes.items() if place.keys() & fields}
        first = {name for name in owners if name.endswith(".0.kernel")}
        fed = {field for name in first for field in owners[name]}
        unfed = {name: index for name, index in place.items() if name not in fed}
        self.dense = {
            name: self._places(fields, place if name in first else unfed)
            for name, fields in owners.items()
            if name in first or name.startswith("numeric.")
        }
        self.tables = [spec for spec in model.table_specs if unfed.keys() & spec.fields]
        self._table_places = {
            spec.name: self._places(self._data.ranges, {name: unfed[name] for name in unfed.keys() & spec.fields})
            for spec in self.tables
        }
        self._squares: Floats = np.zeros(len(place) + 1)
        self._counts: Floats = np.zeros(len(place) + 1)

    def _places(self, fields: Iterable[str], place: dict[str, int]) -> Ids:
        """What is not to be measured goes to a spare place, after the fields'."""
        return np.array([place.get(name, len(self._fields)) for name in fields], np.int64)

    def _add(self, places: Ids, values: NDArray[np.float32]) -> None:
        values = values.reshape(len(places), -1)
        np.add.at(self._squares, places, np.square(values, dtype=np.float64).sum(1))
        np.add.at(self._counts, places, values.shape[1])

    def add_dense(self, name: str, values: NDArray[np.float32]) -> None:
        self._add(self.dense[name], values)

    def add_rows(self, table: str, ids: Ids, values: NDArray[np.float32]) -> None:
        if len(ids):
            self._add(self._table_places[table][self._data.owners_of(ids)], values)

    def root_mean_squares(self) -> dict[str, float]:
        return dict(zip(self._fields, np.sqrt(self._squares / np.maximum(self._counts, 1))[:-1].tolist(), strict=True))
