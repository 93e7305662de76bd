"""A field's values and their stored counts."""

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.store import Version
from ctrmill.formats.vocabulary import read_vocabulary


def counted_values(version: Version, field: str) -> pa.Table:
    """The `value`, `id` and `count` of each value that has an id of its own, commonest first."""
    vocabulary = read_vocabulary(version.vocabulary)
    own = vocabulary.filter((pc.field("field") == field) & (pc.field("value") != ""))
    return own.sort_by([("count", "descending"), ("id", "ascending")]).combine_chunks()
