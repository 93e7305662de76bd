"""Tells layers about the pass that they are called in: whether it trains, its padding, and its random bits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

import tensorflow as tf

from ctrmill.train.embeddings import hashing
from ctrmill.train.embeddings.tables import Tensors


@dataclass(frozen=True)
class Pass:
    """Describes one tower's pass over its share of a batch. The default, `Pass()`, is for scoring."""

    training: bool = False
    trained: frozenset[int] = frozenset()  # the `id` of each weight that is not frozen
    keys: tf.Tensor | None = None  # [B]: from `hashing.row_keys`
    present: tf.Tensor | None = None  # [B]: 1 for a row, 0 for padding
    total: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]] = list  # sums tensors over the towers
    noted: Tensors = field(default_factory=dict)
    draws: Iterator[int] = field(default_factory=count)

    def random_bits(self, sizes: Sequence[int | tf.Tensor]) -> tf.Tensor:
        """Draw uint32 [B, *sizes], which follow from the seed, the step and each row's place in the whole batch."""
        return hashing.bits(self.keys, sizes, next(self.draws))

    def weights_of_rows(self, values: tf.Tensor) -> tf.Tensor:
        """Reshape `present` so that it can multiply `values` [B, ...]."""
        return tf.reshape(self.present, [-1, *[1] * (values.shape.rank - 1)])


_current = ContextVar[Pass]("pass")


def current() -> Pass:
    return _current.get(None) or Pass()


@contextmanager
def using(this: Pass) -> Iterator[Pass]:
    token = _current.set(this)
    try:
        yield this
    finally:
        _current.reset(token)


def note(name: str, values: tf.Tensor) -> tf.Tensor:
    """Offer a tensor [B, ...] to --watch."""
    current().noted[name] = values
    return values
