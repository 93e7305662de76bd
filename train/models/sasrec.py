"""SASRec: the user's vector is a transformer's output at the latest item, plus the vector of the user's fields.

Kang and McAuley, Self-Attentive Sequential Recommendation, 2018. It is trained by a softmax, and not on pairs as there.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.transformer import Transformer
from ctrmill.train.models.next_item import NextItemModel, NextItemSettings
from ctrmill.train.models.settings import Layers


@dataclass(frozen=True, kw_only=True)
class SasRecSettings(NextItemSettings):
    blocks: Layers = 2  # of the transformer
    heads: int = 2  # of each block's attention

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.heads > 0 and self.embedding_dim % self.heads == 0, "heads", "a divisor of embedding_dim")


class SasRec(NextItemModel):
    SETTINGS = SasRecSettings

    def __init__(self, settings: SasRecSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.transformer = Transformer(settings.embedding_dim, settings.blocks, settings.heads, settings.dropout)

    def combine(self, items: tf.Tensor, owners: tf.Tensor, user: tf.Tensor) -> tf.Tensor:
        return self.transformer.each_item(items, owners) + user
