"""A few made-up rows, which build a model's layers and show how it behaves. They are the same in every release."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.train.data.parts import blank_rows
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.models.click import Model

ROWS = 7
_LIST_LENGTHS = (3, 0, 1, 2, 3, 1, 2)


def _values(shape: tuple[int, ...], phase: int) -> tf.Tensor:
    return tf.constant(0.5 * np.sin(np.arange(np.prod(shape)) * 0.7 + phase).reshape(shape), tf.float32)


def inputs(model: Model, rows: int = ROWS, padding: int = 0) -> Tensors:
    """What `forward` takes, for the first `rows` of the made-up rows. Lists are `padding` longer than they need be."""
    schema, offsets = model.fields.schema, np.cumsum([0, *_LIST_LENGTHS[:rows]], dtype=np.int32)
    lists = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int64))
    arrays = model.input_layout.arrays(replace(blank_rows(schema, rows), lists=(lists,) * len(schema.lists)))
    found: Tensors = {name: _values(arrays[name].shape, 0) for name in ("dense", "vectors") if name in arrays}
    for name, array in arrays.items():
        if name.endswith(".index"):
            found[name] = tf.constant(np.pad(array, ((0, 0), (0, padding)), constant_values=-1))
        elif name.endswith(".row"):
            found[name] = tf.constant(array)
    for spec in model.table_specs:
        for phase, name in enumerate(spec.inputs, 1):
            found[f"{spec.name}:{name}"] = _values((*arrays[name].shape, spec.dim), phase)
    return found


def signature(arrays: Mapping[str, Any]) -> dict[str, tf.TensorSpec]:
    """For arrays like these, of any number of rows and of items."""
    return {
        name: tf.TensorSpec([None, None] if name.endswith(".index") else [None, *array.shape[1:]], array.dtype)
        for name, array in arrays.items()
    }


def logits(model: Model) -> NDArray[np.float32]:
    return np.asarray(model.forward(inputs(model)))


class _Watched(dict[str, tf.Tensor]):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> tf.Tensor:
        self.used.add(name)
        return super().__getitem__(name)


def build_layers(model: Model) -> tf.Tensor:
    """Call the model once, which makes its weights, and note the lists that it only averages. Gives the logits."""
    given, layout = _Watched(inputs(model)), model.input_layout
    found = model.forward(given)
    layout.pooled = {array for array in layout.id_arrays if f"{array}.index" not in given.used}
    layout.reads_vectors = "vectors" in given.used
    return found
