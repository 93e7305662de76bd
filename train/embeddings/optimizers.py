"""Update rules, as pure functions of rows. The same rule serves a dense weight and the gathered rows of a table.

A table row that is not in the batch is left alone. With table L2 the dense form would have gone on shrinking it, so
`catch_up` works out, in closed form, where those steps would have taken it.

The setting `average_steps` keeps a moving average of the weights, which is scored in their place. It is one more slot,
`lag` = average − weights. That starts at zero and depends only on the updates, so `catch_up` can find it too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import tensorflow as tf

from ctrmill.train.settings import Settings

LAG = "lag"

Slots = dict[str, tf.Tensor]
Update = Callable[[tf.Tensor, Slots], tuple[tf.Tensor, Slots]]  # from a gradient: what to subtract, and the new state
Weights = Iterable[tuple[tf.Variable, tf.Tensor, Slots]]  # each with its gradient, and the variables of its state


class Gap(NamedTuple):
    """The steps that each row has missed. All [U, 1]."""

    start: tf.Tensor  # steps made when the row was last written
    steps: tf.Tensor
    rates: tf.Tensor  # the sum of their rates


class Rule(ABC):
    """An optimiser. It holds no state: callers keep the `slots` beside the weights, and pass both."""

    @abstractmethod
    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Give the shapes of the state that weights of this shape need, by name. It starts at zero."""

    @abstractmethod
    def step(self, rate: tf.Tensor, count: tf.Tensor) -> Update:
        """Give the update of step `count` (from 1). What all weights share is worked out once, here."""

    @abstractmethod
    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """Weights and state after steps whose only gradient was `l2` × weights."""

    def apply(self, weights: Weights, rate: tf.Tensor, count: tf.Tensor) -> None:
        """Do a `step` in place, on whole variables."""
        update = self.step(rate, count)
        for weight, gradient, slots in weights:
            change, state = update(gradient, {name: slot.value() for name, slot in slots.items()})
            weight.assign_sub(change, read_value=False)
            for name, value in state.items():
                slots[name].assign(value, read_value=False)


def _mean_decay(exponent: tf.Tensor) -> tf.Tensor:
    """About the mean of exp(−2x) for x from 0 to `exponent`: what is left of a decaying weight's square."""
    return 1 / (1 + exponent * (1 + exponent / (1 + exponent)))


class Sgd(Rule):
    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {}

    def step(self, rate: tf.Tensor, count: tf.Tensor) -> Update:
        return lambda gradient, slots: (rate * gradient, slots)

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        shrink = tf.minimum(l2 * gap.rates / tf.maximum(gap.steps, 1), 0.999)
        return weights * tf.exp(gap.steps * tf.math.log1p(-shrink)), slots


class Adagrad(Rule):
    EPSILON = 1e-10

    def __init__(self, rowwise: bool) -> None:
        self._rowwise = rowwise  # one sum for a whole row, of the mean square: a sixteenth of the memory at width 16

    def _square(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(gradient), -1, keepdims=True) if self._rowwise else tf.square(gradient)

    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"squares": (*shape[:-1], 1) if self._rowwise else shape}

    def step(self, rate: tf.Tensor, count: tf.Tensor) -> Update:
        def update(gradient: tf.Tensor, slots: Slots) -> tuple[tf.Tensor, Slots]:
            squares = slots["squares"] + self._square(gradient)
            return gradient * (rate / (tf.sqrt(squares) + self.EPSILON)), {"squares": squares}

        return update

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        added = gap.steps * self._square(l2 * weights)
        # The mean of 1 / sqrt(x), for x from a to b, is 2 / (sqrt(a) + sqrt(b)).
        exponent = 2 * l2 * gap.rates / (tf.sqrt(slots["squares"]) + tf.sqrt(slots["squares"] + added) + self.EPSILON)
        return weights * tf.exp(-exponent), {"squares": slots["squares"] + added * _mean_decay(exponent)}


