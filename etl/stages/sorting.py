"""Sorts tables that may not fit in memory, by a merge sort through a scratch file."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.formats.core.columns.batch import gathered
from ctrmill.formats.core.storage import files

RUN_BYTES = 256 << 20
_PAGES = 256  # in a run. A merge holds about two pages of each

Keys = Sequence[tuple[str, str]]  # as `Table.sort_by` takes them. Nulls come last


def sort(tables: Iterable[pa.Table], keys: Keys) -> Iterator[pa.Table]:
    """Yield the rows of `tables` in order, in tables of bounded size. No two rows may be equal on `keys`."""
    groups = gathered(filter(len, tables), lambda table: table.nbytes, RUN_BYTES)
    runs: Iterator[pa.Table] = (pa.concat_tables(group).sort_by(keys) for group in groups)
    first = next(runs, None)
    if first is None or first.nbytes < RUN_BYTES / 2:  # only the last run is that small
        yield from () if first is None else [first]
        return
    runs, first = chain([first], runs), None
    with files.writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        pages = [page for run in runs for page in _save(file, run)]
        yield from _merged(file, pages, keys)


def changes(column: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """Mark the first value of a column that has some, and each value that differs from the one before."""
    return np.append(True, pc.not_equal(column[1:], column[:-1]).to_numpy(zero_copy_only=False))


def whole_runs(tables: Iterable[pa.Table], name: str) -> Iterator[pa.Table]:
    """Cut sorted tables anew, so that the rows with one value of a column are all in one table."""
    held: list[pa.Table] = []
    for table in filter(len, tables):
        if start := int(np.flatnonzero(changes(table[name]))[-1]):
            yield pa.concat_tables([*held, table[:start]])
            held = []
        held.append(table[start:])
    if held:
        yield pa.concat_tables(held)


def _save(file: IO[bytes], run: pa.Table) -> Iterator[tuple[pa.Table, int, int]]:
    """Write a sorted run in pages. Yields each page's first row, and its offset and size in the file."""
    step = -(-len(run) // _PAGES)
    for start in range(0, len(run), step):
        yield run.take([start]), file.tell(), file.write(fragments.pack(run[start : start + step]))


def _merged(file: IO[bytes], pages: Sequence[tuple[pa.Table, int, int]], keys: Keys) -> Iterator[pa.Table]:
    """Merge pages in the order of their first rows. Rows that sort before the next page's first row are final."""
    firsts = pa.concat_tables(first for first, _, _ in pages)
    order, step = pc.sort_indices(firsts, keys).to_pylist(), -(-len(pages) // _PAGES)
    held = firsts[:0]
    for start in range(0, len(order), step):
        for page in order[start : start + step]:
            file.seek(pages[page][1])
            held = pa.concat_tables([held, fragments.unpack(file.read(pages[page][2]))])
        if start + step >= len(order):
            yield held.sort_by(keys)
            return
        ranks = pc.sort_indices(pa.concat_tables([held, pages[order[start + step]][0]]), keys)
        final = pc.index(ranks, len(held)).as_py()
        yield held.take(ranks[:final])
        held = held.take(ranks[final + 1 :])
