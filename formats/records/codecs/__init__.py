"""Files to Arrow batches and back. A format is one module with a `Codec`, and one line in `CODECS`."""

from typing import Literal

from ctrmill.formats.records.codecs.base import Codec
from ctrmill.formats.records.codecs.ofrecord import OFRecord
from ctrmill.formats.records.codecs.parquet import Parquet
from ctrmill.formats.records.codecs.text import Text
from ctrmill.formats.records.codecs.tfrecord import TFRecord

Format = Literal["tfrecord", "ofrecord", "parquet", "text"]

# In the order in which they are tried on a file's first bytes: the surest signs first.
CODECS: dict[str, Codec] = {"tfrecord": TFRecord(), "parquet": Parquet(), "ofrecord": OFRecord(), "text": Text()}
