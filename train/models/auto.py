"""The default model, whose settings follow from the size and shape of its data.

    logit = head([MLP(e₁, …, eₙ, vectors), Σ over pairs of eᵢ ⊙ eⱼ])

Every field is an embedding e, numbers too, and each label or target has a head. It is a small DeepFM: what makes it
accurate is how it is trained, which `suggested` sets and docs/training.md explains.
"""

import math
from typing import Any

import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.features import Features, vector_columns
from ctrmill.train.layers.interaction import second_order
from ctrmill.train.models.multitask import MultiTaskModel, MultiTaskSettings

MEMORY_DAYS = 30  # older rows than so many times the new ones are taken to have drifted away


def _within(value: float, low: int, high: int) -> int:
    return max(low, min(round(value), high))


class Auto(MultiTaskModel):
    SETTINGS = MultiTaskSettings
    settings: MultiTaskSettings

    def __init__(self, settings: MultiTaskSettings, fields: Fields) -> None:
        super().__init__(settings, fields, settings.embedding_dim)
        self.add_table("vectors")
        plain = () if fields.knots else fields.numeric
        self.deep = settings.mlp("deep", plain + vector_columns(fields) + self.input_layout.columns("vectors"))

    @staticmethod
    def suggested(fields: Fields, rows: int, validated: bool, earlier: int = 0) -> dict[str, Any]:
        rows = max(rows, 1)
        epochs = _within(30 * (200_000 / rows) ** 0.6, 1, 30 if validated else 3)
        widest = 6 if fields.ids < 1_000_000 else 2
        # A warm start's weights hold the earlier rows too, which many epochs or a strong penalty would wipe out.
        share = max(rows / (rows + earlier), 1 / MEMORY_DAYS)
        epochs, batch = max(round(epochs * share**2), 1), _within(min(rows / 100, 2 * math.sqrt(rows)), 32, 8192)
        steps = epochs * rows / batch
        return {
            "batch_size": batch,
            "embedding_dim": 8 * _within(60 / max(len(fields.names), 1), 2, widest),
            "hidden_units": (256, 128) if rows < 10_000_000 else (512, 256),
            "table_l2": min(500 * share / rows, 0.02),
            "learning_rate": 0.0005 if earlier else 0.001,
            "epochs": epochs,
            "dropout": 0.2 if epochs > 1 else 0.0,  # a row that is seen once cannot be learned by heart
            "average_steps": _within(rows / batch / 3, 1, 200) if earlier else 200,
            "compile": True if rows >= 5000 and steps >= 500 else None,  # many short epochs repay that on a CPU too
            "tasks": fields.labels[:1] if fields.negative_rate < 1 else (),  # no other's scores could be corrected
        }

    def call(self, features: Features) -> tf.Tensor:
        embeddings = features.concatenated()
        deep = self.deep([features.vectors if self.fields.knots else features.dense, embeddings])
        pairs = second_order(embeddings[:, :0], tf.zeros([0, self.settings.embedding_dim]), embeddings)
        return self.apply_heads([tf.concat([deep, pairs], 1)] * len(self.tasks))
