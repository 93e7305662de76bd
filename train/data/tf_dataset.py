"""Turns a version's split into a `tf.data.Dataset`, for users' own training code."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.batch import rebatch
from ctrmill.formats.records.part_layout import Layout
from ctrmill.formats.store import datasets
from ctrmill.formats.store.versions import Version

# Python hands over several small batches at a time, and TensorFlow cuts them apart: a hand-over costs more than a cut.
_HANDED_ROWS = 16384


def split_dataset(version: Version, split: str, batch_size: int) -> tf.data.Dataset:
    schema, rows = version.manifest.schema, datasets.split_of(version, split).rows
    layout = Layout(schema, "tfrecord")
    signature: dict[str, Any] = {
        name: tf.TensorSpec([None, width], tf.float32 if name == schema.features.dense else tf.int64)
        for name, width in layout.widths.items()
    }
    signature |= {name: (tf.TensorSpec([None], tf.int64),) * 2 for name in schema.lists}
    signature |= {name: tf.TensorSpec([None], tf.string) for name in schema.key_columns}
    signature |= {schema.weight: tf.TensorSpec([None], tf.float32)} if schema.weight else {}
    signature |= {name: tf.TensorSpec([None], tf.float32) for name in schema.targets}
    signature |= {name: tf.TensorSpec([None, length], tf.float32) for name, length in schema.vectors}

    def blocks() -> Iterator[dict[str, Any]]:
        for block in rebatch(datasets.split_rows(version, split), -(-_HANDED_ROWS // batch_size) * batch_size):
            columns, features = layout.to_arrow(block), {}
            for name in signature:
                values, offsets = arrays.split_lists(columns[name])
                flat = values.to_numpy(zero_copy_only=False)
                shaped = flat.reshape(len(block), -1) if name in layout.widths or name in schema.vector_names else flat
                features[name] = (flat, offsets) if name in schema.lists else shaped
            yield features

    def cut(block: dict[str, Any]) -> tf.data.Dataset:
        block = block | {name: tf.RaggedTensor.from_row_splits(*block[name], validate=False) for name in schema.lists}
        first = next(iter(block.values()))
        size = first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]
        starts = tf.data.Dataset.range(0, size, batch_size)
        return starts.map(lambda start: {name: value[start : start + batch_size] for name, value in block.items()})

    batches = tf.data.Dataset.from_generator(blocks, output_signature=signature).prefetch(1).flat_map(cut)
    return batches.apply(tf.data.experimental.assert_cardinality(-(-rows // batch_size)))
