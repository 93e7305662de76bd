"""Layers that several models use. Each makes its weights on its model, under a name of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

from ctrmill.train.models.base import Mode, Model, Owners
from ctrmill.train.models.click import ClickSettings

MAX_UNITS = 16_384

Fold = Callable[[tf.Tensor], tf.Tensor]  # turns a kernel into the one that gives the same product from narrower inputs


@dataclass(frozen=True, kw_only=True)
class VectorSettings(ClickSettings):
    width: int = 16
    spread: float = 0.01  # vectors start uniform within ± this

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.width <= 1024, "width", "from 1 to 1024")
        self.require_positive("spread")


@dataclass(frozen=True, kw_only=True)
class DeepSettings(VectorSettings):
    hidden: tuple[int, ...] = (400, 400, 400)
    dropout: float | tuple[float, ...] = 0.0  # after each hidden layer: one rate for all, or one each
    batch_norm: bool = False
    precision: Literal["float32", "bfloat16"] = "float32"  # of the hidden layers' products; weights stay float32

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes_fit = 1 <= len(self.hidden) <= 64 and all(1 <= units <= MAX_UNITS for units in self.hidden)
        self.require(sizes_fit, "hidden", f"1 to 64 sizes, each from 1 to {MAX_UNITS}")
        self.require(len(self.dropouts) == len(self.hidden), "dropout", "one rate, or one for each hidden layer")
        self.require(all(0 <= rate < 1 for rate in self.dropouts), "dropout", "at least 0 and below 1")

    @property
    def dropouts(self) -> tuple[float, ...]:
        return self.dropout if isinstance(self.dropout, tuple) else (self.dropout,) * len(self.hidden)


def second_order(numbers: tf.Tensor, numeric: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    """Σ over pairs of fields i < j of vᵢ ⊙ vⱼ, as ½((Σv)² − Σv²): [B, K]. Rendle, Factorization Machines, 2010.

    A numeric field's v is its number ([B, D]) times its row of `numeric` ([D, K]). The others' are side by side in
    `vectors`. The sums are matrix products, whose gradients cost far less than those of a reduction.
    """
    width = numeric.shape[1]
    adder = np.tile(np.eye(width, dtype=np.float32), (vectors.shape[1] // width, 1))
    sums = numbers @ numeric + vectors @ adder
    return 0.5 * (tf.square(sums) - tf.square(numbers) @ tf.square(numeric) - tf.square(vectors) @ adder)


class Linear:
    """x W + b, in the type of x."""

    def __init__(self, model: Model, name: str, inputs: Owners, units: int | Owners, bias: float | None = 0.0) -> None:
        self._kernel = model.parameter(f"{name}.kernel", (inputs, units))
        self._bias = None if bias is None else model.parameter(f"{name}.bias", (units,), bias)

    def __call__(self, *pieces: tf.Tensor, fold: Fold | None = None) -> tf.Tensor:
        """x is `pieces` side by side. Cutting the kernel costs less than joining them, and cutting their gradient."""
        dtype = pieces[0].dtype
        kernel = tf.cast(fold(self._kernel.value) if fold else self._kernel.value, dtype)
        kernels = tf.split(kernel, [piece.shape[1] for piece in pieces]) if pieces[1:] else [kernel]
        product = tf.add_n(list(map(tf.matmul, pieces, kernels)))
        return product if self._bias is None else tf.nn.bias_add(product, tf.cast(self._bias.value, dtype))


class BatchNorm:
    """Normalises over the whole batch, without its padding, so the result does not depend on the towers."""

    MOMENTUM, EPSILON = 0.9, 1e-5

    def __init__(self, model: Model, name: str, units: int) -> None:
        self._scale = model.parameter(f"{name}.scale", (units,), 1.0)
        self._shift = model.parameter(f"{name}.shift", (units,), 0.0)
        self._mean = model.parameter(f"{name}.mean", (units,), 0.0, trainable=False)
        self._variance = model.parameter(f"{name}.variance", (units,), 1.0, trainable=False)

    def __call__(self, values: tf.Tensor, mode: Mode) -> tf.Tensor:
        exact = tf.cast(values, tf.float32)
        if self._scale.name in mode.trained:  # a frozen layer keeps its statistics too
            present = tf.reshape(mode.present, [1, -1])
            rows, sums = mode.total([tf.reduce_sum(present), tf.matmul(present, exact)[0]])
            centred = exact - sums / rows
            variance = mode.total([tf.matmul(present, tf.square(centred))[0]])[0] / rows
            for average, seen in ((self._mean.value, sums / rows), (self._variance.value, variance)):
                average.assign_add((1 - self.MOMENTUM) * (seen - average), read_value=False)
        else:
            centred, variance = exact - self._mean.value, self._variance.value
        scale = self._scale.value * tf.math.rsqrt(variance + self.EPSILON)
        return tf.cast(centred * scale + self._shift.value, values.dtype)


class Hidden:
    """The hidden layers: linear, batch normalisation if asked for, ReLU, dropout."""

    def __init__(self, model: Model, name: str, inputs: Owners, settings: DeepSettings) -> None:
        self._name, self._settings = name, settings
        self._layers = []
        for index, units in enumerate(settings.hidden):
            norm = BatchNorm(model, f"{name}.{index}.norm", units) if settings.batch_norm else None
            self._layers.append((Linear(model, f"{name}.{index}", inputs, units, None if norm else 0.0), norm))
            inputs = ("",) * units
        self.outputs = inputs

    def __call__(self, pieces: Sequence[tf.Tensor], mode: Mode, fold: Fold | None = None) -> tf.Tensor:
        pieces = [tf.cast(piece, self._settings.precision) for piece in pieces]
        for index, ((linear, norm), rate) in enumerate(zip(self._layers, self._settings.dropouts, strict=True)):
            values = linear(*pieces, fold=None if index else fold)
            values = tf.nn.relu(norm(values, mode) if norm else values)
            pieces = [mode.dropout(mode.note(f"{self._name}.{index}.output", values), rate)]
        return tf.cast(pieces[0], tf.float32)
