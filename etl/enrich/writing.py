"""Writes blocks as folders of Parquet, and counts what they hold."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.blocks import only
from ctrmill.etl.enrich.clocks import NEVER
from ctrmill.etl.enrich.columns import EventColumn
from ctrmill.etl.enrich.expressions.formula import Formula
from ctrmill.etl.enrich.state import NextState, Parts
from ctrmill.etl.enrich.steps import DueRows
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs.parquet import Parquet
from ctrmill.formats.records.output import Output


def check_free(path: str, overwrite: bool) -> None:
    """Raise a `UsageError` unless a folder of parts may be written at `path`."""
    Output(path, pa.schema([]), "parquet", None, False).check(overwrite)
    files.warn_of_leftovers(path)


class OutputFolder:
    """An output folder. Its parts wait beside `path` until `publish`, and are otherwise removed when `stack` closes."""

    def __init__(self, stack: ExitStack, path: str, columns: Sequence[EventColumn]) -> None:
        self._slots = [column.slot for column in columns]
        self._schema = pa.schema([(column.name, column.type) for column in columns])
        self._output = Output(path, self._schema, "parquet", "snappy", False, Parquet(all_statistics=False))
        stack.callback(self._output.end)
        self._output.begin()

    def write(self, batches: Iterable[pa.RecordBatch]) -> str | None:
        """Write a part, on any machine, unless there are no rows. Returns its path, for `publish`."""
        rest = (pa.record_batch(each.select(self._slots).columns, schema=self._schema) for each in batches if len(each))
        first = next(rest, None)
        return None if first is None else self._output.write(chain([first], rest))

    def publish(self, parts: Iterable[str | None], overwrite: bool, **beside: object) -> list[str]:
        staged = [path for path in parts if path] or [self._output.write([])]
        return self._output.publish(staged, overwrite, False, **beside)


@dataclass(frozen=True)
class BlockReport:
    """What became of one block."""

    part: str | None
    held: Parts  # the next state's file of the rows that it holds back
    counts: Counter[str]
    oldest: int  # among the times of its rows that are written or held back, as is the next
    newest: int


def write_block(
    folder: OutputFolder,
    state: NextState | None,
    due: DueRows,
    where: Formula | None,
    sums: Mapping[str, str],
    new_from: int,
    rows: pa.RecordBatch,
) -> BlockReport:
    """Write the `due` rows that meet `where`, and save the later ones in `state`. `sums` has the columns to add up."""
    asked, held = due.asked(rows), state.held(rows, due.closed) if state else []
    ready = only(rows, due.mask(rows))
    written = only(ready, where.holds(ready)) if where else ready
    counts = Counter({key: pc.sum(written[slot]).as_py() or 0 for key, slot in sums.items()})
    counts["rows"], counts["held_back"] = len(written), int(asked.sum()) - len(ready)
    counts["passed_over"] = int((np.asarray(rows["row"])[~asked] >= new_from).sum())
    times = np.asarray(rows["time"])[asked]
    return BlockReport(
        folder.write([written]), held, counts, int(times.min(initial=NEVER)), int(times.max(initial=-NEVER))
    )
