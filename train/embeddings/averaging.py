"""A moving average of the weights over the steps, which scores better than the weights of any one step.

It is kept as one more slot of the optimiser: `lag`, the average minus the weights. That starts at zero, and follows
from the steps alone, so a table's row needs no work until it is next read.
"""

from collections.abc import Mapping

import tensorflow as tf

from ctrmill.train.embeddings.optimizers import RULES, Gap, Rule, Slots
from ctrmill.train.settings import Settings

LAG = "lag"


def averaged(arrays: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The weights to score with, from `weights` and their optimiser's slots."""
    return arrays["weights"] + arrays[LAG] if LAG in arrays else arrays["weights"]


class Averaged(Rule):
    """Another rule, with an average over about the last `steps` steps."""

    def __init__(self, rule: Rule, steps: int) -> None:
        self._rule, self._steps = rule, steps

    def _share(self, count: tf.Tensor) -> tf.Tensor:
        """What step `count` adds to the average. Early on, that spans a fifth of the steps, and so leaves the start."""
        return 1 / tf.minimum(1.01 + count / 5, self._steps + 0.01)

    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return self._rule.slots(shape) | {LAG: shape}

    def step(self, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        change, state = self._rule.step(gradient, slots, rate, count)
        return change, state | {LAG: (1 - self._share(count)) * (slots[LAG] + change)}

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """The row is taken to have moved at an even pace through the gap."""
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
    rule = RULES[settings.table_optimizer or settings.optimizer]
    return Averaged(rule, settings.average_steps) if settings.average_steps else rule
