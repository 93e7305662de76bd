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
from ctrmill.etl.enrich.columns import Column
from ctrmill.etl.enrich.steps import Written
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs.parquet import Parquet
from ctrmill.formats.records.output import Output


def check_free(path: str, overwrite: bool) -> None:
    Output(path, pa.schema([]), "parquet", None, False).check(overwrite)
    files.warn_of_leftovers(path)


class Folder:
    """An output folder. Its parts wait beside `path` until `publish`, and are otherwise removed when `stack` closes."""

    def __init__(self, stack: ExitStack, path: str, columns: Sequence[Column]) -> None:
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
class Report:
    """What became of one block."""

    part: str | None
    counts: Counter[str]
    oldest: int  # among the times of its rows that are written or held back, as is the next
    newest: int


def write_block(
    folder: Folder, written: Written, sums: Mapping[str, str], new_from: int, rows: pa.RecordBatch
) -> Report:
    """Write the rows that are due. `sums` names the columns to add up over them, by their keys in the counts."""
    asked, due = written.asked(rows), only(rows, written.mask(rows))
    counts = Counter({key: pc.sum(due[slot]).as_py() or 0 for key, slot in sums.items()})
    counts["rows"], counts["held_back"] = len(due), int(asked.sum()) - len(due)
    counts["passed_over"] = int((np.asarray(rows["row"])[~asked] >= new_from).sum())
    instants = np.asarray(rows["time"])[asked]
    return Report(folder.write([due]), counts, int(instants.min(initial=NEVER)), int(instants.max(initial=-NEVER)))
