"""A word2vec run's vectors, by raw value. They stay on disk, and are read a chunk at a time."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.features.vocabulary import counted_values
from ctrmill.train.data.fields import Float32s, Ids
from ctrmill.train.embeddings.tables import chunks
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.run import Run


def unit(vectors: Float32s) -> Float32s:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30))


class WordVectors:
    """Reads a word2vec run's vectors. A value's place is its rank by count. Missing and rare values have none."""

    def __init__(self, run: Run) -> None:
        run.require("word2vec")
        self.stored = Stored(run, run.best)
        table = counted_values(run.encoding.vocabulary, run.record.fields.names[0])
        self.values: pa.StringArray = table["value"].combine_chunks()
        self.counts: Ids = np.asarray(table["count"])
        self.dim: int = run.record.settings["embedding_dim"]
        self._ids: Ids = np.asarray(table["id"])

    def __len__(self) -> int:
        return len(self.values)

    def places(self, values: Sequence[str] | pa.Array) -> Ids:
        """Give each value's place, or -1."""
        return np.asarray(pc.index_in(pa.array(values, pa.string()), self.values).fill_null(-1), np.int64)

    def at(self, places: Ids) -> Float32s:
        return self.stored.current("vectors", self._ids[places])["weights"]

    def cosines(self, place: int) -> Float32s:
        """Give the cosine between the value at `place` and every value."""
        (own,) = unit(self.at(np.array([place])))
        return np.concatenate([unit(self.at(places)) @ own for places in chunks(len(self))])
