"""Saves a version's validation and test rows, unencoded, as Parquet (--keep-held-out), for --carry.

A later version then counts them and trains on them as it does any log. The encoded rows would not do: only training
rows are counted, so a value that comes only in each day's held-out hours would never get an id.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.reading.raw_rows import RawRows
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.manifest import HELD_OUT


def as_log(raw: RawRows, row_numbers: NDArray[np.int64], recipe: Recipe, block: Block) -> pa.Table:
    """Return the rows of `block` as a table of the recipe's input columns, taken from `raw`, which it was parsed from.

    `row_numbers` has one for each row of `raw.columns`. Numeric columns are saved as floats: as text, a few rows might
    not show the next reader which the decimal mark is.
    """
    parsed = {name: block.numbers(name) for name in recipe.numeric}
    parsed |= dict(zip(recipe.targets, block.targets.T, strict=True))
    parsed |= {recipe.weight: np.asarray(block.weight)} if recipe.weight else {}
    also_text = {*recipe.keys, recipe.time, *(name for group in recipe.times for name in group.fields)}
    others = [name for name in recipe.inputs if name not in parsed or name in also_text]
    places = np.searchsorted(row_numbers, block.rows)
    return pa.table(parsed | {name: arrays.decoded(cells.unchunked(raw.columns[name].take(places))) for name in others})


class Writer:
    """Writes one piece's held-out rows into a version's folder: as one file, unless their types change."""

    def __init__(self, folder: str, piece: int) -> None:
        self._folder, self._piece, self._stack = folder, piece, ExitStack()
        self._writer: pq.ParquetWriter | None = None
        self._rows: dict[str, int] = {}  # by file

    def write(self, rows: pa.Table) -> None:
        if not (self._writer and self._writer.schema == rows.schema):
            self._stack.close()
            name = f"{HELD_OUT}/part-{self._piece:05d}-{len(self._rows):04x}.parquet"
            stream = self._stack.enter_context(files.atomic_output(files.join(self._folder, name)))
            self._writer, self._rows[name] = self._stack.enter_context(pq.ParquetWriter(stream, rows.schema)), 0
        self._writer.write_table(rows)
        self._rows[next(reversed(self._rows))] += len(rows)

    @contextmanager
    def adding_to(self, parts: list[Part]) -> Iterator["Writer"]:
        """Yield this writer. When the block ends, close its files and append their manifest entries to `parts`."""
        with self._stack:
            yield self
        parts += [Part.of(self._folder, name, rows) for name, rows in self._rows.items()]
