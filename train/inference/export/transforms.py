"""The TensorFlow twin of each transform in `formats.features.transforms`.

A twin takes float64 [columns, B], and the `stacked` statistics of those columns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctrmill.formats.features.cells import LARGEST
from ctrmill.formats.features.transforms import DECIMALS, Fitted, Transform, Unscaled


def stacked(columns: Sequence[Fitted]) -> Fitted:
    """Stack each fitted statistic into a row for each column. Edges are padded with infinity, so there is one."""
    rows = {key: [np.append(fitted[key], [np.inf][: key == "edges"]) for fitted in columns] for key in columns[0]}
    widths = {key: max(map(len, own)) for key, own in rows.items()}
    return {
        key: np.array([np.pad(row, (0, widths[key] - len(row)), "edge") for row in own]) for key, own in rows.items()
    }


def _filled(transform: Transform, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Fill missing numbers with the default, or else 0. Also gives a mask of those that now have a value."""
    present = tf.abs(numbers) <= LARGEST
    return tf.where(present, numbers, np.float64(transform.default or 0)), present | (transform.default is not None)


def _dense(transform: Unscaled, numbers: tf.Tensor, fitted: Fitted) -> tf.Tensor:
    values, present = _filled(transform, numbers)
    if transform.log:
        values = tf.sign(values) * tf.math.log1p(tf.abs(values))
    if fitted:
        values = (values - fitted["shift"]) / fitted["scale"]
    values = tf.clip_by_value(values, *np.array(transform.limits))
    return tf.where(present, tf.cast(tf.round(values * 10**DECIMALS) / 10**DECIMALS, tf.float32), 0.0)


def _log_squared(transform: Transform, numbers: tf.Tensor, fitted: Fitted) -> tf.Tensor:
    values, present = _filled(transform, numbers)
    buckets = tf.where(values > 2, tf.square(tf.math.log(tf.maximum(values, 2))), tf.maximum(values, np.float64(-1e18)))
    return tf.where(present, tf.strings.as_string(tf.cast(buckets, tf.int64)), "")


def _quantiles(transform: Transform, numbers: tf.Tensor, fitted: Fitted) -> tf.Tensor:
    values, present = _filled(transform, numbers)
    return tf.where(present, tf.searchsorted(fitted["edges"], values, "right", tf.int64), np.int64(-1))


# By the name that a recipe gives the transform.
TWINS: dict[str, Callable[[Any, tf.Tensor, Fitted], tf.Tensor]] = {
    **dict.fromkeys(("none", "log", "standard", "log-standard", "min-max", "log-min-max"), _dense),
    "log-squared": _log_squared,
    "quantiles": _quantiles,
}
