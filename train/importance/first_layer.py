"""The size, by field, of values that are laid out as a model's weights are.

A field is measured on its rows of the first layers that take it. One that feeds no such layer, as in a linear model
or on a wide side, is measured on the weights that are its own: its table rows, or a number's weight and vector.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ctrmill.train.data.shape import Ids
from ctrmill.train.importance.subject import Subject
from ctrmill.train.tasks.metrics import Floats


class Sizes:
    def __init__(self, subject: Subject) -> None:
        model = subject.model
        self._shape, self._fields = model.shape, subject.fields
        place = {name: index for index, name in enumerate(self._fields)}
        owners = {name: axes[0] for name, axes in model.owners.items() if place.keys() & axes.get(0, ())}
        first = {name for name in owners if name.endswith(".0.kernel")}
        fed = {field for name in first for field in owners[name]}
        unfed = {name: index for name, index in place.items() if name not in fed}
        self.dense = {
            name: self._places(fields, place if name in first else unfed)
            for name, fields in owners.items()
            if name in first or name.startswith("numeric.")
        }
        self.tables = [spec for spec in model.tables if unfed.keys() & model.table_fields[spec.name]]
        manifest = subject.run.encoding.manifest
        spans = sorted((start, field.name) for field in manifest.fields for start, _ in field.ranges)
        self._starts, span_fields = [start for start, _ in spans], [name for _, name in spans]
        self._span_places = {
            spec.name: self._places(
                span_fields, {name: unfed[name] for name in model.table_fields[spec.name] if name in unfed}
            )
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

    def add_rows(self, table: str, rows: Ids, values: NDArray[np.float32]) -> None:
        if len(rows):
            spans = np.searchsorted(self._starts, self._shape.ids_of(rows), side="right") - 1
            self._add(self._span_places[table][spans], values)

    def root_mean_squares(self) -> dict[str, float]:
        return dict(zip(self._fields, np.sqrt(self._squares / np.maximum(self._counts, 1))[:-1].tolist(), strict=True))
