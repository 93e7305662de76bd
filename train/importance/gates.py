"""The methods `dropout` and `cost`, which rank the fields of any click model by learning a gate on each.

A gate is z = sigmoid((logit θ + logit u) / 0.1), with u uniform for each row: mostly close to 0 or 1, and open with
probability θ. It scales how far its field departs from its mean. The loss gains λ × cost × z for each field, so a gate
stays open only if its field saves more loss than that.
Chang et al., Dropout Feature Ranking for Deep Learning Models, 2017.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data import parts
from ctrmill.train.embeddings.tables import Arrays, TableSpec, Tensors
from ctrmill.train.engine.loop import Loop
from ctrmill.train.engine.network import Network
from ctrmill.train.importance.ranked_model import BATCH_ROWS, RankedModel
from ctrmill.train.layers import context
from ctrmill.train.models import registry
from ctrmill.train.models.base import BaseModel
from ctrmill.train.report.findings import Method
from ctrmill.train.settings import Settings
from ctrmill.train.tasks.auc import sigmoid
from ctrmill.train.tasks.figures import Floats

TEMPERATURE = 0.1
REACH = 6.0  # how far a gate's logit goes if it is pushed one way at every step
FIRST_PENALTY = 0.002  # times the label's entropy: about 0.001 at Criteo's click rate
PENALTY_FACTOR, TRIES = 3.0, 5
GATES, PENALTIES = "rank/gates", "rank/penalties"  # names that no model's weight can have


class Gated(BaseModel):
    """Wraps a model with a gate on each field. Its outputs are the gates, [B, F], and then that model's logits."""

    def __init__(self, inner: BaseModel, speed: float, joint: bool) -> None:
        """Add the gates. A gate's logit is `speed` times its weight, which gives it a learning rate of its own."""
        super().__init__(inner.settings, inner.fields)
        self.inner, self.speed, self.joint = inner, speed, joint
        self.gates = self.add_weight((len(self.fields.names),), "zeros", name="gates")
        self.penalties = self.add_weight((len(self.fields.names),), "zeros", trainable=False, name="penalties")

    @property
    def table_specs(self) -> Sequence[TableSpec]:
        return self.inner.table_specs

    @property
    def named_weights(self) -> dict[str, Any]:
        return self.inner.named_weights | {GATES: self.gates, PENALTIES: self.penalties}

    @property
    def sums_over_batch(self) -> bool:
        return True

    def arrays(self, batch: Batch) -> Arrays:
        return self.inner.arrays(batch)

    def forward(self, inputs: Tensors) -> tf.Tensor:
        this = context.current()
        bits = tf.bitwise.right_shift(this.random_bits([len(self.fields.names)]), 9)
        drawn = (tf.cast(bits, tf.float32) + 0.5) / 2**23
        gates = tf.sigmoid((self.speed * self.gates.value + tf.math.log(drawn / (1 - drawn))) / TEMPERATURE)
        with context.using(replace(this, training=self.joint)):
            return tf.concat([gates, self.inner.forward(inputs | {"gates": gates})], 1)

    def row_losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        gates, logits = tf.split(logits, [len(self.fields.names), -1], 1)
        return self.inner.row_losses(inputs, logits) + tf.reduce_sum(gates * self.penalties.value, 1)


def _settings(ranked: RankedModel, joint: bool) -> Settings:
    """Adapt the run's settings for gates: Adam on the dense weights, a constant rate, and no early end."""
    own, plateau = ranked.stored.settings, ranked.run.best.state.plateau
    return replace(
        own,
        seed=ranked.options.seed,
        trainable=None if joint else f"^{GATES}$",
        batch_size=own.batch_size if joint else BATCH_ROWS,
        optimizer="adam",
        table_optimizer=own.table_optimizer or own.optimizer,
        learning_rate=plateau * (own.learning_rate if own.optimizer == "adam" else Settings.learning_rate),
        table_learning_rate=plateau * (own.table_learning_rate or own.learning_rate),
        shuffle=True,
        warmup_steps=0,
        decay="none",
        epochs=None,
        patience=None,
        average_steps=None,
        clip_norm=own.clip_norm if joint else None,
    )


