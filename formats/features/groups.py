"""The tables of a recipe: each gives its settings to a group of fields of one kind."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.features.times import PARTS, TimeFormat
from ctrmill.formats.features.transforms import TRANSFORMS, Transform

MAX_COLUMNS = 10_000
MAX_BUCKETS = 1 << 30
MAX_VECTOR = 1 << 14

_RANGE = re.compile(r"(.*?)(\d{1,9})\.\.\1(\d{1,9})")


def expand(names: Iterable[str]) -> tuple[str, ...]:
    """Spell out each range among the names, such as `I1..I13`. Raises `ValueError` beyond `MAX_COLUMNS`."""
    result: list[str] = []
    for name in names:
        if match := _RANGE.fullmatch(name):
            stem, first, last = match.groups()
            require(int(first) <= int(last), f"the range '{name}' must run upwards")
            numbers = range(int(first), int(last) + 1)[: MAX_COLUMNS + 1]
            result += [f"{stem}{number:0{len(first)}d}" for number in numbers]
        else:
            result.append(name)
        require(len(result) <= MAX_COLUMNS, f"at most {MAX_COLUMNS:,} columns can be named")
    return tuple(result)


def require(holds: object, rule: str) -> None:
    """Raise `ValueError` with the `rule` unless it `holds`. `documents.check` adds the file and the key."""
    if not holds:
        raise ValueError(rule)


@dataclass(frozen=True, kw_only=True)
class FieldGroup(Document):
    """Fields that share their settings. The last three say how a field's values get ids."""

    fields: tuple[str, ...]  # the columns. `I1..I13` is a range
    min_count: int | None = None  # the least count that earns an id; wins over the recipe's and --min-count
    max_values: int | None = None  # only this many of the commonest values get ids; wins likewise
    hash_buckets: int | None = None  # hash every value, and keep no vocabulary

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", expand(self.fields))
        for key in ("min_count", "max_values", "hash_buckets"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"{key} must be 1 or more")
        if self.hash_buckets:
            require(self.hash_buckets <= MAX_BUCKETS, f"hash_buckets must be at most {MAX_BUCKETS:,}")
            require(not (self.min_count or self.max_values), "hash_buckets excludes min_count and max_values")

    @property
    def names(self) -> tuple[str, ...]:
        """The fields that the group makes."""
        return self.fields

    @property
    def buckets(self) -> int | None:
        """How many ids the values share, where that is fixed and nothing is counted."""
        return self.hash_buckets

    @property
    def limited(self) -> bool:
        """Whether it sets `min_count`, `max_values` or `hash_buckets`."""
        return bool(self.min_count or self.max_values or self.hash_buckets)


@dataclass(frozen=True, kw_only=True)
class Numbers(FieldGroup):
    transform: str = "log-standard"  # how a number is scaled, or put in buckets
    default: float | None = None  # stands in for a missing or unreadable number, before the transform and in the fit
    quantiles: int | None = None  # how many buckets that transform makes, 2 to 1,024
    fit_max: tuple[float, ...] = ()  # one a field: a larger number counts as this in the fit, but is stored unclipped
    clamp: bool = False  # keep min-max results inside [0, 1]

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = TRANSFORMS.get(self.transform)
        require(kind, f"transform must be one of {', '.join(TRANSFORMS)}, not {self.transform!r:.40}")
        require(len(self.fit_max) in (0, len(self.fields)), "fit_max must hold one number for each field")
        require(abs(self.default or 0) < 3.4e38, "default must fit a 32-bit float")
        require(self.build(0).makes == "category" or not self.limited, f"'{self.transform}' numbers have no vocabulary")

    def build(self, index: int) -> Transform:
        """Make the transform of the field at `index`. Raises `ValueError` for a setting that it does not take."""
        given: dict[str, Any] = {"default": self.default, "quantiles": self.quantiles, "clamp": self.clamp or None}
        given["fit_max"] = self.fit_max[index] if self.fit_max else None
        settings = {key: value for key, value in given.items() if value is not None}
        for key in settings:
            takers = [name for name, kind in TRANSFORMS.items() if key in (each.name for each in fields(kind))]
            require(self.transform in takers, f"{key} needs transform = {' or '.join(map(repr, takers))}")
        return TRANSFORMS[self.transform](**settings)

    @property
    def buckets(self) -> int | None:
        return self.quantiles or self.hash_buckets


@dataclass(frozen=True, kw_only=True)
class Values(FieldGroup):
    """Fields whose cells hold the values that get ids: one a row, or a list."""

    # the field whose vocabulary, ids and embeddings these use too; values are counted over all of them
    shares: str | None = None
    # the values are ids already, from 0 to below this. Nothing is counted, and a row with any other is rejected
    ids: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ids is not None:
            require(1 <= self.ids <= MAX_BUCKETS, f"ids must be from 1 to {MAX_BUCKETS:,}")
            require(not self.limited, "ids excludes min_count, max_values and hash_buckets")

    @property
    def buckets(self) -> int | None:
        return self.ids or self.hash_buckets


@dataclass(frozen=True, kw_only=True)
class Categories(Values):
    default: str = ""  # stands in for a missing value, which then counts as this one


@dataclass(frozen=True, kw_only=True)
class Lists(Values):
    separator: str = "|"  # between items, in text; empty items are dropped
    max_items: int | None = None  # keep only the last so many
    brackets: bool = False  # text may be like `[3, 8]` or `['a', 'b']`: brackets and quotes are dropped
    padding: str | None = None  # an item that only fills a list up to its length, such as "0", and is dropped

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.separator, "separator must not be empty")
        require(self.max_items is None or self.max_items >= 1, "max_items must be 1 or more")


@dataclass(frozen=True, kw_only=True)
class Times(FieldGroup):
    """Columns of times. Each makes a category `<column>_<part>` for each calendar part."""

    # unset: ISO 8601, or a number since 1970. Or a unit, from `seconds` to `nanoseconds`; or as in `%y%m%d%H`
    format: str | None = None
    zone: str = "UTC"  # whose calendar the parts follow
    log_zone: str | None = None  # of the times that state no offset; by default, `zone`
    # also minute, weekend, day, day_of_year, week (ISO), month, quarter, year. Monday is 0
    parts: tuple[str, ...] = ("hour", "weekday")

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in self.parts:
            require(part in PARTS, f"parts must be among {', '.join(PARTS)}, not {part!r:.40}")
        _ = self.time_format, TimeFormat(zone=self.zone)

    @property
    def time_format(self) -> TimeFormat:
        return TimeFormat(self.format, self.log_zone or self.zone)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.sources)

    @property
    def sources(self) -> dict[str, tuple[str, str]]:
        """Each field's column and part."""
        return {f"{column}_{part}": (column, part) for column in self.fields for part in self.parts}


@dataclass(frozen=True, kw_only=True)
class Vectors(FieldGroup):
    """Columns that hold the same number of floats in every row."""

    length: int | None = None  # up to 16,384; by default, `prepare` takes it from the first rows

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.limited, "vectors have no vocabulary")
        require(self.length is None or 1 <= self.length <= MAX_VECTOR, f"length must be from 1 to {MAX_VECTOR:,}")


@dataclass(frozen=True, kw_only=True)
class Cross(FieldGroup):
    """One field, whose value is the combination of the values of `fields`."""

    name: str | None = None  # of the new field; by default, such as `site_x_device`

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name or "_x_".join(self.fields),)
