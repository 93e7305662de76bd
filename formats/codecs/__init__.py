"""Files to Arrow batches and back. A format is one module with a `Codec`, and one line in `CODECS`."""

from ctrmill.formats.codecs.base import Codec
from ctrmill.formats.codecs.ofrecord import OFRecord
from ctrmill.formats.codecs.parquet import Parquet
from ctrmill.formats.codecs.text import Text
from ctrmill.formats.codecs.tfrecord import TFRecord

# In the order in which they are tried on a file's first bytes: the surest signs first.
CODECS: dict[str, Codec] = {
    "tfrecord": TFRecord(),
    "parquet": Parquet(),
    "ofrecord": OFRecord(),
    "text": Text(),
}
