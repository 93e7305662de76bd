"""Dense layers that know which field each input comes from, so that `rank` and `slim` can find its weights."""

import re
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import keras
import tensorflow as tf

from ctrmill.train.layers import context

Owner = str | tuple[str, ...]  # the field that an input comes from, or "" for none; or the fields that it multiplies
Owners = tuple[Owner, ...]  # for each index of an axis
Fold = Callable[[tf.Tensor], tf.Tensor]  # turns a kernel into the one that gives the same product from narrower inputs

_NORMS = {"batch": partial(keras.layers.BatchNormalization, momentum=0.9), "layer": keras.layers.LayerNormalization}


def repeated(fields: Owners, times: int) -> Owners:
    return tuple(name for name in fields for _ in range(times))


def fields_of(owner: Owner) -> tuple[str, ...]:
    return (owner,) if isinstance(owner, str) else owner


def layer_name(text: str) -> str:
    """Turn a field's or a task's name into a layer's name that TensorFlow accepts, and that stays distinct."""
    plain = re.sub(r"(?a)\W", "_", text)[:40]
    return plain if plain == text else f"{plain}_{zlib.crc32(text.encode()):08x}"


def _mark(weight: Any, axes: Sequence[int | Owners]) -> None:
    weight.field_axes = {index: tuple(axis) for index, axis in enumerate(axes) if not isinstance(axis, int)}


def field_axes(weight: Any) -> dict[int, Owners]:
    """The axes of a weight that run over fields, with the field of each index."""
    return getattr(weight, "field_axes", {})


def add_field_weight(layer: Any, name: str, axes: Sequence[int | Owners], initializer: Any) -> Any:
    """`add_weight`, where an axis that runs over fields is given as their names, one for each index."""
    shape = tuple(axis if isinstance(axis, int) else len(axis) for axis in axes)
    weight = layer.add_weight(shape=shape, initializer=initializer, name=name)
    _mark(weight, axes)
    return weight


class FieldDense(keras.layers.Dense):  # type: ignore[misc]
    """x W + b, computed in the type of x. The bias starts at `bias`; with None there is none."""

    def __init__(
        self, inputs: Owners, units: int | Owners, bias: float | list[float] | None = 0.0, name: str | None = None
    ) -> None:
        super().__init__(
            units if isinstance(units, int) else len(units),
            use_bias=bias is not None,
            bias_initializer=keras.initializers.Constant(bias or 0.0),
            name=name,
            autocast=False,
        )
        self.owners, self.input_spec = (inputs, units), None

    @property
    def size(self) -> int:
        return int(len(self.owners[0]) * self.units)

    def build(self, input_shape: object = None) -> None:
        super().build((None, len(self.owners[0])))
        self.input_spec = None
        _mark(self.kernel, self.owners)
        if self.use_bias:
            _mark(self.bias, self.owners[1:])

    def call(self, pieces: Sequence[tf.Tensor], fold: Fold | None = None) -> tf.Tensor:
        """Apply the layer to `pieces` as if side by side. It cuts the kernel, which costs less than joining them."""
        dtype = pieces[0].dtype
        kernel = tf.cast(fold(self.kernel.value) if fold else self.kernel.value, dtype)
        kernels = tf.split(kernel, [piece.shape[1] for piece in pieces]) if pieces[1:] else [kernel]
        # A product over no columns can abort the process, where TensorFlow fuses it with what follows.
        products = [piece @ own for piece, own in zip(pieces, kernels, strict=True) if piece.shape[1]]
        product = tf.add_n(products) if products else tf.zeros([tf.shape(pieces[0])[0], self.units], dtype)
        return tf.nn.bias_add(product, tf.cast(self.bias.value, dtype)) if self.use_bias else product


class Mlp(keras.layers.Layer):  # type: ignore[misc]
    """Hidden layers, each of them: dense, batch or layer normalisation if asked for, ReLU, dropout."""

    def __init__(
        self,
        inputs: Owners,
        units: Sequence[int],
        dropouts: Sequence[float],
        normalisation: Literal["batch", "layer"] | None,
        product_type: Callable[[], str],
        name: str,
    ) -> None:
        super().__init__(name=name, autocast=False)
        self.blocks, self.product_type = [], product_type
        for index, (size, rate) in enumerate(zip(units, dropouts, strict=True)):
            dense = FieldDense(inputs, size, None if normalisation == "batch" else 0.0, str(index))
            norm = _NORMS[normalisation](epsilon=1e-5, name=f"{index}.norm") if normalisation else None
            self.blocks.append((dense, norm, keras.layers.Dropout(rate, autocast=False)))
            inputs = ("",) * size
        self.outputs, self.built = inputs, True

    def call(self, pieces: Sequence[tf.Tensor], fold: Fold | None = None) -> tf.Tensor:
        """Apply the layers to `pieces` side by side: float32 [B, the last units]. With none, it only joins them."""
        if not self.blocks:
            return tf.concat(pieces, 1)
        pieces = [tf.cast(piece, self.product_type()) for piece in pieces]
        for index, (dense, norm, dropout) in enumerate(self.blocks):
            values = dense(pieces, fold=None if index else fold)
            values = tf.nn.relu(tf.cast(norm(values), values.dtype) if norm else values)
            pieces = [dropout(context.note(f"{self.name}.{index}.output", values))]
        return tf.cast(pieces[0], tf.float32)
