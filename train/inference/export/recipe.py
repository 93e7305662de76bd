"""A fitted recipe in standard TensorFlow ops. It repeats `cells` and `encoder` of `formats.features`."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import HASH_PRIME, HASH_WEIGHTS
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import CHUNK_ROWS, Tensors
from ctrmill.train.inference.export.graph import PADDING, input_specs
from ctrmill.train.inference.export.inputs import PackedColumns, Raw, trimmed
from ctrmill.train.inference.export.times import calendar_parts
from ctrmill.train.inference.export.transforms import TWINS, stacked


def _rows_at(lists: tf.RaggedTensor, places: tf.Tensor) -> tf.Tensor:
    """Find the row of each of these places in `lists.values`. `value_rowids` would add 70 ops to the graph."""
    return tf.searchsorted(lists.row_splits, places, "right", tf.int64) - 1


def _hash(text: tf.Tensor) -> tf.Tensor:
    data = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(text), tf.uint8), tf.int64)
    places = tf.ragged.range(tf.strings.length(text))
    terms = data * tf.gather(HASH_WEIGHTS, places.values % len(HASH_WEIGHTS))
    owners = _rows_at(places, tf.range(tf.size(data, tf.int64)))
    return tf.math.unsorted_segment_sum(terms, owners, tf.size(text)) % HASH_PRIME


def _whole_numbers(text: tf.Tensor) -> tf.Tensor:
    digits = tf.strings.regex_replace(text, cells.ZERO_FRACTION, r"\1")
    return tf.strings.to_number(tf.where(tf.strings.regex_full_match(digits, cells.DIGITS), digits, "-1"), tf.int64)


class GraphEncoder:
    """Turns a request's raw values into scaled numbers and ids."""

    def __init__(self, recipe: Recipe, manifest: Manifest, vocabulary: pa.Table, fields: Fields) -> None:
        self._recipe, self._statistics, self._fields = recipe, manifest.statistics, fields
        self._summaries = {each.name: each for each in manifest.fields if each.name in fields.categorical}
        owners = sorted({each.owner for each in self._summaries.values() if each.rare_id is not None})
        # One table holds every field's values, each after a character that stands for its field. Unlike a static
        # table, a mutable one is saved with the variables, and so outside the graph's 2 GB.
        self._marks = {owner: chr(at + 1) for at, owner in enumerate(owners)}
        self._id_type = np.int32 if manifest.ids < 2**31 else np.int64
        self.vocabulary = tf.lookup.experimental.MutableHashTable(tf.string, tf.as_dtype(self._id_type), -1)
        names, marks = pa.array(owners, pa.string()), pa.array(self._marks.values(), pa.string())
        known = vocabulary.filter(pc.field("field").isin(names) & (pc.field("value") != ""))
        for batch in known.to_batches(CHUNK_ROWS):
            keys = pc.binary_join_element_wise(marks.take(pc.index_in(batch["field"], names)), batch["value"], "")
            self.vocabulary.insert(np.asarray(keys), np.asarray(batch["id"], self._id_type))

    def encode(self, raw: Raw) -> tuple[Tensors, tf.Tensor]:
        """Give the inputs of the `ModelGraph`, and a mask of the rows to score: those with no bad id in a column."""
        fields, rows = self._fields, raw.rows
        single = fields.kept(fields.schema.sparse)
        numbers: dict[str, list[PackedColumns]] = defaultdict(list)
        for kind, found in self._transformed(raw):
            numbers[kind].append(found)
        texts = self._texts(raw, numbers["category"]).only([name for name in single if name in self._recipe.coded])
        ids = [texts.holding(self._ids(texts))]
        for buckets in numbers["bucket"]:
            firsts = [self._summaries[name].ranges[0][0] + 1 for name in buckets.names]
            ids.append(buckets.holding(buckets.values + tf.gather(np.array(firsts), buckets.owners())))
        dense = PackedColumns.joined([PackedColumns.of({}, tf.float32), *numbers["number"]]).matrix(
            fields.numeric, rows
        )
        vectors = (tf.where(tf.math.is_finite(each), each, 0.0) for each in map(raw.vectors.get, fields.vectors))
        dense, sparse = tf.transpose(dense), tf.transpose(PackedColumns.joined(ids).matrix(single, rows))
        good = tf.reduce_all(sparse >= 0, 1)
        encoded = {
            "dense": dense,
            "vectors": tf.concat([dense[:, :0], *(tf.broadcast_to(own, [rows, own.shape[1]]) for own in vectors)], 1),
            "sparse": tf.maximum(sparse, np.array([fields.ranges[name][0][0] for name in single], np.int64)),
        }
        rules = {name: rule for rule in self._recipe.lists for name in rule.fields}
        for at, name in enumerate(fields.lists):
            lists = self._listed(name, raw.lists[name], rules[name])
            encoded[f"list_{at}"] = lists.to_tensor(PADDING)
            good &= tf.reduce_min(lists.to_tensor(0), 1) >= 0
        return {name: tf.ensure_shape(encoded[name], spec.shape) for name, spec in input_specs(fields).items()}, good

    def _transformed(self, raw: Raw) -> Iterator[tuple[str, PackedColumns]]:
        """Apply the numbers' transforms, and yield what each makes. Columns with the same settings go together."""
        alike = defaultdict(list)
        for name, transform in self._recipe.transforms.items():
            alike[self._recipe.numeric[name].transform, transform].append(name)
        for (kind, transform), names in alike.items():
            fitted = stacked([self._statistics.get(name, {}) for name in names])
            found = TWINS[kind](transform, raw.numbers.matrix(names, raw.rows), fitted)
            yield transform.makes, PackedColumns.of_matrix(names, found)

    def _blanked(self, text: tf.Tensor) -> tf.Tensor:
        for spelling in self._recipe.missing:
            text = tf.where(text == spelling, "", text)
        return text

    def _cleaned(self, text: tf.Tensor) -> tf.Tensor:
        """The twin of `cells.cleaned`. One match passes over the usual values, and only the others are respelled."""
        text = self._blanked(text)
        if self._recipe.as_written:
            return text
        at = tf.where(tf.strings.regex_full_match(text, cells.ODDLY_SPELLED))
        odd = tf.gather_nd(text, at)
        for pattern, replacement in cells.RESPELLINGS:
            odd = tf.strings.regex_replace(odd, pattern, replacement)
        return tf.tensor_scatter_nd_update(text, at, self._blanked(odd))

    def _texts(self, raw: Raw, made: list[PackedColumns]) -> PackedColumns:
        """Give the text of every field that has one value a row. `made` has the fields that come from numbers."""
        recipe, given = self._recipe, raw.texts.holding(self._blanked(trimmed(raw.texts.values)))
        defaults = {name: group.default for group in recipe.categories for name in group.fields}
        found = given.only(list(defaults))
        found = found.holding(self._cleaned(found.values))
        if any(defaults.values()):
            fills = tf.gather(list(defaults.values()), found.owners())
            found = found.holding(tf.where(found.values == "", fills, found.values))
        pieces = [found, *made]
        for group in recipe.times:
            column = (raw.numbers if group.time_format.unit else given).only(group.fields)
            for part, text in zip(group.parts, calendar_parts(group, column.values), strict=True):
                pieces.append(PackedColumns([f"{name}_{part}" for name in group.fields], text, column.sizes))
        found, crosses = PackedColumns.joined(pieces), {}
        for cross in recipe.crosses:
            parts = tf.strings.regex_replace(found.matrix(cross.fields, raw.rows), r"[\\|]", r"\\\0")
            joined = tf.strings.reduce_join(parts, 0, separator="|")
            crosses[cross.names[0]] = tf.where(joined == "|" * (len(cross.fields) - 1), "", joined)
        return PackedColumns.joined([found, PackedColumns.of(crosses, tf.string)]) if crosses else found

    def _listed(self, name: str, lists: tf.RaggedTensor, rule: Lists) -> tf.RaggedTensor:
        items = trimmed(lists.values)
        written = trimmed(tf.strings.regex_replace(items, cells.QUOTES, "")) if rule.brackets else items
        items = self._cleaned(written)
        kept = items != ""
        kept = tf.where(kept & (written != rule.padding) & (items != rule.padding) if rule.padding else kept)[:, 0]
        owners = _rows_at(lists, kept)
        if rule.max_items:
            to_end = tf.searchsorted(owners, owners, "right", tf.int64) - tf.range(tf.size(owners, tf.int64))
            kept, owners = kept[to_end <= rule.max_items], owners[to_end <= rule.max_items]
        ids = self._ids(PackedColumns.of({name: tf.gather(items, kept)}, tf.string))
        return tf.RaggedTensor.from_value_rowids(ids, owners, lists.nrows(), validate=False)

    def _ids(self, texts: PackedColumns) -> tf.Tensor:
        recipe, text, owners = self._recipe, texts.values, texts.owners()
        summaries = [self._summaries[name] for name in texts.names]

        def each(values: list[int | None]) -> tf.Tensor:
            return tf.gather(np.array([value or 0 for value in values], np.int64), owners)

        def replaced(
            ids: tf.Tensor, chosen: list[bool], find: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
        ) -> tf.Tensor:
            """Replace the ids of the `chosen` fields. `find` maps their values and bucket counts to buckets."""
            if not any(chosen):
                return ids
            at = tf.where(tf.gather(chosen, owners))
            counts = each([recipe.rules[name].buckets for name in texts.names])
            places = find(tf.gather_nd(text, at), tf.gather_nd(counts, at))
            firsts = tf.gather_nd(each([summary.ranges[0][0] for summary in summaries]), at)
            return tf.tensor_scatter_nd_update(ids, at, tf.where(places < 0, places, firsts + places))

        def own_ids(values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
            numbers = _whole_numbers(values)
            return tf.where(numbers < counts, numbers, np.int64(-1))

        marks = tf.gather(tf.constant([self._marks.get(one.owner, "\0") for one in summaries], tf.string), owners)
        ids = tf.cast(tf.ensure_shape(self.vocabulary.lookup(marks + text), [None]), tf.int64)
        ids = tf.where(ids < 0, each([summary.rare_id for summary in summaries]), ids)
        hashed = [bool(recipe.rules[name].hash_buckets) for name in texts.names]
        ids = replaced(ids, hashed, lambda values, counts: _hash(values) % counts + 1)
        ids = replaced(ids, [bool(recipe.own_ids(name)) for name in texts.names], own_ids)
        return tf.where(text == "", each([summary.missing_id for summary in summaries]), ids)
