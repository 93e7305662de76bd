"""Raw logs to a file of scores, a block at a time. Every row of the logs gets one row there: a score, or a reason."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import csv

from ctrmill.formats.core import files, terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.groups import expand
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.inspection import open_logs
from ctrmill.formats.logs.log import Log, Reading
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.input_drift import InputDrift
from ctrmill.train.inference.predictor import Predictor, recipe_of, score_columns
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.metrics import sigmoid

OVERFLOW = "the model's arithmetic overflows on this row: look for a huge number in it"

_FORMULA = r"^\s*[-+=@]"
_HARMLESS = r"^([-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|-\w*)$"  # a number, or an id such as -Nx3_a


@dataclass
class Tally:
    """What became of the rows and their values."""

    values: InputDrift
    rows: int = 0
    scored: int = 0
    first_reason: str | None = None
    defused: int = 0  # cells that a spreadsheet would have run

    def count_rows(self, reasons: pa.StringArray) -> None:
        self.rows += len(reasons)
        self.scored += reasons.null_count
        if self.first_reason is None and reasons.null_count < len(reasons):
            self.first_reason = reasons.drop_null()[0].as_py()

    def defuse(self, column: pa.Array) -> pa.Array:
        """Puts an apostrophe before text that a spreadsheet would take for a formula."""
        if column.type != pa.string():
            return column
        risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _HARMLESS))
        self.defused += risky.true_count
        return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column) if risky.true_count else column


def _open(patterns: Sequence[str], recipe: Recipe, keep: Sequence[str], reading: Reading) -> list[Log]:
    """The logs, with the kept columns as their recipe's keys."""
    try:
        keys = tuple(dict.fromkeys(expand(keep)))
        # A log with a column that the recipe does not place has another layout, which its header or --columns gives.
        strays = [key for key in keys if recipe.columns and key not in recipe.columns]
        recipe = replace(recipe, keys=keys, columns=() if strays else recipe.columns)
    except ValueError as error:
        raise UsageError(f"--keep: {error}.") from None
    try:
        return open_logs(patterns, recipe, replace(reading, unlabelled=True))
    except DataError as error:
        cause = f"--keep '{strays[0]}' is not in the recipe's columns, so the logs must name it. " if strays else ""
        raise DataError(f"{cause}{error}") from None


def _schema(keys: Sequence[str], scores: Sequence[str]) -> pa.Schema:
    own = [*((name, pa.float32()) for name in scores), ("reason", pa.string())]
    kept = [f"log_{key}" if key in (*scores, "reason") else key for key in keys]
    if len(set(kept)) < len(kept):
        raise UsageError(f"--keep gives two columns one name, among {', '.join(kept)}. Keep only one of them.")
    return pa.schema([*((name, pa.string()) for name in kept), *own])


def _rows(block: Block, logits: NDArray[np.float32], schema: pa.Schema) -> pa.RecordBatch:
    """The kept and the rejected rows, back in the log's order. `logits` has a column for each score."""
    failed, rejected = ~np.isfinite(logits).all(1), block.rejected
    with np.errstate(invalid="ignore"):
        scores = [pa.array(column, mask=failed) for column in sigmoid(logits.T).astype(np.float32)]
    rows = pa.record_batch([*block.keys, *scores, pc.if_else(failed, OVERFLOW, pa.scalar(None, pa.string()))], schema)
    if not len(rejected):
        return rows
    line = rejected["line"].cast(pa.string())
    reasons = pc.binary_join_element_wise(rejected["file"], ", line ", line, ": ", rejected["reason"], "")
    blanks = [pa.nulls(len(rejected), kind) for kind in schema.types[:-1]]
    order = np.argsort(np.concatenate([block.rows, rejected["row"]]), kind="stable")
    return pa.concat_batches([rows, pa.record_batch([*blanks, reasons], schema)]).take(order)


def _write(predictor: Predictor, logs: Sequence[Log], path: str) -> Tally:
    tally, columns = Tally(InputDrift(predictor)), score_columns(predictor.model.tasks)
    schema, text = _schema(logs[0].recipe.keys, list(columns)), path.lower().endswith(".csv")
    if text:
        schema = pa.schema(zip(tally.defuse(pa.array(schema.names)).to_pylist(), schema.types, strict=True))
    with (
        files.atomic_output(path) as sink,
        (csv.CSVWriter if text else pq.ParquetWriter)(sink, schema) as writer,
        terminal.progress("Scoring", None) as advance,
    ):
        for block, logits in predictor.score(logs):
            rows = _rows(block, logits[:, list(columns.values())], schema)
            writer.write_batch(pa.record_batch(list(map(tally.defuse, rows.columns)), schema) if text else rows)
            tally.values.count(block)
            tally.count_rows(rows["reason"])
            advance(len(rows), f"{tally.rows:,} rows")
        if tally.rows and not tally.scored:
            raise DataError(f"No row could be scored, so nothing was written. The first: {tally.first_reason}.")
    return tally


def _warn(tally: Tally) -> None:
    warn = terminal.log.warning
    if not tally.rows:
        warn("The logs hold no rows.")
    if tally.first_reason:
        warn(f"{tally.rows - tally.scored:,} of {tally.rows:,} rows have no score. The first: {tally.first_reason}.")
    tally.values.warn()
    if tally.defused:
        warn(f"{tally.defused:,} cells would be formulas in a spreadsheet, so they start with '. Parquet adds nothing.")


def predict(
    run: Run, patterns: Sequence[str], path: str, keep: Sequence[str], reading: Reading, towers: int | None
) -> Tally:
    logs = _open(patterns, recipe_of(run), keep, reading)
    if os.path.realpath(path) in (os.path.realpath(log.path) for log in logs):
        raise UsageError(f"{path} is one of the logs to score. Choose an --out that is not among them.")
    predictor = Predictor(run, Towers(towers))
    tally = _write(predictor, logs, path)
    _warn(tally)
    return tally
