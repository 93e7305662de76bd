"""Writes Spark frames as folders of Parquet. Arrow does it, so that they reach the same stores as other output."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from ctrmill.etl.engines.base import Batches
from ctrmill.etl.engines.spark import SparkEngine, repartition
from ctrmill.etl.enrich.columns import Column
from ctrmill.etl.enrich.datatypes import arrow_type
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.output import Output

PART_ROWS = 1 << 18


def check_free(path: str, overwrite: bool) -> None:
    Output(path, pa.schema([]), "parquet", None, False).check(overwrite)
    files.warn_of_leftovers(path)


def in_log_order(frame: DataFrame, first: int, last: int) -> DataFrame:
    """Sort the rows numbered `first` to `last` into parts of `PART_ROWS`, whatever Spark's partitions were."""
    numbered = frame.selectExpr("*", f"row - {first}L as key")
    return repartition(numbered, (last - first) // PART_ROWS + 1, PART_ROWS, ordered=True)


def in_key_order(frame: DataFrame, key: str, most_rows: int) -> DataFrame:
    parts = max(math.ceil(most_rows / (8 * PART_ROWS)), 1)
    numbered = frame.selectExpr("*", f"pmod(xxhash64({key}), {parts}) as key")
    return repartition(numbered, parts, 1, ordered=False).sortWithinPartitions(key)


class Folder:
    """An output folder. Its parts wait beside `path` until `publish`, and are otherwise removed when `stack` closes."""

    def __init__(self, stack: ExitStack, path: str, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._schema = pa.schema([(column.name, arrow_type(column.type)) for column in columns])
        self._output = Output(path, self._schema, "parquet", None, False)
        self._staged: list[str] = []
        stack.callback(self._output.end)
        self._output.begin()

    def write(self, engine: SparkEngine, parts: DataFrame, conditions: Mapping[str, str]) -> Counter[str]:
        """Writes each partition as a part. Gives the number of rows that meet each of the SQL `conditions`."""
        output, schema, names = self._output, self._schema, list(conditions)

        def save(_: int, batches: Batches) -> tuple[str | None, Counter[str]]:
            counts: Counter[str] = Counter()

            def counted(batch: pa.RecordBatch) -> pa.RecordBatch:
                flags = batch.columns[len(schema) :]
                counts.update({name: pc.sum(flag).as_py() or 0 for name, flag in zip(names, flags, strict=False)})
                columns = zip(batch.columns, schema.types, strict=False)
                return pa.record_batch([column.cast(kind) for column, kind in columns], schema=schema)

            rest = map(counted, batches)
            first = next(rest, None)
            return None if first is None else output.write(chain([first], rest)), counts

        flags = (f"{condition} as tally{index}" for index, condition in enumerate(conditions.values()))
        selected = parts.selectExpr(*(column.sql for column in self._columns), *flags, "key")
        results = engine.run("Enriching", selected, save)
        self._staged = [path for path, _ in results if path] or [output.write([])]
        return sum((counts for _, counts in results), Counter())

    def publish(self, overwrite: bool, **beside: object) -> list[str]:
        return self._output.publish(self._staged, overwrite, False, **beside)
