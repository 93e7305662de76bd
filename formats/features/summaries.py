"""Summaries of a column of numbers, which transforms are fitted to.

Summaries of two sets of rows add up exactly, so a fit has the same bits however the rows were shared among tasks.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

MAX_BINS = 1 << 14

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]  # how many rows hold each value


def exact_sum(values: Floats, counts: Counts) -> Fraction:
    """Compute Σ values × counts with no rounding. Each round takes the leading bits (Rump, Ogita and Oishi)."""
    total, spare_bits = Fraction(0), int(counts.sum()).bit_length() + 1
    while largest := max(values.max(initial=0), -values.min(initial=0)):
        pivot = math.ldexp(1, math.frexp(largest)[1] + spare_bits)
        leading = values + pivot - pivot
        total += Fraction((leading * counts).sum())
        values = values - leading
    return total


def exact_squares(values: Floats, counts: Counts) -> Fraction:
    """Compute Σ values² × counts with no rounding, by splitting each value in halves that multiply exactly."""
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
    low = values - high
    return exact_sum(high * high, counts) + 2 * exact_sum(high * low, counts) + exact_sum(low * low, counts)


@dataclass(frozen=True)
class Moments:
    """The count and range of some numbers, and the exact sums of them and of their squares."""

    count: int
    least: float
    most: float
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)

    def __add__(self, other: "Moments") -> "Moments":
        ends = min(self.least, other.least), max(self.most, other.most)
        return Moments(self.count + other.count, *ends, self.total + other.total, self.squares + other.squares)


@dataclass(frozen=True)
class Histogram:
    """Counts of numbers, rounded down by as few bits as leave at most `MAX_BINS` bins.

    The rounding depends on the set of numbers alone, and not on the order in which histograms are added.
    """

    bins: NDArray[np.int64]
    counts: NDArray[np.int64]
    dropped: int = 0

    @staticmethod
    def of(values: Floats, counts: Counts) -> "Histogram":
        bins = _ordered(values.view(np.int64))
        order = np.argsort(bins)
        return Histogram(bins[order], counts[order])._coarse()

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

    def edges(self, buckets: int) -> Floats:
        """Find the edges between buckets of equal counts. A value that would fill several gets one to itself."""
        below = np.cumsum(self.counts)
        places = np.unique(np.searchsorted(below * buckets, np.arange(1, buckets) * below[-1]) + 1)
        return _ordered(self.bins[places[places < len(self.bins)]] << self.dropped).view(np.float64)


def _ordered(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map the bits of floats to integers that sort as the floats do. Applying it twice gives the bits back."""
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))
