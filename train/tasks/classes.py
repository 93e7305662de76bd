"""The kind of task whose answer is one of several classes, such as a rating or a topic."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks.figures import Codes, Figures, Floats, Metric, TextTable
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.label import LOG_LOSS
from ctrmill.train.tasks.measures import Answers, Measures, Terms
from ctrmill.train.tasks.meter import Meter
from ctrmill.train.tasks.paired import PairedRows
from ctrmill.train.tasks.signals import Signal, share
from ctrmill.train.tasks.task import Task

if TYPE_CHECKING:
    from tensorflow import Tensor

SHOWN_CLASSES = 10  # in the confusion table. Any others share a row and a column
ACCURACY = Metric("accuracy", "accuracy", 1, "the share of rows whose best class is right")


class _ClassMeter(Meter):
    """Adds `confusion` to the first segment if it is the only one: rows by true class, and then by best class."""

    def __init__(self, kind: "Classes") -> None:
        super().__init__(kind)
        self._classes, self._confusion = kind.classes, np.zeros((kind.width, kind.width), np.int64)

    def add(self, truths: Floats, logits: Floats, weights: Floats, segments: Codes, groups: pa.Array | None) -> None:
        super().add(truths, logits, weights, segments, groups)
        np.add.at(self._confusion, (truths.astype(np.intp), logits.argmax(1)), 1)

    def details(self) -> list[Figures]:
        found, names = super().details(), self._classes
        if len(found) == 1:
            rows = zip(names, self._confusion, strict=True)
            found[0]["confusion"] = {name: {names[at]: int(row[at]) for at in row.nonzero()[0]} for name, row in rows}
        return found


class Classes(Kind):
    """A logit for each class, trained by softmax cross-entropy. A truth is the number of a class."""

    name, noun, plural = "classes", "label of several classes", "labels of several classes"
    metrics, watched = (LOG_LOSS, ACCURACY), ACCURACY

    def __init__(self, task: Task, fields: Fields, first_logit: int) -> None:
        super().__init__(task, fields, first_logit)
        self._column, self.classes = fields.schema.all_labels.index(task.labels[0]), fields.classes[task.labels[0]]
        self.width, self.absurd_loss = len(self.classes), 2 * math.log(len(self.classes))
        self._rates = fields.class_rates.get(task.labels[0], (1 / self.width,) * self.width)
        self.entropy = -sum(rate * math.log(rate) for rate in self._rates)

    @staticmethod
    def columns(fields: Fields) -> tuple[str, ...]:
        return fields.schema.classes

    def read(self, rows: Batch) -> NDArray[np.floating]:
        """Give each row's class number, or NaN for a class that a later version added and that has no logit."""
        numbers = rows.labels[:, self._column]
        return np.where((numbers >= 0) & (numbers < self.width), numbers, np.nan)

    def prior(self) -> list[float]:
        return [*map(math.log, self._rates)]

    def loss(self, truths: "Tensor", logits: "Tensor", settings: object) -> "Tensor":
        import tensorflow as tf

        chosen = tf.cast(truths == tf.range(self.width, dtype=tf.float32), tf.float32)
        return -tf.reduce_sum(chosen * tf.nn.log_softmax(logits), 1, keepdims=True)

    def outputs(self, logits: "Tensor", suffix: str) -> dict[str, "Tensor"]:
        """The best `class`, its probability as `score`, and each class's as `probability_<class>`."""
        import tensorflow as tf

        chances = tf.nn.softmax(logits)
        each = {f"probability{suffix}_{name}": chances[:, at] for at, name in enumerate(self.classes)}
        best = tf.gather(tf.constant(self.classes), tf.argmax(logits, 1))
        return {f"class{suffix}": best, f"score{suffix}": tf.reduce_max(chances, 1)} | each

    def terms(self, truths: Floats, logits: Floats) -> Terms:
        shifted = logits - logits.max(1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(truths)), truths.astype(np.intp)]
        return {"logloss": (losses, 1), "accuracy": (1.0 * (logits.argmax(1) == truths), 1)}

    def signals(self, truths: Floats) -> Iterator[Signal]:
        for name, rows in zip(self.classes, np.bincount(truths.astype(np.intp), minlength=self.width), strict=True):
            yield from share(f"share of '{self.task.name}' that is '{name}'", "share", rows, len(truths))

    def meter(self, groups: object = None) -> Meter:
        return _ClassMeter(self)

    def shared_rows(self, other: Kind, truths: Floats, theirs: Floats) -> NDArray[np.bool_] | None:
        """Mask the rows whose class both runs know, though they may know other classes or number them otherwise."""
        assert isinstance(other, Classes)
        own_numbers = {name: at for at, name in enumerate(self.classes)}
        both, as_own = ~np.isnan(truths + theirs), np.array([own_numbers.get(name, -1) for name in other.classes])
        return both if both.any() and (as_own[theirs[both].astype(np.intp)] == truths[both]).all() else None

    def compare(self, other: Measures, a: Answers, b: Answers, rows: PairedRows) -> Figures:
        """Compare on the classes that both models know, or one would lose for having learned a new class."""
        assert isinstance(other, Classes)
        a = a[0], np.where(np.isin(self.classes, other.classes), a[1], -np.inf)
        b = b[0], np.where(np.isin(other.classes, self.classes), b[1], -np.inf)
        return super().compare(other, a, b, rows)

    @classmethod
    def tables(cls, name: str, figures: Figures) -> Iterator[TextTable]:
        """The confusion table, of the commonest classes."""
        confusion: dict[str, dict[str, int]] = figures["confusion"]
        common = dict(Counter({own: sum(row.values()) for own, row in confusion.items()}).most_common(SHOWN_CLASSES))
        titles, cells = {own: own if own in common else "(others)" for own in confusion}, Counter[tuple[str, str]]()
        for true, row in confusion.items():
            for best, rows in row.items():
                cells[titles[true], titles[best]] += rows
        shown = sorted(dict.fromkeys(titles.values()), key=lambda title: title not in common)
        yield [f"{name}: true ↓, best →", *shown], [[true, *(cells[true, best] for best in shown)] for true in shown]
