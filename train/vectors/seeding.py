"""Starts a click model's field from word2vec's vectors. The two have different ids, so raw values match them."""

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.vocabulary import counted_values
from ctrmill.formats.store.versions import Version
from ctrmill.train.embeddings.tables import chunks
from ctrmill.train.engine.network import Network
from ctrmill.train.models.click import Model
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.run import Run
from ctrmill.train.vectors.trained import WordVectors


def seed_field(network: Network, version: Version, field: str, run: Run) -> Stored:
    """Overwrite the rows of the field's values that `run` has vectors for. Its other rows keep their start."""
    model, vectors = network.model, WordVectors(run)
    if not isinstance(model, Model):
        raise UsageError("--vectors is for click models. To train vectors further, use --warm-start.")
    tables = [table for table in network.tables.values() if field in table.spec.fields]
    if not tables:
        raise UsageError(
            f"--vectors: '{field}' is not one of the model's fields with ids: {', '.join(model.fields.categorical)}."
        )
    table = max(tables, key=lambda each: each.spec.dim)
    if table.spec.dim != vectors.dim:
        raise UsageError(
            f"The vectors of {run.folder} are {vectors.dim} wide, and this model's for '{field}' are "
            f"{table.spec.dim}. Give both the same, with --set embedding_dim=N."
        )
    own = counted_values(version.vocabulary, model.fields.shares.get(field, field))
    places = vectors.places(own["value"].combine_chunks())
    found = np.flatnonzero(places >= 0)
    if not len(found):
        sample = f"such as {own['value'][0].as_py()!r:.40}" if len(own) else "as it is hashed, or all are rare"
        raise DataError(
            f"No value of '{field}' has a vector in {run.folder}. That run has values such as "
            f"{vectors.values[0].as_py()!r:.40}; the field has {'others, ' if len(own) else 'none, '}{sample}."
        )
    rows = table.spec.ids.rows_of(np.asarray(own["id"])[found])
    for some in chunks(len(found)):
        table.write(rows[some], {"weights": vectors.at(places[found[some]])})
    terminal.log.info(f"{len(found):,} of the {len(own):,} values of '{field}' start from the vectors of {run.folder}.")
    return vectors.stored
