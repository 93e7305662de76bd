"""The statistics that --watch logs of a tensor."""

import tensorflow as tf

STATISTICS = ("mean", "rms", "min", "max", "zeros")


def statistics(tensor: tf.Tensor) -> tf.Tensor:
    values = tf.cast(tensor, tf.float32)
    rms = tf.sqrt(tf.reduce_mean(tf.square(values)))
    zeros = tf.reduce_mean(tf.cast(values == 0, tf.float32))
    return tf.stack([tf.reduce_mean(values), rms, tf.reduce_min(values), tf.reduce_max(values), zeros])
