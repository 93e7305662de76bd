"""The one scorer: it streams stored rows through a network, for validation, `evaluate`, `rank` and `slim`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import DataError
from ctrmill.train.data.order import Order, Position
from ctrmill.train.data.parts import PartReader, count_rows
from ctrmill.train.engine.network import Network
from ctrmill.train.tasks.metrics import Metrics, ScoreCounts
from ctrmill.train.tasks.task import targets

BATCH_ROWS = 8192  # on each host


@dataclass(frozen=True)
class Scored:
    """Some rows with a model's logits for them."""

    batch: Batch
    logits: NDArray[np.float32]  # [B, T]
    labels: NDArray[np.int32]  # [B, T]
    counted: NDArray[np.bool_]  # [B, T]: whether the row counts for the task
    weights: NDArray[np.float32]  # [B]

    def task(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
        """The labels, logits and weights of the rows that count for one task."""
        rows = self.counted[:, index]
        return self.labels[rows, index], self.logits[rows, index], self.weights[rows]


def score(network: Network, parts: Sequence[PartReader], negative_rate: float = 1.0) -> Iterator[Scored]:
    """This host's share of the rows. Negatives that were sampled at `negative_rate` are weighted back up."""
    model, hosts = network.model, network.towers.hosts
    order = Order(
        parts=parts,
        schema=model.fields.schema,
        batch_size=BATCH_ROWS * hosts.count,
        streams=hosts.count,
        shuffle_buffer=BATCH_ROWS * hosts.count,
        host=hosts.index,
        hosts=hosts.count,
    )
    with closing(network.scoring.ahead(order.shares(Position(), 1))) as batches:
        for staged in batches:
            batch = staged.share.batch
            weights = np.where(batch.labels[:, 0], 1, 1 / negative_rate).astype(np.float32)
            weights = weights if batch.weight is None else weights * batch.weight
            logits = network.logits(staged)
            if not np.isfinite(logits).all():
                raise DataError(
                    "The model gives scores that are not finite. Rescale very large numeric fields in the recipe, "
                    "or train again at a lower learning rate."
                )
            hosts.note_progress()
            yield Scored(batch, logits, *targets(model.tasks, model.fields.labels, batch.labels), weights)


def count(network: Network, parts: Sequence[PartReader], negative_rate: float = 1.0) -> dict[str, ScoreCounts]:
    """By task, over all hosts' rows; nothing if there are no rows. Every host gets the very same figures."""
    if not (network.model.tasks and count_rows(parts)):
        return {}
    counts = {task.name: ScoreCounts() for task in network.model.tasks}
    for scored in score(network, parts, negative_rate):
        for index, own in enumerate(counts.values()):
            own.add(*scored.task(index))
    hosts = network.towers.hosts
    if hosts.count == 1:
        return counts
    merged = {task: ScoreCounts() for task in counts}
    for task, own in counts.items():
        for piece in own.pieces(hosts.count):  # all at once, they would take memory in proportion to the hosts
            for theirs in hosts.main.gather(piece):
                merged[task].add_piece(theirs)
    return merged


def metrics(network: Network, parts: Sequence[PartReader]) -> dict[str, Metrics]:
    return {task: counts.metrics() for task, counts in count(network, parts).items()}
