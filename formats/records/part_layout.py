"""Converts between a `Batch` and the columns in which a format stores it."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.records.codecs import Format

_MATRICES = {"labels": np.int32, "dense": np.float32, "sparse": np.int64}


class Layout:
    """Converts between a `Batch` and a format's columns: one for each field in Parquet, and lists in the others."""

    def __init__(self, schema: Schema, format: Format) -> None:
        self._schema = schema
        self._names = {"labels": schema.all_labels, "dense": schema.dense, "sparse": schema.sparse}
        names, first_cross = schema.features, len(schema.sparse) - len(schema.crosses)
        # A column's name, its matrix, and the matrix's column or columns that it holds.
        self._groups: list[tuple[str, str, int | slice]]
        if format == "parquet":
            self._groups = [(name, role, at) for role in _MATRICES for at, name in enumerate(self._names[role])]
        else:
            cut = first_cross if names.crosses and format != "text" else len(schema.sparse)
            label = (names.label, "labels", slice(0, len(schema.all_labels)))
            dense, sparse = (names.dense, "dense", slice(0, len(schema.dense))), (names.sparse, "sparse", slice(0, cut))
            crosses = (names.crosses or "", "sparse", slice(cut, len(schema.sparse)))
            filled = [group for group in (label, dense, sparse, crosses) if group[2].stop > group[2].start]
            self._groups = [dense, sparse, label] if format == "text" else [*filled]
        self.widths = {name: at.stop - at.start for name, _, at in self._groups if isinstance(at, slice)}
        narrow = format == "ofrecord" and names.int32
        ids = pa.int32() if narrow else pa.int64()
        kinds = {"labels": pa.int32() if format == "parquet" else ids, "dense": pa.float32(), "sparse": ids}
        columns = [
            (name, kinds[role] if format == "parquet" else pa.list_(kinds[role])) for name, role, _ in self._groups
        ]
        columns += [(name, pa.list_(ids)) for name in schema.lists]
        columns += [(name, pa.string()) for name in schema.key_columns]
        columns += [(schema.weight, pa.float32())] if schema.weight else []
        columns += [(name, pa.float32()) for name in schema.targets]
        columns += [(name, pa.list_(pa.float32())) for name in schema.vector_names]
        self.columns = pa.schema([pa.field(name, kind, nullable=False) for name, kind in columns])

    def to_arrow(self, batch: Batch) -> pa.RecordBatch:
        """Convert a `Batch` to the format's `columns`. Raises `DataError` if an id does not fit int32."""
        columns = []
        for _, role, where in self._groups:
            values = getattr(batch, role)[:, where]
            columns.append(arrays.matrix_lists(values) if values.ndim == 2 else arrays.of_numbers(values))
        # A copy sheds unused null bitmaps, whose size would otherwise have a say in where Parquet's row groups end.
        columns += [pa.concat_arrays([column]) for column in (*batch.lists, *batch.keys)]
        columns += [] if batch.weight is None else [pa.array(batch.weight)]
        columns += [*map(pa.array, batch.targets.T), *map(arrays.matrix_lists, batch.vectors)]
        try:
            return pa.record_batch(columns, schema=self.columns)  # which casts them
        except pa.ArrowInvalid as error:
            raise DataError(f"An id does not fit int32: {error}. Turn `int32` off in the recipe.") from None

    def from_arrow(self, rows: pa.RecordBatch) -> Batch:
        """Convert decoded columns to a `Batch`. Raises `KeyError` or `ValueError` if they do not fit the schema."""
        schema, count = self._schema, len(rows)
        if any(column.null_count for column in rows.columns):
            raise ValueError("a value is missing")
        matrices: list[NDArray[Any]] = []
        for role, dtype in _MATRICES.items():
            held = [_values(rows[name]).to_numpy() for name, owner, _ in self._groups if owner == role]
            shape = (count, len(self._names[role]))
            if len(held) == shape[1]:
                matrix = np.array(held, dtype).reshape(shape[::-1]).T
            else:
                matrix = held[0] if len(held) == 1 else np.hstack([each.reshape(count, -1) for each in held])
            matrices.append(np.require(matrix.reshape(shape), dtype, "C"))
        targets = np.array([_values(rows[name]) for name in schema.targets], np.float32)
        return Batch(
            matrices[0],
            matrices[1],
            matrices[2],
            tuple(rows[name].cast(pa.list_(pa.int64())) for name in schema.lists),
            tuple(_values(rows[name]).cast(pa.string()) for name in schema.key_columns),
            _values(rows[schema.weight]).to_numpy() if schema.weight else None,
            targets.reshape(len(schema.targets), count).T,
            tuple(_values(rows[name]).to_numpy().reshape(count, length) for name, length in schema.vectors),
        )


def _values(column: pa.Array) -> pa.Array:
    """Flatten a column with no nulls. Arrow's `flatten` would release the GIL, and then wait to get it back."""
    if not arrays.is_list(column.type):
        return column
    offsets = arrays.string_offsets(column)
    return column.values[offsets[0] : offsets[-1]]
