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
from ctrmill.train.report.findings import Method


def _mixed(rows: Batch, other: Batch, schema: Schema, name: str) -> Batch:
    """Copy `rows`, with the field `name` taken from `other`."""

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
    """Give the mean over rows of the sum of their tasks' losses."""
    meters = ranked.scorer.meters(in_memory(rows), ranked.model.fields.negative_rate)
    pairs = zip(ranked.scorer.kinds, meters, strict=True)
    total = sum(meter.weight * kind.mean_loss(meter.metrics()[0]) for kind, meter in pairs)
    return total / (max(meter.weight for meter in meters) or 1)


def by_permutation(ranked: RankedModel) -> Method:
    rows, gains = ranked.rows, {}
    shuffled = rows.take(np.random.default_rng(ranked.options.seed).permutation(len(rows)))
    before = _loss(ranked, rows)
    with terminal.progress("Shuffling fields", len(ranked.fields)) as advance:
        for name in ranked.fields:
            gains[name] = _loss(ranked, _mixed(rows, shuffled, ranked.model.fields.schema, name)) - before
            advance(1, name)
    return Method(meaning="The loss gained when the field is shuffled.", scores=gains)