class Adam(Rule):
    BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8

    @staticmethod
    def _gained(beta: float, steps: tf.Tensor) -> tf.Tensor:
        """1 − beta ** steps: the weight that `steps` new gradients have in a moving average."""
        return -tf.math.expm1(steps * math.log(beta))

    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"momentum": shape, "variance": shape}

    def step(self, rate: tf.Tensor, count: tf.Tensor) -> Update:
        numbers = self.BETA_1, 1 - self.BETA_1, self.BETA_2, 1 - self.BETA_2, self.EPSILON
        old_1, new_1, old_2, new_2, epsilon = map(tf.constant, numbers)
        size, unbiased = rate / self._gained(self.BETA_1, count), 1 / self._gained(self.BETA_2, count)

        def update(gradient: tf.Tensor, slots: Slots) -> tuple[tf.Tensor, Slots]:
            momentum = old_1 * slots["momentum"] + new_1 * gradient
            variance = old_2 * slots["variance"] + new_2 * tf.square(gradient)
            change = size * momentum / (tf.sqrt(variance * unbiased) + epsilon)
            return change, {"momentum": momentum, "variance": variance}

        return update

    def apply(self, weights: Weights, rate: tf.Tensor, count: tf.Tensor) -> None:
        """Do a step in place with TensorFlow's fused kernel, which leaves epsilon's bias correction to us."""
        root = tf.sqrt(self._gained(self.BETA_2, count))
        shared = {"lr": rate * root / self._gained(self.BETA_1, count), "epsilon": self.EPSILON * root}
        shared |= {"beta1": tf.constant(self.BETA_1), "beta2": tf.constant(self.BETA_2)}
        shared |= dict.fromkeys(("beta1_power", "beta2_power"), tf.constant(0.0))
        for weight, gradient, slots in weights:
            momentum, variance = slots["momentum"].handle, slots["variance"].handle
            tf.raw_ops.ResourceApplyAdam(var=weight.handle, m=momentum, v=variance, grad=gradient, **shared)

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """Approximate the missed steps: momentum runs out, and L2 then shrinks the row at its mid-gap variance."""
        momentum, variance = slots["momentum"], slots["variance"]
        pulled = l2 * weights
        surprise = tf.square(pulled) - variance

        def scale_after(steps: tf.Tensor) -> tf.Tensor:
            then = variance + self._gained(self.BETA_2, steps) * surprise
            return tf.sqrt(then * (1 / self._gained(self.BETA_2, gap.start + steps))) + self.EPSILON

        spent, middle = self._gained(self.BETA_1, gap.steps), (gap.steps + 1) / 2
        early = tf.minimum(middle, 1 / (1 - self.BETA_1))  # when momentum does its work
        reach = gap.rates / tf.maximum(gap.steps, 1) * spent * self.BETA_1 / (1 - self.BETA_1)
        surplus = momentum - pulled * self._gained(self.BETA_1, gap.start)
        coasted = weights - reach / self._gained(self.BETA_1, gap.start + early) * surplus / scale_after(early)
        exponent = l2 * gap.rates / scale_after(middle)
        weights = coasted * tf.exp(-exponent)
        return weights, {
            "momentum": momentum + spent * (l2 * weights - momentum),
            "variance": variance
            + self._gained(self.BETA_2, gap.steps) * (tf.square(l2 * coasted) * _mean_decay(exponent) - variance),
        }


class Averaged(Rule):
    """Wraps an update rule, and also keeps the weights' average over about the last `steps` steps."""

    def __init__(self, rule: Rule, steps: int) -> None:
        self._rule, self._steps = rule, steps

    def _share(self, count: tf.Tensor) -> tf.Tensor:
        """Give 1 − decay at step `count`. Until 5 × `steps` it is larger, so that the initial weights fade early."""
        return 1 / tf.minimum(1.01 + count / 5, self._steps + 0.01)

    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return self._rule.slots(shape) | {LAG: shape}

    def step(self, rate: tf.Tensor, count: tf.Tensor) -> Update:
        inner, decay = self._rule.step(rate, count), 1 - self._share(count)

        def update(gradient: tf.Tensor, slots: Slots) -> tuple[tf.Tensor, Slots]:
            change, state = inner(gradient, slots)
            return change, state | {LAG: decay * (slots[LAG] + change)}

        return update

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """Apply the steps that rows have missed, and update `lag` as if they had moved linearly over those."""
        moved, state = self._rule.catch_up(weights, slots, l2, gap)
        share = self._share(gap.start + (gap.steps + 1) / 2)
        lost = -tf.math.expm1(gap.steps * tf.math.log1p(-share))
        behind = (weights - moved) * (lost * (1 - share) / share / tf.maximum(gap.steps, 1))
        return moved, state | {LAG: (1 - lost) * slots[LAG] + behind}


RULES: dict[str, Rule] = {
    "adam": Adam(),
    "adagrad": Adagrad(rowwise=False),
    "rowwise-adagrad": Adagrad(rowwise=True),
    "sgd": Sgd(),
}


def rule_of(settings: Settings, *, tables: bool) -> Rule:
    """Give the update rule of the embedding tables' rows, or of the other weights."""
    rule = RULES[settings.table_optimizer if tables and settings.table_optimizer else settings.optimizer]
    return Averaged(rule, settings.average_steps) if settings.average_steps else rule


def averaged(arrays: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Give the weights to score with: `arrays["weights"]`, plus the slot `lag` if an average is kept."""
    return arrays["weights"] + arrays[LAG] if LAG in arrays else arrays["weights"]
