"""Makes the file or table that `predict` gives: for each row of the logs, its scores or the reason why it has none."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.groups import expand
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame, collected, is_from
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.input_drift import InputDrift
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.inference.results_file import kept_names, require_apart, write_results
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.runs.run import Run

OVERFLOW = "the model's arithmetic overflows on this row: look for a huge number in it"


def _expanded(keep: Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(expand(keep)))
    except ValueError as error:
        raise UsageError(f"--keep: {error}.") from None


def open_unlabelled(run: Run, given: PathsOrFrame, keep: Sequence[str], reading: Reading) -> list[Log]:
    """Open the logs without their labels. The columns to `keep` become the keys of their blocks."""
    return LogEncoder.of(run).open(given, replace(reading, unlabelled=True), _expanded(keep), "--keep")


def kept_places(names: Sequence[str], keep: Sequence[str]) -> list[int]:
    """Find the columns to `keep` among a frame's `names`. Raises `UsageError` if one is absent."""
    places = {name_key(name): at for at, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
    for key in (keys := _expanded(keep)):
        if key not in places and name_key(key) not in places:
            raise UsageError(f"keep: the frame has no column '{key}'. It has: {', '.join(names[:20])}.")
    return [places[key if key in places else name_key(key)] for key in keys]


class ScoredLogs:
    """Turns logs into Arrow rows of scores with one run, and counts what became of the rows and their values."""

    def __init__(self, run: Run, towers: Towers) -> None:
        self.encoder, self._scorer = LogEncoder.of(run), Scorer.load(run, towers)
        self.drift = InputDrift(self.encoder)
        self.rows = self.scored = 0
        self._first_reason: str | None = None

    def schema(self, keys: Sequence[str] = ()) -> pa.Schema:
        """The columns: the kept `keys` as text, the model's outputs, and `reason`."""
        own = self._scorer.output_types | {"reason": pa.string()}
        return pa.schema(dict.fromkeys(kept_names(keys, own), pa.string()) | own)

    def _rows(self, block: Block, batch: Batch, schema: pa.Schema, placed: bool) -> pa.RecordBatch:
        """Put the kept and the rejected rows back in the log's order. A reason is `placed` by its file and line."""
        outputs = [each.numpy() for each in self._scorer.outputs(self._scorer.logits(batch)).values()]
        failed, rejected = ~np.all([np.isfinite(each) for each in outputs if each.dtype != object], 0), block.rejected
        columns = [pa.array(each, mask=failed) for each in outputs]
        rows = pa.record_batch(
            [*block.keys, *columns, pc.if_else(failed, OVERFLOW, pa.scalar(None, pa.string()))], schema
        )
        if not len(rejected):
            return rows
        line, reasons = rejected["line"].cast(pa.string()), rejected["reason"]
        reasons = (
            pc.binary_join_element_wise(rejected["file"], ", line ", line, ": ", reasons, "") if placed else reasons
        )
        blanks = [pa.nulls(len(rejected), kind) for kind in schema.types[:-1]]
        order = np.argsort(np.concatenate([block.rows, rejected["row"]]), kind="stable")
        return pa.concat_batches([rows, pa.record_batch([*blanks, reasons], schema)]).take(order)

    def batches(
        self, logs: Sequence[Log], keys: Sequence[str], schema: pa.Schema
    ) -> Generator[pa.RecordBatch, None, None]:
        """Score the logs a block at a time. Raises `DataError` at the end if no row got a score."""
        with terminal.progress("Scoring", None) as advance:
            for block, batch in self.encoder.batches(logs, keys):
                rows = self._rows(block, batch, schema, placed=True)
                self.drift.count(block, batch)
                self.rows, self.scored = self.rows + len(rows), self.scored + rows["reason"].null_count
                self._first_reason = self._first_reason or next(iter(rows["reason"].drop_null()[:1].to_pylist()), None)
                advance(len(rows), f"{self.rows:,} rows")
                yield rows
        if self.rows and not self.scored:
            raise DataError(f"No row could be scored, so nothing was written. The first: {self._first_reason}.")

    def table(self, logs: Sequence[Log], keys: Sequence[str] = ()) -> pa.Table:
        """Score the logs into memory, and then `warn`."""
        schema = self.schema(keys)
        table = pa.Table.from_batches(self.batches(logs, keys, schema), schema)
        self.warn()
        return table

    def more_rows(self, log: Log, table: pa.Table) -> pa.Table:
        """Score further rows of the frame that `log` was opened on, with no counts and no warnings."""
        schema, encoded = self.schema(), self.encoder.batches([replace(log, source=replace(log.source, table=table))])
        return pa.Table.from_batches([self._rows(*each, schema, placed=False) for each in encoded], schema)

    def warn(self) -> None:
        """Warn of rows with no score, and of values unlike training's."""
        warn = terminal.log.warning
        if not self.rows:
            warn("The logs hold no rows.")
        if self._first_reason:
            warn(f"{self.rows - self.scored:,} of {self.rows:,} rows have no score. The first: {self._first_reason}.")
        self.drift.warn()


def to_file(
    run: Run, given: PathsOrFrame, path: str, keep: Sequence[str], reading: Reading, towers: Towers
) -> ScoredLogs:
    """Write the scores to `path`, as CSV or Parquet by its ending. The file appears only when it is whole."""
    logs = open_unlabelled(run, collected(given), keep, reading)
    require_apart(path, logs)
    scored = ScoredLogs(run, towers)
    schema = scored.schema(keys := _expanded(keep))
    with closing(scored.batches(logs, keys, schema)) as batches:
        write_results(path, schema, batches)
    scored.warn()
    return scored


def to_table(run: Run, given: PathsOrFrame, keep: Sequence[str], reading: Reading, towers: Towers) -> pa.Table:
    """Give the scores in memory. Columns that are kept from a frame keep their types, and those from files are text."""
    frame = given.arrow if isinstance(given, Frame) else None
    kept = None if frame is None else frame.select(kept_places(frame.column_names, keep))
    logs = open_unlabelled(run, given, keep if kept is None else (), reading)
    table = ScoredLogs(run, towers).table(logs, _expanded(keep) if kept is None else ())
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
