"""The base class of the neural retrieval models. They give a user and an item a vector each, and score their cosine.

    item = its id's embedding + its other fields' embeddings + MLP(its numbers and vectors)
    user = `combine`(the items of the history, the user's fields)

Training predicts every event from those before it, by a softmax over the catalogue or a sample of it. Users' events
lie end to end, cut into rows of L places, so nothing is spent on padding. A row has L + 1 items: a place takes one as
its input, and the next as its answer. C is the number of candidates, which all rows of a step share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from ctrmill.formats.core.columns.arrays import offsets_of, ranges
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data import parts, sides
from ctrmill.train.data.catalogue import Catalogue
from ctrmill.train.data.events import TRAIN, Events, require_events
from ctrmill.train.data.fields import Fields, IdRanges, Ids
from ctrmill.train.data.order import Share
from ctrmill.train.data.sides import EventSide
from ctrmill.train.embeddings.tables import Arrays, TableSpec, Tensors
from ctrmill.train.layers import context
from ctrmill.train.layers.transformer import dense, each_place
from ctrmill.train.models.base import BaseModel
from ctrmill.train.settings import Chance, Settings, Size, within

USER_SCALE = 10  # brings the user's embeddings, which start small, near the size of a normalised history
ITEMS, USERS, CANDIDATES = "items.steps", "users.steps", "candidates.shared"


@dataclass(frozen=True, kw_only=True)
class NextItemSettings(Settings):
    """The settings that `two-tower` and `sasrec` share. `batch_size` counts events."""

    monitor: str = "ndcg@10"  # or hr@10, or mrr@10
    validations_per_epoch: int = 1  # each ranks the whole catalogue
    embedding_dim: Size = 64  # the width of the users' and the items' vectors
    history: Size = 50  # how many of a user's latest items the model reads
    dropout: Chance = 0.3  # on the history's items, and after each layer
    # a score is the cosine over this. A higher one guards against overfitting
    temperature: Annotated[float, within(0.001, 1)] = 0.08
    # items drawn for each step's softmax. A catalogue of up to twice as many is used whole
    negatives: Annotated[int, within(1, 1 << 16)] = 2048
    id_dropout: Chance = 0.2  # where items have fields, the chance that a step hides an item's id

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.monitor in ("ndcg@10", "hr@10", "mrr@10"), "monitor", "ndcg@10, hr@10 or mrr@10")


class _Tower(keras.layers.Layer):  # type: ignore[misc]
    """Turns one side's fields into a vector."""

    def __init__(self, floats: int, dim: int, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.mlp = [dense(floats, 2 * dim, "hidden"), dense(2 * dim, dim, "last")] if floats else []
        self.built = True

    def call(self, embeddings: tf.Tensor, weights: tf.Tensor, floats: tf.Tensor) -> tf.Tensor:
        found = tf.reduce_sum(embeddings * weights[..., None], -2)
        return found + 0.1 * each_place(self.mlp[1], tf.nn.relu(each_place(self.mlp[0], floats))) if self.mlp else found


class NextItemModel(BaseModel):
    settings: NextItemSettings

    def __init__(self, settings: NextItemSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        require_events(fields, settings.architecture)
        dim = settings.embedding_dim
        self.item_tower = _Tower(sides.float_count(fields.schema, fields.item_fields), dim, "item")
        self.user_tower = _Tower(sides.float_count(fields.schema, fields.user_fields), dim, "user")
        self.start = self.add_weight(shape=(dim,), initializer=keras.initializers.RandomNormal(0, 0.02), name="start")
        self.make_examples, self.batch_examples = self._examples, max(settings.batch_size // settings.history, 1)

    @staticmethod
    def suggested(fields: Fields, rows: int, validated: bool, earlier: int = 0) -> dict[str, Any]:
        batch = int(np.clip(5 * math.sqrt(rows), 200, 8000)) // 50 * 50
        epochs = int(np.clip(100 * (200_000 / max(rows, 1)) ** 0.6, 2, 100 if validated else 30))
        found = {"batch_size": batch, "epochs": epochs, "average_steps": int(np.clip(4 * rows / batch, 20, 500))}
        return found | ({"compile": True} if rows >= 20_000 else {})  # that repays on a CPU too

    def combine(self, items: tf.Tensor, owners: tf.Tensor, user: tf.Tensor) -> tf.Tensor:
        """Give the user's vector at each place, [B, L, K], from the items up to it and the user's fields there.

        Places with equal `owners`, [B, L], are one history. The first of a history holds `start`, and no item.
        """
        raise NotImplementedError

    @property
    def table_specs(self) -> Sequence[TableSpec]:
        settings, ids, inputs = self.settings, IdRanges(((0, self.fields.ids),)), (ITEMS, USERS, CANDIDATES)
        dim = settings.embedding_dim
        return [TableSpec("vectors", ids, dim, inputs, 0.03, settings.table_dtype, settings.table_device)]

    def learn_from(self, events: Events) -> list[parts.PartReader]:
        """Take the training events, and give the rows to train on: one for each user, which holds its number."""
        self.events, self._trained = events, np.flatnonzero(events.splits == TRAIN)
        self._starts = offsets_of(np.bincount(events.owners[self._trained], minlength=len(events.users)))
        chances = events.catalogue.counts[events.catalogue.counts > 0] ** 0.5
        self._cumulative, self.window_rows = np.cumsum(chances) / chances.sum(), len(events.users)
        self._corrections = -np.log(self.settings.negatives * chances / chances.sum(), dtype=np.float32)
        return parts.in_memory(numbered(np.arange(len(events.users))[:, None]))

    def _examples(self, users: Batch, random: np.random.Generator) -> Batch:
        """Lay the users' events end to end, in a new order, and cut them into rows of L + 1. Padding is -1."""
        order, length = random.permutation(len(users)), self.settings.history
        events = self._trained[ranges(self._starts[order], np.diff(self._starts)[order])[0]]
        padded = np.pad(events, (1, -len(events) % length), constant_values=-1)
        return numbered(sliding_window_view(padded, length + 1)[::length].copy())

    def with_noise(self, share: Share) -> Share:
        """Give each row the step's place in the data, so that all towers and hosts draw the same candidates."""
        place = np.array([[share.after.epoch, share.after.examples]], np.int32).repeat(len(share.batch), 0)
        return replace(share, batch=replace(share.batch, labels=place))

    def arrays(self, batch: Batch) -> Arrays:
        settings, events, catalogue = self.settings, self.events, self.events.catalogue
        random = np.random.default_rng([settings.seed, *batch.labels[:1].ravel().tolist()])
        rows = batch.sparse.reshape(-1, settings.history + 1)
        candidates, corrections = np.arange(len(self._cumulative)), np.zeros(len(self._cumulative), np.float32)
        if len(candidates) > 2 * settings.negatives:  # the logQ correction, of Bengio and Senécal, 2008
            draws = (np.arange(settings.negatives) + random.random(settings.negatives)) / settings.negatives
            candidates = np.searchsorted(self._cumulative, draws).clip(max=len(candidates) - 1)
            corrections = self._corrections[candidates]
        items, owners = events.items[rows], np.where(rows < 0, -1, events.owners[rows])
        found = self.inputs(catalogue, items, owners, events.side, rows[:, 1:].clip(0), candidates)
        if self.fields.item_fields[1:]:
            key = random.integers(2**62) * 2 + 1
            for name, own in ((ITEMS, items), (CANDIDATES, candidates)):
                draws = ((own + 1) * key >> 40) % 2**23 / 2**23  # the same for an item wherever it stands
                found[f"weights.{name}"][..., 0] *= draws >= settings.id_dropout
        return found | {"numbers.steps": items[:, 1:], "numbers.shared": candidates, "corrections.shared": corrections}

    @staticmethod
    def inputs(catalogue: Catalogue, items: Ids, owners: Ids, side: EventSide, users: Ids, candidates: Ids) -> Arrays:
        """Make the arrays for rows of `items` with their `owners`, [B, L + 1], and rows of the users' side, [B, L]."""
        found: Arrays = {"owners.steps": owners}
        for name, own, rows in (
            (ITEMS, catalogue.side, items),
            (USERS, side, users),
            (CANDIDATES, catalogue.side, candidates),
        ):
            found[name], found[f"weights.{name}"], found[f"floats.{name}"] = own.take(rows)
            if own is catalogue.side:  # the id of an item that training never saw means nothing
                found[f"weights.{name}"][..., 0] *= catalogue.counts[rows] > 0
        return found

    def _vectors(self, inputs: Tensors, name: str) -> tf.Tensor:
        tower = self.user_tower if name == USERS else self.item_tower
        found = tower(inputs[f"vectors:{name}"], inputs[f"weights.{name}"], inputs[f"floats.{name}"])
        return USER_SCALE * found if name == USERS else tf.math.l2_normalize(found, -1)

    def item_vectors(self, inputs: Tensors) -> tf.Tensor:
        """The vector of each row's first item: [B, K]."""
        return self._vectors(inputs, ITEMS)[:, 0]

    def user_vectors(self, inputs: Tensors) -> tf.Tensor:
        """The user's vector at each row's last place: [B, K]."""
        return self.forward(inputs)[:, -1]

    def forward(self, inputs: Tensors) -> tf.Tensor:
        """Give the user's vector at each place: [B, L, K]."""
        owners, items = inputs["owners.steps"], self._vectors(inputs, ITEMS)[:, :-1]
        items = tf.where((owners[:, 1:] == owners[:, :-1])[:, :, None], items, self.start.value)
        found = self.combine(items, owners[:, 1:], self._vectors(inputs, USERS))
        return context.note("users", tf.math.l2_normalize(found, -1) / self.settings.temperature)

    def row_losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        """Compute each row's mean cross-entropy. A candidate that is the answer counts once, as the answer."""
        users, dim = logits, self.settings.embedding_dim
        right = tf.reshape(tf.reduce_sum(users * self._vectors(inputs, ITEMS)[:, 1:], 2), [-1])
        others = tf.matmul(tf.reshape(users, [-1, dim]), self._vectors(inputs, CANDIDATES), transpose_b=True)
        hits = tf.reshape(inputs["numbers.steps"], [-1, 1]) == inputs["numbers.shared"]
        others = tf.where(hits, -1e9, others + inputs["corrections.shared"])
        losses = tf.math.softplus(tf.reduce_logsumexp(others, 1) - right)
        counted = tf.cast(inputs["owners.steps"][:, 1:] >= 0, tf.float32)
        return tf.reduce_mean(tf.reshape(losses, tf.shape(counted)) * counted, 1)


def numbered(numbers: Ids) -> Batch:
    """Make a batch whose rows hold only these numbers, [B, any]."""
    return Batch(np.zeros((len(numbers), 0), np.int32), np.zeros((len(numbers), 0), np.float32), numbers)
