"""A fitted recipe in standard TensorFlow ops. It repeats `cells` and `encoder` of `formats.features`.

Raw values come by column: a number as float64 [B], a category as string [B], and a list as a ragged string [B, items].
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ctrmill.formats.features.cells import SPACES
from ctrmill.formats.features.groups import Categories, Cross, Lists, Numbers
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import HASH_PRIME, HASH_WEIGHTS, known_values
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import CHUNK_ROWS, Tensors
from ctrmill.train.inference.export.transforms import TWINS

Raw = Mapping[str, Any]


def columns(recipe: Recipe) -> dict[str, Any]:
    """The raw columns that a recipe reads for its fields, each with its rule."""
    return {name: rule for name, rule in recipe.rules.items() if not isinstance(rule, Cross)}


def _trimmed(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(text, f"^[{SPACES}]+|[{SPACES}]+$", "")  # `strip` would also take \v and \f


def _items(lists: tf.RaggedTensor, rule: Lists) -> tuple[tf.Tensor, tf.Tensor]:
    """The items that count, end to end, and the row of each."""
    items = _trimmed(lists.values)
    kept = tf.where(items != "")[:, 0]
    owners = tf.gather(lists.value_rowids(), kept)
    if rule.max_items:
        to_end = tf.searchsorted(owners, owners, "right", tf.int64) - tf.range(tf.size(owners, tf.int64))
        kept, owners = kept[to_end <= rule.max_items], owners[to_end <= rule.max_items]
    return tf.gather(items, kept), owners


def _hash(text: tf.Tensor) -> tf.Tensor:
    data = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(text), tf.uint8), tf.int64)
    places = tf.ragged.range(tf.strings.length(text))
    terms = data * tf.gather(HASH_WEIGHTS, places.values % len(HASH_WEIGHTS))
    return tf.math.unsorted_segment_sum(terms, places.value_rowids(), tf.size(text)) % HASH_PRIME


class Encoder:
    """From raw values to dense numbers and ids."""

    def __init__(self, recipe: Recipe, manifest: Manifest, vocabulary: pa.Table, fields: Fields) -> None:
        self._recipe, self._statistics = recipe, manifest.statistics
        self._missing: dict[str, np.int64] = {}  # a field's buckets follow this id
        # Unlike a static table, a mutable one is saved with the variables, and so outside the graph's 2 GB.
        self.vocabularies: dict[str, Any] = {}
        for field in (field for field in manifest.fields if field.ranges and field.name not in fields.dropped):
            self._missing[field.name] = np.int64(field.ranges[0][0])
            if field.name in recipe.counted:
                table = self.vocabularies[field.name] = tf.lookup.experimental.MutableHashTable(
                    tf.string, tf.int64, field.rare_id
                )
                for batch in known_values(vocabulary, field.name).to_batches(CHUNK_ROWS):
                    table.insert(np.asarray(batch["value"]), np.asarray(batch["id"], np.int64))

    def dense(self, raw: Raw, name: str) -> tf.Tensor:
        return self._transformed(raw, name)

    def single(self, raw: Raw, name: str) -> tf.Tensor:
        """The id of a field that has one value a row."""
        if name not in self._recipe.coded:
            return self._transformed(raw, name) + (self._missing[name] + 1)
        return self._ids(self._text(raw, name), name)

    def listed(self, raw: Raw, name: str, array: str) -> Tensors:
        """A list field's ids, and whose they are, as the model's `array`."""
        items, owners = _items(raw[name], columns(self._recipe)[name])
        places = tf.RaggedTensor.from_value_rowids(tf.range(tf.size(items, tf.int64)), owners, raw[name].nrows())
        index = places.to_tensor(-1)
        index = tf.pad(index, [[0, 0], [0, tf.maximum(1 - tf.shape(index)[1], 0)]], constant_values=-1)
        return {array: self._ids(items, name), f"{array}.row": owners, f"{array}.index": index}

    def _transformed(self, raw: Raw, name: str) -> tf.Tensor:
        twin = TWINS[self._recipe.numeric[name].transform]
        return twin(self._recipe.transforms[name], raw[name], self._statistics.get(name, {}))

    def _text(self, raw: Raw, name: str) -> tf.Tensor:
        rule = self._recipe.rules[name]
        if isinstance(rule, Numbers):
            return self._transformed(raw, name)
        if isinstance(rule, Categories):
            text = _trimmed(raw[name])
            return tf.where(text == "", rule.default, text) if rule.default else text
        parts = [tf.strings.regex_replace(self._text(raw, part), r"[\\|]", r"\\\0") for part in rule.fields]
        joined = tf.strings.join(parts, "|")
        return tf.where(joined == "|" * (len(parts) - 1), "", joined)

    def _ids(self, text: tf.Tensor, name: str) -> tf.Tensor:
        missing, buckets = self._missing[name], self._recipe.rules[name].buckets
        ids = _hash(text) % buckets + (missing + 1) if buckets else self.vocabularies[name].lookup(text)
        return tf.where(text == "", missing, tf.ensure_shape(ids, [None]))
