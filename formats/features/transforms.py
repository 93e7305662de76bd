"""What is fitted to numbers, and how they become dense values or buckets.

Totals are exact, so what is fitted has the same bits however the rows were shared among tasks.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block, Mask
from ctrmill.formats.features.recipe import Numbers, Recipe

DECIMALS = 6  # all that the text format holds
MAX_BINS = 1 << 14

Floats = NDArray[np.float64]
Statistics = dict[str, dict[str, Any]]  # by field: `shift` and `scale`, or `edges`


def filled(numbers: Floats, rule: Numbers) -> Floats:
    """Numbers with the default in place of missing and unreadable ones, or NaN if there is no default."""
    return np.where(np.isfinite(numbers), numbers, np.nan if rule.default is None else rule.default)


def _logged(numbers: Floats, rule: Numbers) -> Floats:
    return np.copysign(np.log1p(np.abs(numbers)), numbers) if rule.log else numbers


def dense(numbers: Floats, rule: Numbers, fitted: dict[str, Any]) -> NDArray[np.float32]:
    """(x − shift) / scale, after the default and the log, to 6 decimals. 0 where there is no number."""
    values = _logged(filled(numbers, rule), rule)
    if rule.scale:
        with np.errstate(over="ignore"):
            values = (values - fitted["shift"]) / fitted["scale"]
    values = values.clip(0, 1) if rule.clamp else values.clip(-cells.LARGEST, cells.LARGEST)
    if rule.default is None:
        values[np.isnan(values)] = 0
    return (values.round(DECIMALS) + 0.0).astype(np.float32)  # adding 0 turns −0 into 0


def log_squared(numbers: Floats, rule: Numbers) -> pa.DictionaryArray:
    """floor((ln x)²) for x > 2, and otherwise x without its fraction, as text."""
    values = filled(numbers, rule)
    buckets = np.where(values > 2, np.log(np.maximum(values, 2)) ** 2, np.maximum(values, -1e18))
    coded = pa.array(np.trunc(buckets) + 0.0).dictionary_encode()
    return pa.DictionaryArray.from_arrays(coded.indices, cells.text(coded.dictionary))


def quantile(numbers: Floats, rule: Numbers, fitted: dict[str, Any]) -> NDArray[np.int64]:
    """How many edges are at or below each number; -1 where there is none."""
    values = filled(numbers, rule)
    return np.where(np.isnan(values), -1, np.searchsorted(fitted["edges"], values, "right"))


def _exact_sum(values: Floats) -> Fraction:
    """Each round takes from every value the leading bits that add up with no rounding (Rump, Ogita and Oishi)."""
    total = Fraction(0)
    while largest := max(values.max(initial=0), -values.min(initial=0)):
        pivot = math.ldexp(1, math.frexp(largest)[1] + len(values).bit_length() + 1)
        leading = values + pivot - pivot
        total += Fraction(leading.sum())
        values = values - leading
    return total


@dataclass(frozen=True)
class Moments:
    count: int
    least: float
    most: float
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)

    @staticmethod
    def of(values: Floats, rule: Numbers) -> "Moments":
        ends = len(values), float(values.min()), float(values.max())
        if rule.scale == "min-max":
            return Moments(*ends)
        if rule.log:
            return Moments(*ends, _exact_sum(values), _exact_sum(values * values))
        # The spread of timestamps, say, would be lost in the rounding of their squares; halves multiply exactly.
        spread = values * (2.0**27 + 1)
        high = spread - (spread - values)
        low = values - high
        squares = _exact_sum(high * high) + 2 * _exact_sum(high * low) + _exact_sum(low * low)
        return Moments(*ends, _exact_sum(values), squares)

    def __add__(self, other: "Moments") -> "Moments":
        ends = min(self.least, other.least), max(self.most, other.most)
        return Moments(self.count + other.count, *ends, self.total + other.total, self.squares + other.squares)

    def fit(self, rule: Numbers) -> dict[str, Any]:
        if rule.scale == "min-max" or self.least == self.most:
            return {"shift": self.least, "scale": self.most - self.least or 1.0}
        mean = self.total / self.count
        return {"shift": float(mean), "scale": math.sqrt(max(float(self.squares / self.count - mean**2), 0)) or 1.0}


@dataclass(frozen=True)
class Histogram:
    """Counts of numbers, less as few of their last bits as leave `MAX_BINS` bins.

    That depends on the set of numbers alone, and not on the order in which histograms merge.
    """

    bins: NDArray[np.int64]
    counts: NDArray[np.int64]
    dropped: int = 0

    @staticmethod
    def of(values: Floats) -> "Histogram":
        return Histogram(*np.unique(_ordered(values.view(np.int64)), return_counts=True))._coarse()

    def __add__(self, other: "Histogram") -> "Histogram":
        dropped = max(self.dropped, other.dropped)
        bins = np.concatenate([part.bins >> (dropped - part.dropped) for part in (self, other)])
        order = np.argsort(bins, kind="stable")
        return Histogram(bins[order], np.concatenate([self.counts, other.counts])[order], dropped)._coarse()

    def _coarse(self) -> "Histogram":
        changes, bits = self.bins[1:] ^ self.bins[:-1], 0
        while np.count_nonzero(changes >> bits) >= MAX_BINS:
            bits += 1
        firsts = np.flatnonzero(np.append(True, changes >> bits))
        return Histogram(self.bins[firsts] >> bits, np.add.reduceat(self.counts, firsts), self.dropped + bits)

    def fit(self, rule: Numbers) -> dict[str, Any]:
        buckets, below = rule.quantiles or 1, np.cumsum(self.counts)
        # An edge follows the bin that fills a share, so a value that fills several has a bucket to itself.
        places = np.unique(np.searchsorted(below * buckets, np.arange(1, buckets) * below[-1]) + 1)
        edges = _ordered(self.bins[places[places < len(self.bins)]] << self.dropped)
        return {"edges": edges.view(np.float64).tolist()}


def _ordered(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """The bits of floats as integers in the same order, and back."""
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))


@dataclass(frozen=True)
class Totals:
    """What training rows add up to, but for the counts of values. `Totals()` is zero, and totals add."""

    values: Counter[str] = field(default_factory=Counter)  # by field, as in a `FieldSummary`
    missing: Counter[str] = field(default_factory=Counter)
    unreadable: Counter[str] = field(default_factory=Counter)
    numbers: dict[str, Any] = field(default_factory=dict)  # `Moments` or a `Histogram`

    @staticmethod
    def of(block: Block, recipe: Recipe, mask: Mask = None, *, fitting: bool = True) -> "Totals":
        """`numbers` is left empty unless they are for `fitting`."""
        totals = Totals()
        mask = np.ones(len(block), bool) if mask is None else mask
        rows = np.flatnonzero(mask)
        for name in recipe.rules:
            if name in recipe.numeric:
                numbers = block.numbers(name)[rows]
                totals.values[name], totals.missing[name] = len(rows), int(np.count_nonzero(np.isnan(numbers)))
                totals.unreadable[name] = int(np.count_nonzero(np.isinf(numbers)))
                if fitting:
                    totals._add_numbers(name, recipe.numeric[name], numbers)
            elif (offsets := block.offsets(name)) is not None:
                empty = int(np.count_nonzero((np.diff(offsets) == 0) & mask))
                totals.values[name], totals.missing[name] = len(block.codes(name, mask)) + empty, empty
            else:
                blank = block.codes(name) == pc.index(block.values(name), "").as_py()
                totals.values[name], totals.missing[name] = len(rows), int(np.count_nonzero(blank & mask))
        return totals

    def _add_numbers(self, name: str, rule: Numbers, numbers: Floats) -> None:
        if not (rule.scale or rule.quantiles):
            return
        values = (numbers[np.isfinite(numbers)] if rule.default is None else filled(numbers, rule)) + 0.0
        if rule.fit_max:
            values = np.minimum(values, rule.fit_max[rule.fields.index(name)])
        if len(values):
            self.numbers[name] = Histogram.of(values) if rule.quantiles else Moments.of(_logged(values, rule), rule)

    def __add__(self, other: "Totals") -> "Totals":
        both = {name: self.numbers[name] + other.numbers[name] for name in self.numbers.keys() & other.numbers.keys()}
        tallies = self.values + other.values, self.missing + other.missing, self.unreadable + other.unreadable
        return Totals(*tallies, self.numbers | other.numbers | both)

    def fit(self, recipe: Recipe) -> Statistics:
        """The statistics of a manifest. A field with no numbers is left unscaled."""
        fitted: Statistics = {}
        for name, rule in recipe.numeric.items():
            if name in self.numbers:
                fitted[name] = self.numbers[name].fit(rule)
            elif rule.scale or rule.quantiles:
                fitted[name] = {"edges": []} if rule.quantiles else {"shift": 0.0, "scale": 1.0}
        return fitted
