"""An exponential moving average (EMA) of the weights, which is scored in their place: the setting `average_steps`.

It is stored as one more optimiser slot, `lag` = average − weights. That starts at zero and depends only on the updates,
so a table row outside the batch needs no work: `catch_up` brings it up to date when it is next read.
"""

from collections.abc import Mapping

import tensorflow as tf

from ctrmill.train.embeddings.optimizers import RULES, Gap, Rule, Slots
from ctrmill.train.settings import Settings

LAG = "lag"


def averaged(arrays: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Give the weights to score with: `arrays["weights"]`, plus the slot `lag` if an average is kept."""
    return arrays["weights"] + arrays[LAG] if LAG in arrays else arrays["weights"]


class Averaged(Rule):
    """Wraps an update rule, and also keeps the weights' average over about the last `steps` steps."""

    def __init__(self, rule: Rule, steps: int) -> None:
        self._rule, self._steps = rule, steps

    def _share(self, count: tf.Tensor) -> tf.Tensor:
        """Give 1 − decay at step `count`. Until 5 × `steps` it is larger, so that the initial weights fade early."""
        return 1 / tf.minimum(1.01 + count / 5, self._steps + 0.01)

    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return self._rule.slots(shape) | {LAG: shape}

    def step(self, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        change, state = self._rule.step(gradient, slots, rate, count)
        return change, state | {LAG: (1 - self._share(count)) * (slots[LAG] + change)}

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """Apply the steps that rows have missed, and update `lag` as if they had moved linearly over those."""
        moved, state = self._rule.catch_up(weights, slots, l2, gap)
        share = self._share(gap.start + (gap.steps + 1) / 2)
        lost = -tf.math.expm1(gap.steps * tf.math.log1p(-share))
        behind = (weights - moved) * (lost * (1 - share) / share / tf.maximum(gap.steps, 1))
        return moved, state | {LAG: (1 - lost) * slots[LAG] + behind}


def dense_rule(settings: Settings) -> Rule:
    """The update rule of the weights outside the tables."""
    rule = RULES[settings.optimizer]
    return Averaged(rule, settings.average_steps) if settings.average_steps else rule


def table_rule(settings: Settings) -> Rule:
    """The update rule of the embedding tables' rows."""
    rule = RULES[settings.table_optimizer or settings.optimizer]
    return Averaged(rule, settings.average_steps) if settings.average_steps else rule
