"""Measures how far a field's training values differ between two versions: 0 is alike, and 1 is nothing in common."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import rebatch
from ctrmill.formats.features import vocabulary
from ctrmill.formats.features.summaries import Floats
from ctrmill.formats.features.transforms import DECIMALS
from ctrmill.formats.store.datasets import split_rows
from ctrmill.formats.store.versions import Version

SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class ValueCounts:
    """How often each value of a categorical field was seen in training rows, from the vocabulary."""

    values: pa.Array  # those that have an id of their own
    counts: Floats
    missing: float | None  # None where they count as rare
    rare: float

    @staticmethod
    def read(version: Version, field: str) -> "ValueCounts":
        rows = vocabulary.read_vocabulary(version.vocabulary, pc.field("field") == field)
        value = pc.field("value")
        named = rows.filter(value != "")
        missing, rare = (float(rows.filter(kind)["count"].to_numpy().sum()) for kind in (value == "", value.is_null()))
        reserved = (missing, rare) if rows["value"].null_count else (None, missing)
        return ValueCounts(named["value"].combine_chunks(), named["count"].to_numpy().astype(np.float64), *reserved)

    @property
    def total(self) -> float:
        return float(self.counts.sum()) + (self.missing or 0) + self.rare

    def indices_in(self, other: "ValueCounts") -> NDArray[np.int64]:
        """Find the index of each of these values among the other's, or -1 if it is not there."""
        return np.asarray(pc.index_in(self.values, other.values).fill_null(-1), np.int64)

    def histogram(self, counts: Floats) -> Floats:
        """Append two bins to the `counts` of some values: one for missing values, and one for all the rest."""
        return np.append(counts, [self.missing or 0, self.total - counts.sum() - (self.missing or 0)])


def distance_since(ancestor: ValueCounts, child: ValueCounts) -> float | None:
    """Total variation distance between an ancestor's rows and those counted after it, on the ancestor's ids.

    Counts accumulate, and the values that the child admitted were rare before, so the subtraction is exact.
    """
    before = ancestor.histogram(ancestor.counts)
    return _distance(before, child.histogram(np.append(child.counts, 0)[ancestor.indices_in(child)]) - before)


def distance_between(a: ValueCounts, b: ValueCounts) -> float | None:
    """Total variation distance between two vocabularies' rows.

    A value that one side lacks may hide among that side's rare values. It is given the benefit of that doubt, or else
    a change of size or threshold would pass for drift.
    """
    if not (a.total and b.total):
        return None
    if a.missing is None or b.missing is None:
        a, b = (replace(side, missing=None, rare=side.rare + (side.missing or 0)) for side in (a, b))
    in_b = a.indices_in(b)
    only_a, only_b = a.counts[in_b < 0], b.counts[b.indices_in(a) < 0]
    left = np.concatenate([a.counts[in_b >= 0], only_a, _hidden(only_b / b.total, a)])
    right = np.concatenate([b.counts[in_b[in_b >= 0]], _hidden(only_a / a.total, b), only_b])
    return _distance(a.histogram(left), b.histogram(right))


def _hidden(shares: Floats, side: ValueCounts) -> Floats:
    """Estimate the counts of values that have no id in `side`, from their `shares` in the other version.

    None may exceed `side`'s smallest count, and their sum may not exceed its count of rare values.
    """
    counts: Floats = np.minimum(shares * side.total, side.counts.min(initial=np.inf))
    return counts * (side.rare / counts.sum()) if counts.sum() > side.rare else counts


def _distance(a: Floats, b: Floats) -> float | None:
    return float(np.abs(a / a.sum() - b / b.sum()).sum() / 2) if a.sum() > 0 and b.sum() > 0 else None


class NumberSample:
    """A sample of a version's numeric fields: its first training rows."""

    def __init__(self, version: Version) -> None:
        manifest, rows = version.manifest, next(rebatch(split_rows(version, "train"), SAMPLE_ROWS), None)
        self.stored = dict(zip(manifest.schema.dense, rows.dense.T.astype(np.float64), strict=True)) if rows else {}
        rules = version.recipe.numeric
        # Two versions' numbers can be compared only if all that comes before and after the scaling is the same.
        self.meanings = {name: (rule.build(0).log, rule.default, rule.clamp) for name, rule in rules.items()}
        fitted = {name: manifest.statistics.get(name, {}) for name in self.stored}
        self.scaling = {name: (each.get("shift", 0), each.get("scale", 1)) for name, each in fitted.items()}
        absent = {field.name for field in manifest.fields if field.missing or field.unreadable}
        # Clamped numbers, and missing ones that are stored as 0, cannot be put back on their own scale.
        self.lossy = {name for name, rule in rules.items() if rule.clamp or (name in absent and rule.default is None)}

    def ks_statistic(self, other: "NumberSample", name: str) -> float | None:
        """The Kolmogorov-Smirnov statistic: the largest gap between the two samples' cumulative shares."""
        if name not in self.stored or name not in other.stored:
            return None
        rescaled = name in self.lossy | other.lossy and self.scaling[name] != other.scaling[name]
        if rescaled or self.meanings[name] != other.meanings[name]:
            return None
        (low, high), (other_low, other_high) = self._bounds(name), other._bounds(name)
        return max(_lead(high, other_low), _lead(other_high, low))

    def _bounds(self, name: str) -> tuple[Floats, Floats]:
        """Undo a field's scaling. Returns the least and the most that each number can have been, both sorted."""
        stored, (shift, scale) = np.sort(self.stored[name]), self.scaling[name]
        rounding = 10.0**-DECIMALS + np.abs(stored) * 2.0**-23
        return (stored - rounding) * scale + shift, (stored + rounding) * scale + shift


def _lead(a: Floats, b: Floats) -> float:
    """Return the most by which the empirical CDF of `a` exceeds that of `b`. Both must be sorted."""
    return float((np.arange(1, len(a) + 1) / len(a) - np.searchsorted(b, a, "right") / len(b)).max())
