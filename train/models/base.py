"""The base class of every model: what the trainer needs from one. `click.Model` adds named features to it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import keras
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.fields import Fields
from ctrmill.train.data.order import Expand, Share
from ctrmill.train.embeddings.tables import Arrays, TableSpec, Tensors
from ctrmill.train.layers import naming
from ctrmill.train.settings import Settings
from ctrmill.train.tasks import kinds
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.task import Task


class BaseModel(keras.layers.Layer):  # type: ignore[misc]
    """A Keras layer from looked-up embeddings to logits. It knows nothing of devices, or of how tables are kept."""

    SETTINGS: ClassVar[type[Settings]]

    def __init__(self, settings: Settings, fields: Fields) -> None:
        super().__init__(name="model", autocast=False)
        self.built = True  # or else Keras would trace `call` to find the weights
        self.settings, self.fields = settings, fields
        self.tasks: Sequence[Task] = ()  # in the order of the logits; the first is the main one
        self._bind = cache(lambda *tasks: kinds.bind(tasks, fields))  # each batch asks for them
        self.batch_examples = settings.batch_size  # less, where one example stands for several rows of `batch_size`
        self.window_rows = settings.shuffle_buffer  # less, where one stored row stands for several
        self.make_examples: Expand | None = None  # where examples are not simply the stored rows

    @staticmethod
    def suggested(fields: Fields, rows: int, validated: bool, earlier: int = 0) -> dict[str, Any]:
        """Settings for so many training rows, with or without validation rows. A file or --set overrides them.

        `earlier` is the number of rows that a warm start's weights have been trained on.
        """
        return {}

    @property
    def task_kinds(self) -> list[Kind]:
        """Each task's `Kind`, which has its loss, outputs and metrics."""
        return self._bind(*self.tasks)

    @property
    def table_specs(self) -> Sequence[TableSpec]:
        raise NotImplementedError

    @property
    def named_weights(self) -> dict[str, Any]:
        """All weights but the tables', by the names that checkpoints and --trainable use."""
        return dict(naming.weights(self))

    @property
    def trainable_names(self) -> list[str]:
        """The tables, and then the other weights that can learn."""
        trainable = set(map(id, self.trainable_weights))
        dense = [name for name, weight in self.named_weights.items() if id(weight) in trainable]
        return [spec.name for spec in self.table_specs] + dense

    @property
    def is_listwise(self) -> bool:
        """Whether the loss looks at whole groups, so that no batch or tower may hold only a part of one."""
        return getattr(self.settings, "loss", None) == "listwise"

    @property
    def sums_over_batch(self) -> bool:
        """Whether a training pass needs sums over all towers' rows."""
        return any(naming.is_batch_norm(layer) for _, layer in naming.layers(self))

    def read_counts(self, version: Version) -> None:
        """Read what `make_examples` or `with_noise` needs of the newest version, on the host before training."""

    def check_rows(self, batch: Batch) -> None:
        """Look at a batch of training rows, to warn of odd ones. It runs on the host."""

    def with_noise(self, share: Share) -> Share:
        """Give training rows any random changes that the model is to learn from. It runs on the host."""
        return share

    def arrays(self, batch: Batch) -> Arrays:
        """Make a tower's input arrays from its rows. It runs on the host.

        Each has one entry a row, but for a list: `name` holds its ids end to end, `name.row` the row of each, and
        `name.index` [B, L] each row's places in `name`, padded with -1. An array whose name ends in `.shared` is
        the same for all rows, and one that ends in `.steps` may change the size of any axis between batches.
        """
        raise NotImplementedError

    def forward(self, inputs: Tensors) -> tf.Tensor:
        """Compute the logits. `inputs` has the arrays, and in place of ids, their embeddings under `table:array`."""
        raise NotImplementedError

    def row_losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        """Compute each row's loss, [B], before the rows' weights are applied."""
        raise NotImplementedError
