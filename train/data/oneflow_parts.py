"""Reads folders of OFRecord parts in the layout of OneFlow's Wide & Deep, which have no manifest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata.schema import RecordFeatures, Schema
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.converting import datafiles
from ctrmill.formats.records.part_layout import Layout
from ctrmill.train.data.parts import PartReader


def schema(dense: int, wide: int, deep: int) -> Schema:
    """Make the schema of such parts, from their numbers of dense, wide and deep fields."""
    crosses = tuple(f"wide{index}" for index in range(wide))
    return Schema(
        labels=("label",),
        dense=tuple(f"dense{index}" for index in range(dense)),
        sparse=(*(f"deep{index}" for index in range(deep)), *crosses),
        crosses=crosses,
        features=RecordFeatures("labels", "dense_fields", "deep_sparse_fields", "wide_sparse_fields"),
    )


def _read(file: datafiles.DataFile, layout: Layout, limit: int | None = None) -> Iterator[Batch]:
    done = 0

    def require(holds: np.ndarray | np.bool_, fault: str) -> None:
        if not holds.all():
            raise DataError(f"{file.path}, record {done + int(holds.argmin()) + 1}: {fault}.")

    for columns in file.read(layout.columns, select=True):
        for name, width in layout.widths.items():
            lengths = pc.list_value_length(columns[name]).fill_null(-1).to_numpy()
            require(lengths == width, f"'{name}' must hold {width} values. Check the --num_*_fields flags")
        batch = layout.from_arrow(columns)
        require(np.isin(batch.labels[:, 0], (0, 1)), "the label must be 0 or 1")
        require(np.isfinite(batch.dense).all(1), "a number is not finite")
        require((batch.sparse >= 0).all(1), "an id is negative")
        yield batch if limit is None else batch.slice(0, limit - done)
        done += len(batch)
        if limit is not None and done >= limit:
            return


@dataclass(frozen=True)
class OneFlowFolder:
    parts: list[PartReader]
    wide_size: int  # the vocabulary sizes that its ids need
    deep_size: int


def survey(folder: str, count: int, digits: int, schema: Schema, limit: int | None = None) -> OneFlowFolder:
    """Read `part-0` to `part-<count − 1>` once, or their first `limit` rows, to check and count them."""
    layout, deep = Layout(schema, "ofrecord"), len(schema.sparse) - len(schema.crosses)
    paths = [files.join(files.absolute(folder), f"part-{index:0{max(digits, 1)}d}") for index in range(count)]
    if absent := next((path for path in paths if not files.exists(path)), None):
        raise UsageError(f"{absent} does not exist. Check the folder, the number of parts and the suffix length.")
    parts, largest = [], np.full(len(schema.sparse), -1)
    with terminal.progress(f"Checking {folder}", count) as advance:
        for file in datafiles.open_files(paths, format="ofrecord"):
            rows = 0
            for batch in _read(file, layout, limit):
                rows, largest = rows + len(batch), np.maximum(largest, batch.sparse.max(0, initial=-1))
            parts.append(PartReader(rows, partial(_read, file, layout, limit)))
            advance(1)
            if limit is not None and not (limit := limit - rows):
                break
    if not any(part.rows for part in parts):
        raise DataError(f"The parts in {folder} hold no records. Check the folder.")
    return OneFlowFolder(parts, int(largest[deep:].max(initial=-1)) + 1, int(largest[:deep].max(initial=-1)) + 1)
