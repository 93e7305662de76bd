"""`ctrmill convert`."""

from dataclasses import dataclass
from typing import Annotated, Unpack

from ctrmill.formats.core.errors import UsageError, require_choice
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.store import datasets
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Lines, Location, Shown
from ctrmill.jobs.library import GivenSchema, Parts


@dataclass(frozen=True)
class Converted(Shown):
    path: str
    format: str
    rows: int
    parts: int
    version: str | None  # the new version's id, where a version was converted

    def lines(self) -> Lines:
        parts = f"{self.parts:,} {self.format} part{'s' * (self.parts != 1)}"
        yield f"{self.rows:,} row{'s' * (self.rows != 1)} in {parts}: {self.path}"


def convert(
    source: Parts,
    destination: Annotated[Location, Flag("A new folder of parts; for a version, a store.", "DST")],
    *,
    format: Annotated[Format, Flag("The format to write.")],
    parts: Annotated[
        int | None, Flag("How many parts, of even size. By default one for each that is read.", "N")
    ] = None,
    compression: Annotated[
        str | None, Flag("gzip or zlib for tfrecord; snappy, zstd or gzip for parquet; gzip for text.", "C")
    ] = None,
    schema: GivenSchema = None,
    lossy: Annotated[
        bool, Flag("Allow rounding, and dropping what the schema or the format has no place for.")
    ] = False,
    overwrite: Annotated[bool, Flag("Replace the parts that the destination holds.")] = False,
    **flags: Unpack[reading.Flags],
) -> Converted:
    """Convert parts, logs or a dataset version to TFRecord, OFRecord, Parquet or text.

    Rows keep their order. The output appears only when it is whole. It needs neither Java nor TensorFlow.
    """
    from ctrmill.formats.logs.converting import conversion
    from ctrmill.formats.logs.opening.log import Reading
    from ctrmill.formats.store.convert import convert_version

    require_choice("--format", format, Format)
    if parts is not None and not 1 <= parts <= conversion.MAX_PARTS:
        raise UsageError(f"--parts must be from 1 to {conversion.MAX_PARTS:,}, not {parts}.")
    source, destination = files.absolute(source), files.absolute(destination)
    version, given = datasets.version_and_schema(source, schema, flags.get("where"))
    if version:
        new = convert_version(version, destination, format, parts, compression)
        written = [part for split in new.manifest.splits.values() for part in split.parts]
        return Converted(new.path, format, sum(part.rows for part in written), len(written), new.manifest.id)
    rows, paths = conversion.convert_files(
        source, destination, format, parts, compression, given, lossy, overwrite, Reading(**flags)
    )
    return Converted(destination, format, rows, len(paths), None)
