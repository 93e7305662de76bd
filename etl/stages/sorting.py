"""Sorting: of numbers in memory, and of more rows than fit there, whose sorted runs go to a scratch file."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.etl.engines import fragments
from ctrmill.formats.core.columns.arrays import allocate
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.storage import files

RUN_BYTES = 256 << 20
_PAGES = 256  # in a run. A merge holds about two pages of each

Keys = Sequence[tuple[str, str]]  # as `Table.sort_by` takes them. Nulls come last


def argsort(numbers: NDArray[np.uint64]) -> NDArray[np.int32]:
    """A stable `np.argsort`, in linear time for numbers that are spread evenly, as hashes and positions are."""
    order = allocate(len(numbers), np.int32)
    if len(numbers):
        least = numbers.min()
        span = int(numbers.max() - least)
        shift = max(span.bit_length() - len(numbers).bit_length(), 0)
        _bucket_sort(numbers, least, np.uint64(shift), allocate((span >> shift) + 2, np.int32), order)
    return order


@in_place_kernel
def _bucket_sort(
    numbers: NDArray[np.uint64], least: np.uint64, shift: np.uint64, starts: NDArray[np.int32], order: NDArray[np.int32]
) -> None:
    """A counting sort by the high bits, and then an insertion sort, which has only neighbours left to swap."""
    for bucket in range(len(starts)):
        starts[bucket] = 0
    for index in range(len(numbers)):
        starts[np.int64(numbers[index] - least >> shift) + 1] += 1
    for bucket in range(1, len(starts)):
        starts[bucket] += starts[bucket - 1]
    for index in range(len(numbers)):
        own = numbers[index] - least >> shift
        order[starts[own]] = index
        starts[own] += 1
    for index in range(1, len(order) if shift else 0):
        moving, at = order[index], index
        while at and numbers[order[at - 1]] > numbers[moving]:
            order[at] = order[at - 1]
            at -= 1
        order[at] = moving


def sort(tables: Iterable[pa.Table], keys: Keys) -> Iterator[pa.Table]:
    """The rows of `tables` in order, in tables of bounded size. No two rows may be equal on `keys`."""
    runs: Iterator[pa.Table] = (run.sort_by(keys) for run in _grouped(tables))
    first = next(runs, None)
    if first is None or first.nbytes < RUN_BYTES / 2:  # only the last run is that small
        yield from () if first is None else [first]
        return
    runs, first = chain([first], runs), None
    with files.writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        pages = [page for run in runs for page in _save(file, run)]
        yield from _merged(file, pages, keys)


def _grouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in filter(len, tables):
        held.append(table)
        size += table.nbytes
        if size >= RUN_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _save(file: IO[bytes], run: pa.Table) -> Iterator[tuple[pa.Table, int, int]]:
    """For each page of the run: a copy of its first row, and its place and size in the file."""
    step = -(-len(run) // _PAGES)
    for start in range(0, len(run), step):
        yield run.take([start]), file.tell(), file.write(fragments.pack(run[start : start + step]))


def _merged(file: IO[bytes], pages: Sequence[tuple[pa.Table, int, int]], keys: Keys) -> Iterator[pa.Table]:
    """Reads pages in the order of their first rows. All that sorts before the next page's first row is then final."""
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
