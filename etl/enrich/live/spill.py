"""Builds long columns in nameless scratch files, and maps them, so that the system decides how much is in memory."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO

import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.storage import files

ROOM = "The facts of a server's features lie there: make room, or point TMPDIR at a larger disk"


def _mapped(file: IO[bytes]) -> pa.Buffer:
    file.flush()
    with pa.memory_map(f"/dev/fd/{file.fileno()}") as mapping:  # unlike Python's, it keeps no file open
        return mapping.read_buffer()


class _SpilledColumn:
    """Text and values of a fixed width go to files. Booleans, and the rare nested values, stay in memory."""

    def __init__(self, kind: pa.DataType, stack: ExitStack) -> None:
        self.kind, self.is_text = kind, kind in (pa.string(), pa.binary())
        self.stays = pa.types.is_nested(kind) or kind in (pa.bool_(), pa.null())
        self.kept: list[pa.Array] = []  # the values that stay, or else which values are present
        self.files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(1 + self.is_text)]  # noqa: SIM115
        if self.is_text:
            self.files[0].write(bytes(8))

    def add(self, values: pa.Array) -> None:
        self.kept.append(values if self.stays else values.is_valid())
        if self.is_text:
            content, offsets = arrays.split_bytes(values)
            self.files[0].write((offsets[1:] + self.files[1].tell()).data)
            self.files[1].write(content.data)
        elif len(values) and not self.stays:
            width = self.kind.byte_width
            self.files[0].write(values.buffers()[1].slice(width * values.offset, width * len(values)))

    def whole(self) -> pa.Array:
        kept = pa.concat_arrays(self.kept)
        if self.stays:
            return kept
        kind = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(self.kind, self.kind)
        present = kept.buffers()[1] if kept.false_count else None
        return pa.Array.from_buffers(kind, len(kept), [present, *map(_mapped, self.files)])


def on_disk(pieces: Iterable[list[pa.Array]]) -> list[pa.Array]:
    """Join each column's pieces. Text gets offsets of 64 bits."""
    with files.writing(tempfile.gettempdir(), ROOM), ExitStack() as stack:
        columns: list[_SpilledColumn] = []
        for piece in pieces:
            columns = columns or [_SpilledColumn(values.type, stack) for values in piece]
            for column, values in zip(columns, piece, strict=True):
                column.add(values)
        return [column.whole() for column in columns]
