"""Skip-gram with negative sampling (Mikolov et al., 2013), as matrix products.

Sequences are laid end to end and cut into segments of S words. An example is a segment, the `window` words on either
side of it, and N negatives that its words share. One product then scores every word against all of these, and weights
pick out the pairs: none across sequences, and less with distance. C = S + 2 × window.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.vocabulary import counted_values
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import Arrays, TableSpec, Tensors
from ctrmill.train.layers import context
from ctrmill.train.models.base import BaseModel
from ctrmill.train.settings import Chance, Count, Optimizer, Settings, Size, within


@dataclass(frozen=True, kw_only=True)
class Word2VecSettings(Settings):
    """The settings of `word2vec`. `batch_size` and `shuffle_buffer` count words."""

    batch_size: int = 4096  # words a step
    shuffle_buffer: int = 1 << 20  # words
    optimizer: Optimizer = "rowwise-adagrad"
    learning_rate: float = 0.17
    decay: Literal["none", "linear", "cosine"] = "linear"
    compile: bool | None = True  # the step, with XLA; it is faster on CPUs too
    validations_per_epoch: int = 1  # there is nothing to validate, so this only paces checkpoints

    embedding_dim: Size = 128  # the width of the vectors
    window: Size = 5  # words on each side
    negatives: Count = 5  # for each pair: what the shared ones weigh together
    subsample: Chance = 0.001  # words with a larger share of the text are thinned out; 0 keeps all
    power: Annotated[float, within(-2, 2)] = 0.75  # negatives are drawn by their counts to this power
    segment: Size = 16  # words that share their negatives
    shared_negatives: Size = 32  # how many are drawn for each segment

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.batch_size % self.segment == 0, "batch_size", f"a multiple of segment ({self.segment})")


class Word2Vec(BaseModel):
    SETTINGS = Word2VecSettings
    settings: Word2VecSettings

    def __init__(self, settings: Word2VecSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        if len(fields.names) != 1 or fields.names != fields.lists:
            raise UsageError(
                f"word2vec needs data with one field, a list, and this has {len(fields.names)} fields and "
                f"{len(fields.lists)} lists. Prepare it with --recipe text or --recipe sequences."
            )
        self.make_examples = self._examples
        self.batch_examples = settings.batch_size // settings.segment
        self.span = settings.segment + 2 * settings.window
        self.centre = slice(settings.window, settings.window + settings.segment)
        # The original draws each word's window from 1 to `window`. This is the chance that it reaches a neighbour.
        distance = np.abs(np.arange(self.span) - np.arange(self.span)[self.centre, None])
        self.reach = (np.maximum(1 - (distance - 1) / settings.window, 0) * (distance > 0)).astype(np.float32)

    @property
    def table_specs(self) -> Sequence[TableSpec]:
        settings, ids, dim = self.settings, self.fields.id_ranges(self.fields.names), self.settings.embedding_dim
        return [
            TableSpec(name, ids, dim, (array,), init_range, settings.table_dtype, settings.table_device)
            for name, array, init_range in (("vectors", "words", 1 / dim), ("contexts", "targets", 0.0))
        ]

    def read_counts(self, version: Version) -> None:
        settings, values = self.settings, counted_values(version.vocabulary, self.fields.names[0])
        if len(values) < 2:
            raise DataError(f"{version.path} has {len(values)} values with ids of their own. Lower --min-count.")
        self.ids, counts = np.asarray(values["id"]), np.maximum(np.asarray(values["count"], np.float64), 1)
        self.noise = np.cumsum(counts**settings.power)
        ratio = (settings.subsample or 1) * counts.sum() / counts
        self.kept_share = np.zeros(self.fields.ids, np.float32)  # rare words, whose id is reserved, all go
        self.kept_share[self.ids] = np.sqrt(ratio) + ratio
        length = version.manifest.fields[0].values / max(version.manifest.splits["train"].rows, 1)
        self.window_rows = math.ceil(max(settings.shuffle_buffer, 4 * settings.batch_size) / max(length, 1))

    def _examples(self, window: Batch, random: np.random.Generator) -> Batch:
        """Cut sequences into examples. `sparse` has C words and N negatives, and `dense` each word's sequence."""
        settings, (sequences,) = self.settings, window.lists
        words = np.asarray(sequences.flatten())
        kept = random.random(len(words), np.float32) < self.kept_share.take(words, mode="clip")
        kept |= (words < 0) | (words >= self.fields.ids)  # for the table to refuse
        words, owners = words[kept], np.asarray(sequences.value_parent_indices())[kept]
        # Whole batches only. The loss is a mean, so the words of a short one would get outsize gradients.
        count = math.ceil(max(len(words), 1) / settings.batch_size) * self.batch_examples
        padding = settings.window, count * settings.segment + settings.window - len(words)
        starts = np.pad(np.diff(owners, prepend=-1) != 0, padding, constant_values=True)  # padding pairs with nothing
        words = np.pad(words, padding, constant_values=self.ids[0])
        words, starts = (sliding_window_view(each, self.span)[:: settings.segment] for each in (words, starts))
        draws = random.random((count, settings.shared_negatives)) * self.noise[-1]
        negatives = self.ids[np.searchsorted(self.noise, draws)]
        return Batch(np.zeros((count, 0), np.int32), starts.cumsum(1, np.float32), np.hstack([words, negatives]))

    def arrays(self, batch: Batch) -> Arrays:
        ids = batch.sparse
        return {"words": ids[:, self.centre], "targets": ids, "target_ids": ids, "sequences": batch.dense}

    def forward(self, inputs: Tensors) -> tf.Tensor:
        """Score each centre word against its segment's words and negatives: [B, S, C + N]."""
        return context.note("logits", tf.matmul(inputs["vectors:words"], inputs["contexts:targets"], transpose_b=True))

    def row_losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        """Compute each segment's loss, as the mean over its words."""
        settings, sequences, targets = self.settings, inputs["sequences"], inputs["target_ids"]
        pairs = tf.cast(sequences[:, self.centre, None] == sequences[:, None, :], tf.float32) * self.reach
        # A negative counts once for each of a word's pairs, but not for one whose neighbour it happens to be.
        misses = tf.cast(targets[:, : self.span, None] != targets[:, None, self.span :], tf.float32)
        noise = tf.matmul(pairs, misses) * (settings.negatives / settings.shared_negatives)
        signs = np.repeat(np.array([-1, 1], np.float32), [self.span, settings.shared_negatives])
        weighted = tf.concat([pairs, noise], 2) * tf.math.softplus(logits * signs)
        return tf.reduce_sum(weighted, (1, 2)) / settings.segment
