"""The building blocks of generated logs: categorical and count fields, with their frequencies and effects."""

import binascii
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ranks = NDArray[np.int64]  # 0 is a field's commonest value; -1 is missing

MAX_DAYS = 1000
_TURN = 0.06  # radians a day: how fast effects and frequencies drift
_LIFETIME = 20  # days, after which a value of a large field gives its rank to a new one


@dataclass(frozen=True)
class DrawnRows:
    table: pa.Table
    logits: dict[str, Floats]  # the true ones, by label. Those of later labels assume that the first is 1


@dataclass(frozen=True)
class Roles:
    """The fields, by how much they say about the label."""

    strong: tuple[str, ...]
    pair: tuple[str, ...]  # these matter only through their interaction
    weak: tuple[str, ...]
    noise: tuple[str, ...]


@dataclass(frozen=True)
class World:
    """The distribution of one kind of log."""

    draw: Callable[[np.random.Generator, int, int], DrawnRows]  # (generator, rows, day)
    roles: Roles
    header: bool


def draw_labels(rng: np.random.Generator, logits: Floats) -> NDArray[np.int8]:
    return (rng.logistic(size=len(logits)) < logits).astype(np.int8)


def world_rng(*key: object) -> np.random.Generator:
    """Make a generator for the distribution's own parameters. It depends on `key`, and never on the user's seed."""
    return np.random.default_rng(zlib.crc32(" ".join(map(str, key)).encode()))


@dataclass(frozen=True)
class CategoryField:
    """A field whose value of rank r has a frequency like (r + offset) ** -skew."""

    name: str
    size: int  # below 2 ** 24
    skew: float
    offset: float
    missing: float = 0.0

    def draw(self, rng: np.random.Generator, rows: int, day: int) -> Ranks:
        offset, first, last = _curve(self, day)
        ranks = ((rng.random(rows) * (last - first) + first) ** (1 / (1 - self.skew)) - offset).astype(np.int64)
        if self.missing:
            ranks |= -(rng.random(rows) < self.missing).view(np.int8)  # sets -1, without np.where's branches
        return np.minimum(ranks, self.size - 1)

    def shares(self, count: int, day: int) -> Floats:
        """The frequencies of the first `count` ranks, among values that are not missing."""
        offset, first, last = _curve(self, day)
        return np.diff((np.arange(min(count, self.size) + 1) + offset) ** (1 - self.skew)) / (last - first)

    def effect(self, ranks: Ranks, day: int, head: int, purpose: str = "click") -> Floats:
        """Return each value's effect: of mean 0 and variance 1 over rows, and 0 beyond the first `head` ranks."""
        table = _effects(self, day, head, purpose)
        return table[np.minimum(ranks, len(table) - 1)]

    def generations(self, ranks: Ranks, day: int) -> Ranks:
        """Count how often each rank has passed to a new value by that day."""
        return (day + ranks * 7 % _LIFETIME) // _LIFETIME if day and self.size > 500 else np.zeros_like(ranks)

    def text(self, ranks: Ranks, day: int) -> pa.StringArray:
        """Spell each value as eight hex digits. The hash is one-to-one, so no two values collide."""
        hashes = (ranks + (self.generations(ranks, day) << 24)).astype(np.uint32)
        hashes += np.uint32(zlib.crc32(self.name.encode()))
        for odd in (0x9E3779B1, 0x2C1B3C6D):
            hashes *= np.uint32(odd)
            hashes ^= hashes >> 15
        valid = pa.py_buffer(np.packbits(ranks >= 0, bitorder="little"))
        offsets = pa.py_buffer(np.arange(0, 8 * len(ranks) + 1, 8, dtype=np.int32))
        digits = pa.py_buffer(binascii.hexlify(hashes.data))
        return pa.Array.from_buffers(pa.string(), len(ranks), [valid, offsets, digits])


def _curve(field: CategoryField, day: int) -> tuple[float, float, float]:
    """Return the day's offset, and the values of the frequencies' integral at its two ends."""
    offset = field.offset * 2 ** float(np.sin(_TURN * day) * (-1) ** field.size)
    return offset, offset ** (1 - field.skew), (field.size + offset) ** (1 - field.skew)


@cache
def _effects(field: CategoryField, day: int, head: int, purpose: str) -> Floats:
    shares = field.shares(head, day) * (1 - field.missing)
    generations = field.generations(np.arange(len(shares)), day)
    effects = np.zeros(len(shares))
    for generation in np.unique(generations):
        start, later = world_rng(field.name, purpose, generation).uniform(-1, 1, (2, len(shares)))
        effects += (generations == generation) * (start * np.cos(_TURN * day) + later * np.sin(_TURN * day))
    effects -= np.average(effects, weights=shares)
    return np.append(effects / np.sqrt((shares * effects**2).sum()), 0)


@dataclass(frozen=True)
class CountField:
    """An integer field: a log-normal, rounded down."""

    name: str
    log_median: float
    spread: float
    largest: int
    missing: float
    signed: bool = False  # its lowest tenth is -1, -2 or -3

    def draw(self, rng: np.random.Generator, rows: int, day: int) -> pa.Int64Array:
        values = self.at(rng.standard_normal(rows) + 0.3 * np.sin(_TURN * day))
        return pa.array(values, mask=rng.random(rows) < self.missing)

    def at(self, normal: Floats) -> NDArray[np.int64]:
        values = np.minimum(np.exp(self.log_median + self.spread * normal), self.largest)
        if self.signed:
            values = np.where(normal < -1.25, np.maximum(normal / 1.25, -3), values)
        return values.astype(np.int64)

    def effect(self, values: pa.Int64Array) -> Floats:
        """The standardised log of a field that is not signed, with 0 for a missing value."""
        mean, deviation = _log_moments(self)
        logs: Floats = np.log1p(values.fill_null(0).to_numpy())
        return (logs - mean) / deviation


@cache
def _log_moments(field: CountField) -> tuple[float, float]:
    logs = np.log1p(field.at(np.array(NormalDist().quantiles(1000))))
    mean, square = (float(np.mean(logs**power)) * (1 - field.missing) for power in (1, 2))
    return mean, (square - mean**2) ** 0.5