def _network(ranked: RankedModel, joint: bool) -> Network:
    """Load a copy of the run's model, with gates."""
    settings = _settings(ranked, joint)
    fields = ranked.fields_on("train" if joint else ranked.split)
    speed = REACH / ranked.options.steps / settings.learning_rate
    network = Network(
        lambda: Gated(registry.build(settings, fields), speed, joint), ranked.towers, shard=ranked.run.best.sharded
    )
    ranked.stored.restore_weights(network, ranked.model.named_weights)
    return network


def _learn(network: Network, rows: Sequence[parts.PartReader], penalty: float, costs: Floats, steps: int) -> Floats:
    """Train the gates from one half, and give each one's θ."""
    for part in ("weights", *network.rule.slots((1,))):
        network.assign(f"{GATES}.{part}", np.zeros(len(costs), np.float32))
    network.assign(f"{PENALTIES}.weights", (penalty * costs).astype(np.float32))
    network.now = np.zeros(2)
    Loop(network, rows, max_steps=steps, title=f"Learning gates at λ = {penalty:g}").run()
    return sigmoid(network.model.speed * network.model.gates.numpy())


def _separate(ranked: RankedModel, costs: Floats) -> tuple[float, Floats]:
    """Search for the λ that spreads the θs widest, and give both. It stops once it passes half of the gates open."""
    network, tried = _network(ranked, joint=False), dict[float, Floats]()
    penalty, sides = FIRST_PENALTY * ranked.model.task_kinds[0].entropy, set[bool]()
    while len(tried) < TRIES and len(sides) < 2:
        penalty = float(f"{penalty:.1g}")  # so that it can be typed back as --penalty
        tried[penalty] = _learn(network, parts.in_memory(ranked.rows), penalty, costs, ranked.options.steps)
        sides.add(too_open := bool(tried[penalty].mean() > 0.5))
        penalty *= PENALTY_FACTOR if too_open else 1 / PENALTY_FACTOR
    return max(tried.items(), key=lambda found: found[1].var())


def _keep_probabilities(ranked: RankedModel, costs: Floats, meaning: str) -> Method:
    """Learn each gate's θ. `costs` has a factor of λ for each field."""
    options = ranked.options
    penalty, keep = (options.penalty, None) if options.penalty else _separate(ranked, costs)
    if keep is None or options.joint:
        # Weights that learn would learn held-out rows by heart too, and there are more training rows.
        rows = parts.of_split(ranked.versions, "train") if options.joint else parts.in_memory(ranked.rows)
        keep = _learn(_network(ranked, options.joint), rows, penalty, costs, options.steps)
    return Method(meaning=meaning, scores=dict(zip(ranked.fields, keep.tolist(), strict=True)), penalty=penalty)


def by_dropout(ranked: RankedModel) -> Method:
    """Rank by gates that all pay the same price for staying open."""
    return _keep_probabilities(ranked, np.ones(len(ranked.fields)), "The learned probability of keeping the field.")


def by_cost(ranked: RankedModel) -> Method:
    """Rank by gates that each pay by their field's cost, which is the user's figure + 0.01 × dim + 1e-7 × ids.

    Ma et al., Towards a Better Tradeoff between Effectiveness and Efficiency in Pre-Ranking, 2021.
    """
    model, ids = ranked.model, {summary.name: summary.ids for summary in ranked.run.encoding.manifest.fields}

    def cost(name: str) -> float:
        dim = sum(spec.dim for spec in model.table_specs if name in spec.fields) or model.fields.vectors.get(name, 1)
        return ranked.options.costs.get(name, 0.0) + 0.01 * dim + 1e-7 * ids[name]

    costs = np.array([cost(name) for name in ranked.fields])
    meaning = "The learned probability of keeping the field, given its cost."
    return _keep_probabilities(ranked, costs / np.median(costs), meaning)
