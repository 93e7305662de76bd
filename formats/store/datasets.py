"""Reads a dataset version, or plain data files, as Arrow batches: for `head`, `read_batches` and `tf_dataset`."""

import posixpath
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import vocabulary
from ctrmill.formats.logs.converting import datafiles
from ctrmill.formats.records.codecs import columns
from ctrmill.formats.records.part_layout import Layout
from ctrmill.formats.store.manifest import Split
from ctrmill.formats.store.versions import MANIFEST, Version, open_version, version_ids


def version_at(path: str) -> Version | None:
    """Open the version that `path` names, or return None if it names plain data files."""
    if files.info(path).is_file:
        return None
    named = "@" in posixpath.basename(path) and not files.exists(path) and "*" not in path
    if named or files.exists(files.join(path, MANIFEST)) or version_ids(path):
        return open_version(path)
    return None


def version_and_schema(
    path: str, schema: pa.Schema | str | None, where: str | None = None
) -> tuple[Version | None, pa.Schema | None]:
    """Open the version at `path`, if it is one, and parse --schema. A version takes neither that nor --where."""
    version = version_at(path)
    if version and where is not None:
        raise UsageError(f"--where chooses among partition folders, and {path} is a dataset version.")
    if version and schema is not None:
        raise UsageError(f"{version.path} is a dataset version, and has a schema of its own. Give none.")
    if isinstance(schema, str):
        schema = columns.parse_schema(schema)
    return version, None if schema is None else columns.distinct(schema, "The schema")


def split_of(version: Version, split: str) -> Split:
    """Return the split of that name, or raise `UsageError`."""
    splits = version.manifest.splits
    if split not in splits:
        raise UsageError(f"'{split}' is not a split. Choose from: {', '.join(splits)}.")
    return splits[split]


def split_rows(version: Version, split: str) -> Iterator[Batch]:
    """Yield a split's rows, in stored order."""
    return (batch for part in split_of(version, split).parts for batch in version.read(part))


def read_version(version: Version, split: str) -> pa.RecordBatchReader:
    """Read a split with one column for each field, whatever its format."""
    layout = Layout(version.manifest.schema, "parquet")
    return pa.RecordBatchReader.from_batches(layout.columns, map(layout.to_arrow, split_rows(version, split)))


def read_files(path: str, schema: pa.Schema | None, lossy: bool) -> pa.RecordBatchReader:
    """Read plain data files. With no `schema`, a first pass over all of them infers it."""
    found = datafiles.open_files([path], schema)
    whole = datafiles.survey(found)[0] if schema is None else schema
    batches = (batch for file in found for batch in file.read(whole, lossy, pa.cpu_count()))
    return pa.RecordBatchReader.from_batches(whole, batches)


def _first_rows(batches: Iterator[pa.RecordBatch], schema: pa.Schema, rows: int) -> pa.Table:
    kept = []
    while rows and (batch := next(batches, None)) is not None:
        kept.append(batch[:rows])
        rows -= len(kept[-1])
    return pa.Table.from_batches(kept, schema)


def first_of_split(version: Version, split: str, rows: int) -> pa.Table:
    """Read a split's first rows."""
    return _first_rows(reader := read_version(version, split), reader.schema, rows)


def first_of_files(found: list[datafiles.DataFile], rows: int, schema: pa.Schema | None) -> pa.Table:
    """Read the first rows of data files. With no `schema`, it is inferred from the chunks that hold them."""
    whole = datafiles.survey(found, schema, max(rows, 1))[0]
    return _first_rows((batch for file in found for batch in file.read(whole, select=True)), whole, rows)


def decoded(table: pa.Table, version: Version) -> pa.Table:
    """Replace a table's ids with their values: "" where a value was missing, and null where it was rare or hashed."""
    schema = version.manifest.schema
    names = schema.sparse + schema.lists
    lists = {name: arrays.split_lists(table[name].combine_chunks()) for name in names}
    ids = pa.concat_arrays([pa.array([], pa.int64()), *(values for values, _ in lists.values())])
    # An id that stands for both missing and rare values has no one value to show.
    shared = [field.missing_id for field in version.manifest.fields if field.missing_id == field.rare_id]
    wanted = pc.field("id").isin(ids) & ~pc.field("id").isin(pa.array(shared, pa.int64()))
    known = vocabulary.read_vocabulary(version.vocabulary).filter(wanted)
    for name, (values, offsets) in lists.items():
        raw = known["value"].take(pc.index_in(values, known["id"])).combine_chunks()
        column = arrays.join_lists(raw, offsets) if name in schema.lists else raw
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table
