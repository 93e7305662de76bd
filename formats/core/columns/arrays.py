"""Converts between Arrow columns and NumPy. Lists and strings become flat values, with offsets that start at 0."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError

MAX_VECTOR_CELLS = 1 << 28  # in a batch of sparse vectors, once they are filled in

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]


def allocate(shape: int | tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """`np.empty` from Arrow's pool, which reuses memory. A large new array costs more in page faults than in work."""
    size = (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, pa.allocate_buffer(size))


def concatenate(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate` for arrays of one type, into memory from `allocate`."""
    return np.concatenate(arrays, out=allocate((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous, read-only view. Numba compiles a kernel again for each mix of writable and read-only arguments."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_sequence(kind: pa.DataType) -> bool:
    """Whether it is a list of lists, as the feature lists of a `SequenceExample` are."""
    return is_list(kind) and is_list(kind.value_type)


def item_type(kind: pa.DataType) -> pa.DataType:
    """The type of a column's single values."""
    item = kind.value_type if is_list(kind) else kind
    return item.value_type if pa.types.is_dictionary(item) else item


def decoded(column: pa.Array) -> pa.Array:
    """Undo the dictionary encoding of a column, or of its lists' items."""
    if pa.types.is_dictionary(column.type):
        values = column.dictionary  # Arrow cannot take from views
        return (values.cast(pa.large_string()) if values.type == pa.string_view() else values).take(column.indices)
    if is_list(column.type) and pa.types.is_dictionary(column.type.value_type):
        values, offsets = split_lists(column)
        return join_lists(decoded(values), offsets, absent_rows(column))
    return column


def is_ml_vector(kind: pa.DataType) -> bool:
    """Whether it is the struct in which Spark ML stores a dense or a sparse vector."""
    return bool(pa.types.is_struct(kind)) and [each.name for each in kind] == ["type", "size", "indices", "values"]


def dense_vectors(column: pa.Array) -> pa.ListArray:
    """Spark ML's vectors as lists of floats, with the zeros of the sparse ones filled in."""
    kinds, sizes, indices, values = column.flatten()
    sparse = np.asarray(kinds.fill_null(1)) == 0
    (places, place_offsets), (numbers, offsets) = split_lists(indices), split_lists(values)
    counts = np.diff(offsets)
    bounds = offsets_of(np.where(sparse, np.asarray(sizes.fill_null(0)).clip(0), counts))
    if bounds[-1] > MAX_VECTOR_CELLS:
        raise DataError(f"Spark ML vectors of {np.diff(bounds).max():,} values are too wide to fill in. Reduce them.")
    owners = np.repeat(np.arange(len(column)), counts)
    within = np.arange(len(numbers)) - offsets[owners]
    paired = np.array_equal(np.diff(place_offsets), counts * sparse) and not places.null_count
    if paired:
        within[sparse[owners]] = np.asarray(places)
    if not paired or ((within < 0) | (within >= np.diff(bounds)[owners])).any():
        raise DataError("A sparse Spark ML vector has indices that do not fit its values or its size. Write it again.")
    dense = np.zeros(bounds[-1])
    dense[bounds[owners] + within] = numbers.to_numpy(zero_copy_only=False)
    return join_lists(pa.array(dense), bounds, absent_rows(column))


def offsets_of(counts: NDArray[Any]) -> Ints:
    """The offsets of lists of these lengths: [2, 0, 1] gives [0, 2, 2, 3]."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """The positions in all these ranges, end to end, and each range's offset among them."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts), offsets


def of_numbers(numbers: NDArray[Any]) -> pa.Array:
    """`pa.array` for a vector of integers or floats, in a tenth of its time. A contiguous one is not copied."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(numbers))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers, 0)


def absent_rows(column: pa.Array) -> NDArray[np.bool_] | None:
    """A mask of the null rows, or None if there are none."""
    return column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None


def split_lists(column: pa.Array) -> tuple[pa.Array, Ints]:
    """Split a column into its values and offsets [rows + 1]. A single value is a list of one, and a null is empty."""
    if pa.types.is_list(column.type) and len(column) and not column.null_count:
        offsets = string_offsets(column).astype(np.int64)
        return column.values[offsets[0] : offsets[-1]], offsets - offsets[0] if offsets[0] else offsets
    if is_list(column.type):
        return column.flatten(), offsets_of(column.value_lengths().fill_null(0).to_numpy())
    absent = absent_rows(column)
    return (column, np.arange(len(column) + 1)) if absent is None else (column.drop_null(), offsets_of(~absent))


def join_lists(values: pa.Array, offsets: Ints, absent: NDArray[np.bool_] | None = None) -> pa.ListArray:
    """The inverse of `split_lists`. The rows that `absent` marks are null."""
    mask = None if absent is None else pa.array(absent)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=mask)


def matrix_lists(matrix: NDArray[Any]) -> pa.ListArray:
    """A matrix [rows, N] as a column of lists of N values."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.ravel()))


def split_bytes(strings: pa.Array) -> tuple[Bytes, Ints]:
    """The bytes of all strings end to end, and each string's offset in them, [rows + 1]."""
    strings = strings.cast(pa.large_binary())
    _, index, content = strings.buffers()
    offsets = np.frombuffer(index, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def join_bytes(content: Bytes | bytes | pa.Buffer, offsets: Ints | NDArray[np.int32]) -> pa.Array:
    """The inverse of `split_bytes`, with no copy: `binary` for int32 offsets, and `large_binary` for int64."""
    kind = pa.binary() if offsets.dtype == np.int32 else pa.large_binary()
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(content)])


def batch_of(columns: list[pa.Array], names: list[str], rows: int) -> pa.RecordBatch:
    """A batch that keeps its number of rows even with no columns."""
    return pa.record_batch(columns, names=names) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])


def string_offsets(rows: pa.Array) -> NDArray[np.int32]:
    """Where each string or list starts among the array's values, and where the last one ends. Nothing is copied."""
    return np.frombuffer(rows.buffers()[1], np.int32)[rows.offset : rows.offset + len(rows) + 1]


def string_content(rows: pa.Array) -> pa.Buffer:
    """The bytes of all strings end to end. Nothing is copied."""
    offsets = string_offsets(rows)
    return rows.buffers()[2][int(offsets[0]) : int(offsets[-1])]
