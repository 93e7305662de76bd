"""The TensorFlow twin of `formats.features.times`, whose patterns and arithmetic it uses."""

import re

import numpy as np
import tensorflow as tf

from ctrmill.formats.features import times
from ctrmill.formats.features.groups import Times


def _offsets(changes: times.Instants, offsets: times.Instants, seconds: tf.Tensor) -> tf.Tensor:
    return tf.gather(offsets, tf.searchsorted(changes, seconds, "right"))


def _spelled(spelling: times.TimeFormat, text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    matched = tf.strings.regex_full_match(text, spelling.pattern)
    text, found = tf.where(matched, text, ""), {}
    for directive, group in re.compile(spelling.pattern).groupindex.items():
        words = tf.strings.regex_replace(text, spelling.pattern, f"\\{group}")
        for pattern, replacement in times.replacements(directive) if directive != "f" else [(".*", "0")]:
            words = tf.strings.regex_replace(words, pattern, replacement, replace_global=False)
        found[directive] = tf.strings.to_number(words, tf.int64)
    clock, exists = times.clock_time(found)
    own = times.zone(spelling.zone)
    offset = _offsets(own.clock_changes, own.offsets, clock)
    if "z" in found:
        offset = tf.where(found["z"] == times.NO_OFFSET, offset, times.offset_seconds(found["z"]))
    return clock - offset, matched & exists


def _counted(unit: int, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    micros = tf.round(numbers * unit)
    first, end = np.array([times.FIRST_SECOND, times.END_SECOND], np.float64) * times.MICROS
    known = (micros >= first) & (micros < end)
    return tf.cast(tf.where(known, micros, np.float64(0)), tf.int64) // times.MICROS, known


def calendar_parts(group: Times, values: tf.Tensor) -> list[tf.Tensor]:
    """Each of the group's parts as text, which is empty where there is no time. `values` are numbers or trimmed."""
    spelling, own = group.time_format, times.zone(group.zone)
    seconds, known = _counted(spelling.unit, values) if spelling.unit else _spelled(spelling, values)
    clock = seconds + _offsets(own.changes, own.offsets, seconds)
    return [tf.where(known, tf.strings.as_string(times.PARTS[part](clock)), "") for part in group.parts]
