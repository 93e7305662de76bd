"""`ctrmill head`."""

import json
import math
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

import numpy as np
import pyarrow as pa

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.converting import datafiles
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.records.codecs import columns
from ctrmill.formats.records.codecs.base import CHUNK_BYTES
from ctrmill.formats.store import datasets
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Lines, Shown
from ctrmill.jobs.library import GivenSchema, Parts

_CELL = 60  # characters


@dataclass(frozen=True)
class Head(Shown):
    format: str | None  # None where all files are empty
    parts: int
    schema: dict[str, str]
    rows: list[dict[str, Any]]  # bytes are in hex; NaN, the infinities and other types than JSON's are strings

    def lines(self) -> Lines:
        """A column is a line, as click logs have many columns and `head` shows few rows."""
        header = ["column", "type", *(f"row {number + 1}" for number in range(len(self.rows)))]
        lines = ([name, kind, *(_cell(row[name]) for row in self.rows)] for name, kind in self.schema.items())
        yield terminal.table(header, lines, f"{self.format or 'empty'}, {self.parts:,} part{'s' * (self.parts != 1)}")


def _cell(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CELL else text[:_CELL] + "…" + (f" ({len(value)} values)" * isinstance(value, list))


def _python(value: pa.Scalar) -> Any:
    """A time that Python cannot hold, such as the one that stands for "no end", is given as its stored number."""
    try:
        return value.as_py()
    except (OverflowError, ValueError):
        if isinstance(value, pa.TimestampScalar) and value.type.unit == "ns":  # only pandas holds nanoseconds
            return value.cast(pa.string()).as_py()
        if isinstance(value, pa.ListScalar):
            return list(map(_python, value.values))
        if isinstance(value, pa.StructScalar):
            return {name: _python(member) for name, member in value.items()}
        return value.as_buffer().to_pybytes() if isinstance(value, pa.BinaryScalar) else value.value


def _plain(value: Any, narrow: bool) -> Any:
    """`value` as JSON holds it. A float32 is `narrow`: it gets its own digits, 0.1 and not 0.10000000149."""
    if isinstance(value, list):
        return [_plain(item, narrow) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return float(str(np.float32(value))) if narrow else value
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int) else str(value)


def head(
    path: Parts,
    *,
    rows: Annotated[int, Flag("How many rows.", "N")] = 3,
    decode: Annotated[bool, Flag("Show a version's raw values in place of ids; null is a rare or hashed one.")] = False,
    split: Annotated[str | None, Flag("A version's split: train by default, valid or test.", "NAME")] = None,
    schema: GivenSchema = None,
    **flags: Unpack[reading.Flags],
) -> Head:
    """Show the schema and the first rows of parts, of logs or of a dataset version.

    For records and JSON Lines, the schema is that of the first records. `convert` looks at all of them.
    """
    if rows < 0:
        raise UsageError(f"--rows must be 0 or more, not {rows}.")
    path = files.absolute(path)
    version, given = datasets.version_and_schema(path, schema, flags.get("where"))
    format: str | None
    if version:
        table = datasets.first_of_split(version, split or "train", rows)
        table = datasets.decoded(table, version) if decode else table
        format, count = version.manifest.format, len(version.manifest.splits[split or "train"].parts)
    else:
        found = datafiles.open_files([path], given, reading=Reading(**flags), most_bytes=CHUNK_BYTES)
        if decode or split:
            raise UsageError(
                f"--decode and --split need a dataset version, and {path} has no manifest. Name the store."
            )
        table, format, count = datasets.first_of_files(found, rows, given), datafiles.format_of(found), len(found)
    narrow = {field.name: columns.type_name(field.type).startswith("float32") for field in table.schema}
    shown = [{name: _plain(_python(table[name][row]), narrow[name]) for name in narrow} for row in range(len(table))]
    return Head(format, count, {field.name: columns.type_name(field.type) for field in table.schema}, shown)
