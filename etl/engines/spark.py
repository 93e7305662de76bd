"""The engine for clusters: Spark schedules, retries and shuffles, through the DataFrame API of Spark 3.5.

The code is the same on one machine as on many. Executors get ctrmill from the driver, and need not have it installed.
"""

import json
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, reduce
from typing import TypeAlias

from pyspark.sql import DataFrame, SparkSession

from ctrmill.etl.engines import session, shipping, spark_tasks, spill
from ctrmill.etl.engines.base import Batches, Engine, Outputs, R, as_one_output
from ctrmill.etl.engines.installed import LEAST_SPARK, is_submitted, require
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import FULL, DataError, UsageError
from ctrmill.formats.core.storage import files

_SCHEMA = "key long, records binary, strings binary"

# Spark batches 10,000 rows at a time. A fragment may hold megabytes, and a batch may not pass 2 GB.
_SMALL_BATCHES = {"spark.sql.execution.arrow.maxRecordsPerBatch": "64"}

_Dataset: TypeAlias = DataFrame | list[spill.Spill]  # yet to be computed, or in a file for each partition


def repartition(frame: DataFrame, partitions: int, keys_each: int, *, ordered: bool) -> DataFrame:
    """Move each row to partition `key // keys_each`, and sort each partition by key if `ordered`."""
    routes = ",".join(map(str, spark_tasks.routes(partitions)))
    routed = frame.selectExpr("*", f"array({routes})[int(key div {keys_each})] as route")
    moved = routed.repartition(partitions, "route").drop("route")
    return moved.sortWithinPartitions("key") if ordered else moved


class SparkEngine(Engine):
    def __init__(self, stack: ExitStack, spark: SparkSession | None, master: str | None, store: str, user: str) -> None:
        super().__init__(stack, store)
        self._session, self._master, self._user = spark, master, user
        self._paths: Sequence[str] = ()
        if spark or is_submitted():
            if master:
                terminal.log.warning(f"--master {master} is ignored, as Spark is already running.")
            self.start()  # in cluster mode, YARN fails a driver that has no session after 100 seconds

    def start(self) -> SparkSession:
        """Return the session, after starting one if there is none."""
        if self._session is None:
            with terminal.progress("Starting Spark", None):
                self._session = self._stack.enter_context(session.start(self._master))
        require(self._session, LEAST_SPARK, self._user)
        return self._session

    @cached_property
    def spark(self) -> SparkSession:
        """The session, ready for tasks. Raises `UsageError` if executors lack a library, a log or the store."""
        spark = self.start()
        if not spark.conf.get(session.EMBEDDED, None):
            session.send_package(spark)
            token = files.join(self.scratch(), "probe")
            files.write_bytes(token, b"")
            probe = shipping.probe({**{path: path for path in self._paths}, token: self._store})
            if faults := spark.range(0, 2, 1, 2).mapInArrow(probe, "fault string").collect():
                raise UsageError(faults[0].fault)
        return spark

    def will_read(self, paths: Sequence[str]) -> None:
        self._paths = paths

    def range(self, count: int, partitions: int) -> DataFrame:
        return self.spark.range(0, count, 1, max(1, min(count, partitions))).toDF("key")

    def apply(self, dataset: _Dataset, task: Callable[[int, Batches], Batches]) -> DataFrame:
        _ = self.spark  # executors need the package before a task can be sent
        if isinstance(dataset, list):
            task = partial(spill.feed, task, dataset)
            dataset = self.range(len(dataset), len(dataset))
        return dataset.mapInArrow(partial(spark_tasks.run, task), _SCHEMA)

    def shuffle(
        self, title: str, sources: Sequence[_Dataset], partitions: int, keys_each: int = 1, *, ordered: bool = False
    ) -> DataFrame:
        # Adaptive execution would run no task at all after an empty shuffle. So one row is added, which tasks drop.
        filler = self.range(1, 1).selectExpr("key", "binary(null)", "binary(null)")
        frames = [self.apply(each, spill.unchanged) if isinstance(each, list) else each for each in sources]
        joined = reduce(lambda a, b: a.union(b), [*frames, filler])
        return repartition(joined, partitions, keys_each, ordered=ordered)

    def run(self, title: str, dataset: _Dataset, task: Callable[[int, Batches], R]) -> list[R]:
        has_fragments = isinstance(dataset, list) or dataset.columns[1:] == ["records", "strings"]
        with session.configured(self.spark, _SMALL_BATCHES if has_fragments else {}), terminal.progress(title, None):
            reports = self.apply(dataset, partial(spark_tasks.reporting, task)).collect()
        found = dict(pickle.loads(spark_tasks.decompress(row.records)) for row in reports)
        return [found[partition] for partition in sorted(found)]

    def persist(
        self, title: str, dataset: _Dataset, task: Callable[[int, Batches], Outputs[R]], outputs: int
    ) -> tuple[list[R], list[list[spill.Spill]]]:
        found = self.run(title, dataset, partial(spill.write, task, self._spills, outputs))
        return [report for report, _ in found], [[own[at] for _, own in found] for at in range(outputs)]

    def collect(self, dataset: list[spill.Spill]) -> Iterator[bytes]:
        return (cell for each in dataset for batch in each.read() for cell in batch["records"].to_pylist())

    def save(self, title: str, frame: DataFrame) -> list[spill.Spill]:
        """Compute `frame` now, into a scratch file for each partition. The files last until the job ends."""
        return self.persist(title, frame, as_one_output, 1)[1][0]

    @cached_property
    def _spills(self) -> str:
        return self.scratch()


@contextmanager
def _interruptible() -> Iterator[None]:
    """Raise `KeyboardInterrupt` in place of the errors that follow when Ctrl-C breaks the connection to the JVM."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause := cause and cause.__context__:
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
        raise


@contextmanager
def connect(spark: SparkSession | None, master: str | None, store: str, user: str) -> Iterator[SparkEngine]:
    """Give the engine for one job of the command `user`, and turn the Java traces of known failures into our errors."""
    with _interruptible(), ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # no task uses pandas
        try:
            yield SparkEngine(stack, spark, master, store, user)
        except Exception as error:
            text = str(error)  # for a Java error, this is a call to the JVM
            if found := re.search(f"{spark_tasks.MARK}([0-9a-f]+)", text):
                code, message = json.loads(bytes.fromhex(found[1]))
                raise (DataError if code == DataError.exit_code else UsageError)(message) from None
            if isinstance(error, ImportError):
                raise UsageError(f"PySpark lacks a package on the driver: {error}") from None
            if found := re.search(
                r"(No module named '[\w.]+'|\[PACKAGE_NOT_INSTALLED].*|Python in worker has.*)", text
            ):
                raise UsageError(f"Spark's executors cannot run tasks: {found[1]}. {shipping.NEEDS}") from None
            if any(f"java.io.IOException: {os.strerror(code)}" in text for code in FULL):
                raise UsageError(
                    "Spark's disk is full. Its shuffles take up to as much as the unpacked logs: make room, "
                    "or point spark.local.dir (with --master local, TMPDIR) at a larger disk."
                ) from None
            raise
