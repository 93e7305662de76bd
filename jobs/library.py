"""Python functions that read and write the formats: as Arrow batches, as Spark data sources and as `tf.data`."""

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import pyarrow as pa

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.records.output import Output
from ctrmill.formats.store import datasets
from ctrmill.formats.store.versions import open_version
from ctrmill.jobs.flags import Flag, Location

if TYPE_CHECKING:
    import tensorflow as tf
    from pyspark.sql import SparkSession

Parts = Annotated[
    Location, Flag("A file, a folder of parts, a pattern such as 'dir/part-*', or a dataset version.", "SRC")
]
GivenSchema = Annotated[
    pa.Schema | str | None,
    Flag("Types to use in place of inferred ones, such as 'id:int32,x:float32[13],tags:string[]'.", "S", str | None),
]


def read_batches(
    path: Location, *, split: str | None = None, schema: pa.Schema | str | None = None, lossy: bool = False
) -> pa.RecordBatchReader:
    """A file, a folder of parts, a pattern or a dataset version, as a stream of Arrow batches, in order.

    A version gives its `split`, train by default, with one column a field. Record files are read once beforehand to
    infer their schema, unless `schema` is given. Rounding a value or dropping a column to fit it needs `lossy`.
    """
    path = files.absolute(path)
    version, given = datasets.version_and_schema(path, schema)
    if version:
        return datasets.read_version(version, split or "train")
    if split:
        raise UsageError(f"Only a dataset version has splits, and {path} has no manifest. Name the store.")
    return datasets.read_files(path, given, lossy)


def write_batches(
    batches: pa.Table | pa.RecordBatch | Iterable[pa.RecordBatch],
    path: Location,
    *,
    format: Format,
    compression: str | None = None,
    lossy: bool = False,
    overwrite: bool = False,
) -> str:
    """Write Arrow data as one part in the new folder `path`, which appears only when whole. Returns the part's path.

    A null is an absent feature. A value that the format cannot hold exactly is refused, unless `lossy` is set.
    """
    if isinstance(batches, pa.Table | pa.RecordBatch):
        batches = pa.table(batches).to_reader()
    schema, rest = getattr(batches, "schema", None), iter(batches)
    if schema is None:
        first = next(rest, None)
        schema, rest = (pa.schema([]), rest) if first is None else (first.schema, chain([first], rest))
    output = Output(files.absolute(path), schema, format, compression, lossy)
    with output.staged(overwrite):
        return output.publish([output.write(rest, pa.cpu_count())], overwrite)[0]


def register(spark: "SparkSession") -> None:
    """Add the data sources "tfrecord" and "ofrecord" to a session, and send its executors the code that they need."""
    from ctrmill.etl.engines.installed import require

    require(spark, (4, 0), "`register`")
    from ctrmill.etl import sources
    from ctrmill.etl.engines import session

    session.send_package(spark)
    spark.dataSource.register(sources.TFRecordSource)
    spark.dataSource.register(sources.OFRecordSource)


def tf_dataset(dataset: Location, *, split: str = "train", batch_size: int = 1024) -> "tf.data.Dataset":
    """A version's split, of any format, as batches in stored order. The last batch may be short.

    An element is a dict with the features of the version's TFRecord form: by default `label`, `dense` and `sparse`,
    each [rows, fields]. Lists are ragged, and keys and the weight are vectors.
    """
    if batch_size < 1:
        raise UsageError(f"batch_size must be 1 or more, not {batch_size}.")
    version = open_version(dataset)
    from ctrmill.train.data.tf_dataset import split_dataset

    return split_dataset(version, split, batch_size)
