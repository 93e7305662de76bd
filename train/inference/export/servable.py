"""The SavedModel: two signatures over one recipe and one model."""

import keyword
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ctrmill.formats.features.groups import Lists, Numbers
from ctrmill.formats.features.recipe import Recipe
from ctrmill.train.data.fields import IdRanges
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.inference.export.recipe import Encoder, Raw, columns
from ctrmill.train.inference.predictor import Predictor, score_columns

RAW, EXAMPLES = "serving_default", "serving_examples"


def _identifier(name: str) -> str:
    name = re.sub(r"(?a)\W", "_", name)
    return name if name[0].isalpha() and name != "self" and not keyword.iskeyword(name) else f"field_{name}"


def input_names(fields: Collection[str]) -> dict[str, str]:
    """Each field's name in the signature. TensorFlow wants Python parameters in ASCII that differ in more than case."""
    plain = {name: _identifier(name) for name in fields}
    taken = set()
    for name in sorted(fields, key=lambda name: plain[name] != name):  # a name that is allowed has the first claim
        while plain[name].lower() in taken:
            plain[name] += "_"
        taken.add(plain[name].lower())
    return plain


def _widened(numbers: tf.Tensor) -> tf.Tensor:
    """A float32 as its shortest decimal, as in logs: 0.7 must not fall below a bucket's edge at 0.7."""
    wide = tf.cast(numbers, tf.float64)
    fractions = tf.math.is_finite(numbers) & (numbers != tf.floor(numbers))
    for digits in (9, 8, 7, 6):
        text = tf.strings.as_string(numbers, precision=digits, shortest=True)
        decimal = tf.strings.to_number(text, tf.float64)
        wide = tf.where(fractions & (tf.cast(decimal, tf.float32) == numbers), decimal, wide)
    return wide


def _parse(examples: tf.Tensor, recipe: Recipe) -> Raw:
    features: dict[str, Any] = {name: tf.io.FixedLenFeature([], tf.string, "") for name in columns(recipe)}
    features |= {name: tf.io.FixedLenFeature([], tf.float32, np.nan) for name in recipe.numeric}
    features |= {name: tf.io.RaggedFeature(tf.string, row_splits_dtype=tf.int64) for name in recipe.schema.lists}
    raw = dict(tf.io.parse_example(examples, features))
    if recipe.numeric:
        numbers = _widened(tf.stack([raw[name] for name in recipe.numeric]))
        raw |= dict(zip(recipe.numeric, tf.unstack(numbers), strict=True))
    return raw


def _rows_of(ranges: IdRanges, ids: tf.Tensor) -> tf.Tensor:
    """`IdRanges.rows_of`, for ids that have rows."""
    starts, _, shifts = ranges.bounds
    if len(starts) == 1:
        return ids - shifts[0]
    at = tf.searchsorted(starts, tf.reshape(ids, [-1]), "right") - 1
    return ids - tf.reshape(tf.gather(shifts, at), tf.shape(ids))


class Servable:
    def __init__(self, predictor: Predictor, vocabulary: pa.Table) -> None:
        """The predictor must be on one CPU tower, whose variables are then saved as they are."""
        self._recipe, self._model = predictor.recipe, predictor.model
        self._tables = {name: table.variables[0]["weights"] for name, table in predictor.network.tables.items()}
        self._encoder = Encoder(self._recipe, predictor.manifest, vocabulary, self._model.fields)

    def _encode(self, values: Tensors) -> Tensors:
        """The arrays of `InputLayout.arrays`, from the inputs of the raw signature."""
        rules = columns(self._recipe)
        lists = {name: rule for name, rule in rules.items() if isinstance(rule, Lists)}
        return self._arrays(values | {name: tf.strings.split(values[name], lists[name].separator) for name in lists})

    def _arrays(self, raw: Raw) -> Tensors:
        layout, encoder = self._model.input_layout, self._encoder
        sizes = [tf.size(each, tf.int64) if isinstance(each, tf.Tensor) else each.nrows() for each in raw.values()]
        same = tf.reduce_all(tf.stack(sizes) == sizes[0])  # or else broadcasting would hide it
        with tf.control_dependencies([tf.Assert(same, ["Every input must hold one value for each row."])]):
            numbers = [encoder.dense(raw, name)[:, None] for name in layout.fields.numeric]
            arrays = {"dense": tf.concat([tf.zeros([sizes[0], 0]), *numbers], 1)}
            for array, fields in layout.id_arrays.items():
                if fields[0] in layout.fields.lists:
                    arrays |= encoder.listed(raw, fields[0], array)
                else:
                    arrays[array] = tf.stack([encoder.single(raw, name) for name in fields], 1)
        return {name: array for name, array in arrays.items() if name not in {f"{at}.index" for at in layout.pooled}}

    def _score(self, arrays: Tensors) -> Tensors:
        embeddings = {
            f"{spec.name}:{array}": tf.cast(
                tf.gather(self._tables[spec.name], _rows_of(spec.ids, arrays[array])), "float32"
            )
            for spec in self._model.table_specs
            for array in spec.inputs
        }
        scores = tf.sigmoid(self._model.forward(arrays | embeddings))
        return {name: scores[:, task] for name, task in score_columns(self._model.tasks).items()}

    def save(self, folder: str) -> None:
        """The two halves are saved too, as `_encode` and `_score`, so that each can be checked in the saved files."""
        rules = columns(self._recipe)
        specs = [
            tf.TensorSpec([None], tf.float64 if isinstance(rules[field], Numbers) else tf.string, name)
            for field, name in input_names(rules).items()
        ]
        root = tf.train.Checkpoint(
            weights=[weight.value for weight in self._model.variables],  # with no trace of Keras
            tables=list(self._tables.values()),
            vocabularies=list(self._encoder.vocabularies.values()),
        )
        root._encode = tf.function(
            lambda *raw: self._encode(dict(zip(rules, raw, strict=True))), specs, autograph=False
        )
        encoded = root._encode.get_concrete_function().structured_outputs
        root._score = tf.function(
            self._score, [tf.nest.map_structure(tf.TensorSpec.from_tensor, encoded)], autograph=False
        )
        signatures = {
            RAW: tf.function(lambda *raw: root._score(root._encode(*raw)), specs, autograph=False),
            EXAMPLES: tf.function(
                lambda examples: root._score(self._arrays(_parse(examples, self._recipe))),
                [tf.TensorSpec([None], tf.string, "examples")],
                autograph=False,
            ),
        }
        options = tf.saved_model.SaveOptions(namespace_whitelist=[], experimental_custom_gradients=False)
        tf.saved_model.save(root, folder, signatures, options)
