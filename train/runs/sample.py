"""A sample of stored rows, and the rates and means that a new model's outputs start from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.train.data.fields import Fields
from ctrmill.train.data.parts import PartReader, count_rows
from ctrmill.train.layers.knots import fit_knots

RATE_ROWS, RATE_PARTS, KNOT_ROWS = 1 << 18, 32, 100_000


def sample(parts: Sequence[PartReader], rows: int) -> Batch | None:
    """Up to `rows` rows. Every part gives its share, as versions differ, and parts do if they were not shuffled."""
    filled, total = [part for part in parts if part.rows], count_rows(parts)
    heads = [next(rebatch(part.read(), -(-part.rows * rows // total))) for part in filled]
    return Batch.concat(heads).slice(0, rows) if heads else None


def with_knots(
    fields: Fields, train: Sequence[PartReader], count: int, kept: Mapping[str, tuple[float, ...]]
) -> Fields:
    """Give each number at most `count` knots: those in `kept`, which a warm start's weights need, or else new ones."""
    new = [name for name in fields.numeric if name not in kept]
    rows = sample(train[:: len(train) // RATE_PARTS + 1], KNOT_ROWS) if new else None
    knots = {name: kept.get(name, ()) for name in fields.numeric}
    if rows is None:
        return replace(fields, knots=knots)
    for name in new:
        values, (factor, offset) = rows.dense[:, fields.schema.dense.index(name)], fields.rescaled.get(name, (1, 0))
        knots[name] = fit_knots(np.where(values == 0, values, values * factor + offset), count)
    return replace(fields, knots=knots)


def with_weighted_rates(fields: Fields, train: Sequence[PartReader]) -> Fields:
    """Fill in from a sample what a manifest does not count: the rates of classes, and of rows that have weights."""
    wanted = fields.schema.weight or fields.classes
    rows = sample(train[:: len(train) // RATE_PARTS + 1], RATE_ROWS) if wanted else None
    if rows is None or not (weights := np.ones(len(rows)) * (1 if rows.weight is None else rows.weight)).any():
        return fields
    lightest = weights[weights > 0].min()  # half a row of each class keeps a rate off 0 and 1
    labels, numbered = np.hsplit(rows.labels, [len(fields.labels)])
    for (name, classes), numbers in zip(fields.classes.items(), numbered.T, strict=True):
        counts = np.bincount(numbers + 1, weights, len(classes) + 1)[1:] + lightest / 2
        fields = replace(fields, class_rates=fields.class_rates | {name: tuple((counts / counts.sum()).tolist())})
    if rows.weight is None:
        return fields
    rates = (weights @ (labels == 1) + lightest / 2) / (weights @ (labels >= 0) + lightest)
    totals = weights @ ~np.isnan(rows.targets)
    means = np.divide(weights @ np.nan_to_num(rows.targets), totals, np.array(fields.target_means), where=totals > 0)
    return replace(
        fields,
        label_rates=tuple(rates.clip(1e-12, 1 - 1e-12).tolist()),
        target_means=tuple(means.tolist()),
    )
