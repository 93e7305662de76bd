"""The contract between a model and the trainer.

A model is a Keras layer from looked-up vectors to logits, and from those to a loss for each row. It names the tables
that it wants and the arrays that hold their ids, and knows nothing of devices or of how tables are kept.
Shapes: B rows, D numeric fields, F fields, K the vectors' width, T tasks.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.shape import Shape
from ctrmill.train.embeddings.tables import Arrays, TableSpec
from ctrmill.train.settings import Settings

MAX_DENSE_WEIGHTS = 250_000_000

Tensors = dict[str, tf.Tensor]
Owners = tuple[str, ...]  # for each index of an axis, the field that it belongs to, or ""


@dataclass
class Mode:
    """What differs between a training pass and a scoring pass, which is `Mode()`."""

    training: bool = False
    trained: frozenset[str] = frozenset()  # the weights that are not frozen
    key: tf.Tensor | None = None  # of this run, step and tower
    present: tf.Tensor | None = None  # [B]: 0 for padding
    total: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]] = list  # sums over the whole batch's slices
    noted: Tensors = field(default_factory=dict)
    draws: int = 0

    def uniform(self, shape: tf.Tensor) -> tf.Tensor:
        """Random numbers in [0, 1) that follow from the seed and the step, so there is no state to save."""
        self.draws += 1
        return tf.random.stateless_uniform(shape, self.key + tf.constant([self.draws, 0], tf.int64), alg="philox")

    def dropout(self, values: tf.Tensor, rate: float) -> tf.Tensor:
        if not (self.training and rate):
            return values
        return values * (tf.cast(self.uniform(tf.shape(values)) >= rate, values.dtype) * (1 / (1 - rate)))

    def note(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """Offer a tensor to --watch."""
        self.noted[name] = values
        return values


class Model(keras.layers.Layer):  # type: ignore[misc]
    SETTINGS: ClassVar[type[Settings]]

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(name="model", autocast=False)
        self.built = True  # weights are made here, so Keras need not trace `call` to find them
        self.settings, self.shape = settings, shape
        self.tables: Sequence[TableSpec] = ()
        self.tasks: Sequence[str] = ()  # what the columns of the logits predict; the first is the main one
        self.owners: dict[str, dict[int, Owners]] = {}  # by weight and axis. Slimming cuts along these
        self.batch_examples = settings.batch_size  # where one example stands for several rows of `batch_size`
        self.window_rows = settings.shuffle_buffer  # and where one stored row stands for several

    def parameter(
        self,
        name: str,
        axes: Sequence[int | Owners],
        start: float | None = None,
        spread: float | None = None,
        trainable: bool = True,
    ) -> Any:
        """A dense weight. It starts at `start`, or uniform within ± `spread`, or else as Glorot has it.

        An axis that runs over fields is given as their names, one for each index.
        """
        seed = zlib.crc32(f"{self.settings.seed} {name}".encode()) >> 1
        if start is not None:
            initializer = keras.initializers.Constant(start)
        elif spread is not None:
            initializer = keras.initializers.RandomUniform(-spread, spread, seed)
        else:
            initializer = keras.initializers.GlorotUniform(seed)
        self.owners[name] = {index: axis for index, axis in enumerate(axes) if not isinstance(axis, int)}
        shape = tuple(axis if isinstance(axis, int) else len(axis) for axis in axes)
        # The towers' memory is checked only once a model is built, and building it allocates these weights.
        if sum(math.prod(weight.shape) for weight in self.weights) + math.prod(shape) > MAX_DENSE_WEIGHTS:
            raise UsageError(
                f"With {name}, {list(shape)}, the model has over {MAX_DENSE_WEIGHTS:,} weights outside its tables, "
                "which is the limit. Lower `hidden` or `width`."
            )
        return self.add_weight(shape=shape, initializer=initializer, trainable=trainable, name=name)

    @property
    def parameters(self) -> dict[str, Any]:
        return {weight.name: weight for weight in self.weights}

    def study(self, version: Version) -> None:
        """On the host, before training: read what `examples` needs to know of the newest version, such as counts."""

    def examples(self, window: Batch, random: np.random.Generator) -> Batch:
        """On the host: what to train on, from a window of stored rows. It is shuffled and cut into batches next."""
        return window

    def arrays(self, batch: Batch) -> Arrays:
        """On the host: a tower's inputs, from its slice of a batch. Only their first axis may vary in length."""
        raise NotImplementedError

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        """Logits, [B, T]. `inputs` holds the arrays and, as `table.array`, the vectors that each table has for them."""
        raise NotImplementedError

    def losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        """[B], before weighting."""
        raise NotImplementedError

    def targets(self, labels: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """On the host, from stored labels: each task's label, and whether the row counts for it. Both [B, T]."""
        raise NotImplementedError
