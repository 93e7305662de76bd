"""Writes vectors for other programs: word2vec's text and binary formats, and TensorBoard's projector."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.arrays import matrix_lists
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files, outputs
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.train.embeddings.tables import chunks
from ctrmill.train.runs.run import Run
from ctrmill.train.vectors.results import ExportedVectors
from ctrmill.train.vectors.trained import WordVectors

PROJECTED = 100_000  # the commonest values; the projector shows no more

_CONFIG = 'embeddings {\n  tensor_name: "vectors"\n  tensor_path: "vectors.tsv"\n  metadata_path: "metadata.tsv"\n}\n'


def _names(vectors: WordVectors) -> pa.StringArray:
    """Replace white space in the values by _, since the formats cannot quote it. Raises if two then collide."""
    names = pc.replace_substring_regex(vectors.values, r"[\s\v]", "_")
    if changed := vectors.values.filter(pc.not_equal(names, vectors.values)):
        counted = pc.value_counts(names)
        if shared := counted.field("values").filter(pc.greater(counted.field("counts"), 1)):
            raise DataError(
                f"The formats cannot hold white space in a name, and with _ in its place several values become "
                f"{shared[0].as_py()!r:.60}. Rename them in the logs, and train again."
            )
        terminal.log.warning(
            f"White space is written as _ in {len(changed):,} values, as in {changed[0].as_py()!r:.60}."
        )
    return names


def _write_rows(file: BinaryIO, *pieces: pa.Array | str) -> None:
    """Write each row's pieces end to end, and then a line break."""
    rows = pc.binary_join_element_wise(*(pc.cast(piece, pa.binary()) for piece in (*pieces, "\n", "")))
    file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), b"")[0].as_buffer())


def _write(vectors: WordVectors, names: pa.StringArray, folder: Path) -> None:
    (folder / "projector_config.pbtxt").write_text(_CONFIG)
    with (
        open(folder / "vectors.txt", "wb") as text,
        open(folder / "vectors.bin", "wb") as binary,
        open(folder / "vectors.tsv", "wb") as projected,
        open(folder / "metadata.tsv", "wb") as metadata,
        terminal.progress("Exporting", len(vectors)) as advance,
    ):
        for file in (text, binary):
            file.write(f"{len(vectors)} {vectors.dim}\n".encode())
        metadata.write(b"value\tcount\n")
        for places in chunks(len(vectors)):
            matrix, own = vectors.at(places).astype("<f4"), names.take(places)
            decimals = matrix_lists(matrix).cast(pa.list_(pa.string()))  # the shortest that read back exactly
            _write_rows(text, own, " ", pc.binary_join(decimals, " "))
            packed = pa.Array.from_buffers(pa.binary(4 * vectors.dim), len(places), [None, pa.py_buffer(matrix)])
            _write_rows(binary, own, " ", packed)
            if shown := np.count_nonzero(places < PROJECTED):
                _write_rows(projected, pc.binary_join(decimals[:shown], "\t"))
                _write_rows(metadata, own[:shown], "\t", pa.array(vectors.counts[places[:shown]]).cast(pa.string()))
            advance(len(places))


def export(run: Run, out: files.Location) -> ExportedVectors:
    path = files.absolute(out)
    outputs.require_new_folder(path)
    files.check_writable(path)
    vectors = WordVectors(run)
    names = _names(vectors)
    with new_folder(path) as folder:
        _write(vectors, names, Path(folder))
    return ExportedVectors(path, len(vectors), vectors.dim, tuple(entry.base_name for entry in files.children(path)))
