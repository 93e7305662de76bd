"""The format `text`: a row is a line, a column is a block between tabs, and a list's values are joined by commas.

With no schema, a file has three blocks: numbers, ids and the label. Strings are percent-encoded where they would break
a line up, and other bytes are in hex.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.arrays import Ints
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.records.codecs import columns, streams
from ctrmill.formats.records.codecs.base import CHUNK_BYTES, MAX_RECORD_BYTES, Chunk, RowCodec, check_blank_lines

TEXT_SCHEMA = "_schema.json"
THREE_BLOCKS = pa.schema(
    {"dense": pa.list_(pa.float32()), "sparse": pa.list_(pa.int64()), "label": pa.list_(pa.int64())}
)

_ESCAPES = {character: "".join(f"%{byte:02X}" for byte in character.encode()) for character in "%,\t\n\r\0\ufeff\ufffd"}
_NULL, _EMPTY = "%N", "%E"  # an empty block is an empty list, so the empty string needs a spelling too


@dataclass(frozen=True, kw_only=True)
class TextSchema(documents.Document):
    """The names and types of the blocks of the text parts beside it, which hold neither."""

    layout: int = 1
    columns: dict[str, str]


class Text(RowCodec):
    name, extension, compressions = "text", ".txt", ("gzip",)

    def __init__(self, exact: bool = False) -> None:
        self.exact = exact  # whether to refuse a whole number that its float would round, as in another writer's text

    def recognises(self, head: bytes) -> bool:
        return b"\0" not in head and "\ufffd" not in codecs.utf_8_decode(head, "replace")[0]

    def stored(self, column: pa.Field) -> pa.DataType:
        item = columns.plain_item(column, self.name)
        return pa.list_(item) if arrays.is_list(column.type) else item

    def encode(self, batch: pa.RecordBatch) -> arrays.Bytes:
        pieces = []
        for column in batch.columns:
            values, offsets = arrays.split_lists(column)
            block = pc.binary_join(arrays.join_lists(_format(values), offsets, arrays.absent_rows(column)), ",")
            pieces += [block.fill_null(_NULL), "\t"]
        return arrays.split_bytes(pc.binary_join_element_wise(*pieces[:-1], "\n", ""))[0]

    def read(self, stream: streams.Readable, path: str, schema: pa.Schema | None) -> Iterator[Chunk]:
        schema, line = THREE_BLOCKS if schema is None else schema, 1
        content = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        while content:
            more = stream.read(max(CHUNK_BYTES, len(content) // 2))
            whole, newline, rest = content.rpartition(b"\n") if more else (content.removesuffix(b"\n"), b"\n", b"")
            if newline:
                lines = pc.split_pattern(pa.array([whole]), "\n").flatten().view(pa.string())
                lines = pc.ascii_rtrim(lines, "\r")
                # A blank line holds no row, unless there is only one column.
                kept = np.flatnonzero(pc.binary_length(lines).to_numpy() >= (len(schema) > 1))
                check_blank_lines(path, len(lines) - len(kept))
                if len(kept):
                    yield Chunk(len(kept), partial(_decode, lines.take(kept), line + kept, path, schema, self.exact))
                line += len(lines)
            elif len(rest) > MAX_RECORD_BYTES:
                raise DataError(
                    f"{path}, line {line}: it is over {MAX_RECORD_BYTES >> 20} MB, the limit. Check the path."
                )
            content = rest + more


def _format(values: pa.Array) -> pa.Array:
    """Single values as text that holds no comma, tab or line end."""
    if values.type == pa.binary():
        content, offsets = arrays.split_bytes(values)
        values = arrays.join_bytes(content.tobytes().hex().encode(), offsets * 2).cast(pa.string())
    elif values.type == pa.string():
        for character, escape in _ESCAPES.items():
            values = pc.replace_substring(values, character, escape)
    else:
        return columns.float_texts(values) if pa.types.is_floating(values.type) else values.cast(pa.string())
    return pc.if_else(pc.equal(values, ""), _EMPTY, values)


def _parse(words: pa.Array, kind: pa.DataType) -> pa.Array:
    """The inverse of `_format`."""
    if kind not in (pa.string(), pa.binary()):
        values = words.cast(kind)
        if (
            pa.types.is_floating(kind)
            and pc.any(pc.match_substring_regex(words.filter(pc.is_inf(values)), r"\d")).as_py()
        ):
            raise ValueError(f"a number is too large for {columns.type_name(kind)}")
        return values
    words = pc.if_else(pc.equal(words, _EMPTY), "", words)
    if kind == pa.binary():
        content, offsets = arrays.split_bytes(words)
        decoded = bytes.fromhex(content.tobytes().decode())
        if (offsets % 2).any() or 2 * len(decoded) != len(content):
            raise ValueError("bytes need two hex digits each")
        return arrays.join_bytes(decoded, offsets // 2).cast(kind)
    for character, escape in reversed(_ESCAPES.items()):
        words = pc.replace_substring(words, escape, character)
    return words


def _refuse_leading_zeros(words: pa.Array, name: str) -> None:
    """Raise `ValueError` for an id such as 007, which the assumed type int64 would merge with 7."""
    if len(changed := words.filter(pc.and_(pc.starts_with(words, "0"), pc.greater(pc.binary_length(words), 1)))):
        raise ValueError(f"{changed[0]} would change as the int64 that '{name}' is taken for")


def _columns(lines: pa.Array, schema: pa.Schema, exact: bool) -> pa.RecordBatch:
    lines.validate(full=True)
    blocks, offsets = arrays.split_lists(pc.split_pattern(lines, "\t"))
    if (np.diff(offsets) != len(schema)).any():
        raise ValueError(f"it has {offsets[1]} tab-separated blocks, not {len(schema)} ({', '.join(schema.names)})")
    parsed = []
    for index, column in enumerate(schema):
        block = blocks.take(offsets[:-1] + index)
        absent = pc.equal(block, _NULL)
        blank = pc.or_(absent, pc.equal(block, ""))
        words, bounds = arrays.split_lists(pc.split_pattern(pc.if_else(blank, None, block), ","))
        values = _parse(words, columns.plain_item(column, "text"))
        if pa.types.is_floating(values.type) and (exact or schema is THREE_BLOCKS):
            columns.refuse_rounded(words, values)
        elif schema is THREE_BLOCKS:
            _refuse_leading_zeros(words, column.name)
        parsed.append(arrays.join_lists(values, bounds, absent.to_numpy(zero_copy_only=False)))
    return pa.record_batch(parsed, names=schema.names)


def _decode(lines: pa.Array, numbers: Ints, path: str, schema: pa.Schema, exact: bool) -> pa.RecordBatch:
    try:
        return _columns(lines, schema, exact)
    except ValueError as error:
        if len(lines) == 1:
            fix = "Mend the line, or give the blocks' schema with --schema. Raw logs go to `ctrmill prepare`"
            raise DataError(f"{path}, line {numbers[0]}: {str(error)[:300]}. {fix}.") from None
    half = len(lines) // 2  # Arrow does not say which line it was, so halve until one is left
    halves = (slice(half), slice(half, None))
    return pa.concat_batches([_decode(lines[rows], numbers[rows], path, schema, exact) for rows in halves])
