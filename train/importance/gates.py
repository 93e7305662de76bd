"""A learned gate on each field of any click model.

A gate is z = sigmoid((logit θ + logit u) / 0.1), with u uniform for each row: mostly close to 0 or 1, and open with
probability θ. It scales how far its field departs from its mean. The loss gains λ × cost × z for each field, so a gate
stays open only if its field saves more loss than that.
Chang et al., Dropout Feature Ranking for Deep Learning Models, 2017.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from ctrmill.formats.core.batch import Batch
from ctrmill.train import models
from ctrmill.train.data import feed
from ctrmill.train.embeddings.tables import Arrays
from ctrmill.train.engine.loop import Loop
from ctrmill.train.engine.network import Network
from ctrmill.train.importance.subject import BATCH_ROWS, Subject, source
from ctrmill.train.models.base import Mode, Model, Tensors
from ctrmill.train.report.findings import Method
from ctrmill.train.settings import Settings
from ctrmill.train.tasks.metrics import Floats, sigmoid

TEMPERATURE = 0.1
REACH = 6.0  # how far a gate's logit goes if it is pushed one way at every step
FIRST_PENALTY = 0.002  # times the label's entropy: about 0.001 at Criteo's click rate
PENALTY_FACTOR, TRIES = 3.0, 5


class Gated(Model):
    """Its outputs are the gates, [B, F], and then the logits of the model inside."""

    def __init__(self, inner: Model, speed: float, joint: bool) -> None:
        """A gate's logit is `speed` times its weight, which gives gates a rate of their own under Adam."""
        super().__init__(inner.settings, inner.shape)
        self.inner, self.speed, self.joint = inner, speed, joint
        self.tables, self.owners = inner.tables, dict(inner.owners)
        self.gates = self.parameter("gates", (self.shape.fields,), 0.0)
        self.penalties = self.parameter("penalties", (self.shape.fields,), 0.0, trainable=False)

    def arrays(self, batch: Batch) -> Arrays:
        return self.inner.arrays(batch)

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        drawn = tf.maximum(mode.uniform([tf.shape(inputs["weight"])[0], len(self.shape.fields)]), 1e-7)
        gates = tf.sigmoid((self.speed * self.gates.value + tf.math.log(drawn / (1 - drawn))) / TEMPERATURE)
        logits = self.inner(inputs | {"gates": gates}, mode=mode if self.joint else Mode())
        return tf.concat([gates, logits], 1)

    def losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        gates, logits = tf.split(logits, [len(self.shape.fields), -1], 1)
        return self.inner.losses(inputs, logits) + tf.reduce_sum(gates * self.penalties.value, 1)


def _settings(subject: Subject, joint: bool) -> Settings:
    """The run's own, with Adam on the dense weights, a constant rate, and no end but the count of steps."""
    own, plateau = subject.stored.settings, subject.run.best.state.plateau
    return replace(
        own,
        seed=subject.choices.seed,
        trainable=None if joint else "^gates$",
        batch_size=own.batch_size if joint else BATCH_ROWS,
        optimizer="adam",
        table_optimizer=own.table_optimizer or own.optimizer,
        rate=plateau * (own.rate if own.optimizer == "adam" else Settings.rate),
        table_rate=plateau * (own.table_rate or own.rate),
        shuffle=True,
        warmup_steps=0,
        decay="none",
        epochs=None,
        patience=None,
        clip_norm=own.clip_norm if joint else None,
    )


def _network(subject: Subject, joint: bool) -> Network:
    """A copy of the run's model, with gates."""
    settings = _settings(subject, joint)
    shape = subject.shape("train" if joint else subject.split)
    speed = REACH / subject.choices.steps / settings.rate
    network = Network(lambda: Gated(models.build(settings, shape), speed, joint), subject.towers, shard=subject.shard)
    for name in subject.model.parameters:
        network.assign(f"{name}.weights", subject.stored.array(f"{name}.weights"))
    for name, table in network.tables.items():
        table.fill(partial(subject.stored.current, name))
    return network


def _learn(network: Network, parts: Sequence[feed.Source], penalty: float, costs: Floats, steps: int) -> Floats:
    """Each gate's θ, learned from a start at one half."""
    for part in ("weights", *network.rule.slots((1,))):
        network.assign(f"gates.{part}", np.zeros(len(costs), np.float32))
    network.assign("penalties.weights", (penalty * costs).astype(np.float32))
    network.now = np.zeros(2)
    Loop(network, parts, max_steps=steps, title=f"Learning gates at λ = {penalty:g}").run()
    return sigmoid(network.model.speed * network.model.gates.numpy())


def _separate(subject: Subject, costs: Floats) -> tuple[float, Floats]:
    """The λ that spreads the θs widest, and those θs. It steps toward half of the gates open, until it passes that."""
    network, tried = _network(subject, joint=False), dict[float, Floats]()
    rate = float(sigmoid(subject.model.prior))
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    penalty, sides = FIRST_PENALTY * entropy, set[bool]()
    while len(tried) < TRIES and len(sides) < 2:
        penalty = float(f"{penalty:.1g}")  # so that it can be typed back as --penalty
        tried[penalty] = _learn(network, source(subject.rows), penalty, costs, subject.choices.steps)
        sides.add(too_open := bool(tried[penalty].mean() > 0.5))
        penalty *= PENALTY_FACTOR if too_open else 1 / PENALTY_FACTOR
    return max(tried.items(), key=lambda found: found[1].var())


def keep_probabilities(subject: Subject, costs: Floats, meaning: str) -> Method:
    """`costs` multiply λ, one for each field."""
    choices = subject.choices
    penalty, keep = (choices.penalty, None) if choices.penalty else _separate(subject, costs)
    if keep is None or choices.joint:
        # Weights that learn would learn held-out rows by heart too, and there are more training rows.
        parts = feed.sources(subject.versions, "train") if choices.joint else source(subject.rows)
        keep = _learn(_network(subject, choices.joint), parts, penalty, costs, choices.steps)
    return Method(meaning=meaning, scores=dict(zip(subject.fields, keep.tolist(), strict=True)), penalty=penalty)
