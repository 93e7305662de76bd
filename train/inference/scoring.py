"""A model's logits for stored rows, and their metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.records.parts import rebatch
from ctrmill.train.data import feed
from ctrmill.train.engine.network import Network
from ctrmill.train.tasks.metrics import Metrics, measure

BATCH_ROWS = 8192


@dataclass(frozen=True)
class Scores:
    """One task's rows, in stored order."""

    labels: NDArray[np.int32]
    logits: NDArray[np.float32]
    weights: NDArray[np.float32]
    keys: dict[str, pa.Array]

    def metrics(self) -> Metrics:
        return measure(self.labels, self.logits, self.weights)


def score(
    network: Network,
    parts: Sequence[feed.Source],
    *,
    keys: Mapping[str, int] | None = None,
    negative_rate: float = 1.0,
    advance: terminal.Advance | None = None,
) -> dict[str, Scores]:
    """By task; nothing if there are no rows. Negatives that were sampled at `negative_rate` are weighted back up.

    `keys` names the raw keys to keep, each with its place in a batch.
    """
    model, keys, found = network.model, keys or {}, []
    batches = rebatch(feed.read(parts), BATCH_ROWS)
    for batch, sliced in feed.ahead(((batch, network.slice(batch)) for batch in batches), 2):
        logits = network.logits(sliced)
        if not np.isfinite(logits).all():
            raise DataError(
                "The model gives scores that are not finite. Rescale very large numeric fields in the recipe, "
                "or train again at a lower rate."
            )
        weights = np.where(batch.labels[:, 0], 1, 1 / negative_rate).astype(np.float32)
        wanted = [batch.keys[place] for place in keys.values()]
        found.append(
            (*model.targets(batch.labels), logits, weights if batch.weight is None else weights * batch.weight, wanted)
        )
        if advance:
            advance(len(batch))
    if not found:
        return {}
    *numbers, texts = zip(*found, strict=True)
    labels, counted, logits, weights = map(np.concatenate, numbers)
    columns = dict(zip(keys, map(pa.chunked_array, zip(*texts, strict=True)), strict=True))
    return {
        task: Scores(
            labels[rows, index],
            logits[rows, index],
            weights[rows],
            {key: column.filter(rows) for key, column in columns.items()},
        )
        for index, (task, rows) in enumerate(zip(model.tasks, counted.T, strict=True))
    }
