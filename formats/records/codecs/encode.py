"""Arrow batches to maps of features, a whole batch at a time.

A message is a list of pieces that stand side by side, with one row for each record. Varints are padded to the widest in
their piece, which protobuf allows. So rows of one shape give records of one length, and a batch is a single matrix.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.records.codecs import arrays
from ctrmill.formats.records.codecs.arrays import Bytes, Ints
from ctrmill.formats.records.codecs.wire import tag

# `bytes`, the same in every row; a matrix of bytes; or an Arrow array of byte strings of any lengths.
Piece = Any

_MAX_PADDED = 4  # wider varints are hashes or negative numbers, and would swell their small neighbours


def _width(largest: int) -> int:
    return max(1, -(-largest.bit_length() // 7))


def _padded(values: NDArray[Any], width: int) -> Bytes:
    """Each value as a varint of `width` bytes, in a row of its own."""
    rest: NDArray[Any] = values.astype(np.uint32 if width <= 4 else np.uint64)
    varints = np.empty((len(values), width), np.uint8)
    for index in range(width - 1):
        varints[:, index] = rest.astype(np.uint8) | 0x80
        rest >>= 7
    varints[:, -1] = rest
    return varints


def size(pieces: list[Piece]) -> Any:
    """The length of each row, or one number where the pieces' shapes make all equal."""
    total = 0
    for piece in pieces:
        if isinstance(piece, pa.Array):
            total = total + pc.binary_length(piece).to_numpy()
        else:
            total = total + (len(piece) if isinstance(piece, bytes) else piece.shape[1])
    return total


def delimited(number: int, pieces: list[Piece]) -> list[Piece]:
    """The field `number`, with `pieces` as its content."""
    sizes = size(pieces)
    length = _padded(np.atleast_1d(sizes), _width(int(np.max(sizes, initial=0))))
    return [bytes([tag(number)]), length.tobytes() if isinstance(sizes, int) else length, *pieces]


def _matrix(pieces: list[Piece], rows: int) -> Bytes:
    matrix = np.empty((rows, size(pieces)), np.uint8)
    matrix[:] = np.frombuffer(b"".join(p if isinstance(p, bytes) else bytes(p.shape[1]) for p in pieces), np.uint8)
    at = 0
    for piece in pieces:
        width = size([piece])
        if not isinstance(piece, bytes):
            matrix[:, at : at + width] = piece
        at += width
    return matrix


def join(pieces: list[Piece], rows: int) -> pa.Array:
    """The pieces as one byte string a row."""
    strings, regular = [], []
    for piece in [*pieces, None]:
        if isinstance(piece, bytes | np.ndarray):
            regular.append(piece)
            continue
        if regular:
            strings.append(arrays.join_bytes(_matrix(regular, rows).ravel(), np.arange(rows + 1) * size(regular)))
        strings += [] if piece is None else [piece]
        regular = []
    return strings[0] if len(strings) == 1 else pc.binary_join_element_wise(*strings, pa.scalar(b"", pa.large_binary()))


def _rows(content: Bytes, offsets: Ints) -> Piece:
    lengths = np.diff(offsets)
    if (lengths == lengths[0]).all():
        return content.reshape(len(lengths), lengths[0])
    return arrays.join_bytes(content, offsets)


def _integers(values: NDArray[Any], offsets: Ints) -> Piece:
    width = _width(int(values.max(initial=0))) if values.min(initial=0) >= 0 else 10
    varints = _padded(values, width)
    if width <= _MAX_PADDED:
        return _rows(varints.ravel(), offsets * width)
    widths = 1 + np.searchsorted(1 << np.arange(7, 64, 7, dtype=np.uint64), values.astype(np.uint64), "right")
    content, bounds = varints[np.arange(width) < widths[:, None]], arrays.offsets_of(widths)
    content[bounds[1:] - 1] &= 0x7F
    return _rows(content, bounds[offsets])


def _list(column: pa.Array) -> list[Piece]:
    values, offsets = arrays.split_lists(column)
    if pa.types.is_integer(values.type):
        return delimited(1, [_integers(values.to_numpy(), offsets)])
    if pa.types.is_floating(values.type):
        return delimited(1, [_rows(values.to_numpy().view(np.uint8), offsets * values.type.byte_width)])
    content, bounds = arrays.split_bytes(join(delimited(1, [values.cast(pa.large_binary())]), len(values)))
    return [_rows(content, bounds[offsets])]


def entry(name: str, feature: list[Piece]) -> list[Piece]:
    return delimited(1, [*delimited(1, [name.encode()]), *delimited(2, feature)])


def entries(batch: pa.RecordBatch, numbers: Mapping[pa.DataType, int]) -> list[Piece]:
    """Each row as a map. `numbers` has each type's field number in `Feature`. A null is an absent feature."""
    pieces = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        whole = entry(name, delimited(numbers[arrays.item_type(column.type)], _list(column)))
        pieces += [pc.if_else(column.is_valid(), join(whole, len(batch)), b"")] if column.null_count else whole
    return pieces
