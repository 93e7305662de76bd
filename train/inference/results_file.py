"""Writes the rows that `predict` or `recommend` gives, as CSV or Parquet by the file's ending."""

import os
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files, outputs
from ctrmill.formats.logs.opening.log import Log

_FORMULA = r"^\s*[-+=@]"
_HARMLESS = r"^([-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|-\w*)$"  # a number, or an id such as -Nx3_a


def checked_path(out: files.Location, overwrite: bool) -> str:
    """Give the path of --out. Raises `UsageError` if the file cannot be written there."""
    path = files.absolute(out)
    if not path.lower().endswith((".csv", ".parquet")):
        raise UsageError(f"--out must end in .csv or .parquet, which picks the format, not be '{out}'.")
    outputs.require_new_file(path, overwrite)
    return path


def require_apart(path: str, logs: Sequence[Log]) -> None:
    if os.path.realpath(path) in (os.path.realpath(log.path) for log in logs):
        raise UsageError(f"{path} is one of the logs to score. Choose an --out that is not among them.")


def kept_names(keys: Sequence[str], own: Collection[str]) -> list[str]:
    """Name the columns that are kept from the logs, with `log_` before any whose name is among the results' `own`."""
    kept = [f"log_{key}" if key in own else key for key in keys]
    if len(set(kept)) < len(kept):
        raise UsageError(f"--keep gives two columns one name, among {', '.join(kept)}. Keep only one of them.")
    return kept


def write_results(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write the file, which appears only when whole. In CSV, text that looks like a formula gets a ' before it."""
    cells = 0

    def defused(column: pa.Array) -> pa.Array:
        nonlocal cells
        if column.type != pa.string():
            return column
        risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _HARMLESS))
        cells += risky.true_count
        return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column) if risky.true_count else column

    if text := path.lower().endswith(".csv"):
        schema = pa.schema(zip(defused(pa.array(schema.names)).to_pylist(), schema.types, strict=True))
    with files.atomic_output(path) as sink, (csv.CSVWriter if text else pq.ParquetWriter)(sink, schema) as writer:
        for rows in batches:
            writer.write_batch(pa.record_batch(list(map(defused, rows.columns)), schema) if text else rows)
    if cells:
        terminal.log.warning(
            f"{cells:,} cells would be formulas in a spreadsheet, so they start with '. Parquet adds nothing."
        )
