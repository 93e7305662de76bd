"""`predict` on a Spark frame. Each executor's Python process loads the run once, and scores its own partitions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.jobs.starting import start
from ctrmill.train.engine import runtime
from ctrmill.train.inference.results_file import kept_names
from ctrmill.train.runs.run import RECORD, Run

if TYPE_CHECKING:
    from ctrmill.train.inference.predict_output import ScoredLogs

CHECKED_ROWS = 2000  # the driver scores these itself, so that errors and warnings come before the job


@lru_cache(maxsize=1)
def _loaded(folder: str, record: bytes, plugins: tuple[str, ...]) -> "ScoredLogs":
    """Load a run on an executor. `record` is its run.json as the driver read it."""
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context
    pa.set_cpu_count(context.cpus())  # other tasks have the machine's other cores
    runtime.start(context.cpus())
    start(plugins)
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.inference.predict_output import ScoredLogs

    run = Run.open(folder)
    if files.read_bytes(run.at(RECORD)) != record:
        raise DataError(f"{folder} has changed since `predict` was called. Call it again.")
    return ScoredLogs(run, Towers(1, "cpu"))


def predict(run: Run, frame: frames.Frame, keep: Sequence[str], reading: Reading, plugins: Sequence[str]) -> Any:
    """Give a Spark frame with the scores added. It keeps the columns in `keep`, or else all of them."""
    from ctrmill.etl.engines import session
    from ctrmill.etl.engines.installed import LEAST_SPARK, require
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.inference import predict_output

    require(frame.sparkSession, LEAST_SPARK, "`predict`")
    names = frame.value.columns
    kept = predict_output.kept_places(names, keep) if keep else range(len(names))
    (log,) = predict_output.open_unlabelled(run, frame.head(CHECKED_ROWS), (), reading)
    scores = predict_output.ScoredLogs(run, Towers(1, "cpu")).table([log]).schema
    session.send_package(frame.sparkSession)
    log = replace(log, source=replace(log.source, table=None))
    model = run.folder.location, files.read_bytes(run.at(RECORD)), tuple(plugins)

    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            found = _loaded(*model).more_rows(log, frames.Frame(batch.rename_columns(names)).table)
            columns = [*map(batch.column, kept), *(each.combine_chunks() for each in found.columns)]
            yield pa.record_batch(columns, [f"c{place}" for place in range(len(columns))])

    rows = frames.numbered_columns(frame.value)
    added = ["string(null)" if each.type == pa.string() else "float(null)" for each in scores]
    schema = frames.numbered_columns(rows.selectExpr(*(f"c{place}" for place in kept), *added)).schema
    titles = kept_names([names[place] for place in kept], scores.names)
    return rows.mapInArrow(task, schema).toDF(*titles, *scores.names)
