"""The one scorer: it streams stored rows through a network, for validation, `evaluate`, `rank` and `slim`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError
from ctrmill.train.data.order import Order, Position
from ctrmill.train.data.parts import PartReader, count_rows
from ctrmill.train.engine.network import Network
from ctrmill.train.models.base import BaseModel
from ctrmill.train.tasks.metrics import ErrorSums, Metrics, ScoreCounts, sigmoid
from ctrmill.train.tasks.task import Task, outcomes, scales

BATCH_ROWS = 8192  # on each host

Counts = ScoreCounts | ErrorSums


def scores(model: BaseModel, logits: Any) -> Any:
    """Scores from logits, [B, T]: a probability for a label, and a target in its own units.

    A tensor gives a float32 tensor, and an array a float64 array.
    """
    real, (means, spreads) = [task.is_target(model.fields) for task in model.tasks], scales(model.tasks, model.fields)
    if tf.is_tensor(logits):
        return tf.where(real, logits * spreads + means, tf.sigmoid(logits)) if any(real) else tf.sigmoid(logits)
    return np.where(real, logits * spreads + means, sigmoid(logits))


def counter(model: BaseModel, task: Task) -> Counts:
    """An empty one, of the kind that measures this task."""
    return ErrorSums() if task.is_target(model.fields) else ScoreCounts()


@dataclass(frozen=True)
class Scored:
    """Some rows with a model's outputs for them."""

    batch: Batch
    outputs: NDArray[np.float64]  # [B, T]: what metrics take, which is a label's logit and a target's score
    outcomes: NDArray[np.float32]  # [B, T]: NaN where the row does not count for the task
    weights: NDArray[np.float32]  # [B]

    @cached_property
    def counted(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.outcomes)

    def task(self, index: int) -> tuple[NDArray[np.float32], NDArray[np.float64], NDArray[np.float32]]:
        """The outcomes, outputs and weights of the rows that count for one task."""
        rows = self.counted[:, index]
        return self.outcomes[rows, index], self.outputs[rows, index], self.weights[rows]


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
    means, spreads = scales(model.tasks, model.fields)
    with closing(network.scoring.ahead(order.shares(Position(), 1))) as batches:
        for staged in batches:
            batch = staged.share.batch
            weights = np.where(batch.labels[:, :1].all(1), 1, 1 / negative_rate).astype(np.float32)
            weights = weights if batch.weight is None else weights * batch.weight
            logits = network.logits(staged)
            if not np.isfinite(logits).all():
                raise DataError(
                    "The model gives scores that are not finite. Rescale very large numeric fields in the recipe, "
                    "or train again at a lower learning rate."
                )
            hosts.note_progress()
            yield Scored(batch, logits * spreads + means, outcomes(model.tasks, model.fields, batch), weights)


def count(network: Network, parts: Sequence[PartReader], negative_rate: float = 1.0) -> dict[str, Counts]:
    """By task, over all hosts' rows; nothing if there are no rows. Every host gets the very same figures."""
    if not (network.model.tasks and count_rows(parts)):
        return {}
    counts = {task.name: counter(network.model, task) for task in network.model.tasks}
    for scored in score(network, parts, negative_rate):
        for index, own in enumerate(counts.values()):
            own.add(*scored.task(index))
    hosts = network.towers.hosts
    if hosts.count == 1:
        return counts
    merged = {task: type(own)() for task, own in counts.items()}
    for task, own in counts.items():
        for piece in own.pieces(hosts.count):  # all at once, they would take memory in proportion to the hosts
            for theirs in hosts.main.gather(piece):
                merged[task].add_piece(theirs)
    return merged


def metrics(network: Network, parts: Sequence[PartReader]) -> dict[str, Metrics]:
    return {task: counts.metrics() for task, counts in count(network, parts).items()}
