"""Random bits that are a function of a row's number and the step.

There is no generator to save, and a row gets the same bits on whichever tower it lands.
"""

from collections.abc import Sequence

import tensorflow as tf

_GOLDEN = 0x9E3779B9


def _word(value: int) -> tf.Tensor:
    return tf.constant(value & 0xFFFFFFFF, tf.uint32)


def _mix(words: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's last stage: every input bit changes about half of the output bits."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, _word(shift))) * _word(factor)
    return tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, _word(16)))


def row_keys(numbers: tf.Tensor, step: tf.Tensor, seed: int) -> tf.Tensor:
    """Hash each of the rows' `numbers` to an odd uint32, which is new at every step."""
    salt = _mix(tf.cast(tf.cast(step, tf.int64), tf.uint32) * _word(_GOLDEN) + _word(seed))
    return tf.bitwise.bitwise_or(_mix(tf.cast(numbers, tf.uint32) * _word(_GOLDEN) + salt), _word(1))


def bits(keys: tf.Tensor, sizes: Sequence[int | tf.Tensor], draw: int) -> tf.Tensor:
    """Make random uint32 [rows, *sizes] from `row_keys`. Use their high bits. Each `draw` gives other bits.

    This is multiply-shift hashing: a row's key times an odd constant for each index, so one multiplication a value.
    """
    factors = _word(1)
    for axis, size in enumerate(sizes):
        salt = _mix(_word(draw * 64 + axis + 1))
        own = _mix(tf.cast(tf.range(size), tf.uint32) * _word(_GOLDEN) + salt)
        factors = factors[..., None] * tf.bitwise.bitwise_or(own, _word(1))
    return tf.reshape(keys, [-1, *[1] * len(sizes)]) * factors


def to_bfloat16(values: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Round [rows, K] up or down at random, so that the mean is right. To the nearest, small updates would be lost."""
    noise = tf.bitwise.right_shift(bits(keys, values.shape[1:], 0), _word(16))
    rounded = tf.bitwise.bitwise_and(tf.bitcast(values, tf.uint32) + noise, _word(0xFFFF0000))
    return tf.cast(tf.bitcast(rounded, tf.float32), tf.bfloat16)
