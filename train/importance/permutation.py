"""`permutation`: the log loss that held-out rows gain when one field is shuffled among them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.schema import Schema
from ctrmill.train.importance.subject import Subject, source
from ctrmill.train.inference import scoring
from ctrmill.train.report.findings import Method


def _mixed(rows: Batch, other: Batch, schema: Schema, name: str) -> Batch:
    """`rows`, with one field from `other`."""

    def pick(names: tuple[str, ...], own: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
        return np.where([each == name for each in names], others, own) if name in names else own

    return replace(
        rows,
        dense=pick(schema.dense, rows.dense, other.dense),
        sparse=pick(schema.sparse, rows.sparse, other.sparse),
        lists=tuple((other if each == name else rows).lists[index] for index, each in enumerate(schema.lists)),
    )


def _loss(subject: Subject, rows: Batch) -> float:
    """The mean over rows of the log losses of all the tasks that a row counts for."""
    tasks = scoring.score(subject.network, source(rows), negative_rate=subject.model.shape.negative_rate).values()
    weights = [float(task.weights.sum(dtype=np.float64)) for task in tasks]
    total = sum((task.metrics().logloss or 0) * weight for task, weight in zip(tasks, weights, strict=True))
    return total / (weights[0] or 1)


def score(subject: Subject) -> Method:
    rows, gains = subject.rows, {}
    shuffled = rows.take(np.random.default_rng(subject.choices.seed).permutation(len(rows)))
    before = _loss(subject, rows)
    with terminal.progress("Shuffling fields", len(subject.fields)) as advance:
        for name in subject.fields:
            gains[name] = _loss(subject, _mixed(rows, shuffled, subject.model.shape.schema, name)) - before
            advance(1, name)
    return Method(meaning="The log loss gained when the field is shuffled.", scores=gains)
