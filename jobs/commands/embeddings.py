"""`ctrmill embeddings`."""

from dataclasses import dataclass
from typing import Annotated

import pyarrow.parquet as pq

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files, outputs
from ctrmill.jobs.flags import Flag, Lines, Location, OverwriteFile, Plugin, RunFolder, Shown
from ctrmill.jobs.starting import start
from ctrmill.train.runs.run import Run


@dataclass(frozen=True)
class Embeddings(Shown):
    path: str
    field: str
    table: str
    rows: int
    dim: int

    def lines(self) -> Lines:
        yield f"Wrote {self.rows:,} vectors of {self.dim} from table '{self.table}' to {self.path}."


def embeddings(
    run: RunFolder,
    *,
    field: Annotated[str, Flag("A category or a list.", "NAME")],
    out: Annotated[Location, Flag("A Parquet file.", "FILE")],
    table: Annotated[str | None, Flag("By default, the widest table that has the field.", "NAME")] = None,
    overwrite: OverwriteFile = False,
    plugin: Plugin = (),
) -> Embeddings:
    """Write a field's embeddings, each with the value that it stands for."""
    opened, path = Run.open(run), files.absolute(out)
    if not path.lower().endswith(".parquet"):
        raise UsageError(f"Embeddings are written as Parquet, so --out must end in .parquet, unlike {path}.")
    outputs.require_new_file(path, overwrite)
    start(plugin)
    from ctrmill.train.vectors.fields import FieldVectors

    vectors = FieldVectors(opened, field, table)
    with files.atomic_output(path) as sink, pq.ParquetWriter(sink, vectors.schema) as writer:
        for batch in vectors.batches():
            writer.write_batch(batch)
    return Embeddings(path, field, vectors.table.name, len(vectors.ids), vectors.table.dim)
