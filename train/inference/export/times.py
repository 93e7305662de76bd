"""Parses times and takes their calendar parts in TensorFlow ops, by the patterns and arithmetic that `prepare` uses."""

import re

import numpy as np
import tensorflow as tf

from ctrmill.formats.features import times
from ctrmill.formats.features.groups import Times
from ctrmill.train.inference.export.inputs import read_numbers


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


def _counted(unit: float | tf.Tensor, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    micros = tf.round(numbers * unit)
    first, end = np.array([times.FIRST_SECOND, times.END_SECOND], np.float64) * times.MICROS
    known = (micros >= first) & (micros < end)
    return tf.cast(tf.where(known, micros, np.float64(0)), tf.int64) // times.MICROS, known


def _in_any_unit(text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    numbers = read_numbers(text)
    sizes = tf.searchsorted(times.UNIT_STARTS, tf.math.abs(numbers), "right")
    seconds, known = _counted(tf.gather(times.UNITS, sizes), numbers)
    return seconds, known & tf.reduce_all([numbers != none for none in times.NO_TIMES], 0)


def calendar_parts(group: Times, values: tf.Tensor) -> list[tf.Tensor]:
    """Each of the group's parts as text, which is empty where there is no time. `values` are numbers or trimmed."""
    spelling, own = group.time_format, times.zone(group.zone)
    seconds, known = _counted(spelling.unit, values) if spelling.unit else _spelled(spelling, values)
    if not spelling.format:
        counted, is_number = _in_any_unit(values)
        seconds, known = tf.where(known, seconds, counted), known | is_number
    clock = seconds + _offsets(own.changes, own.offsets, seconds)
    return [tf.where(known, tf.strings.as_string(times.PARTS[part](clock)), "") for part in group.parts]
