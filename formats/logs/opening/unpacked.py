"""Saves the rows of a compressed log in scratch files, so that many tasks can parse them.

A compressed log can only be read from its start. The task that scans it saves its blocks of lines as Arrow streams.
They come back as the same blocks, so nothing that is made of them depends on whether the log was unpacked.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.opening.lines import Lines

_SCHEMA = pa.schema([("rows", pa.binary()), ("numbers", pa.int64()), ("broken", pa.bool_())])
_COUNTS = "count", "start", "stop"  # the other attributes of `Lines`, which go in each batch's metadata


@dataclass(frozen=True)
class UnpackedFile:
    path: str
    rows: int
    lines: int


def save(blocks: Iterable[Lines], folder: str, file_bytes: int) -> Iterator[UnpackedFile]:
    """Writes the blocks to numbered files. A file ends with the block that takes it to `file_bytes` of text."""
    blocks = iter(blocks)
    for number, first in enumerate(blocks):
        path, rows, lines = files.join(folder, f"{number:06d}.arrows"), 0, 0
        with files.atomic_output(path) as stream, pa.ipc.new_stream(stream, _SCHEMA) as writer:
            for block in chain([first], blocks):
                batch = pa.record_batch([block.rows, block.line_numbers, block.broken], schema=_SCHEMA)
                writer.write_batch(batch, {name: str(getattr(block, name)) for name in _COUNTS})
                rows, lines = rows + len(batch), lines + block.count
                if block.stop - first.start >= file_bytes:
                    break
        yield UnpackedFile(path, rows, lines)


def load(path: str) -> Iterator[Lines]:
    """Read back the blocks of one file that `save` wrote."""
    with files.open_input(path) as file, files.explaining(path, "read"):
        for batch, metadata in pa.ipc.open_stream(file).iter_batches_with_custom_metadata():
            counts = (int(metadata[name]) for name in _COUNTS)
            yield Lines(batch["rows"], np.asarray(batch["numbers"]), np.asarray(batch["broken"]), *counts)
