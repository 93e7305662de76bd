"""Retrieval by the vectors of `two-tower` or `sasrec`, computed on the model's towers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns.arrays import matrix_lists
from ctrmill.formats.core.errors import DataError
from ctrmill.train.data.catalogue import Catalogue
from ctrmill.train.data.events import Histories
from ctrmill.train.data.fields import Float32s, Ids
from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings.tables import Arrays
from ctrmill.train.engine.network import Network
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.models.next_item import NextItemModel, numbered
from ctrmill.train.retrieval import search
from ctrmill.train.retrieval.best import Best, Mask
from ctrmill.train.retrieval.retriever import SAMPLE_USERS, Retriever, write_table
from ctrmill.train.runs import checkpoints
from ctrmill.train.runs.run import Checkpoint, Run
from ctrmill.train.settings import Device

PLACES = 1 << 13  # items in one batch, over all its histories
_NONE = np.zeros(0, np.int64)


def load(run: Run, catalogue: Catalogue, towers: int | None, device: Device) -> Retriever:
    return NeuralRetriever(catalogue, Scorer.load(run, Towers(towers, device)).network)


@dataclass(frozen=True, eq=False)
class NeuralRetriever(Retriever):
    network: Network

    @property
    def _model(self) -> NextItemModel:
        assert isinstance(self.network.model, NextItemModel)
        return self.network.model

    @property
    def knows_users(self) -> bool:
        return bool(self._model.fields.user_fields)

    @cached_property
    def known(self) -> Mask:
        """Mark the items that the model can score: those of training, and any new one whose fields were read."""
        if self._model.fields.item_fields[1:]:
            return np.asarray(pc.list_value_length(self.catalogue.table["item_ids"])) > 0
        return super().known

    def _apply(self, method: str, rows: Ids, arrays: Callable[[Ids], Arrays]) -> Float32s:
        staged = self.network.stage(numbered(rows[:, None]), arrays=lambda batch: arrays(batch.sparse[:, 0]))
        if not np.isfinite(found := self.network.logits(staged, method)).all():
            raise DataError(
                "The model's vectors are not finite. Rescale very large numbers, or lower the learning rate."
            )
        return found

    def item_vectors(self, items: Ids) -> Float32s:
        def arrays(rows: Ids) -> Arrays:
            own = rows[:, None]
            return self._model.inputs(self.catalogue, own, own, self.catalogue.side, own[:, :0], _NONE)

        found = np.empty((len(items), self._model.settings.embedding_dim), np.float32)
        for start in range(0, len(items), PLACES):
            found[start : start + PLACES] = self._apply("item_vectors", items[start : start + PLACES], arrays)
        return found

    def user_vectors(self, histories: Histories) -> Float32s:
        """Compute each user's vector, [B, K]. Histories of about one length share a batch, to save padding."""
        lengths = (np.diff(histories.offsets) + 1).clip(max=self._model.settings.history)  # with the start
        items = np.append(histories.items, 0)

        def arrays(users: Ids) -> Arrays:
            places = histories.offsets[users + 1, None] + np.arange(-lengths[users].max(initial=1), 1)
            owners = np.where(places < histories.offsets[users, None], -1, 0)
            own = items[places.clip(0)], owners, histories.side, histories.rows[users, None], _NONE
            return self._model.inputs(self.catalogue, *own)

        found, order = np.empty((len(histories), self._model.settings.embedding_dim), np.float32), np.argsort(-lengths)
        while len(order):
            users, order = np.split(order, [PLACES // lengths[order[0]]])
            found[users] = self._apply("user_vectors", users, arrays)
        return found

    @cached_property
    def search(self) -> search.VectorSearch:
        items = np.flatnonzero(self.known & self.allowed)
        return search.VectorSearch(items, self.item_vectors(items))

    def use_index(self, sample: Histories) -> None:
        if len(self.search.vectors) >= search.INDEX_ITEMS and len(users := self.informed(sample)):
            users = users[:: -(-len(users) // SAMPLE_USERS)]
            self.search.build_index(self.user_vectors(sample.only(self.known).take(users)))

    def save(self, run: Run, checkpoint: Checkpoint) -> Checkpoint:
        items = self.catalogue.items.filter(self.known & self.allowed)
        write_table(run, "vectors.parquet", pa.table({"item": items, "vector": matrix_lists(self.search.vectors)}))
        return checkpoints.save(self.network, checkpoint.state, run)

    def _offer(self, users: Ids, histories: Histories, best: Best) -> None:
        self.search.offer(users, self.user_vectors(histories), best)
