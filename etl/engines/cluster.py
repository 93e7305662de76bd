"""Where tasks run. Spark starts only when a job first needs it, and executors get the package from the driver."""

import json
import pickle
import re
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TypeVar

import pyarrow as pa
from pyspark import SparkFiles
from pyspark.sql import DataFrame, SparkSession
from pyspark.storagelevel import StorageLevel

from ctrmill.etl.engines import session, shipping, spool, tasks
from ctrmill.formats.core import files, terminal
from ctrmill.formats.core.errors import DataError, UsageError

_WARM_BYTES = 512 << 20  # for more, Spark starts beside the scan, as its start leaves cores idle

T = TypeVar("T")
R = TypeVar("R")


class Cluster:
    def __init__(
        self, stack: ExitStack, spark: SparkSession | None, master: str | None, paths: Sequence[str], store: str
    ) -> None:
        self._stack, self._master, self._paths, self._store = stack, master, paths, store
        self._given = spark or session.running()
        if master and (self._given or session.is_submitted()):
            terminal.log.warning(f"--master {master} is ignored, as Spark is already running.")

    @cached_property
    def spark(self) -> SparkSession:
        with terminal.progress("Starting Spark", None):
            spark = self._given or self._stack.enter_context(session.start(self._master))
            if not spark.conf.get(session.EMBEDDED, None):
                self._equip(spark)
        return spark

    @cached_property
    def local(self) -> bool:
        """Whether tasks run on this machine, and see what the driver sees."""
        if not (self._given or session.is_submitted()):
            return session.is_local(self._master or "local")
        return hasattr(self.spark, "_jsc") and session.is_local(self.spark.sparkContext.master or "")

    def _equip(self, spark: SparkSession) -> None:
        """Send the package to executors, and check that they can run it, read the logs and see the store."""
        spark.addArtifacts(shipping.package(), pyfile=True)
        token = files.join(self.scratch(), "probe")
        files.write_bytes(token, b"")
        probe = shipping.probe({**{path: path for path in self._paths}, token: self._store})
        if faults := spark.range(0, 2, 1, 2).mapInArrow(probe, "fault string").collect():
            raise UsageError(faults[0].fault)

    def scratch(self) -> str:
        """A new hidden folder in the store, which is removed when the job ends."""
        folder = files.join(self._store, f".scratch-{uuid.uuid4().hex}")
        self._stack.callback(files.remove_folder, folder)
        return folder

    @cached_property
    def _spool(self) -> str | None:
        if not (self.local and self.spark):
            return None
        root = SparkFiles.getRootDirectory()  # the JVM clears it as it exits, even if the driver was killed
        return self._stack.enter_context(tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True))

    def apply(self, frame: DataFrame, work: Callable[[tasks.Batches], tasks.Batches], schema: str) -> DataFrame:
        """`work` on each partition."""
        folder = self._spool
        return frame.mapInArrow(lambda batches: tasks.run(work, folder, batches), schema)

    def numbers(self, count: int, partitions: int) -> DataFrame:
        """The numbers below `count`, in a column `id`."""
        return self.spark.range(0, count, 1, max(1, min(count, partitions)))

    def map(self, title: str, work: Callable[..., R], items: Sequence[T], size: int) -> list[R]:
        """`work` on each piece of logs of `size` bytes. On one machine threads do it, and Spark need not start.

        A thread cannot be stopped, so `work` then also gets an event that says when to give up.
        """
        if self.local:
            stop = threading.Event()
            with ThreadPoolExecutor(session.cores()) as pool, terminal.progress(title, len(items)) as advance:
                futures = [pool.submit(work, item, stop) for item in items]

                def done(future: Future[R]) -> None:
                    advance(1)
                    if not future.cancelled() and future.exception():  # each failure holds its piece in memory
                        pool.shutdown(wait=False, cancel_futures=True)

                for future in futures:
                    future.add_done_callback(done)
                try:
                    if size > _WARM_BYTES:
                        self.apply(self.numbers(session.cores(), session.cores()), iter, "id long").collect()
                    return [future.result() for future in futures]
                finally:
                    stop.set()
                    pool.shutdown(cancel_futures=True)
        frame = self.numbers(len(items), tasks.partitions(size))
        results = self.results(title, frame, lambda batches: ((i, work(items[i])) for i in tasks.numbers(batches)))
        return [result for _, result in sorted(results, key=lambda pair: pair[0])]

    def results(self, title: str, frame: DataFrame, work: Callable[[tasks.Batches], Iterable[R]]) -> list[R]:
        """What `work` yields for each partition of `frame`."""

        def pickled(batches: tasks.Batches) -> tasks.Batches:
            yield pa.record_batch({"result": pa.array(map(pickle.dumps, work(batches)), pa.binary())})

        return [pickle.loads(each) for each in self.collect(title, self.apply(frame, pickled, "result binary"))]

    def collect(self, title: str, column: DataFrame) -> list[bytes]:
        with self._progress(title):
            return [content for (content,) in column.collect()]

    def keep(self, frame: DataFrame) -> DataFrame:
        """`frame`, computed once and held on executors' disks until the job ends."""
        self._stack.callback(frame.unpersist)
        return frame.persist(StorageLevel.DISK_ONLY)

    @contextmanager
    def _progress(self, title: str) -> Iterator[None]:
        if not (terminal.stderr.is_terminal and hasattr(self.spark, "_jsc")):
            with terminal.progress(title, None):
                yield
            return
        tracker, done = self.spark.sparkContext.statusTracker(), threading.Event()

        def watch() -> None:
            with terminal.progress(title, 1) as advance:
                shown = 0.0
                while not done.wait(0.5):
                    jobs = filter(None, map(tracker.getJobInfo, tracker.getActiveJobsIds()))
                    stages = [stage for job in jobs for stage in map(tracker.getStageInfo, job.stageIds) if stage]
                    share = sum(stage.numCompletedTasks / stage.numTasks / len(stages) for stage in stages)
                    advance(max(share - shown, 0))
                    shown = max(share, shown)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(watch)
            try:
                yield
            finally:
                done.set()


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C breaks the connection to the JVM, so the calls that tidy up after it may fail, and would hide it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause := cause and cause.__context__:
            if isinstance(cause, KeyboardInterrupt):
                raise KeyboardInterrupt from None
        raise


@contextmanager
def connect(spark: SparkSession | None, master: str | None, paths: Sequence[str], store: str) -> Iterator[Cluster]:
    """A cluster for one job, which reads `paths` and writes to `store`.

    An expected failure in a task comes out as itself, not as a Java trace.
    """
    with _interruptible(), ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # no task uses pandas
        try:
            yield Cluster(stack, spark, master, paths, store)
        except Exception as error:
            if found := re.search(f"{tasks.MARK}([0-9a-f]+)", str(error)):
                code, message = json.loads(bytes.fromhex(found[1]))
                raise (DataError if code == DataError.exit_code else UsageError)(message) from None
            if found := re.search(
                r"(No module named '[\w.]+'|\[PACKAGE_NOT_INSTALLED].*|Python in worker has.*)", str(error)
            ):
                raise UsageError(f"Spark's executors cannot run tasks: {found[1]}. {shipping.NEEDS}") from None
            if "java.io.IOException: No space left on device" in str(error):
                raise UsageError(f"Spark's disk is full. {spool.ROOM}; on a cluster, spark.local.dir.") from None
            raise
