"""Makes up a few rows, to build a model's layers and to see what it computes. They are the same in every release."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.train.data.parts import blank_rows
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.models.click import Model
from ctrmill.train.tasks.kinds import predictable

ROWS = 7
_LIST_LENGTHS = (3, 0, 1, 2, 3, 1, 2)
_SPREADS = (0.05, 0.3, 1, 4)  # of the values in further sets of rows, from a new embedding's to an outlier's
_STRETCH = 20  # how many times longer their lists are


def _values(shape: tuple[int, ...], phase: int) -> tf.Tensor:
    return tf.constant(0.5 * np.sin(np.arange(np.prod(shape)) * 0.7 + phase).reshape(shape), tf.float32)


def inputs(model: Model, rows: int = ROWS, padding: int = 0, stretch: int = 1) -> Tensors:
    """Make the inputs of `forward` for the first `rows` of the made-up rows.

    Lists have `stretch` times the usual items, and are padded to `padding` more than the longest.
    """
    schema, offsets = model.fields.schema, np.cumsum([0, *_LIST_LENGTHS[:rows]], dtype=np.int32) * stretch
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
    """Describe arrays like these, but of any number of rows and of items."""
    free = ".index", ".steps", ".shared"  # no axis of these has a fixed size
    return {
        name: tf.TensorSpec([None] * len(array.shape) if name.endswith(free) else [None, *array.shape[1:]], array.dtype)
        for name, array in arrays.items()
    }


def logits(model: Model) -> NDArray[np.float32]:
    return np.asarray(model.forward(inputs(model)))


def _scattered(name: str, like: tf.Tensor, spread: float) -> tf.Tensor:
    """Draw floats that depend on `name` and `spread` alone. NumPy never changes what `RandomState` draws."""
    random = np.random.RandomState(zlib.crc32(f"{name} {spread}".encode()))
    return tf.constant(random.normal(0, spread, like.shape), like.dtype) if like.dtype.is_floating else like


def behaviour(model: Model) -> Iterator[NDArray[np.float32]]:
    """Yield flat arrays that change if the model's code does. Stored runs hold them, so only append to them.

    They are its logits for the made-up rows; the columns that its tasks predict; and its logits for small and large
    values and long lists.
    """
    yield np.nan_to_num(logits(model)).ravel()
    columns = [*predictable(model.fields), None]
    yield from (
        np.array([columns.index(name)], np.float32) for task in model.tasks for name in (*task.labels, task.given)
    )
    long = inputs(model, stretch=_STRETCH)
    for spread in _SPREADS:
        yield np.nan_to_num(model.forward({key: _scattered(key, like, spread) for key, like in long.items()})).ravel()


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
