"""A field's values and their stored counts."""

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats import files
from ctrmill.formats.store import VOCABULARY, Version
from ctrmill.formats.vocabulary import read_vocabulary


def counted_values(version: Version, field: str) -> pa.Table:
    """The `value`, `id` and `count` of each value that has an id of its own, commonest first."""
    vocabulary = read_vocabulary(files.join(version.path, VOCABULARY))
    own = vocabulary.filter((pc.field("field") == field) & (pc.field("value") != ""))
    return own.sort_by([("count", "descending"), ("id", "ascending")]).combine_chunks()
