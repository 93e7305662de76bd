"""DLRM: bottom layers turn the numbers into one more embedding z, which interacts with the fields' embeddings eᵢ.

    dot:    logit = top([z, the dot product of each pair among z, e₁, …, eₙ])
    cross:  logit = top(low-rank cross layers over [z, e₁, …, eₙ]), as in MLPerf's DLRM-DCNv2

Naumov et al., Deep Learning Recommendation Model for Personalization and Recommendation Systems, 2019.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.dense import FieldDense
from ctrmill.train.layers.features import Features
from ctrmill.train.layers.interaction import dot_products
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import CrossSettings, OptionalUnits


@dataclass(frozen=True, kw_only=True)
class DlrmSettings(CrossSettings):
    bottom_units: OptionalUnits = (64,)  # the layers over the numbers, before a last one of `embedding_dim`
    interaction: Literal["dot", "cross"] = "dot"  # the dot product of each pair of fields, or cross layers
    cross_rank: int | None = 64


class Dlrm(Model):
    SETTINGS = DlrmSettings

    def __init__(self, settings: DlrmSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        layout, dots = self.input_layout, settings.interaction == "dot"
        embedded = self.add_table("vectors", project=dots)
        # With no numbers, z is a learned constant, and a lone field still has something to interact with.
        self.bottom = settings.plain_mlp("bottom", layout.dense_columns, settings.bottom_units)
        self.embed = FieldDense(self.bottom.outputs, settings.embedding_dim, 0.1, "bottom.output")
        others = tuple(combinations(("", *embedded), 2)) if dots else layout.columns("vectors")
        columns = ("",) * settings.embedding_dim + others
        self.cross = None if dots else settings.cross_network(columns)
        self.top = settings.mlp("top", columns)
        self.last = self.logits_layer(self.top.outputs)

    def call(self, features: Features) -> tf.Tensor:
        numbers = tf.nn.relu(self.embed([self.bottom([features.dense])]))
        if self.cross:
            pieces = [self.cross(tf.concat([numbers, features.concatenated()], 1))]
        else:
            pieces = [numbers, dot_products(tf.concat([numbers[:, None], features.stacked()], 1))]
        return self.last([self.top(pieces)])
