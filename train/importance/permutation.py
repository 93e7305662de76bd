"""`permutation`: the loss that held-out rows gain when one field is shuffled among them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data.parts import in_memory
from ctrmill.train.importance.ranked_model import RankedModel
from ctrmill.train.inference import scoring
from ctrmill.train.report.findings import Method
from ctrmill.train.tasks.task import scales


def _mixed(rows: Batch, other: Batch, schema: Schema, name: str) -> Batch:
    """`rows`, with one field from `other`."""

    def pick(names: tuple[str, ...], own: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
        return np.where([each == name for each in names], others, own) if name in names else own

    return replace(
        rows,
        dense=pick(schema.dense, rows.dense, other.dense),
        sparse=pick(schema.sparse, rows.sparse, other.sparse),
        lists=tuple((other if each == name else rows).lists[index] for index, each in enumerate(schema.lists)),
        vectors=tuple((other if each == name else rows).vectors[at] for at, (each, _) in enumerate(schema.vectors)),
    )


def _loss(ranked: RankedModel, rows: Batch) -> float:
    """The mean over rows of all their tasks' losses: log loss, or half a target's squared error in its spreads."""
    model, total = ranked.model, 0.0
    tasks = list(scoring.count(ranked.network, in_memory(rows), model.fields.negative_rate).values())
    for counts, spread in zip(tasks, scales(model.tasks, model.fields)[1], strict=True):
        found = counts.metrics()
        total += counts.weight * (found.logloss or ((found.rmse or 0) / spread) ** 2 / 2)
    return float(total / (max(counts.weight for counts in tasks) or 1))


def score(ranked: RankedModel) -> Method:
    rows, gains = ranked.rows, {}
    shuffled = rows.take(np.random.default_rng(ranked.options.seed).permutation(len(rows)))
    before = _loss(ranked, rows)
    with terminal.progress("Shuffling fields", len(ranked.fields)) as advance:
        for name in ranked.fields:
            gains[name] = _loss(ranked, _mixed(rows, shuffled, ranked.model.fields.schema, name)) - before
            advance(1, name)
    loss = "loss" if any(task.is_target(ranked.model.fields) for task in ranked.model.tasks) else "log loss"
    return Method(meaning=f"The {loss} gained when the field is shuffled.", scores=gains)
