"""Makes Keras's Dropout and BatchNormalization give the same result on any number of towers, and after a resume.

As they come, Dropout draws from a generator of its own on each tower, and BatchNormalization sees only its tower's
rows, padding included. GRU and LSTM only have cuDNN turned off.
Every other layer that treats each row on its own needs no help.
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from ctrmill.train.layers import context, naming


def _dropout(layer: Any, inputs: tf.Tensor, training: bool | None = False) -> tf.Tensor:
    this = context.current()
    if not (training and this.training and layer.rate):
        return inputs
    shape, shared = tf.shape(inputs), layer.noise_shape or (None,) * inputs.shape.rank
    sizes = [shared[axis] or inputs.shape[axis] or shape[axis] for axis in range(1, inputs.shape.rank)]
    kept = this.random_bits(sizes) >= tf.constant(min(round(layer.rate * 2**32), 2**32 - 1), tf.uint32)
    return inputs * (tf.cast(kept, inputs.dtype) * (1 / (1 - layer.rate) if layer.rate < 1 else 0))


def _moments(layer: Any, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute the mean and variance over all towers' rows, without padding or anything that is masked."""
    this = context.current()
    axis, units = layer.axis % inputs.shape.rank, inputs.shape[layer.axis]
    if axis != inputs.shape.rank - 1:
        inputs = tf.experimental.numpy.moveaxis(inputs, axis, -1)
    counted = tf.broadcast_to(this.weights_of_rows(inputs)[..., 0], tf.shape(inputs)[:-1])
    counted = tf.reshape(counted if mask is None else counted * tf.cast(mask, tf.float32), [1, -1])
    values = tf.reshape(inputs, [-1, units])
    count, sums = this.total([tf.reduce_sum(counted), tf.matmul(counted, values)[0]])
    count = tf.maximum(count, 1)
    mean = sums / count
    return mean, this.total([tf.matmul(counted, tf.square(values - mean))[0]])[0] / count


def _batch_norm(layer: Any, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
    this = context.current()
    # A frozen layer keeps its averages.
    learns = all(id(weight) in this.trained for weight in layer.trainable_weights[:1])
    if not (training and this.training and this.trained and learns and layer.trainable):
        return type(layer).call(layer, inputs, False, mask)
    values = tf.cast(inputs, tf.float32)
    mean, variance = _moments(layer, values, mask)
    for average, now in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        average.assign(average * layer.momentum + now * (1 - layer.momentum))
    found = keras.ops.batch_normalization(values, mean, variance, layer.axis, layer.beta, layer.gamma, layer.epsilon)
    return tf.cast(found, layer.compute_dtype)


def tolerance(model: Any) -> float:
    """Give the amount by which rounding may move the model's outputs."""
    return 1e-4 if all(layer.compute_dtype == "float32" for _, layer in naming.layers(model)) else 0.05


def is_dropout(layer: Any) -> bool:
    return type(layer).call is keras.layers.Dropout.call


def adapt(layer: Any) -> None:
    """Make a Dropout, BatchNormalization, GRU or LSTM safe on towers. Only this object changes, and not its class."""
    if is_dropout(layer):
        object.__setattr__(layer, "call", partial(_dropout, layer))
    elif naming.is_batch_norm(layer) and not getattr(layer, "renorm", False):  # that is refused by `checks`
        object.__setattr__(layer, "call", partial(_batch_norm, layer))
    elif isinstance(layer, keras.layers.GRU | keras.layers.LSTM):
        layer.use_cudnn = False  # cuDNN's kernel is not in XLA, and refuses empty lists
