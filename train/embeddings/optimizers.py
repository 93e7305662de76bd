"""Update rules, as pure functions of rows. The same rule serves a dense weight and the gathered rows of a table.

A table row that is not in the batch is left alone. With table L2 the dense form would have gone on shrinking it, so
`catch_up` works out, in closed form, where those steps would have taken it.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import tensorflow as tf

Slots = dict[str, tf.Tensor]


class Gap(NamedTuple):
    """The steps that each row has missed. All [U, 1]."""

    start: tf.Tensor  # steps made when the row was last written
    steps: tf.Tensor
    rates: tf.Tensor  # the sum of their rates


class Rule(ABC):
    @abstractmethod
    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Give the shapes of the state that weights of this shape need, by name. It starts at zero."""

    @abstractmethod
    def step(self, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        """What to subtract from the weights at step `count` (from 1), and the new state."""

    @abstractmethod
    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """Weights and state after steps whose only gradient was `l2` × weights."""

    def apply(self, weights: tf.Variable, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        """Do a `step` in place, on a whole variable and the variables of its state."""
        change, state = self.step(gradient, {name: slot.value() for name, slot in slots.items()}, rate, count)
        weights.assign_sub(change, read_value=False)
        for name, value in state.items():
            slots[name].assign(value, read_value=False)


def _mean_decay(exponent: tf.Tensor) -> tf.Tensor:
    """About the mean of exp(−2x) for x from 0 to `exponent`: what is left of a decaying weight's square."""
    return 1 / (1 + exponent * (1 + exponent / (1 + exponent)))


class Sgd(Rule):
    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {}

    def step(self, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        return rate * gradient, slots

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

    def step(self, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        squares = slots["squares"] + self._square(gradient)
        return gradient * (rate / (tf.sqrt(squares) + self.EPSILON)), {"squares": squares}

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

    def _scale(self, variance: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(variance * (1 / self._gained(self.BETA_2, count))) + self.EPSILON

    def slots(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"momentum": shape, "variance": shape}

    def step(self, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        momentum = self.BETA_1 * slots["momentum"] + (1 - self.BETA_1) * gradient
        variance = self.BETA_2 * slots["variance"] + (1 - self.BETA_2) * tf.square(gradient)
        change = rate / self._gained(self.BETA_1, count) * momentum / self._scale(variance, count)
        return change, {"momentum": momentum, "variance": variance}

    def apply(self, weights: tf.Variable, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        """Do a step in place with TensorFlow's fused kernel, which leaves epsilon's bias correction to us."""
        root = tf.sqrt(self._gained(self.BETA_2, count))
        tf.raw_ops.ResourceApplyAdam(
            var=weights.handle,
            m=slots["momentum"].handle,
            v=slots["variance"].handle,
            beta1_power=0.0,
            beta2_power=0.0,
            lr=rate * root / self._gained(self.BETA_1, count),
            beta1=self.BETA_1,
            beta2=self.BETA_2,
            epsilon=self.EPSILON * root,
            grad=gradient,
        )

    def catch_up(self, weights: tf.Tensor, slots: Slots, l2: float, gap: Gap) -> tuple[tf.Tensor, Slots]:
        """Approximate the missed steps: momentum runs out, and L2 then shrinks the row at its mid-gap variance."""
        momentum, variance = slots["momentum"], slots["variance"]
        pull = tf.square(l2 * weights)

        def scale_after(steps: tf.Tensor) -> tf.Tensor:
            return self._scale(variance + self._gained(self.BETA_2, steps) * (pull - variance), gap.start + steps)

        spent = self._gained(self.BETA_1, gap.steps)
        early = tf.minimum((gap.steps + 1) / 2, 1 / (1 - self.BETA_1))  # when momentum does its work
        reach = gap.rates / tf.maximum(gap.steps, 1) * spent * self.BETA_1 / (1 - self.BETA_1)
        surplus = momentum - l2 * weights * self._gained(self.BETA_1, gap.start)
        coasted = weights - reach / self._gained(self.BETA_1, gap.start + early) * surplus / scale_after(early)
        exponent = l2 * gap.rates / scale_after((gap.steps + 1) / 2)
        weights = coasted * tf.exp(-exponent)
        return weights, {
            "momentum": momentum + spent * (l2 * weights - momentum),
            "variance": variance
            + self._gained(self.BETA_2, gap.steps) * (tf.square(l2 * coasted) * _mean_decay(exponent) - variance),
        }


RULES: dict[str, Rule] = {
    "adam": Adam(),
    "adagrad": Adagrad(rowwise=False),
    "rowwise-adagrad": Adagrad(rowwise=True),
    "sgd": Sgd(),
}
