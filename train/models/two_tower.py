"""Two towers: the user's vector is an MLP over the user's fields and a few means of the history's items.

The means differ in how much they favour recent items, which is learned.
Covington et al., Deep Neural Networks for YouTube Recommendations, 2016; Yi et al., Sampling-Bias-Corrected Neural
Modeling, 2019.
"""

import keras
import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers import context
from ctrmill.train.layers.transformer import by_distance, dense, each_place, norm, recency, within_history
from ctrmill.train.models.next_item import NextItemModel, NextItemSettings

POWERS = [3.0, 1.0, 0.0]  # a mean starts with weights of (1 + distance) ** -power


class TwoTower(NextItemModel):
    SETTINGS = NextItemSettings

    def __init__(self, settings: NextItemSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        dim = settings.embedding_dim
        self.recency, self.dropout = recency(self, POWERS), keras.layers.Dropout(settings.dropout)
        self.item_norm, self.last_norm = norm(dim, "item_norm"), norm(dim, "last_norm")
        self.hidden, self.last = dense((len(POWERS) + 1) * dim, 2 * dim, "hidden"), dense(2 * dim, dim, "last")

    def combine(self, items: tf.Tensor, owners: tf.Tensor, user: tf.Tensor) -> tf.Tensor:
        training = context.current().training
        user += tf.zeros_like(items)  # in scoring, it has one place
        weights = within_history(by_distance(self.recency.value, tf.shape(owners)[1]), owners)
        means = tf.unstack(weights @ self.dropout(self.item_norm(items), training=training)[:, None], len(POWERS), 1)
        hidden = tf.nn.relu(each_place(self.hidden, tf.concat([*means, user], 2)))
        return self.last_norm(means[1] + user + self.dropout(each_place(self.last, hidden), training=training))
