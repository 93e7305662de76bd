"""Raw logs to scores, a block at a time. Every row of the logs gets one row: a score, or a reason."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import csv

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.groups import expand
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame, is_from
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.input_drift import InputDrift
from ctrmill.train.inference.predictor import Predictor, open_for, recipe_of, score_columns
from ctrmill.train.inference.scoring import scores
from ctrmill.train.runs.run import Run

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


def _expanded(keep: Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(expand(keep)))
    except ValueError as error:
        raise UsageError(f"--keep: {error}.") from None


def _open(run: Run, given: PathsOrFrame, keep: Sequence[str], reading: Reading) -> list[Log]:
    """The logs, with the kept columns as their recipe's keys."""
    return open_for(run, given, recipe_of(run), replace(reading, unlabelled=True), _expanded(keep), "--keep")


def kept_places(names: Sequence[str], keep: Sequence[str]) -> list[int]:
    """Where the kept columns are among a frame's."""
    places = {name_key(name): at for at, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
    for key in (keys := _expanded(keep)):
        if key not in places and name_key(key) not in places:
            raise UsageError(f"keep: the frame has no column '{key}'. It has: {', '.join(names[:20])}.")
    return [places[key if key in places else name_key(key)] for key in keys]


def kept_names(keys: Sequence[str], own: Sequence[str]) -> list[str]:
    """The names that kept columns go under, beside the scores' `own`."""
    kept = [f"log_{key}" if key in own else key for key in keys]
    if len(set(kept)) < len(kept):
        raise UsageError(f"--keep gives two columns one name, among {', '.join(kept)}. Keep only one of them.")
    return kept


def _schema(predictor: Predictor, keys: Sequence[str]) -> pa.Schema:
    own = dict.fromkeys(score_columns(predictor.model.tasks), pa.float32()) | {"reason": pa.string()}
    return pa.schema(dict.fromkeys(kept_names(keys, list(own)), pa.string()) | own)


def _rows(
    predictor: Predictor, block: Block, logits: NDArray[np.float32], schema: pa.Schema, placed: bool
) -> pa.RecordBatch:
    """The kept and the rejected rows, back in the log's order. A reason is `placed` by its file and line."""
    with np.errstate(invalid="ignore", over="ignore"):
        found = scores(predictor.model, logits).astype(np.float32)
    failed, rejected = ~(np.isfinite(logits) & np.isfinite(found)).all(1), block.rejected
    columns = [pa.array(found[:, task], mask=failed) for task in score_columns(predictor.model.tasks).values()]
    rows = pa.record_batch([*block.keys, *columns, pc.if_else(failed, OVERFLOW, pa.scalar(None, pa.string()))], schema)
    if not len(rejected):
        return rows
    line, reasons = rejected["line"].cast(pa.string()), rejected["reason"]
    reasons = pc.binary_join_element_wise(rejected["file"], ", line ", line, ": ", reasons, "") if placed else reasons
    blanks = [pa.nulls(len(rejected), kind) for kind in schema.types[:-1]]
    order = np.argsort(np.concatenate([block.rows, rejected["row"]]), kind="stable")
    return pa.concat_batches([rows, pa.record_batch([*blanks, reasons], schema)]).take(order)


def _scored(
    predictor: Predictor, logs: Sequence[Log], schema: pa.Schema, tally: Tally
) -> Generator[pa.RecordBatch, None, None]:
    with terminal.progress("Scoring", None) as advance:
        for block, logits in predictor.score(logs):
            rows = _rows(predictor, block, logits, schema, placed=True)
            tally.values.count(block)
            tally.count_rows(rows["reason"])
            advance(len(rows), f"{tally.rows:,} rows")
            yield rows
    if tally.rows and not tally.scored:
        raise DataError(f"No row could be scored, so nothing was written. The first: {tally.first_reason}.")


def _warn(tally: Tally) -> None:
    warn = terminal.log.warning
    if not tally.rows:
        warn("The logs hold no rows.")
    if tally.first_reason:
        warn(f"{tally.rows - tally.scored:,} of {tally.rows:,} rows have no score. The first: {tally.first_reason}.")
    tally.values.warn()
    if tally.defused:
        warn(f"{tally.defused:,} cells would be formulas in a spreadsheet, so they start with '. Parquet adds nothing.")


def to_file(run: Run, given: PathsOrFrame, path: str, keep: Sequence[str], reading: Reading, towers: Towers) -> Tally:
    logs = _open(run, given.collected() if isinstance(given, Frame) else given, keep, reading)
    if os.path.realpath(path) in (os.path.realpath(log.path) for log in logs):
        raise UsageError(f"{path} is one of the logs to score. Choose an --out that is not among them.")
    predictor = Predictor(run, towers)
    tally, schema = Tally(InputDrift(predictor)), _schema(predictor, logs[0].recipe.keys)
    if text := path.lower().endswith(".csv"):
        schema = pa.schema(zip(tally.defuse(pa.array(schema.names)).to_pylist(), schema.types, strict=True))
    with (
        files.atomic_output(path) as sink,
        (csv.CSVWriter if text else pq.ParquetWriter)(sink, schema) as writer,
        closing(_scored(predictor, logs, schema, tally)) as batches,
    ):
        for rows in batches:
            writer.write_batch(pa.record_batch(list(map(tally.defuse, rows.columns)), schema) if text else rows)
    _warn(tally)
    return tally


def _table(predictor: Predictor, logs: Sequence[Log]) -> pa.Table:
    tally, schema = Tally(InputDrift(predictor)), _schema(predictor, logs[0].recipe.keys)
    table = pa.Table.from_batches(_scored(predictor, logs, schema, tally), schema)
    _warn(tally)
    return table


def to_table(run: Run, given: PathsOrFrame, keep: Sequence[str], reading: Reading, towers: Towers) -> pa.Table:
    """The columns that are kept from a frame keep their types too. Those from files are text."""
    frame = given.arrow if isinstance(given, Frame) else None
    kept = None if frame is None else frame.select(kept_places(frame.column_names, keep))
    logs = _open(run, given, keep if kept is None else (), reading)
    table = _table(Predictor(run, towers), logs)
    if kept is None:
        return table
    names = kept_names(kept.column_names, table.column_names) + table.column_names
    return _with_index(pa.table(kept.columns + table.columns, names), given)


def _with_index(table: pa.Table, given: Any) -> pa.Table:
    """Add a pandas frame's index as Arrow stores one, so that `to_pandas` gives each score its own row's label."""
    if not is_from(given.value, "pandas"):
        return table
    import pandas as pd

    try:
        indexed = pa.Table.from_pandas(pd.DataFrame(False, given.value.index, table.column_names))
    except pa.ArrowException as error:
        raise UsageError(f"The frame's index cannot go with its scores: {error}. Call `reset_index` first.") from None
    columns = table.columns + indexed.columns[table.num_columns :]
    return pa.table(columns, indexed.column_names, metadata=indexed.schema.metadata)


def rehearse(run: Run, head: Frame, reading: Reading) -> tuple[Log, pa.Schema]:
    """Scores a frame's first rows, with any warnings. Gives what `score_table` needs, and the columns that it adds."""
    (log,) = _open(run, head, (), reading)
    return log, _table(Predictor(run, Towers(1, "cpu")), [log]).schema


def score_table(predictor: Predictor, log: Log, table: pa.Table) -> pa.Table:
    """The scores of more rows of the frame that `log` was opened on."""
    schema, scored = _schema(predictor, ()), predictor.score([replace(log, source=replace(log.source, table=table))])
    return pa.Table.from_batches([_rows(predictor, *each, schema, placed=False) for each in scored], schema)
