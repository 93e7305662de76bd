"""Which arrays a click model takes from a batch of stored rows, and which tables look up their ids."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import Arrays, TableSpec
from ctrmill.train.layers.dense import Owners, repeated
from ctrmill.train.layers.features import Section, vector_columns


def _columns(values: NDArray[Any], names: tuple[str, ...], wanted: tuple[str, ...]) -> NDArray[Any]:
    return values if wanted == names else values.take([names.index(name) for name in wanted], axis=1)


def _index(lists: pa.ListArray) -> NDArray[np.int64]:
    """[B, L]: the places of each row's items among all the items, and then -1. L is at least 1."""
    offsets = lists.offsets.to_numpy().astype(np.int64)
    lengths = np.diff(offsets)
    steps = np.arange(lengths.max(initial=1))
    return np.where(steps < lengths[:, None], (offsets[:-1] - offsets[0])[:, None] + steps, -1)


@dataclass
class InputLayout:
    fields: Fields
    tables: dict[str, tuple[Section, ...]] = field(default_factory=dict)
    id_arrays: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the fields whose ids each array holds
    pooled: set[str] = field(default_factory=set)  # lists that the model never reads item by item
    reads_vectors: bool = True

    @property
    def specs(self) -> list[TableSpec]:
        return [section.spec for sections in self.tables.values() for section in sections]

    @property
    def dense_columns(self) -> Owners:
        """The field of each column of `Features.dense`."""
        return self.fields.numeric + vector_columns(self.fields)

    def columns(self, table: str) -> Owners:
        """The field of each column of `Features.concatenated(table)`."""
        return tuple(name for section in self.tables[table] for name in repeated(section.spec.fields, section.dim))

    def arrays_for(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The arrays that hold these categorical fields: one for all that are not lists, and one for each list."""
        single = tuple(name for name in names if name not in self.fields.lists)
        groups = [single] * bool(single) + [(name,) for name in names if name in self.fields.lists]
        known = {group: array for array, group in self.id_arrays.items()}
        for group in groups:
            array = known.setdefault(group, f"{'ids' if group == single else 'list'}_{len(known)}")
            self.id_arrays[array] = group
        return tuple(known[group] for group in groups)

    def arrays(self, batch: Batch) -> Arrays:
        """As `BaseModel.arrays` describes. `ids_*` is [B, its fields], and `vectors`, if there are any, [B, V]."""
        schema = self.fields.schema
        arrays: Arrays = {"dense": _columns(batch.dense, schema.dense, self.fields.numeric)}
        if kept := self.fields.vectors:
            stored = zip(schema.vectors, batch.vectors, strict=True)
            arrays["vectors"] = np.concatenate([values for (name, _), values in stored if name in kept], 1)
        for array, names in self.id_arrays.items():
            if names[0] in schema.lists:
                lists = batch.lists[schema.lists.index(names[0])]
                arrays[array] = lists.flatten().to_numpy()
                arrays[f"{array}.row"] = lists.value_parent_indices().to_numpy()
                if array not in self.pooled:
                    arrays[f"{array}.index"] = _index(lists)
            else:
                arrays[array] = _columns(batch.sparse, schema.sparse, names)
        return arrays
